"""SUM-FCN: a fully convolutional network that scores a video's frames, and its two losses.

Rochan, Ye and Wang (2018), "Video Summarization Using Fully Convolutional Sequence Networks",
https://arxiv.org/abs/1805.10538

Shapes: B videos, T steps, D features, C channels. Level l has a step for every 2**l of the input.
``valid [B, T]`` is False at the padding on the right, which changes no other step's result.

>>> network, features = SumFCN(1024), torch.randn(2, 320, 1024)
>>> logits, decoded = network(features)
>>> supervised = supervised_loss(logits, torch.rand(2, 320) < 0.15)
>>> mask = choose(logits, 16)
>>> unsupervised = sum(UnsupervisedLoss(1024, decoded.shape[-1])(features, decoded, mask))
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scatterzoo.layers import topk_mask

__all__ = ["FCNConfig", "SumFCN", "UnsupervisedLoss", "choose", "supervised_loss"]


@dataclass(frozen=True)
class FCNConfig:
    """The network's shape. The defaults are small enough to learn from a few dozen videos.

    The paper's has blocks of 2, 2, 3, 3 and 3 layers, a thousand channels or more, a skip from
    level 4, learned upsampling and batch normalisation: ``experiment=keyframes_paper``.

    Args:
        widths: Channels of each pooled block.
        depths: Kernel-3 layers in each block.
        pointwise: Channels of the two pointwise layers.
        skips: The levels that rejoin the decoder. Level 0 is the first block before its pool.
        decoder: Channels of the decoder.
        upsample: Linear interpolation, or learned transposed convolutions. Learned ones can tell
            odd steps from even, and a selector may settle for choosing odd ones alone.
        norm: Layer or batch normalisation.
        dropout: Rate after each block layer.
        pointwise_dropout: Rate after each pointwise layer.
    """

    widths: tuple[int, ...] = (32,)
    depths: tuple[int, ...] = (3,)
    pointwise: int = 32
    skips: tuple[int, ...] = (0,)
    decoder: int = 32
    upsample: Literal["learned", "linear"] = "linear"
    norm: Literal["layer", "batch"] = "layer"
    dropout: float = 0.0
    pointwise_dropout: float = 0.0

    def __post_init__(self) -> None:
        if not self.widths or len(self.widths) != len(self.depths):
            raise ValueError("widths and depths need one number each for every block")
        if min(*self.widths, *self.depths, self.pointwise, self.decoder) < 1:
            raise ValueError("widths, depths, pointwise and decoder must be 1 or more")
        if not all(0 <= level < len(self.widths) for level in self.skips):
            raise ValueError("skips must be 0 or more, and below the number of blocks")
        if self.upsample not in ("learned", "linear") or self.norm not in ("layer", "batch"):
            raise ValueError("upsample must be 'learned' or 'linear', and norm 'layer' or 'batch'")
        if not (0 <= self.dropout <= 1 and 0 <= self.pointwise_dropout <= 1):
            raise ValueError("dropout and pointwise_dropout must be from 0 to 1")


class Layer(nn.Module):
    """Convolution, normalisation, ReLU and dropout. Padding goes in as zeros and comes out so."""

    def __init__(self, inputs: int, outputs: int, kernel: int, norm: str, dropout: float) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, padding="same")
        self.norm = nn.BatchNorm1d(outputs) if norm == "batch" else nn.LayerNorm(outputs)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = self.conv(x).mT  # [B, T, C]
        if isinstance(self.norm, nn.LayerNorm):
            x = self.norm(x) * valid.unsqueeze(-1)
        else:
            x = masked_batch_norm(self.norm, x, valid) * valid.unsqueeze(-1)
        return self.dropout(x.relu()).mT


def masked_batch_norm(norm: nn.BatchNorm1d, x: Tensor, valid: Tensor) -> Tensor:
    """``norm`` of ``x [B, T, C]``, with the padding left out of the batch's statistics."""
    if not norm.training:
        return norm(x.mT).mT
    count = valid.sum()
    x, weights = x.to(norm.weight.dtype), valid.unsqueeze(-1).to(norm.weight.dtype) / count
    mean = (x * weights).sum((0, 1))
    variance = ((x - mean).square() * weights).sum((0, 1))
    with torch.no_grad():
        unbiased = variance * count / (count - 1).clamp(min=1)
        norm.get_buffer("running_mean").lerp_(mean, norm.momentum or 0)
        norm.get_buffer("running_var").lerp_(unbiased, norm.momentum or 0)
        norm.get_buffer("num_batches_tracked").add_(1)
    return (x - mean) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias


