"""Learning which frames matter from a label alone, through the hard choice."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count
from scatterzoo.core.task import History, Result, Task, mean_of
from scatterzoo.data.videos.planted import PlantedBatch
from scatterzoo.data.videos.video import Video
from scatterzoo.layers import gather_nd, select_topk
from scatterzoo.models.keyframes import figures
from scatterzoo.models.keyframes.losses import standardized
from scatterzoo.models.keyframes.predict import emit_json
from scatterzoo.models.keyframes.selector import Choice, Network, log_odds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLASSIFIER_RATE = 5.0


class PlantedTask(Task):
    """The selector picks ``k`` frames, and a linear classifier sees their mean and nothing else."""

    kind = "keyframes_planted"
    architecture = ("network",)

    def __init__(
        self,
        *,
        feature_size: Count,
        classes: Count,
        network: Network,
        k: Count,
        choice: Choice,
        detach: bool,
    ) -> None:
        super().__init__()
        self.feature_size, self.k, self.choice, self.detach = feature_size, k, choice, detach
        self.network = network.build(feature_size)
        self.classifier = nn.Linear(feature_size, classes)
        # A scorer that follows a random or lagging classifier learns to shun some classes for good,
        # so the classifier starts with no opinion and learns faster.
        for parameter in self.classifier.parameters():
            nn.init.zeros_(parameter)

    def rate_scale(self, name: str) -> float:
        return _CLASSIFIER_RATE if name.startswith("classifier.") else 1.0

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``[B, T, D]`` to class logits, the chosen steps ``[B, k]`` and the scores ``[B, T]``."""
        if features.shape[1] < self.k:
            raise UserError(f"model.k is {self.k}, but there are only {features.shape[1]} frames.")
        features = features * self.feature_size**0.5  # Entries of unit variance.
        valid = features.new_ones(features.shape[:2], dtype=torch.bool)
        scores = standardized(log_odds(self.network(features, valid)[0]), valid)
        if self.detach:
            scores = scores.detach()  # What indexing with `scores.topk(k).indices` does.
        options = self.choice.options(self.progress, self.training)
        frames, steps = select_topk(features, scores, self.k, **options)
        return self.classifier(frames.mean(1)), steps, scores

    def loss(self, batch: PlantedBatch) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self(batch.features)[0], batch.labels)}

    def assess(self, batch: PlantedBatch, *, final: bool) -> list[Result]:
        logits, steps, _ = self(batch.features)
        found = gather_nd(batch.planted.float(), steps.unsqueeze(-1), batch_dims=1).sum(1)
        columns = {
            "recall": found / batch.planted.sum(1),
            "accuracy": (logits.argmax(1) == batch.labels).float(),
            "loss": F.cross_entropy(logits, batch.labels, reduction="none"),
            "baseline/random/recall": torch.full_like(found, self.k / batch.planted.shape[1]),
            "keyframes": steps,
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return mean_of(results, "recall", "accuracy", "loss", "baseline/random/recall")

    def predict(self, inputs: Any) -> list[dict[str, Any]]:
        """The label and chosen steps of each sequence in ``[B, T, D]``, or of one ``[T, D]``."""
        features = torch.as_tensor(inputs, dtype=torch.float32, device=self.device)
        if features.ndim not in (2, 3) or features.shape[-1] != self.feature_size:
            raise UserError(
                f"The input must have shape [sequences, frames, {self.feature_size}], "
                f"not {list(features.shape)}."
            )
        if not features.isfinite().all():
            raise UserError("The input must hold finite numbers only.")
        with self.evaluating():
            parts = [self(part) for part in features.reshape(-1, *features.shape[-2:]).split(256)]
        return [
            {"label": label, "keyframes": chosen}
            for logits, steps, _ in parts
            for label, chosen in zip(logits.argmax(1).tolist(), steps.tolist(), strict=True)
        ]

    def predict_file(self, input: str, output: str | None) -> None:
        """Predict for a NumPy ``.npy`` file of sequences, as JSON."""
        source = io.BytesIO(sys.stdin.buffer.read()) if input == "-" else Path(input).expanduser()
        try:
            features = np.asarray(np.load(source), dtype=np.float32)
        except (ValueError, EOFError):
            raise UserError(
                f"{input} is not a .npy file of numbers. This model reads generated sequences; "
                "for a video, use weights=keyframes."
            ) from None
        emit_json(self.predict(features), None if output in (None, "-") else Path(str(output)))

    def snapshot(self, batch: PlantedBatch) -> Tensor:
        return self(batch.features[:1])[2][0].cpu()

    def figures(self, batch: PlantedBatch, history: History) -> dict[str, Figure]:
        _, steps, scores = self(batch.features[:3])
        videos = [
            Video(f"sequence {i}", features, np.arange(len(mask)), len(mask), importance=mask)
            for i, (features, mask) in enumerate(
                zip(batch.features[:3], batch.planted[:3].cpu().numpy(), strict=True)
            )
        ]
        lines = figures.timelines(videos, list(scores.cpu()), list(steps.cpu()), "planted")
        drawn = {"Chosen and planted frames": lines}
        if history:
            drawn["Scores during training"] = figures.progress(history)
        return drawn
