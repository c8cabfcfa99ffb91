"""The LightningModules: one scores real videos, the other learns from a sequence's label alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from scatterzoo.core.data import Data
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, NonNegative, UserPath, check
from scatterzoo.core.streams import as_path
from scatterzoo.core.task import History, Result, Task, mean_of
from scatterzoo.data.videos.data import VideoBatch, VideoData, pad
from scatterzoo.data.videos.decode import on_disk
from scatterzoo.data.videos.planted import PlantedBatch, read_sequences
from scatterzoo.data.videos.video import MAX_LENGTH, FeatureRecord, Video
from scatterzoo.layers import topk_mask
from scatterzoo.models.keyframes import figures, labels, metrics, predict
from scatterzoo.models.keyframes.baselines import LinearBaselines
from scatterzoo.models.keyframes.choice import Choice
from scatterzoo.models.keyframes.losses import Losses, mean_coverage, regression
from scatterzoo.models.keyframes.model import FCNConfig, UnsupervisedLoss, log_odds, supervised_loss
from scatterzoo.models.keyframes.planted import CHOSEN, PlantedChoice, PlantedConfig, PlantedNetwork
from scatterzoo.models.keyframes.predict import Summarizer
from scatterzoo.models.keyframes.protocol import Evaluator
from scatterzoo.models.keyframes.resampling import resampled
from scatterzoo.models.keyframes.selector import SUPPRESS, Inputs, Selector
from scatterzoo.models.keyframes.summary import Request, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["KeyframeTask", "PlantedTask"]

Part = Annotated[float, Field(gt=0, le=1)]
_CLASSIFIER_RATE = 5.0  # A scorer that follows a lagging classifier shuns some classes for good.


class KeyframeTask(Task):
    """Scores a video's steps. With its defaults it learns without labels.

    Args:
        features: Which features it reads. This comes from the data.
        inputs: What the network reads at each step.
        network: The network's shape.
        resample: Stretch every video to this many steps. None keeps its own length.
        suppress: The weight of a discount on steps that look like one with a higher score.
        losses: The weight of each loss.
        share: The share of the steps that are chosen as keyframes.
        choice: How the gradient crosses the hard choice.
        f_score: Over people: the mean as on TVSum, or the best as on SumMe.
        max_length: Steps that ``predict`` accepts.
    """

    kind = "keyframes"
    architecture = ("inputs", "network", "resample", "suppress")

    def __init__(
        self,
        *,
        features: FeatureRecord,
        inputs: Inputs = Inputs(),
        network: FCNConfig = FCNConfig(),
        resample: Count | None = None,
        suppress: NonNegative = SUPPRESS,
        losses: Losses = Losses(),
        share: Part = 0.05,
        choice: Choice = Choice(),
        f_score: Literal["mean", "max"] = "mean",
        max_length: Count = MAX_LENGTH,
    ) -> None:
        super().__init__()
        self.features, self.weights, self.max_length = features, losses, max_length
        self.share, self.choice, self.f_score = share, choice, f_score
        self.supervised = bool(losses.cross_entropy or losses.regression)
        self.network = Selector(
            features.size, inputs=inputs, network=network, resample=resample, suppress=suppress
        )
        if losses.reconstruction or losses.diversity:
            self.reconstructor = UnsupervisedLoss(features.size, network.decoder)
        if self.supervised:
            self.baseline_models["linear"] = LinearBaselines(features.size)

    @property
    def selector(self) -> Selector:
        """Another name for ``network``."""
        return self.network

    def forward(self, features: Tensor, valid: Tensor | None = None) -> Tensor:
        """Scores ``[B, T]`` for ``features [B, T, D]``; ``valid`` is False at trailing padding."""
        return self.network(features, valid)

    def count(self, length: int) -> int:
        """The number of keyframes for a video of ``length`` steps."""
        return max(round(self.share * length), 1)

    def prepare(self, data: Data) -> None:
        linear = self.baseline_models.get("linear")
        if isinstance(linear, LinearBaselines) and isinstance(data, VideoData):
            videos = data.videos("train")
            linear.fit(videos, [labels.importance(video) for video in videos])

    def load_pretrained(self, source: Task) -> list[str]:
        if isinstance(source, KeyframeTask):
            source.features.require(self.features, "the new data")
        return super().load_pretrained(source)

    def loss(self, batch: VideoBatch) -> dict[str, Tensor]:
        network, weights, terms = self.network, self.weights, {}
        features, valid = resampled(batch.features, batch.valid, network.resample)
        logits, decoded = network.logits(features, valid)

        def target(of: Callable[[Video], np.ndarray]) -> Tensor:
            values, _ = pad([torch.from_numpy(of(video)) for video in batch.videos])
            return resampled(values.to(self.device), batch.valid, network.resample)[0]

        if weights.cross_entropy:
            terms["cross_entropy"] = supervised_loss(logits, target(labels.keyframes), valid)
        if weights.regression:
            terms["regression"] = regression(log_odds(logits), target(labels.importance), valid)
        if weights.reconstruction or weights.diversity or weights.coverage:
            counts = torch.tensor([*map(self.count, valid.sum(1).tolist())], device=self.device)
            options = self.choice.options(_progress(self, self.choice), self.training)
            scores = network.scores(logits, features, valid)
            mask = topk_mask(scores, counts, valid=valid, **options)
        if weights.reconstruction or weights.diversity:
            paper = self.reconstructor(features, decoded, mask)
            terms["reconstruction"], terms["diversity"] = paper
        if weights.coverage:
            terms["coverage"] = mean_coverage(features, mask, valid)
        total = torch.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
        return {"loss": total, **terms}

    def evaluation_step(self, batch: VideoBatch, *, final: bool) -> list[Result]:
        results, linear = [], self.baseline_models.get("linear")
        for row, features, video in zip(
            self(batch.features, batch.valid), batch.features, batch.videos, strict=True
        ):
            scores, features = row[: len(video)], features[: len(video)]
            chosen = self._chosen(scores)
            result = {"video": video.name, **metrics.coverage(video, features, chosen, final)}
            evaluator = Evaluator(video, best_match=self.f_score == "max")
            if evaluator.scores is not None and final:
                rivals = linear(video.features) if linear else {}
                result |= metrics.agreement(evaluator, scores.cpu().numpy(), rivals)
            elif evaluator.scores is not None and self.supervised:
                result |= evaluator.rank_correlations(scores.cpu().numpy())
            results.append({**result, "keyframes": video.picks[chosen.cpu().numpy()].tolist()})
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return metrics.means(results)

    def predict(
        self, inputs: Any, *, count: Count | None = None, share: Part | None = None
    ) -> Summary | list[Summary]:
        """Summarise one video, or each of a list.

        A video is a path, features ``[T, D]``, or uint8 RGB frames ``[T, H, W, 3]`` taken at the
        model's rate. Ask for a ``count`` of keyframes or a ``share`` of the running time.
        """
        summarizer = self._summarizer(**check(self.predict, {"count": count, "share": share}))
        if predict.is_batch(inputs):
            return [summarizer.of_input(video) for video in inputs]
        return summarizer.of_input(inputs)

    def predict_file(
        self,
        input: str,
        output: str | None,
        *,
        count: Count | None = None,
        share: Part | None = None,
        sheet: bool | UserPath = True,
        video: UserPath | None = None,
    ) -> None:
        """Summarise a video, a folder of them or an HDF5 file, as JSON and contact sheets.

        Args:
            count: The number of keyframes. By default, the model's share of the steps.
            share: Instead of a count, choose shots that fill this share of the running time.
            sheet: Where the contact sheet goes, or false for none. By default, beside the output.
            video: Where to write the summary video.
        """
        summarizer = self._summarizer(count, share)
        with on_disk(input) as source:
            predict.write_summaries(summarizer, source, as_path(output), sheet, video)

    def snapshot(self, batch: VideoBatch) -> Tensor:
        return self(batch.features[:1], batch.valid[:1])[0, : len(batch.videos[0])].cpu()

    def figures(self, batch: VideoBatch, history: History) -> dict[str, Figure]:
        videos = batch.videos[:4]
        rows = self(batch.features[:4], batch.valid[:4]).cpu()
        scores = [row[: len(video)] for row, video in zip(rows, videos, strict=True)]
        chosen = [self._chosen(row) for row in scores]
        return {
            "Scores and keyframes": figures.timelines(videos, scores, chosen),
            "Keyframes among look-alike steps": figures.similarities(videos, chosen),
            **figures.progress(history),
        }

    def _chosen(self, scores: Tensor) -> Tensor:
        return topk_mask(scores, self.count(len(scores))).nonzero().squeeze(1)

    def _summarizer(self, count: int | None, share: float | None) -> Summarizer:
        def score(features: Tensor) -> np.ndarray:
            with self.evaluating():
                return self(features.to(self.device, torch.float32)[None])[0].cpu().numpy()

        request = Request(count, share, default_count=self.count, smooth_scores=self.supervised)
        return Summarizer(score, request, self.features, self.max_length, self.device)


class PlantedTask(Task):
    """The selector picks ``k`` frames, and a linear classifier sees their mean and nothing else.

    Args:
        feature_size: Features a frame. This and ``classes`` come from the data.
        classes: The number of labels.
        network: The selector's shape.
        k: Frames to choose.
        choice: How the gradient crosses the hard choice.
        detach: Cut the gradient at the choice, as plain indexing does.
    """

    kind = "keyframes_planted"
    architecture = ("network",)

    def __init__(
        self,
        *,
        feature_size: Count,
        classes: Count,
        network: PlantedConfig = PlantedConfig(),
        k: Count = CHOSEN,
        choice: PlantedChoice = PlantedChoice(),
        detach: bool = False,
    ) -> None:
        super().__init__()
        self.network = PlantedNetwork(
            feature_size, classes, network=network, k=k, choice=choice, detach=detach
        )

    @property
    def classifier(self) -> torch.nn.Linear:
        """Another name for ``network.classifier``."""
        return self.network.classifier

    def lr_multiplier(self, name: str) -> float:
        return _CLASSIFIER_RATE if name.startswith("network.classifier.") else 1.0

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``[B, T, D]`` to class logits, the chosen steps ``[B, k]`` and the scores ``[B, T]``."""
        if (length := features.shape[1]) < self.network.k:
            raise UserError(f"model.k is {self.network.k}, but there are only {length} frames.")
        return self.network(features, _progress(self, self.network.choice))

    def loss(self, batch: PlantedBatch) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self(batch.features)[0], batch.labels)}

    def evaluation_step(self, batch: PlantedBatch, *, final: bool) -> list[Result]:
        logits, steps, _ = self(batch.features)
        return metrics.planted(batch, logits, steps)

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return mean_of(results, "recall", "accuracy", "loss", "baseline/random/recall")

    def predict(self, inputs: Any) -> list[dict[str, Any]]:
        """The label and chosen steps of each sequence in ``[B, T, D]``, or of one ``[T, D]``."""
        features = predict.as_sequences(inputs, self.network.feature_size).to(self.device)
        with self.evaluating():
            parts = [self(part) for part in features.split(256)]
        return [
            {"label": label, "keyframes": chosen}
            for logits, steps, _ in parts
            for label, chosen in zip(logits.argmax(1).tolist(), steps.tolist(), strict=True)
        ]

    def predict_file(self, input: str, output: str | None) -> None:
        """Predict for a NumPy ``.npy`` file of sequences, as JSON."""
        predict.emit_json(self.predict(read_sequences(input)), output)

    def snapshot(self, batch: PlantedBatch) -> Tensor:
        return self(batch.features[:1])[2][0].cpu()

    def figures(self, batch: PlantedBatch, history: History) -> dict[str, Figure]:
        _, steps, scores = self(batch.features[:3])
        lines = figures.planted(batch, scores.cpu(), steps.cpu())
        return {"Chosen and planted frames": lines, **figures.progress(history)}


def _progress(task: Task, choice: Choice) -> float:
    """How far training has come. A task without a schedule need not be told."""
    return task.progress if choice.anneals else 1.0