class Interpolate(nn.Module):
    """Linear upsampling that reads zeros beyond the ends, as it does in a batch's padding."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # As a convolution, since the gradient of F.interpolate has no deterministic CUDA form.
        stride, channels = self.stride, x.shape[1]
        kernel = triangle(stride, x).repeat(channels, 1, 1)
        return F.conv_transpose1d(x, kernel, None, stride, stride // 2, groups=channels)


def learned_upsampling(channels: int, stride: int) -> nn.ConvTranspose1d:
    """It starts as `Interpolate`, as in Long et al.'s FCN. From PyTorch's own start, SGD stalls."""
    layer = nn.ConvTranspose1d(channels, channels, 2 * stride, stride, stride // 2)
    start = torch.eye(channels).unsqueeze(-1) * triangle(stride, layer.weight)
    layer.load_state_dict({"weight": start, "bias": torch.zeros(channels)})
    return layer


def triangle(stride: int, like: Tensor) -> Tensor:
    """``[2 * stride]``: the kernel of linear interpolation."""
    taps = torch.arange(2 * stride, device=like.device, dtype=like.dtype)
    return 1 - ((taps + 0.5) / stride - 1).abs()


class SumFCN(nn.Module):
    """Pooled blocks of convolutions, two pointwise layers, and upsampling back to every step."""

    def __init__(self, feature_size: int = 1024, config: FCNConfig = FCNConfig()) -> None:
        super().__init__()
        widths, decoder = config.widths, config.decoder
        sizes = pairwise([feature_size, *widths])
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                Layer(after if i else before, after, 3, config.norm, config.dropout)
                for i in range(depth)
            )
            for (before, after), depth in zip(sizes, config.depths, strict=True)
        )
        self.pointwise = nn.ModuleList(
            Layer(before, config.pointwise, 1, config.norm, config.pointwise_dropout)
            for before in (widths[-1], config.pointwise)
        )
        self.bottom = nn.Conv1d(config.pointwise, decoder, 1)
        self.levels = sorted({len(widths), *config.skips, 0}, reverse=True)  # The decoder's stops.
        self.skips = nn.ModuleDict(
            {str(level): nn.Conv1d(widths[max(level - 1, 0)], decoder, 1) for level in config.skips}
        )
        strides = [2 ** (coarse - fine) for coarse, fine in pairwise(self.levels)]
        self.upsample = nn.ModuleList(
            learned_upsampling(decoder, s) if config.upsample == "learned" else Interpolate(s)
            for s in strides
        )
        self.head = nn.Sequential(
            nn.Linear(decoder, decoder), nn.GELU(), nn.Linear(decoder, 2, bias=False)
        )

    def forward(self, features: Tensor, valid: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """``[B, T, D]`` to logits ``[B, 2, T]`` (skip, keep) and decoder features ``[B, T, C]``."""
        # Slices and max_pool1d would tie an export to one length: hence indexing and a 2-d pool.
        valid = valid_steps(features, valid)
        steps = torch.arange(valid.shape[1], device=valid.device)
        masks = [valid[:, steps[:: 2**level]] for level in range(len(self.blocks) + 1)]
        x = features.where(valid.unsqueeze(-1), 0).mT  # [B, D, T]

        encoded: list[Tensor] = []  # [B, C, T / 2**l] at each level l
        for block, mask in zip(self.blocks, masks, strict=False):
            for layer in block:  # type: ignore[attr-defined]
                x = layer(x, mask)
            encoded = encoded or [x]
            # After a ReLU, the padding's zeros never win.
            x = F.max_pool2d(x.unsqueeze(2), (1, 2), ceil_mode=True).squeeze(2)
            encoded.append(x)

        for layer in self.pointwise:
            x = layer(x, masks[-1])
        x = self.bottom(x)

        for upsample, (coarse, fine) in zip(self.upsample, pairwise(self.levels), strict=True):
            x = upsample(x * masks[coarse].unsqueeze(1))
            x = x.index_select(2, steps[: masks[fine].shape[1]])  # Pools round odd lengths up.
            if str(fine) in self.skips:
                x = x + self.skips[str(fine)](encoded[fine])
        return self.head(x.mT).mT, x.mT


def supervised_loss(logits: Tensor, keyframes: Tensor, valid: Tensor | None = None) -> Tensor:
    """Cross-entropy against 0/1 ``keyframes [B, T]``. Each class counts equally, however rare."""
    keep = keyframes.float()
    classes = torch.stack([1 - keep, keep], 1) * valid_steps(keep, valid).unsqueeze(1)  # [B, 2, T]
    counts = classes.sum((0, 2))
    totals = -(classes * logits.log_softmax(1)).sum((0, 2))
    return (totals / counts.clamp(min=1)).mean()


def choose(logits: Tensor, k: int | Tensor, valid: Tensor | None = None) -> Tensor:
    """The ``k`` best steps as zeros and ones ``[B, T]``, with a gradient for every score.

    The paper does not say how gradient crosses its choice. ``topk_mask`` offers several ways.
    """
    return topk_mask(standardized(log_odds(logits), valid), k, valid=valid)


class UnsupervisedLoss(nn.Module):
    """Section 3.3: the chosen frames must rebuild their features, and differ from each other."""

    def __init__(self, feature_size: int, decoder: int) -> None:
        super().__init__()
        self.expand = nn.Linear(decoder, feature_size)
        self.rebuild = nn.Linear(feature_size, feature_size)

    def forward(self, features: Tensor, decoded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction and diversity losses of the steps in ``mask [B, T]``."""
        unit = F.normalize(features, dim=-1)
        rebuilt = self.rebuild(self.expand(decoded) + unit).float()  # [B, T, D]
        return reconstruction(rebuilt, unit, mask), diversity(rebuilt, mask)


