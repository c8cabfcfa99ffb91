"""Checks on the arguments of ``copy_log_probs`` and ``copy_nll``."""

from math import inf

from torch import Tensor

from scatterzoo.layers._checks import (
    check_float,
    check_index,
    check_mask,
    check_same_device,
    check_tensor,
    offender,
)

MASK_HINT = "If it is padding, pass a source_mask that is False there."


def check_decoder_output(name: str, value: Tensor, axes: str) -> None:
    check_float(name, value)
    if value.ndim != 3:
        raise ValueError(
            f"{name} must be {axes}, got shape {tuple(value.shape)}. For a single step, use "
            f"{name}.unsqueeze(1)."
        )


def check_shape(name: str, value: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(
            f"{name} must be {axes} = {tuple(shape)} to fit the other arguments, got "
            f"{tuple(value.shape)}. Put the batch first, and squeeze any extra axis."
        )


def check_devices(**tensors: Tensor | None) -> None:
    """Check that all are on the device of the first."""
    (first_name, first), *others = ((k, v) for k, v in tensors.items() if v is not None)
    for name, value in others:
        check_tensor(name, value)
        check_same_device(name, value, first_name, first)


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
    check_shape("copy_logits", copy_logits, "[B, T, S]", (batch, length, sources))
    check_index("source_ids", source_ids)
    check_shape("source_ids", source_ids, "[B, S]", (batch, sources))
    if gate_logits is not None:
        check_float("gate_logits", gate_logits)
        check_shape("gate_logits", gate_logits, "[B, T]", (batch, length))
    if source_mask is None:
        return copy_logits, source_ids.long()
    check_mask("source_mask", source_mask, "True at real tokens")
    check_shape("source_mask", source_mask, "[B, S]", (batch, sources))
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
    if bias is not None:
        check_float("bias", bias)
        check_shape("bias", bias, "[V]", weight.shape[:1])
