"""A Transformer encoder, and a Transformer decoder that points. Shapes are as in ``model.py``."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scatterzoo.models.copynet.model import Config, DecoderOutput, Memory, State, only


@dataclass(frozen=True)
class TransformerConfig(Config):
    decoder_layers: int = 2
    heads: int = 4


class TransformerEncoder(nn.Module):
    """Pre-norm layers over sinusoidal positions."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        size = _width(config, "encoder_size")
        self.input = nn.Linear(config.embedding_size, size)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                size, config.heads, 4 * size, config.dropout, batch_first=True, norm_first=True
            )
            for _ in range(config.encoder_layers)
        )
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """From ``x [B, S, E]``, the states ``[B, S, M]`` and their mean ``[B, M]``."""
        x = _add_positions(self.input(x))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=~mask)
        x = self.norm(x)
        return x, (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _DecoderLayer(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.self_attention = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 3 * size, bias=False)
        )
        self.self_attention_output = nn.Linear(size, size)
        self.cross_attention = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size))
        self.cross_attention_output = nn.Linear(size, size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.ReLU(), nn.Linear(4 * size, size)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, past: Tensor, causal: Tensor, source: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`past` ``[B, steps so far, 2H]`` and `source` ``[B, S, 2H]`` hold keys, then values."""
        query, present = self.self_attention(x).tensor_split([x.shape[-1]], -1)
        past = torch.cat([past, present], 1)
        x = x + self.dropout(self.self_attention_output(self._attend(query, past, causal)))
        query = self.cross_attention(x)
        x = x + self.dropout(self.cross_attention_output(self._attend(query, source, mask)))
        return x + self.dropout(self.feed_forward(x)), past

    def _attend(self, query: Tensor, pairs: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (query, *pairs.chunk(2, -1))
        )
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class TransformerDecoder(nn.Module):
    """Pre-norm layers, then one more attention head that points, with See et al.'s gate.

    Its state is each layer's self-attention keys and values for the steps so far.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.size = size = _width(config, "hidden_size")
        layers = config.decoder_layers
        self.input = nn.Linear(config.embedding_size, size)
        # Every layer's cross-attention keys and values, then the pointer's.
        self.keys_and_values = nn.Linear(config.encoder_size, (layers + 1) * 2 * size, bias=False)
        self.layers = nn.ModuleList(
            _DecoderLayer(size, config.heads, config.dropout) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(size)
        self.gate = nn.Linear(size, 1) if config.copy else None
        self.generate = nn.Linear(size, config.vocabulary_size)

    def start(self, states: Tensor, summary: Tensor) -> tuple[Tensor, State]:
        """The keys for `Memory`, and the state before the first step."""
        keys = self.keys_and_values(states)
        return keys, tuple(keys.new_zeros(keys.shape[0], 0, 2 * self.size) for _ in self.layers)

    def forward(
        self, words: Tensor, embedded: Tensor, memory: Memory, state: State
    ) -> tuple[DecoderOutput, State]:
        done, steps = state[0].shape[1], words.shape[1]
        positions = torch.arange(done + steps, device=words.device)
        causal = positions <= positions[done:, None]  # [T, done + T]
        *sources, pointer = memory.keys.split(2 * self.size, -1)
        x = _add_positions(self.input(embedded), done)
        pasts = []
        for layer, past, source in zip(self.layers, state, sources, strict=True):
            x, past = layer(x, past, causal, source, memory.mask[:, None, None])
            pasts.append(past)
        x = self.norm(x)
        keys, values = pointer.chunk(2, -1)
        scores = x @ keys.mT * self.size**-0.5 + only(memory.mask[:, None], embedded.dtype)
        attention = scores.softmax(-1)  # [B, T, S]
        x = x + attention @ values
        gate = None if self.gate is None else self.gate(x).squeeze(-1)
        return DecoderOutput(x, attention, scores, gate), tuple(pasts)


def _width(config: TransformerConfig, name: str) -> int:
    if (size := getattr(config, name)) % config.heads:
        raise ValueError(f"{name} must be a multiple of heads ({config.heads}), got {size}.")
    return size


def _add_positions(x: Tensor, start: int = 0) -> Tensor:
    """Add the sinusoids of positions `start` onwards to ``x [B, T, D]``."""
    _, length, size = x.shape
    rates = 10_000 ** -(torch.arange(0, size, 2, device=x.device) / size)
    angles = torch.arange(start, start + length, device=x.device)[:, None] * rates
    return x + torch.cat([angles.sin(), angles.cos()], -1)[:, :size].to(x.dtype)
