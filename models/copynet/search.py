"""Batched beam search, shared by every decoder. A beam of one is greedy decoding."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural, NonNegative, check
from scatterzoo.layers import gather_nd, scatter
from scatterzoo.models.copynet.model import END, PAD, START, UNK, CopyNet, Memory


@dataclass(frozen=True)
class Search:
    """How to decode.

    Attributes:
        beam_size: hypotheses kept for each source; 1 is greedy.
        n_best: hypotheses returned for each source. The beam is widened to hold them.
        length_penalty: a score is the log-probability over ``length ** length_penalty``, the end
            token counted. 0 ranks by probability; more favours longer outputs.
        min_length: the fewest tokens in an output.
        max_length: the most tokens in an output; None for the source's length plus that of the
            longest training target.
        no_repeat_ngram: no run of this many tokens may occur twice; 0 allows any.
        suppress_unk: give the best real word where UNK scores highest.
    """

    beam_size: Count = 4
    n_best: Count = 1
    length_penalty: NonNegative = 0.0
    min_length: Natural = 0
    max_length: Natural | None = None
    no_repeat_ngram: Natural = 0
    suppress_unk: bool = True

    def __post_init__(self) -> None:
        if self.max_length is not None and self.min_length > self.max_length:
            raise UserError(
                f"min_length ({self.min_length}) must not be above max_length ({self.max_length})."
            )

    @property
    def width(self) -> int:
        """The number of hypotheses that are kept alive."""
        return max(self.beam_size, self.n_best)

    def but(self, **changes: Any) -> Search:
        """These settings with some replaced, after checking them."""
        return Search(**check(Search, asdict(self) | changes))


class Hypothesis(NamedTuple):
    """One output."""

    ids: list[int]  # extended ids, without the end token
    score: float
    cut: bool  # whether it had to end, for being as long as is allowed


@torch.no_grad()
def beam_search(
    network: CopyNet, source: Tensor, tags: Tensor | None, search: Search, *, spare: int
) -> list[list[Hypothesis]]:
    """The best hypotheses for each row of ``source [B, S]``, best first.

    A hypothesis that ends gives up its place in the beam. A row leaves the batch once none of its
    live hypotheses, at its present length, outscores those that ended; so each row gets the result
    that it would get alone, and a long row costs the others nothing.

    With no ``search.max_length``, an output may be `spare` tokens longer than its source.
    """
    beam, device = search.width, source.device
    size = max(network.config.vocabulary_size, int(source.max()) + 1)
    ended: list[list[Hypothesis]] = [[] for _ in source]
    rows = list(range(len(source)))  # those still being searched: R of them

    limits = ((source != PAD).sum(1) + spare).clamp(min=search.min_length)  # [R]
    if search.max_length is not None:
        limits.fill_(search.max_length)

    memory, state = network.encode(source, tags)
    memory = Memory(*(x.repeat_interleave(beam, 0) for x in memory))
    state = tuple(x.repeat_interleave(beam, 0) for x in state)
    words = torch.full((len(rows) * beam, 1), START, device=device)  # [R * beam, length so far]
    totals = torch.full((len(rows), beam), -torch.inf, device=device)
    totals[:, 0] = 0

    for length in range(int(limits.max()) + 1):
        output, state = network.decode(words[:, -1:], memory, state)
        log_probs = network.log_probs(output, memory.ids, size)[:, 0].float()
        full = limits == length
        _forbid(log_probs, words[:, 1:], full.repeat_interleave(beam), search)
        candidates = (totals.view(-1, 1) + log_probs).view(len(rows), -1)
        best, choice = candidates.topk(2 * beam)  # at most `beam` of them end
        parents = choice // size + beam * torch.arange(len(rows), device=device)[:, None]
        chosen = choice % size
        scale = (length + 1) ** -search.length_penalty

        ends = (chosen == END) & best.isfinite()
        for r, k in ends[:, :beam].nonzero().tolist():
            found = ended[rows[r]]
            ids = words[parents[r, k], 1:].tolist()
            found.append(Hypothesis(ids, float(best[r, k]) * scale, bool(full[r])))
            found.sort(key=lambda hypothesis: -hypothesis.score)
            del found[search.n_best :]

        totals, live = best.masked_fill(ends, -torch.inf).topk(beam)
        parents, chosen = (gather_nd(x, live[..., None], batch_dims=1) for x in (parents, chosen))
        going = [
            r
            for r, total in enumerate(totals[:, 0].tolist())
            if total * scale > _score_to_beat(ended[rows[r]], search.n_best)
        ]
        if not going:
            break
        if len(going) < len(rows):
            rows = [rows[r] for r in going]
            totals, parents, chosen, limits = (x[going] for x in (totals, parents, chosen, limits))
            memory = Memory(*(gather_nd(x, parents.view(-1, 1)) for x in memory))
        state = tuple(gather_nd(x, parents.view(-1, 1)) for x in state)
        words = torch.cat([gather_nd(words, parents.view(-1, 1)), chosen.view(-1, 1)], 1)
    # Nothing ends only when the rules forbid every word, or the weights are not finite.
    return [found or [Hypothesis([], -torch.inf, False)] for found in ended]


def _score_to_beat(ended: list[Hypothesis], n_best: int) -> float:
    return ended[-1].score if len(ended) == n_best else -torch.inf


def _forbid(log_probs: Tensor, words: Tensor, full: Tensor, search: Search) -> None:
    """Set ``log_probs [N, size]`` to -inf at what may not follow ``words [N, length]``.

    The rows that are ``full [N]`` have to end.
    """
    length, n = words.shape[1], search.no_repeat_ngram
    log_probs[:, [PAD, START, UNK] if search.suppress_unk else [PAD, START]] = -torch.inf
    if length < search.min_length:
        log_probs[:, END] = -torch.inf
    if full.any():
        log_probs[full, :END] = log_probs[full, END + 1 :] = -torch.inf
    if 0 < n <= length:
        grams = words.unfold(1, n, 1)  # [N, length - n + 1, n]
        repeats = (grams[..., :-1] == words[:, None, length - n + 1 :]).all(-1)
        counts = scatter(repeats.float(), grams[..., -1], 1, log_probs.shape[1])
        log_probs.masked_fill_(counts > 0, -torch.inf)
