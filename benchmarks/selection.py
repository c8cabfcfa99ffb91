"""Selection beside the k-step softmax relaxation of Xie and Ermon, and beside a plain sort."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Case, Size
from scatterzoo.layers import select_topk, topk_mask

# Rows, n, k, and the width of a frame.
SIZES = {"small": (16, 320, 8, 64), "usual": (64, 4_096, 256, 32), "large": (640, 4_096, 256, 8)}


def k_step_softmax(scores: Tensor, k: int) -> Tensor:
    """Take a softmax ``k`` times, each time lowering the scores by what they have already won."""
    mask = torch.zeros_like(scores)
    for _ in range(k):
        won = scores.softmax(-1)
        mask = mask + won
        scores = scores + (1 - won).clamp(min=1e-20).log()
    return mask


def cases(size: Size, device: torch.device | str) -> Iterator[Case]:
    rows, n, k, width = SIZES[size]
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(rows, n, generator=generator).to(device).requires_grad_()
    upstream = torch.randn(rows, n, generator=generator).to(device)

    def step(function: Callable[[Tensor], Tensor]) -> list[Tensor]:
        out = function(scores)
        return [out, *torch.autograd.grad(out, scores, upstream)]

    peers = {"sort": partial(step, lambda scores: scores.sort(descending=True).values)}
    if size != "large":  # It keeps several tensors for each of its k steps: 8 GB there.
        peers["k-step softmax"] = partial(step, partial(k_step_softmax, k=k))
    for name, hard in [("topk_mask, soft", False), ("topk_mask, hard", True)]:
        yield Case(
            name=name,
            shape=f"{rows} rows of {n:,}, k {k}",
            ours=partial(step, partial(topk_mask, k=k, hard=hard)),
            peers={**peers} if not hard else {"sort": peers["sort"]},
            unlike=frozenset(peers),
        )

    features = torch.randn(rows, n, width, generator=generator).to(device)

    def selected() -> list[Tensor]:
        frames, _ = select_topk(features, scores, k)
        return [frames, *torch.autograd.grad(frames.square().sum(), scores)]

    def scaled() -> list[Tensor]:
        """The usual shortcut: only the chosen frames' scores get a gradient."""
        indices = scores.topk(k).indices.sort().values.unsqueeze(-1)
        weighted = features * scores.sigmoid().unsqueeze(-1)
        frames = weighted.gather(1, indices.expand(-1, -1, width))
        return [frames, *torch.autograd.grad(frames.square().sum(), scores)]

    yield Case(
        name="select_topk",
        shape=f"{rows} rows of {n:,} x {width}, k {k}",
        ours=selected,
        peers={"topk, scaled by the score": scaled},
        unlike=frozenset({"topk, scaled by the score"}),
    )
