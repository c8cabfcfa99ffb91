"""CopyNet's decoder with a cursor, which is not in the paper. Shapes are those of ``model.py``."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scatterzoo.models.copynet.model import (
    NEVER,
    Config,
    CopyNetDecoder,
    DecoderOutput,
    Memory,
    State,
    only,
)

REACH = 4  # positions, from the cursor on, whose copy score it can raise


class CursorDecoder(CopyNetDecoder):
    """Keeps its place in the source. It needs ``config.copy``.

    The cursor is a distribution over the source, just past the last token copied, that stays put
    while the decoder generates. The decoder reads the state under it and can raise the copy scores
    of the next few positions, so "go on copying" need not be learned word by word.
    """

    def make_cell(self, config: Config) -> nn.GRUCell:
        """Its input has a third read, under the cursor."""
        # Made here, since saved optimizer state is by position and has it just before the cell.
        self.jump = nn.Linear(config.hidden_size, REACH)
        return nn.GRUCell(config.embedding_size + 3 * config.encoder_size, config.hidden_size)

    def start(self, states: Tensor, summary: Tensor) -> tuple[Tensor, State]:
        keys, state = super().start(states, summary)
        cursor = torch.zeros_like(states[..., 0])  # [B, S]
        cursor[:, 0] = 1
        return keys, (*state, cursor)

    def forward(
        self, words: Tensor, embedded: Tensor, memory: Memory, state: State
    ) -> tuple[DecoderOutput, State]:
        hidden, attention_scores, copy_scores, cursor = state
        keys, padding = memory.keys.mT, only(memory.mask, embedded.dtype)
        holds = self.holders(words, memory)
        elsewhere, found = only(holds, embedded.dtype).unbind(1), holds.any(-1, True).unbind(1)
        rows, biases = (part.unbind(1) for part in self._generate_rows(words))
        outputs = []
        for t, word in enumerate(embedded.unbind(1)):
            attention = (attention_scores + padding).softmax(-1)
            copied = copy_scores + elsewhere[t]
            selective = copied.softmax(-1) * found[t]

            # Where did the last word come from: one of the positions, or the vocabulary?
            generated = (hidden * rows[t]).sum(-1, keepdim=True) + biases[t]
            origin = torch.cat([copied, generated], -1).softmax(-1)  # [B, S + 1]
            cursor = torch.addcmul(F.pad(origin, (1, -2)), origin[:, -1:], cursor)

            reads = torch.stack([attention, selective, cursor], 1) @ memory.states  # [B, 3, M]
            hidden = self.cell(torch.cat([word, reads.flatten(1)], -1), hidden)
            attention_scores, copy_scores = self.score(hidden, keys, padding.shape[1])
            copy_scores = copy_scores + (_shifted(cursor) * self.jump(hidden)[..., None]).sum(1)
            outputs.append((hidden, attention, copy_scores))
        hiddens, attentions, copy_logits = (torch.stack(x, 1) for x in zip(*outputs, strict=True))
        output = DecoderOutput(self.dropout(hiddens), attentions, copy_logits)
        return output, (hidden, attention_scores, copy_scores, cursor)

    def _generate_rows(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """The weights ``[B, T, H]`` and bias ``[B, T, 1]`` of each word's generate score."""
        known = words < self.generate.out_features
        words = words * known
        bias = F.embedding(words, self.generate.bias[:, None]).masked_fill(~known[..., None], NEVER)
        return F.embedding(words, self.generate.weight), bias


def _shifted(cursor: Tensor) -> Tensor:
    """``[B, REACH, S]``: the cursor moved on by ``REACH - 1`` positions, and so on down to 0."""
    padded, length = F.pad(cursor, (REACH - 1, 0)), cursor.shape[1]
    if torch.compiler.is_exporting():  # `unfold` would fix the length.
        return torch.stack([padded.narrow(1, start, length) for start in range(REACH)], 1)
    return padded.unfold(1, length, 1)
