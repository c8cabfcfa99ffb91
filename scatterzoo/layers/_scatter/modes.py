"""Which of PyTorch's execution modes a call is running under."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_eager() -> bool:
    """Whether shapes and branches may depend on values, and buffers may be written in place."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def is_plain_backward(grad: Tensor) -> bool:
    """Whether a backward pass is neither differentiated again nor batched over gradients."""
    return (
        not torch.is_grad_enabled()
        and is_eager()
        and not torch._C._functorch.is_legacy_batchedtensor(grad)
    )
