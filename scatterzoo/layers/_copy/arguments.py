"""Checks on the arguments of ``copy_log_probs`` and ``copy_nll``."""

from math import inf

import torch
from torch import Tensor

from scatterzoo.layers._checks import check_float, check_index, check_mask, offender

MASK_HINT = "If it is padding, pass a source_mask that is False there."


def check_decoder_output(name: str, value: Tensor, axes: str) -> None:
    check_float(name, value)
    if value.ndim != 3:
        raise ValueError(
            f"{name} must be {axes}, got shape {tuple(value.shape)}. For a single step, use "
            f"{name}.unsqueeze(1)."
        )


def check_like(name: str, value: Tensor, axes: str, shape: tuple[int, ...], other: Tensor) -> None:
    """Check that ``value`` has ``shape``, spelt ``axes``, and is on ``other``'s device."""
    if value.shape != shape:
        raise ValueError(
            f"{name} must be {axes} = {tuple(shape)} to fit the other arguments, got "
            f"{tuple(value.shape)}. Put the batch first, and squeeze any extra axis."
        )
    if value.device != other.device:
        raise ValueError(
            f"{name} must be on {other.device} with the other arguments, got {value.device}. Use "
            f"{name}.to('{other.device}')."
        )


def checked_source(
    steps: Tensor,  # [B, T, ...]
    copy_logits: Tensor,
    source_ids: Tensor,
    gate_logits: Tensor | None,
    source_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return ``copy_logits`` with -inf at padding and int64 ``source_ids`` with 0 there."""
    check_decoder_output("copy_logits", copy_logits, "[B, T, S]")
    (batch, length, _), sources = steps.shape, copy_logits.shape[-1]
    check_like("copy_logits", copy_logits, "[B, T, S]", (batch, length, sources), steps)
    check_index("source_ids", source_ids)
    check_like("source_ids", source_ids, "[B, S]", (batch, sources), steps)
    if gate_logits is not None:
        check_float("gate_logits", gate_logits)
        check_like("gate_logits", gate_logits, "[B, T]", (batch, length), steps)
    if source_mask is None:
        return copy_logits, source_ids.long()
    check_mask("source_mask", source_mask, "True at real tokens")
    check_like("source_mask", source_mask, "[B, S]", (batch, sources), steps)
    return copy_logits.where(source_mask.unsqueeze(1), -inf), source_ids.long() * source_mask


def check_source_ids(source_ids: Tensor, extended_size: int | None = None) -> None:
    wrong = source_ids < 0
    if extended_size is not None:
        wrong = wrong | (source_ids >= extended_size)
    seen = offender(source_ids, wrong, f"source_ids holds an id out of range. {MASK_HINT}")
    if seen is not None and seen < 0:
        raise IndexError(f"source_ids must be 0 or more, got {seen}. {MASK_HINT}")
    if seen is not None:
        raise IndexError(
            f"source_ids must be below extended_size, {extended_size}, got {seen}. Pass the "
            f"vocabulary's size plus the most unknown words of any example. {MASK_HINT}"
        )


def check_projection(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_float("weight", weight)
    if weight.ndim != 2 or len(weight) == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must be [V, {hidden.shape[-1]}], a row for each of one or more words, got "
            f"{tuple(weight.shape)}. Pass the weight of an nn.Linear as it is."
        )
    check_like("weight", weight, "[V, H]", weight.shape, hidden)
    if bias is not None:
        check_float("bias", bias)
        check_like("bias", bias, "[V]", weight.shape[:1], hidden)


def autocast_dtype(value: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply ``value``, or None if it would leave it alone."""
    device = value.device.type
    if value.dtype == torch.float64 or value.is_meta or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)
