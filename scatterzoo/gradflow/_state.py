"""Undo what running a model changes: buffers, attributes, ``.grad`` and random state."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def same_random_numbers() -> Iterator[None]:
    """Put the global random state of PyTorch, Python and NumPy back after the block."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


class Snapshot(ExitStack):
    """Restores, on exit, whatever it was shown and every module that was called meanwhile."""

    def __enter__(self) -> Snapshot:
        super().__enter__()
        self._seen: dict[int, object] = {}
        thread = threading.get_ident()

        def before_call(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                with torch._C.DisableTorchFunction():
                    self.keep_module(module)

        self.enter_context(same_random_numbers())
        self.enter_context(nn.modules.module.register_module_forward_pre_hook(before_call))
        return self

    def keep_module(self, module: nn.Module) -> None:
        if not self._is_new(module):
            return
        for child in module.children():
            self.keep_module(child)
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(map(nn.parameter.is_lazy, own)):
            return  # Its first call builds it, and that cannot be undone.
        attributes = vars(module)
        for value in (attributes, *attributes.values()):
            if isinstance(value, dict | list):
                self.callback(_refill, value, value.copy())
        self.keep_tensors([*own, *(x for x in attributes.values() if isinstance(x, Tensor))])

    def keep_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not (tensor.is_leaf and self._is_new(tensor)):
                continue
            if tensor.requires_grad:
                self.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_inference()):
                self.callback(_put_back, tensor, tensor.data, tensor.detach().clone())

    def keep_generator(self, generator: torch.Generator) -> None:
        if self._is_new(generator):
            self.callback(generator.set_state, generator.get_state())

    def _is_new(self, thing: object) -> bool:
        is_new = id(thing) not in self._seen
        self._seen[id(thing)] = thing
        return is_new


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    for key in container.keys() - contents.keys():
        del container[key]
    for key, value in contents.items():
        container[key] = value


def _put_back(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    tensor.data = memory
    if not torch.equal(memory, values) and 0 not in memory.stride():
        memory.copy_(values)
