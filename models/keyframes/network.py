"""The fully convolutional sequence network of Rochan, Ye and Wang (2018).

"Video Summarization Using Fully Convolutional Sequence Networks", https://arxiv.org/abs/1805.10538
Shapes: B videos, T steps, C channels. Level l has one step for every 2**l of the input.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from scatterzoo.layers import gather_nd, scatter_nd


class Layer(nn.Module):
    """Convolution, normalisation, ReLU and dropout. Padding goes in as zeros and comes out so."""

    def __init__(self, inputs: int, outputs: int, kernel: int, norm: str, dropout: float) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, padding="same")
        self.norm = nn.BatchNorm1d(outputs) if norm == "batch" else nn.LayerNorm(outputs)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = self.conv(x).mT  # [B, T, C]
        if isinstance(self.norm, nn.BatchNorm1d):  # Its statistics must not count the padding.
            steps = valid.nonzero()
            x = scatter_nd(steps, self.norm(gather_nd(x, steps)), x.shape)
        else:
            x = self.norm(x) * valid.unsqueeze(-1)
        return self.dropout(x.relu()).mT


class Interpolate(nn.Module):
    """Linear upsampling that reads zeros beyond the ends, as it does in a batch's padding."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        wide = F.interpolate(F.pad(x, (1, 1)), scale_factor=self.stride, mode="linear")
        return wide[..., self.stride : -self.stride]


class FullyConvolutional(nn.Module):
    """Pooled blocks of convolutions, two pointwise layers, and upsampling back to every step.

    Args:
        inputs: Channels of the input.
        widths: Channels of each block.
        depths: Kernel-3 layers in each block.
        pointwise: Channels of the two pointwise layers.
        skips: The levels that rejoin the decoder. Level 0 is the first block before its pool.
        decoder: Channels of the decoder.
        upsample: ``"learned"`` transposed convolutions, or ``"linear"`` interpolation. Learned ones
            can tell odd steps from even, and a selector may settle for choosing odd ones alone.
        norm: ``"layer"`` or ``"batch"``.
        dropout: Rate after each block layer.
        pointwise_dropout: Rate after each pointwise layer.
    """

    def __init__(
        self,
        inputs: int,
        *,
        widths: Sequence[int],
        depths: Sequence[int],
        pointwise: int,
        skips: Sequence[int],
        decoder: int,
        upsample: str,
        norm: str,
        dropout: float,
        pointwise_dropout: float,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                Layer(after if i else before, after, 3, norm, dropout) for i in range(depth)
            )
            for (before, after), depth in zip(pairwise([inputs, *widths]), depths, strict=True)
        )
        self.pointwise = nn.ModuleList(
            Layer(before, pointwise, 1, norm, pointwise_dropout)
            for before in (widths[-1], pointwise)
        )
        self.bottom = nn.Conv1d(pointwise, decoder, 1)
        self.levels = sorted({len(widths), *skips, 0}, reverse=True)  # Where the decoder stops.
        self.skips = nn.ModuleDict(
            {str(level): nn.Conv1d(widths[max(level - 1, 0)], decoder, 1) for level in skips}
        )
        strides = [2 ** (coarse - fine) for coarse, fine in pairwise(self.levels)]
        self.upsample = nn.ModuleList(
            nn.ConvTranspose1d(decoder, decoder, 2 * s, stride=s, padding=s // 2)
            if upsample == "learned"
            else Interpolate(s)
            for s in strides
        )
        self.head = nn.Sequential(
            nn.Linear(decoder, decoder), nn.GELU(), nn.Linear(decoder, 2, bias=False)
        )

    def forward(self, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """``x [B, T, C]`` to logits ``[B, 2, T]`` (skip, keep) and decoder features ``[B, T, C']``.

        ``valid [B, T]`` is False at the padding on the right, which changes no other step's result.
        """
        masks = [valid[:, :: 2**level] for level in range(len(self.blocks) + 1)]
        x = x.where(valid.unsqueeze(-1), 0).mT  # [B, C, T]
        encoded: list[Tensor] = []
        for block, mask in zip(self.blocks, masks, strict=False):
            for layer in block:  # type: ignore[attr-defined]
                x = layer(x, mask)
            encoded = encoded or [x]
            x = F.max_pool1d(x, 2, ceil_mode=True)  # After a ReLU, the padding's zeros never win.
            encoded.append(x)

        for layer in self.pointwise:
            x = layer(x, masks[-1])
        x = self.bottom(x)

        for upsample, (coarse, fine) in zip(self.upsample, pairwise(self.levels), strict=True):
            x = upsample(x * masks[coarse].unsqueeze(1))[..., : masks[fine].shape[1]]
            if str(fine) in self.skips:
                x = x + self.skips[str(fine)](encoded[fine])
        return self.head(x.mT).mT, x.mT
