"""SUM-FCN in front of a classifier, which teaches it what matters through the hard choice."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from scatterzoo.core.settings import Positive
from scatterzoo.layers import select_topk
from scatterzoo.models.keyframes.choice import Choice
from scatterzoo.models.keyframes.model import FCNConfig, SumFCN, log_odds, standardized

CHOSEN = 8


@dataclass(frozen=True)
class PlantedConfig(FCNConfig):
    """A smaller network, which is enough for the planted frames."""

    widths: tuple[int, ...] = (16,)
    depths: tuple[int, ...] = (1,)
    pointwise: int = 16
    decoder: int = 16
    upsample: Literal["learned", "linear"] = "learned"


@dataclass(frozen=True)
class PlantedChoice(Choice):
    """A choice that starts warmer, and cools."""

    temperature: Positive = 1.0
    final_temperature: Positive = 0.5


class PlantedNetwork(nn.Module):
    """SUM-FCN picks ``k`` frames, and a linear classifier sees their mean and nothing else.

    Args:
        feature_size: Features a frame.
        classes: The number of labels.
        network: SUM-FCN's shape.
        k: Frames to choose.
        choice: How the gradient crosses the choice.
        detach: Cut the gradient at the choice, as plain indexing does.
    """

    def __init__(
        self,
        feature_size: int,
        classes: int,
        *,
        network: PlantedConfig = PlantedConfig(),
        k: int = CHOSEN,
        choice: PlantedChoice = PlantedChoice(),
        detach: bool = False,
    ) -> None:
        super().__init__()
        self.feature_size, self.k, self.choice, self.detach = feature_size, k, choice, detach
        self.fcn = SumFCN(feature_size, network)
        self.classifier = nn.Linear(feature_size, classes)
        # A scorer that follows a random classifier learns to shun some classes for good, so the
        # classifier starts with no opinion.
        for parameter in self.classifier.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, progress: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
        """``[B, T, D]`` to class logits, the chosen steps ``[B, k]`` and the scores ``[B, T]``.

        ``progress``, the share of training that is done, sets the choice's temperature.
        """
        features = features * self.feature_size**0.5  # Entries of unit variance.
        scores = standardized(log_odds(self.fcn(features)[0]))
        if self.detach:
            scores = scores.detach()  # What indexing with `scores.topk(k).indices` does.
        options = self.choice.options(progress, self.training)
        frames, steps = select_topk(features, scores, self.k, **options)
        return self.classifier(frames.mean(1)), steps, scores
