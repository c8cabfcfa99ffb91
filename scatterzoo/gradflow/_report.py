"""What `explain` found, and how it prints."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

_WIDTH = 96


@dataclass(frozen=True)
class Cut:
    """A place where a value loses its gradient.

    Attributes:
        op: The operation's bare name, such as ``detach`` or ``gt``.
        file: The file of the user's code that made the cut.
        line: The line in that file.
        text: That line's source.
        parameters: The names of the tensors that the value depends on.
        hint: How to get the gradient back.
    """

    op: str
    file: str
    line: int
    text: str
    parameters: tuple[str, ...]
    hint: str

    def __str__(self) -> str:
        lines = [f"{self.op} at {_place(self.file, self.line)}", *_source(self.text)]
        lines += [_wrap(f"Affects: {_names(self.parameters)}", "  "), _wrap(self.hint, "  ")]
        return "\n".join(lines)


@dataclass(frozen=True)
class NonFinite:
    """The first operation behind a loss or gradient that is NaN or infinite.

    Attributes:
        op: The operation's bare name.
        file: The file of the user's code that called it.
        line: The line in that file.
        text: That line's source.
        problem: What went wrong there, such as ``made a gradient NaN``.
    """

    op: str
    file: str
    line: int
    text: str
    problem: str

    def __str__(self) -> str:
        heading = f"{self.op} at {_place(self.file, self.line)} {self.problem}"
        return "\n".join([heading, *_source(self.text)])


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`. Print it.

    Attributes:
        cuts: Where a value that depends on ``wrt`` and feeds the loss loses its gradient.
        possible_cuts: Where such a value left PyTorch, and could not be followed.
        deliberate_cuts: Cuts made by PyTorch, by a layer or under `allow`. They are listed only if
            they account for a missing gradient.
        missing: The trainable tensors that get no gradient.
        zero: Those whose gradient is all zeros. That alone is no fault.
        not_finite: Those whose gradient holds NaN or infinity.
        non_finite: The first operation behind a loss or gradient that is not finite, if any.
        error: PyTorch's message, if the backward pass failed.
        checked: The names of all trainable tensors.
    """

    cuts: list[Cut] = field(default_factory=list)
    possible_cuts: list[Cut] = field(default_factory=list)
    deliberate_cuts: list[Cut] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    zero: list[str] = field(default_factory=list)
    not_finite: list[str] = field(default_factory=list)
    non_finite: NonFinite | None = None
    error: str | None = None
    checked: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no cut, and every trainable tensor gets a finite gradient."""
        return not (self.cuts or self.missing or self.not_finite or self.non_finite or self.error)

    def __repr__(self) -> str:
        parts = [self._verdict()]
        parts += [f"Cut: {cut}" for cut in self.cuts]
        if self.non_finite:
            parts.append(f"Not finite: {self.non_finite}")
        if self.error:
            parts.append(_wrap(f"The backward pass failed: {self.error}"))
        if self.missing:
            parts += [f"Possible cut: {cut}" for cut in self.possible_cuts]
            parts += [f"Deliberate cut: {cut}" for cut in self.deliberate_cuts]
        if notes := self._notes():
            parts.append("\n".join(map(_wrap, notes)))
        return "\n\n".join(parts)

    def _verdict(self) -> str:
        total = _count(len(self.checked), "trainable tensor")
        if self.ok:
            return f"Gradient flow is ok: no cuts, {total}."
        return f"Gradient flow is not ok: {_count(len(self.cuts), 'cut')}, {total}."

    def _notes(self) -> list[str]:
        cuts = (*self.cuts, *self.possible_cuts, *self.deliberate_cuts)
        affected = {name for cut in cuts for name in cut.parameters}
        lists = {
            "No gradient": [name for name in self.missing if name in affected],
            "No gradient, as the loss does not use them": [
                name for name in self.missing if name not in affected
            ],
            "Gradient not finite": self.not_finite,
            "Gradient all zeros on this input (in itself no fault)": self.zero,
            "Left PyTorch, which matters only if the value feeds the loss": [
                f"{cut.op} at {_place(cut.file, cut.line)}"
                for cut in ([] if self.missing else self.possible_cuts)
            ],
        }
        notes = [f"{title}: {_names(names)}" for title, names in lists.items() if names]
        if self.cuts:
            notes.append("If a cut is meant, make it inside `with scatterzoo.gradflow.allow():`.")
        return notes


def _place(file: str, line: int) -> str:
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else file}:{line}"


def _source(text: str) -> list[str]:
    return [f"    {text}"] if text else []


def _names(names: Sequence[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
