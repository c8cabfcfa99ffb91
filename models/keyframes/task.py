"""Training, judging and using the keyframe selector."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from scatterzoo.core.data import Data
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, NonNegative, UserPath, check
from scatterzoo.core.task import History, Result, Task, mean_of
from scatterzoo.data.videos.data import VideoBatch, VideoData, pad
from scatterzoo.data.videos.tvsum import WHERE_SCORES
from scatterzoo.data.videos.video import FeatureRecord, Video
from scatterzoo.layers import gather_nd, interpolate_index, topk_mask
from scatterzoo.models.keyframes import baselines, cues, figures, losses, metrics
from scatterzoo.models.keyframes.predict import Summarizer, write_summaries
from scatterzoo.models.keyframes.protocol import Judges
from scatterzoo.models.keyframes.selector import (
    Choice,
    Inputs,
    Network,
    Reconstructor,
    Selector,
    log_odds,
)
from scatterzoo.models.keyframes.summary import Request, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Part = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Losses:
    """The weight of each loss. The first two need human labels."""

    cross_entropy: NonNegative
    regression: NonNegative
    reconstruction: NonNegative
    diversity: NonNegative
    coverage: NonNegative

    def __post_init__(self) -> None:
        if not any(astuple(self)):
            raise UserError("give at least one loss a weight above 0")


class KeyframeTask(Task):
    """Scores a video's steps. ``configs/model/keyframes.yaml`` explains the settings."""

    kind = "keyframes"
    architecture = ("inputs", "network", "resample", "suppress")

    def __init__(
        self,
        *,
        features: FeatureRecord,
        inputs: Inputs,
        network: Network,
        resample: Count | None,
        suppress: NonNegative,
        losses: Losses,
        share: Part,
        choice: Choice,
        f_score: Literal["mean", "max"],
        max_length: Count,
    ) -> None:
        super().__init__()
        self.features, self.resample, self.weights = features, resample, losses
        self.share, self.choice, self.f_score, self.max_length = share, choice, f_score, max_length
        self.suppress = suppress
        self.supervised = bool(losses.cross_entropy or losses.regression)
        self.selector = Selector(features.size, inputs, network)
        if losses.reconstruction or losses.diversity:
            self.reconstructor = Reconstructor(network.decoder, features.size)
        if self.supervised:
            self.linear_baselines = baselines.LinearBaselines(features.size)

    def forward(self, features: Tensor, valid: Tensor | None = None) -> Tensor:
        """Scores ``[B, T]`` for ``features [B, T, D]``; ``valid`` is False at trailing padding."""
        if valid is None:
            valid = features.new_ones(features.shape[:2], dtype=torch.bool)
        seen = self._resampled(features, valid)
        scores = self._scores(self.selector(*seen)[0], *seen)
        if self.resample:
            steps = torch.arange(valid.shape[1], device=valid.device) + 0.5
            places = steps * self.resample / valid.sum(1, keepdim=True) - 0.5
            rows = zip(scores, places, strict=True)
            scores = torch.stack([interpolate_index(row, 0, at) for row, at in rows])
        return scores

    def count(self, length: int) -> int:
        """The number of keyframes for a video of ``length`` steps."""
        return max(round(self.share * length), 1)

    def prepare(self, data: Data) -> None:
        if self.supervised and isinstance(data, VideoData):
            videos = data.videos("train")
            self.linear_baselines.fit(videos, [_importance(video) for video in videos])

    def inherit(self, source: Task) -> list[str]:
        if isinstance(source, KeyframeTask):
            source.features.require(self.features, "the new data")
        return super().inherit(source)

    def loss(self, batch: VideoBatch) -> dict[str, Tensor]:
        features, valid = self._resampled(batch.features, batch.valid)
        logits, decoded = self.selector(features, valid)
        weights, terms = self.weights, {}

        def target(of: Callable[[Video], np.ndarray]) -> Tensor:
            values, _ = pad([torch.from_numpy(of(video)) for video in batch.videos])
            return self._resampled(values.to(self.device), batch.valid)[0]

        if weights.cross_entropy:
            terms["cross_entropy"] = losses.class_weighted(logits, target(_keyframes), valid)
        if weights.regression:
            terms["regression"] = losses.regression(log_odds(logits), target(_importance), valid)
        if weights.reconstruction or weights.diversity or weights.coverage:
            lengths = valid.sum(1).tolist()
            counts = torch.tensor([self.count(length) for length in lengths], device=self.device)
            options = self.choice.options(self.progress, self.training)
            mask = topk_mask(self._scores(logits, features, valid), counts, valid=valid, **options)
        if weights.reconstruction or weights.diversity:
            unit = F.normalize(features, dim=-1)
            rebuilt = self.reconstructor(decoded, unit).float()
            terms["reconstruction"] = losses.reconstruction(rebuilt, unit, mask)
            terms["diversity"] = losses.diversity(rebuilt, mask)
        if weights.coverage:
            with torch.autocast(self.device.type, enabled=False):
                each = [
                    losses.coverage(features[i, :n], mask[i, :n]) for i, n in enumerate(lengths)
                ]
            terms["coverage"] = torch.stack(each).mean()
        total = torch.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
        return {"loss": total, **terms}

    def assess(self, batch: VideoBatch, *, final: bool) -> list[Result]:
        results = []
        for row, features, video in zip(
            self(batch.features, batch.valid), batch.features, batch.videos, strict=True
        ):
            scores, features = row[: len(video)], features[: len(video)]
            chosen = topk_mask(scores, self.count(len(video))).nonzero().squeeze(1)
            result = {"video": video.name, **metrics.coverage(video, features, chosen, final)}
            judges = Judges(video, best_match=self.f_score == "max")
            if judges.scores is not None and final:
                linear = self.linear_baselines(features) if self.supervised else {}
                result |= metrics.agreement(judges, scores.cpu().numpy(), linear)
            elif judges.scores is not None and self.supervised:
                result |= judges.rank_correlations(scores.cpu().numpy())
            results.append({**result, "keyframes": video.picks[chosen.cpu().numpy()].tolist()})
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        keys = {key: None for r in results for key, value in r.items() if isinstance(value, float)}
        means = mean_of(results, *keys)
        even = means["baseline/uniform/coverage"]
        return {**means, "coverage_gain": 1 - means["coverage"] / even if even > 1e-6 else 0.0}

    def predict(
        self, inputs: Any, *, count: Count | None = None, share: Part | None = None
    ) -> Summary | list[Summary]:
        """Summarise one video, or each of a list.

        A video is a path, features ``[T, D]``, or uint8 RGB frames ``[T, H, W, 3]`` taken at the
        model's rate. Ask for a ``count`` of keyframes or a ``share`` of the running time.
        """
        summarizer = self._summarizer(**check(self.predict, {"count": count, "share": share}))
        if _is_batch(inputs):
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
        target = None if output in (None, "-") else Path(str(output)).expanduser()
        write_summaries(self._summarizer(count, share), input, target, sheet, video)

    def snapshot(self, batch: VideoBatch) -> Tensor:
        return self(batch.features[:1], batch.valid[:1])[0, : len(batch.videos[0])].cpu()

    def figures(self, batch: VideoBatch, history: History) -> dict[str, Figure]:
        videos = batch.videos[:4]
        rows = self(batch.features[:4], batch.valid[:4]).cpu()
        scores = [row[: len(video)] for row, video in zip(rows, videos, strict=True)]
        chosen = [topk_mask(row, self.count(len(row))).nonzero().squeeze(1) for row in scores]
        drawn = {
            "Scores and keyframes": figures.timelines(videos, scores, chosen),
            "Keyframes among look-alike steps": figures.similarities(videos, chosen),
        }
        if history:
            drawn["Scores during training"] = figures.progress(history)
        return drawn

    def _summarizer(self, count: int | None, share: float | None) -> Summarizer:
        def score(features: Tensor) -> np.ndarray:
            with self.evaluating():
                return self(features.to(self.device, torch.float32)[None])[0].cpu().numpy()

        request = Request(count, share, default_count=self.count, smooth_scores=self.supervised)
        return Summarizer(score, request, self.features, self.max_length, self.device)

    def _scores(self, logits: Tensor, features: Tensor, valid: Tensor) -> Tensor:
        """What the choice ranks: standardised log-odds, less for look-alikes of better steps."""
        scores = losses.standardized(log_odds(logits), valid)
        if not self.suppress:
            return scores
        with torch.autocast(self.device.type, enabled=False):
            terms = [
                F.pad(cues.distinctness(video[:n].float(), row[:n]), (0, len(row) - n))
                for video, row, n in zip(features, scores, valid.sum(1).tolist(), strict=True)
            ]
        return scores + self.suppress * torch.stack(terms)

    def _resampled(self, values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Each video's ``values [B, T, ...]`` at ``resample`` even steps, if that is set."""
        if not self.resample:
            return values, valid
        steps = torch.stack(
            [baselines.evenly_spaced(n, self.resample) for n in valid.sum(1).tolist()]
        )
        values = gather_nd(values, steps.to(values.device).unsqueeze(-1), batch_dims=1)
        return values, valid.new_ones(steps.shape)


def _importance(video: Video) -> np.ndarray:
    target = video.keyframes if video.importance is None else video.importance
    if target is None:
        raise UserError(
            f"Supervised training needs human labels, and {video.name} has none. {WHERE_SCORES}: "
            "give that file as data.scores=FILE. An HDF5 file needs `gtscore`, `gtsummary` or "
            "`user_summary`. Without labels, use experiment=keyframes_unsupervised."
        )
    return target


def _keyframes(video: Video) -> np.ndarray:
    """The published 0/1 labels, or else the steps in the summary that human importance gives."""
    if video.keyframes is not None:
        return video.keyframes
    return video.per_step(Judges(video).summary(_importance(video)))


def _is_batch(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return not inputs or isinstance(inputs[0], str | os.PathLike) or np.ndim(inputs[0]) > 1
    return getattr(inputs, "ndim", 0) in (3, 5)
