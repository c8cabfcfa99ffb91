"""Encoders: embedded sources ``[B, S, E]`` and their mask to states ``[B, S, M]``."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from scatterzoo.layers import gather_nd


class RecurrentEncoder(nn.Module):
    """A bidirectional GRU or LSTM, each direction half of `size` wide.

    The backward direction reads each row reversed within its own length. That gives the result of
    a packed sequence while keeping PyTorch's fused kernels, which packing turns off on CPU.
    """

    def __init__(self, cell: str, input_size: int, size: int, layers: int, dropout: float) -> None:
        super().__init__()
        rnn = nn.GRU if cell == "gru" else nn.LSTM
        widths = [input_size] + [size] * (layers - 1)
        self.forwards = nn.ModuleList(rnn(w, size // 2, batch_first=True) for w in widths)
        self.backwards = nn.ModuleList(rnn(w, size // 2, batch_first=True) for w in widths)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states ``[B, S, M]`` and both directions' final states ``[B, M]``."""
        last = mask.sum(1, keepdim=True) - 1  # [B, 1]
        mirror = (last - torch.arange(x.shape[1], device=x.device)).clamp(min=0)[..., None]
        for forwards, backwards in zip(self.forwards, self.backwards, strict=True):
            ahead = forwards(x)[0]
            back = gather_nd(backwards(gather_nd(x, mirror, batch_dims=1))[0], mirror, batch_dims=1)
            x = self.dropout(torch.cat([ahead, back], -1))
        return x, torch.cat([gather_nd(ahead, last, batch_dims=1), back[:, 0]], -1)


class TransformerEncoder(nn.Module):
    """Pre-norm Transformer layers over sinusoidal positions."""

    def __init__(self, input_size: int, size: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, size)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                size, heads, 4 * size, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states ``[B, S, M]`` and their mean ``[B, M]``."""
        x = add_positions(self.input(x))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=~mask)
        x = self.norm(x)
        return x, (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def add_positions(x: Tensor, start: int = 0) -> Tensor:
    """Add the sinusoids of positions `start` onwards to ``x [B, T, D]``."""
    _, length, size = x.shape
    rates = 10_000 ** -(torch.arange(0, size, 2, device=x.device) / size)
    angles = torch.arange(start, start + length, device=x.device)[:, None] * rates
    return x + torch.cat([angles.sin(), angles.cos()], -1)[:, :size].to(x.dtype)