def reconstruction(rebuilt: Tensor, features: Tensor, mask: Tensor) -> Tensor:
    """The mean squared distance between the chosen frames' features and their reconstructions."""
    errors = (rebuilt - features).square().sum(-1)
    return ((mask * errors).sum(1) / mask.sum(1)).mean()


def diversity(rebuilt: Tensor, mask: Tensor) -> Tensor:
    """The mean cosine between different chosen frames, from ``|sum u|^2 = sum_ij u_i.u_j``."""
    unit, count = F.normalize(rebuilt, dim=-1), mask.sum(1)
    total = (mask.unsqueeze(1) @ unit).square().sum((1, 2))
    selves = (mask.square() * unit.square().sum(-1)).sum(1)
    return ((total - selves) / (count * (count - 1)).clamp(min=1)).mean()


def log_odds(logits: Tensor) -> Tensor:
    """The scores ``[B, T]`` behind logits ``[B, 2, T]``."""
    return logits[:, 1].float() - logits[:, 0].float()


def standardized(values: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each row of ``[B, T]`` at mean 0 and deviation 1.

    Scores go through this before a hard choice. The choice ignores their scale, so nothing else
    would stop them from growing until the temperature meant nothing.
    """
    valid = valid_steps(values, valid)
    centred = values - row_mean(values, valid)
    return centred * (row_mean(centred.square(), valid) + 1e-8).rsqrt()


def row_mean(values: Tensor, valid: Tensor) -> Tensor:
    """``[B, T]`` to ``[B, 1]``, without the padding."""
    return (values * valid).sum(1, keepdim=True) / valid.sum(1, keepdim=True)


def valid_steps(values: Tensor, valid: Tensor | None) -> Tensor:
    """``valid``, or True at every step of ``values [B, T, ...]`` if there is none."""
    return values.new_ones(values.shape[:2], dtype=torch.bool) if valid is None else valid
