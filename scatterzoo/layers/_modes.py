"""Which of PyTorch's execution modes a call is running under."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_eager(x: Tensor | None = None) -> bool:
    """Whether shapes and branches may depend on the values of tensors, such as ``x``.

    False under ``torch.compile``, tracing, ``torch.func``, forward mode and batched gradients.
    """
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or (x is not None and (x.is_meta or torch._C._functorch.is_legacy_batchedtensor(x)))
    )


def is_unrecorded(x: Tensor) -> bool:
    """Whether nothing will differentiate what is done to ``x``, so buffers may be reused."""
    return not torch.is_grad_enabled() and is_eager(x)
