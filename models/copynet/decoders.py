"""The recurrent decoders of Gu et al. 2016 and See et al. 2017, and what all decoders share.

A decoder takes any number of steps at once: a whole target in training, one token in a search.
Shapes: B batch, S source length, T steps, V vocabulary, E embedding, M encoder width, H hidden.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Added to a score to rule it out. It is finite, so a softmax over nothing is not NaN.
NEVER = -1e4

State = tuple[Tensor, ...]  # whatever a decoder carries between steps, each with the batch first


class Memory(NamedTuple):
    """The encoded source, which stays the same at every step."""

    ids: Tensor  # [B, S], extended ids
    mask: Tensor  # [B, S], True at real tokens
    states: Tensor  # [B, S, M]
    keys: Tensor  # [B, ...], the decoder's own projection of the states
    tags: Tensor  # [B, 1, E]


class Steps(NamedTuple):
    """All that the output layer needs. The projection to the vocabulary is left to the loss."""

    hidden: Tensor  # [B, T, H]
    attention: Tensor  # [B, T, S]
    copy_logits: Tensor  # [B, T, S]
    gate_logits: Tensor | None = None  # [B, T]; None for one softmax over both kinds of score


class CopyNetDecoder(nn.Module):
    """An attentive GRU with a selective read (Gu et al., section 3).

    `cursor` adds one thing to the paper: a distribution over the source, just past the last token
    copied, that stays put while the decoder generates. The decoder reads the state under it and
    can raise the copy scores of the next few positions, so "go on copying" need not be learned
    word by word.
    """

    REACH = 4  # positions, from the cursor on, whose copy score it can raise

    def __init__(
        self,
        vocabulary_size: int,
        input_size: int,
        memory_size: int,
        size: int,
        dropout: float,
        copy: bool,
        cursor: bool,
    ) -> None:
        super().__init__()
        reads = 1 + copy + (copy and cursor)
        self.bridge = nn.Linear(memory_size, size)
        self.attention_keys = nn.Linear(memory_size, size, bias=False)
        self.copy_keys = nn.Linear(memory_size, size) if copy else None
        self.jump = nn.Linear(size, self.REACH) if copy and cursor else None
        self.cell = nn.GRUCell(input_size + reads * memory_size, size)
        self.dropout = nn.Dropout(dropout)
        self.generate = nn.Linear(size, vocabulary_size)

    def start(self, states: Tensor, summary: Tensor) -> tuple[Tensor, State]:
        """The keys for `Memory`, and the state before the first step."""
        keys = self.attention_keys(states) * self.cell.hidden_size**-0.5
        if self.copy_keys is not None:
            keys = torch.cat([keys, self.copy_keys(states).tanh()], 1)  # [B, 2S, H]
        hidden = self.bridge(summary).tanh()
        cursor = torch.zeros_like(states[..., 0])
        cursor[:, 0] = 1
        return keys, (hidden, (hidden[:, None] @ keys.mT)[:, 0], cursor)

    def forward(
        self, words: Tensor, embedded: Tensor, memory: Memory, state: State
    ) -> tuple[Steps, State]:
        hidden, scores, cursor = state
        length = memory.ids.shape[1]
        padding = ~memory.mask * NEVER  # [B, S]
        holds = (words[..., None] == memory.ids[:, None]) & memory.mask[:, None]  # [B, T, S]
        elsewhere, found = (~holds * NEVER).unbind(1), holds.any(-1, keepdim=True).unbind(1)
        if self.jump is not None:
            weights, biases = (part.unbind(1) for part in self._generate_rows(words))
        keys = memory.keys.mT
        attention_scores, copy_scores = scores[:, :length], scores[:, -length:]
        outputs = []
        for t, x in enumerate(embedded.unbind(1)):
            reads = [(attention_scores + padding).softmax(-1)]
            if self.copy_keys is not None:
                holders = copy_scores + elsewhere[t]
                reads.append(holders.softmax(-1) * found[t])  # the selective read
            if self.jump is not None:
                # Where did the last word come from: one of the positions, or the vocabulary?
                generated = (hidden * weights[t]).sum(-1, keepdim=True) + biases[t]
                origin = torch.cat([holders, generated], -1).softmax(-1)  # [B, S + 1]
                cursor = torch.addcmul(F.pad(origin, (1, -2)), origin[:, -1:], cursor)
                reads.append(cursor)
            read = torch.stack(reads, 1) @ memory.states  # [B, reads, M]
            hidden = self.cell(torch.cat([x, read.flatten(1)], -1), hidden)
            scores = torch.bmm(hidden[:, None], keys).squeeze(1)
            attention_scores, copy_scores = scores[:, :length], scores[:, -length:]
            if self.jump is not None:
                behind = F.pad(cursor, (self.REACH - 1, 0)).unfold(1, length, 1)  # [B, REACH, S]
                copy_scores = copy_scores + (behind * self.jump(hidden)[..., None]).sum(1)
            outputs.append((hidden, reads[0], copy_scores))
        hiddens, attention, copy_logits = (torch.stack(x, 1) for x in zip(*outputs, strict=True))
        state = hidden, torch.cat([attention_scores, copy_scores], -1), cursor
        return Steps(self.dropout(hiddens), attention, copy_logits), state

    def _generate_rows(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """The weights ``[B, T, H]`` and bias ``[B, T, 1]`` of each word's generate score."""
        known = words < self.generate.out_features
        words = words * known
        bias = F.embedding(words, self.generate.bias[:, None]).masked_fill(~known[..., None], NEVER)
        return F.embedding(words, self.generate.weight), bias


