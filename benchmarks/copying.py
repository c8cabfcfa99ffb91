"""The copy layers beside the dense softmax-and-scatter that most copy models use."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, nll_loss, pad

from benchmarks.harness import Case, Size
from scatterzoo.layers import copy_log_probs, copy_nll

# B, T, S, V, H. The usual size is See et al.'s. Ten times that would take the dense loss 15 GB, so
# the large size has twice the steps.
SIZES = {
    "small": (32, 30, 40, 2_500, 128),
    "usual": (16, 100, 400, 50_000, 256),
    "large": (32, 100, 400, 50_000, 256),
}
UNKNOWN = 10
BEAM = 4


def dense_log_probs(
    vocab_logits: Tensor,
    copy_logits: Tensor,
    source_ids: Tensor,
    extended_size: int,
    *,
    gate_logits: Tensor | None,
    source_mask: Tensor,
) -> Tensor:
    """Add the probabilities up and take the log, with an epsilon to keep it finite."""
    words = vocab_logits.shape[-1]
    copy_logits = copy_logits.masked_fill(~source_mask.unsqueeze(1), -torch.inf)
    if gate_logits is None:
        both = torch.cat([vocab_logits, copy_logits], -1).softmax(-1)
        generated, copied = both.split([words, copy_logits.shape[-1]], -1)
    else:
        gate = gate_logits.sigmoid().unsqueeze(-1)
        generated, copied = gate * vocab_logits.softmax(-1), (1 - gate) * copy_logits.softmax(-1)
    ids = source_ids.unsqueeze(1).expand_as(copied)
    return (pad(generated, (0, extended_size - words)).scatter_add(-1, ids, copied) + 1e-20).log()


def cases(size: Size, device: torch.device | str) -> Iterator[Case]:
    yield loss_case(*SIZES[size], gated=True, device=device)
    yield loss_case(*SIZES[size], gated=False, device=device)
    batch, _, sources, words, _ = SIZES[size]
    yield step_case(batch * BEAM, sources, words, device=device)


def loss_case(
    batch: int,
    length: int,
    sources: int,
    words: int,
    width: int,
    *,
    gated: bool,
    device: torch.device | str,
) -> Case:
    """The mean loss, with no padding in the targets: ``copy_nll`` would skip it."""
    generator = torch.Generator().manual_seed(0)
    source_ids, source_mask = _source(batch, sources, words, generator, device)
    in_source = source_ids.gather(
        1, torch.randint(sources // 2, (batch, length), generator=generator).to(device)
    )
    targets = torch.randint(words, (batch, length), generator=generator).to(device)
    targets[:, ::2] = in_source[:, ::2]
    shapes = [
        (batch, length, width),
        (words, width),
        (words,),
        (batch, length, sources),
        (batch, length),
    ]
    leaves = [torch.randn(shape, generator=generator).to(device) for shape in shapes[: 4 + gated]]
    leaves[1] /= width**0.5
    hidden, weight, bias, copy_logits, *gate = (leaf.requires_grad_() for leaf in leaves)
    gate_logits = gate[0] if gated else None

    def ours() -> list[Tensor]:
        loss = copy_nll(
            hidden,
            weight,
            bias,
            copy_logits,
            source_ids,
            targets,
            gate_logits=gate_logits,
            source_mask=source_mask,
        )
        return [loss, *torch.autograd.grad(loss, leaves)]

    def dense() -> list[Tensor]:
        log_probs = dense_log_probs(
            linear(hidden, weight, bias),
            copy_logits,
            source_ids,
            words + UNKNOWN,
            gate_logits=gate_logits,
            source_mask=source_mask,
        )
        loss = nll_loss(log_probs.flatten(0, 1), targets.flatten())
        return [loss, *torch.autograd.grad(loss, leaves)]

    return Case(
        name=f"copy_nll, {'pointer-generator' if gated else 'CopyNet'}",
        shape=f"B {batch}, T {length}, S {sources}, V {words:,}, H {width}",
        ours=ours,
        peers={"dense softmax and scatter": dense},
    )


def step_case(batch: int, sources: int, words: int, *, device: torch.device | str) -> Case:
    """One step's distribution, as beam search or a policy gradient uses it."""
    generator = torch.Generator().manual_seed(0)
    source_ids, source_mask = _source(batch, sources, words, generator, device)
    shapes = [(batch, 1, words), (batch, 1, sources), (batch, 1)]
    leaves = [
        torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes
    ]
    vocab_logits, copy_logits, gate_logits = leaves
    chosen = source_ids[:, :1, None]

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        log_probs = function(
            vocab_logits,
            copy_logits,
            source_ids,
            words + UNKNOWN,
            gate_logits=gate_logits,
            source_mask=source_mask,
        )
        picked = log_probs.gather(-1, chosen)
        return [picked, *torch.autograd.grad(picked.sum(), leaves)]

    return Case(
        name="copy_log_probs, one step",
        shape=f"B {batch}, S {sources}, V {words:,}",
        ours=partial(step, copy_log_probs),
        peers={"dense softmax and scatter": partial(step, dense_log_probs)},
    )


def _source(
    batch: int, sources: int, words: int, generator: torch.Generator, device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """Sources of half to full length, with an unknown word at every eighth position."""
    ids = torch.randint(words, (batch, sources), generator=generator)
    ids[:, ::8] = words + ids[:, ::8] % UNKNOWN
    lengths = torch.randint(sources // 2, sources + 1, (batch, 1), generator=generator)
    return ids.to(device), (torch.arange(sources) < lengths).to(device)
