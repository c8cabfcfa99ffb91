"""Find the line of the user's code behind a call into PyTorch."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

_LIBRARIES = ("copy.", "torch.", "torchvision.", "scatterzoo.layers.", "scatterzoo.gradflow.")
# These only pass a call along: whoever called them is the one who asked for the operation.
_PLUMBING = (
    "contextlib.",
    "copy.",
    "scatterzoo.gradflow.",
    "torch._jit_internal.",
    "torch._ops.",
    "torch._tensor.",
    "torch.autograd.grad_mode.",
    "torch.functional.",
    "torch.nn.functional.",
    "torch.nn.parameter.",
    "torch.overrides.",
    "torch.utils._device.",
)
_EXPLAIN = "scatterzoo.gradflow._explain."


class Site(NamedTuple):
    file: str
    line: int

    @classmethod
    def of(cls, frame: FrameType | None) -> Site:
        return cls(frame.f_code.co_filename, frame.f_lineno) if frame else cls("<unknown>", 0)

    @property
    def text(self) -> str:
        linecache.checkcache(self.file)
        return linecache.getline(self.file, self.line).strip()


def stack() -> Iterator[FrameType]:
    """Yield the frames from the innermost out to the call of `explain`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_name, _module(frame)) != ("explain", _EXPLAIN):
        yield frame
        frame = frame.f_back
    if frame and frame.f_back:
        yield frame.f_back


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def is_library(frame: FrameType | None) -> bool:
    return frame is not None and _module(frame).startswith(_LIBRARIES)


def is_checkpoint(frame: FrameType | None) -> bool:
    return frame is not None and _module(frame) == "torch.utils.checkpoint."


def user_frame() -> FrameType | None:
    """Return the innermost frame that is not PyTorch's or one of our layers'."""
    return next((frame for frame in stack() if not is_library(frame)), None)


def calling_frame() -> FrameType | None:
    """Return the frame that asked for the current operation, be it the user's or a library's."""
    for frame in stack():
        passes_on = (
            frame.f_code.co_name == "__torch_function__" or _module(frame) == "torch.autograd."
        )
        if not (passes_on or _module(frame).startswith(_PLUMBING)):
            return frame
    return None


def frame_in_block(opener: FrameType | None) -> FrameType | None:
    """Return the frame that is running the block, or decorated function, opened there."""
    inner = None
    for frame in stack():
        if frame is opener:
            return inner if _module(frame) == "torch.utils._contextlib." else frame
        inner = frame
    return None


def in_custom_function() -> bool:
    """Tell whether this is the forward pass of a function that brings its own gradient."""
    # Unlike no_grad, an autograd.Function turns forward-mode gradients off too.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