class PointerDecoder(nn.Module):
    """An LSTM whose attention is also its pointer, with a gate and coverage (See et al.)."""

    def __init__(
        self,
        vocabulary_size: int,
        input_size: int,
        memory_size: int,
        size: int,
        dropout: float,
        copy: bool,
        attention_size: int,
        coverage: bool,
    ) -> None:
        super().__init__()
        self.bridge = nn.Linear(memory_size, 2 * size)
        self.input = nn.Linear(input_size + memory_size, input_size)
        self.cell = nn.LSTMCell(input_size, size)
        self.attention_keys = nn.Linear(memory_size, attention_size, bias=False)
        self.query = nn.Linear(2 * size, attention_size)
        self.score = nn.Linear(attention_size, 1, bias=False)
        # Zero at first, so switching coverage on late in training starts from the same model.
        self.coverage = nn.Parameter(torch.zeros(attention_size)) if coverage else None
        self.gate = nn.Linear(memory_size + 2 * size + input_size, 1) if copy else None
        self.output = nn.Linear(size + memory_size, size)
        self.dropout = nn.Dropout(dropout)
        self.generate = nn.Linear(size, vocabulary_size)
        self.learn_coverage = True  # False leaves it out of training, so that it stays at zero

    def start(self, states: Tensor, summary: Tensor) -> tuple[Tensor, State]:
        """The keys for `Memory`, and the state before the first step."""
        hidden, cell = self.bridge(summary).relu().chunk(2, -1)
        context, covered = torch.zeros_like(states[:, 0]), torch.zeros_like(states[..., 0])
        return self.attention_keys(states), (hidden, cell, context, covered)

    def forward(
        self, words: Tensor, embedded: Tensor, memory: Memory, state: State
    ) -> tuple[Steps, State]:
        hidden, cell, context, covered = state
        padding = ~memory.mask * NEVER  # [B, S]
        coverage: Tensor | None = self.coverage
        if coverage is not None and self.training:
            coverage = coverage * self.learn_coverage
        outputs = []
        for word in embedded.unbind(1):
            x = self.input(torch.cat([word, context], -1))
            hidden, cell = self.cell(x, (hidden, cell))
            features = memory.keys + self.query(torch.cat([hidden, cell], -1))[:, None]
            if coverage is not None:
                features = torch.addcmul(features, covered[..., None], coverage)
            scores = self.score(features.tanh()).squeeze(-1) + padding  # [B, S]
            attention = scores.softmax(-1)
            context = torch.bmm(attention[:, None], memory.states).squeeze(1)
            covered = covered + attention
            outputs.append((hidden, context, cell, x, attention, scores))
        *parts, attentions, copy_logits = (torch.stack(x, 1) for x in zip(*outputs, strict=True))
        gate = None if self.gate is None else self.gate(torch.cat(parts, -1)).squeeze(-1)
        output = self.output(self.dropout(torch.cat(parts[:2], -1)))
        return Steps(output, attentions, copy_logits, gate), (hidden, cell, context, covered)
