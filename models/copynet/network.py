"""A sequence-to-sequence network that can copy from its source.

Gu, Lu, Li and Li 2016, "Incorporating Copying Mechanism in Sequence-to-Sequence Learning".
See, Liu and Manning 2017, "Get To The Point: Summarization with Pointer-Generator Networks".

Shapes: B batch, S source length, T steps, V vocabulary. Ids from V up are an example's own unknown
words: they are embedded as UNK, and only copying can produce them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scatterzoo.core.errors import UserError
from scatterzoo.data.text.tokens import PAD, START, UNK
from scatterzoo.layers import copy_log_probs, copy_nll
from scatterzoo.models.copynet.decoders import CopyNetDecoder, Memory, PointerDecoder, State, Steps
from scatterzoo.models.copynet.encoders import RecurrentEncoder, TransformerEncoder
from scatterzoo.models.copynet.transformer import TransformerDecoder


class CopyNetwork(nn.Module):
    """One embedding, any encoder and any decoder.

    Args:
        vocabulary_size: V, with the special ids.
        encoder: ``gru``, ``lstm`` or ``transformer``.
        decoder: ``copynet`` (one shared softmax), ``pointer`` or ``transformer`` (both gated).
        copy: False gives the attention baseline, which can only generate.
        cursor: let the ``copynet`` decoder keep its place in the source.
        coverage: let the ``pointer`` decoder's attention see what it has attended to.
        encoder_size: the width of the encoder's states, both directions together.
        attention_size: the width of the ``pointer`` decoder's additive attention.
        decoder_layers: for the ``transformer`` decoder; the recurrent ones have one layer.
        heads: for Transformer encoders and decoders.
    """

    def __init__(
        self,
        vocabulary_size: int,
        *,
        encoder: str,
        decoder: str,
        copy: bool,
        cursor: bool,
        coverage: bool,
        embedding_size: int,
        encoder_size: int,
        hidden_size: int,
        attention_size: int,
        encoder_layers: int,
        decoder_layers: int,
        heads: int,
        dropout: float,
    ) -> None:
        super().__init__()
        for name, part, size in (
            ("encoder_size", encoder, encoder_size),
            ("hidden_size", decoder, hidden_size),
        ):
            if part == "transformer" and size % heads:
                raise UserError(f"model.{name} must be a multiple of heads ({heads}), got {size}.")
        if encoder_size % 2:
            raise UserError(f"model.encoder_size must be even, got {encoder_size}.")
        self.vocabulary_size, self.copy = vocabulary_size, copy
        self.embedding = nn.Embedding(vocabulary_size, embedding_size, padding_idx=PAD)
        self.dropout = nn.Dropout(dropout)

        self.encoder: nn.Module
        widths = embedding_size, encoder_size
        if encoder in ("gru", "lstm"):
            self.encoder = RecurrentEncoder(encoder, *widths, encoder_layers, dropout)
        elif encoder == "transformer":
            self.encoder = TransformerEncoder(*widths, encoder_layers, heads, dropout)
        else:
            raise UserError(f"encoder must be gru, lstm or transformer, got {encoder!r}.")

        self.decoder: CopyNetDecoder | PointerDecoder | TransformerDecoder
        shared = vocabulary_size, *widths, hidden_size, dropout, copy
        if decoder == "copynet":
            self.decoder = CopyNetDecoder(*shared, cursor)
        elif decoder == "pointer":
            self.decoder = PointerDecoder(*shared, attention_size, coverage)
        elif decoder == "transformer":
            self.decoder = TransformerDecoder(*shared, decoder_layers, heads)
        else:
            raise UserError(f"decoder must be copynet, pointer or transformer, got {decoder!r}.")

    def encode(self, source: Tensor, tags: Tensor) -> tuple[Memory, State]:
        """Read ``source [B, S]``. The ``tags [B, F]`` are summed and added to every input."""
        mask = source != PAD
        steer = self.embedding(tags).sum(1, keepdim=True)  # [B, 1, E]
        states, summary = self.encoder(self._embed(source, steer), mask)
        keys, state = self.decoder.start(states, summary)
        return Memory(source, mask, states, keys, steer), state

    def decode(self, words: Tensor, memory: Memory, state: State) -> tuple[Steps, State]:
        """Take one step after each of ``words [B, T]``."""
        return self.decoder(words, self._embed(words, memory.tags), memory, state)

    def forward(self, source: Tensor, tags: Tensor, target: Tensor) -> Steps:
        """The steps that predict ``target [B, T]``, each given the true words before it."""
        words = F.pad(self._reachable(target)[:, :-1], (1, 0), value=START)
        return self.decode(words, *self.encode(source, tags))[0]

    def nll(self, steps: Steps, source: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        """The target words' negative log-likelihood; ``[B, T]`` for ``reduction="none"``."""
        generate = self.decoder.generate
        if not self.copy:
            logits = generate(steps.hidden).flatten(0, 1)
            words = self._reachable(target).flatten()
            loss = F.cross_entropy(logits, words, ignore_index=PAD, reduction=reduction)
            return loss.view_as(target) if reduction == "none" else loss
        return copy_nll(
            steps.hidden,
            generate.weight,
            generate.bias,
            steps.copy_logits,
            source,
            target,
            gate_logits=steps.gate_logits,
            source_mask=source != PAD,
            ignore_index=PAD,
            reduction=reduction,
        )

    def log_probs(self, steps: Steps, source: Tensor, extended_size: int) -> Tensor:
        """``[B, T, extended_size]``: every word's log-probability, generated or copied."""
        logits = self.decoder.generate(steps.hidden)
        if not self.copy:
            unknown = extended_size - self.vocabulary_size
            return F.pad(logits.float().log_softmax(-1), (0, unknown), value=-torch.inf)
        return copy_log_probs(
            logits,
            steps.copy_logits,
            source,
            extended_size,
            gate_logits=steps.gate_logits,
            source_mask=source != PAD,
        )

    def copy_probs(self, steps: Steps, source: Tensor) -> Tensor:
        """``[B, T, S]``: the probability of copying each position. The rest is generated."""
        scores = steps.copy_logits.float().masked_fill(source[:, None] == PAD, -torch.inf)
        if not self.copy:
            return torch.zeros_like(scores)
        if steps.gate_logits is not None:
            return scores.softmax(-1) * (-steps.gate_logits[..., None]).sigmoid()
        generated = self.decoder.generate(steps.hidden).float().logsumexp(-1, keepdim=True)
        return torch.cat([scores, generated], -1).softmax(-1)[..., :-1]

    def _embed(self, ids: Tensor, tags: Tensor) -> Tensor:
        known = ids.masked_fill(ids >= self.vocabulary_size, UNK)
        return self.dropout(self.embedding(known) + tags)

    def _reachable(self, target: Tensor) -> Tensor:
        return target if self.copy else target.masked_fill(target >= self.vocabulary_size, UNK)


def coverage_loss(attention: Tensor, mask: Tensor) -> Tensor:
    """The mean overlap of each step's ``attention [B, T, S]`` with that of all earlier steps."""
    earlier = F.pad(attention.cumsum(1), (0, 0, 1, -1))
    return (torch.minimum(attention, earlier).sum(-1) * mask).sum() / mask.sum()
