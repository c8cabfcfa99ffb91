"""From frame features to a score for each step, and from scores to a choice."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural, Positive, Share
from scatterzoo.data.videos.data import pad
from scatterzoo.layers import temperature_at
from scatterzoo.models.keyframes import cues
from scatterzoo.models.keyframes.network import FullyConvolutional


@dataclass(frozen=True)
class Inputs:
    """What the network reads at each step."""

    raw: bool
    content: Natural
    content_dropout: Share
    similarity: bool
    position: bool

    def __post_init__(self) -> None:
        if not (self.raw or self.content or self.similarity or self.position):
            raise UserError("turn on at least one of raw, content, similarity and position")


@dataclass(frozen=True)
class Network:
    """The arguments of ``FullyConvolutional``."""

    widths: list[Count]
    depths: list[Count]
    pointwise: Count
    skips: list[Natural]
    decoder: Count
    upsample: Literal["learned", "linear"]
    norm: Literal["layer", "batch"]
    dropout: Share
    pointwise_dropout: Share

    def __post_init__(self) -> None:
        if not self.widths or len(self.widths) != len(self.depths):
            raise UserError("widths and depths need one number each for every block")
        if any(level >= len(self.widths) for level in self.skips):
            raise UserError("skips must be below the number of blocks")

    def build(self, inputs: int) -> FullyConvolutional:
        return FullyConvolutional(inputs, **asdict(self))


@dataclass(frozen=True)
class Choice:
    """How the gradient crosses the hard choice."""

    method: Literal["sigmoid", "straight_through", "gumbel", "perturbed"]
    temperature: Positive
    final_temperature: Positive

    def options(self, progress: float, training: bool) -> dict[str, Any]:
        """Arguments for ``topk_mask`` and ``select_topk``. The temperature falls geometrically."""
        temperature = temperature_at(
            round(1000 * progress), start=self.temperature, end=self.final_temperature, steps=1000
        )
        return {"method": self.method, "temperature": temperature, "training": training}


class Selector(nn.Module):
    """The network behind its inputs: ``features [B, T, D]`` to logits and decoder features."""

    def __init__(self, feature_size: int, inputs: Inputs, network: Network) -> None:
        super().__init__()
        self.inputs = inputs
        if inputs.content:
            self.dropout = nn.Dropout1d(inputs.content_dropout)
            self.project = nn.Linear(feature_size, inputs.content, bias=False)
            self.project.weight.data *= 0.1  # Content overfits first, so it starts out quiet.
        self.network = network.build(
            inputs.raw * feature_size
            + inputs.content
            + inputs.similarity * cues.SIMILARITY_CUES
            + inputs.position * cues.POSITION_CUES
        )

    def forward(self, features: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        def of_each_video(cue: Callable[[Tensor], Tensor]) -> Tensor:
            with torch.autocast(features.device.type, enabled=False):
                videos = zip(features.float(), valid.sum(1).tolist(), strict=True)
                values, _ = pad([cue(video[:length]) for video, length in videos])
            return F.pad(values, (0, 0, 0, valid.shape[1] - values.shape[1])).to(features.dtype)

        parts = [features] if self.inputs.raw else []
        if self.inputs.content:
            parts.append(self.project(self.dropout(of_each_video(cues.content).mT).mT))
        if self.inputs.similarity:
            parts.append(of_each_video(cues.similarity_cues))
        if self.inputs.position:
            parts.append(of_each_video(cues.position_cues))
        return self.network(torch.cat(parts, -1), valid)


class Reconstructor(nn.Module):
    """Section 3.3 of the paper: decoder features, merged with the input, rebuild the input."""

    def __init__(self, decoder: int, feature_size: int) -> None:
        super().__init__()
        self.expand = nn.Linear(decoder, feature_size)
        self.rebuild = nn.Linear(feature_size, feature_size)

    def forward(self, decoded: Tensor, features: Tensor) -> Tensor:
        return self.rebuild(self.expand(decoded) + features)


def log_odds(logits: Tensor) -> Tensor:
    """The scores ``[B, T]`` behind logits ``[B, 2, T]``."""
    return logits[:, 1].float() - logits[:, 0].float()
