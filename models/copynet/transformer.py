"""A Transformer decoder with a pointer, which keeps its keys and values between steps."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scatterzoo.models.copynet.decoders import NEVER, Memory, State, Steps
from scatterzoo.models.copynet.encoders import add_positions


class _Layer(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.own = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size, bias=False))
        self.own_output = nn.Linear(size, size)
        self.query = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size))
        self.source_output = nn.Linear(size, size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.ReLU(), nn.Linear(4 * size, size)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, past: Tensor, causal: Tensor, source: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`past` ``[B, steps so far, 2H]`` and `source` ``[B, S, 2H]`` hold keys, then values."""
        query, own = self.own(x).tensor_split([x.shape[-1]], -1)
        past = torch.cat([past, own], 1)
        x = x + self.dropout(self.own_output(self._attend(query, past, causal)))
        x = x + self.dropout(self.source_output(self._attend(self.query(x), source, mask)))
        return x + self.dropout(self.feed_forward(x)), past

    def _attend(self, query: Tensor, pairs: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (query, *pairs.chunk(2, -1))
        )
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class TransformerDecoder(nn.Module):
    """Pre-norm layers, then one more attention head that points, with See et al.'s gate."""

    def __init__(
        self,
        vocabulary_size: int,
        input_size: int,
        memory_size: int,
        size: int,
        dropout: float,
        copy: bool,
        layers: int,
        heads: int,
    ) -> None:
        super().__init__()
        self.size = size
        self.input = nn.Linear(input_size, size)
        # Every layer's keys and values for the source, then the pointer's.
        self.source = nn.Linear(memory_size, (layers + 1) * 2 * size, bias=False)
        self.layers = nn.ModuleList(_Layer(size, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(size)
        self.gate = nn.Linear(size, 1) if copy else None
        self.generate = nn.Linear(size, vocabulary_size)

    def start(self, states: Tensor, summary: Tensor) -> tuple[Tensor, State]:
        """The keys for `Memory`, and the state before the first step."""
        keys = self.source(states)
        return keys, tuple(keys.new_zeros(len(keys), 0, 2 * self.size) for _ in self.layers)

    def forward(
        self, words: Tensor, embedded: Tensor, memory: Memory, state: State
    ) -> tuple[Steps, State]:
        done, steps = state[0].shape[1], words.shape[1]
        causal = torch.ones(steps, done + steps, dtype=torch.bool, device=words.device).tril(done)
        *sources, pointer = memory.keys.split(2 * self.size, -1)
        x = add_positions(self.input(embedded), done)
        pasts = []
        for layer, past, source in zip(self.layers, state, sources, strict=True):
            x, past = layer(x, past, causal, source, memory.mask[:, None, None])
            pasts.append(past)
        x = self.norm(x)
        keys, values = pointer.chunk(2, -1)
        scores = x @ keys.mT * self.size**-0.5 + ~memory.mask[:, None] * NEVER  # [B, T, S]
        attention = scores.softmax(-1)
        x = x + attention @ values
        gate = None if self.gate is None else self.gate(x).squeeze(-1)
        return Steps(x, attention, scores, gate), tuple(pasts)
