"""Batches of videos, split by video into training, validation and test sets."""

import dataclasses
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, TypeAdapter
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.settings import Count, Natural, PathOrName, Positive, Share, UserPath
from scatterzoo.core.splits import hold_out, share_of, shuffled
from scatterzoo.data.videos import tvsum
from scatterzoo.data.videos.backbones import Backbone
from scatterzoo.data.videos.examples import VideosInMemory
from scatterzoo.data.videos.sources import Source, open_source, open_tvsum
from scatterzoo.data.videos.video import MAX_LENGTH, Extraction, FeatureRecord, Video

_FOLDS = 5


class VideoBatch(NamedTuple):
    features: Tensor  # [B, T, D], zero at padding
    valid: Tensor  # [B, T], False at padding
    videos: Sequence[Video]


def pad(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Sequences ``[T_i, ...]`` as one float tensor ``[B, T, ...]``, and where it is not padding."""
    padded = pad_sequence([sequence.float() for sequence in sequences], batch_first=True)
    lengths = torch.tensor([len(sequence) for sequence in sequences], device=padded.device)
    return padded, torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]


class VideoData(Data):
    """TVSum, HDF5 files of features, folders of videos, or examples in memory.

    Args:
        train: A folder of videos or an HDF5 file. None is TVSum, from ``tvsum/`` in ``data_dir``.
        val: The same, or one video. None is ``val_share`` of the training videos.
        test: The same, or one video. None is the fold's test videos.
        folds: TVSum's ``disjoint`` or ``canonical`` folds (for other data, five seeded ones), or
            a JSON file.
        fold: The fold that is tested, from 0.
        val_share: The share of the training videos that validate.
        scores: Human scores. For TVSum, None is ``tvsum/ydata-tvsum50.mat`` in ``data_dir``, if
            it is there.
        backbone: The network that makes features. This and the next two apply to video files.
        image_size: Pixels a side.
        rate: Steps a second.
        window: A longer video trains on a random part of this many steps.
        max_length: The most steps that a video may have.
    """

    kind = "videos"
    takes_examples = True

    def __init__(
        self,
        *,
        train: UserPath | None = None,
        val: UserPath | None = None,
        test: UserPath | None = None,
        folds: PathOrName = "disjoint",
        fold: Natural = 0,
        val_share: Share = 0.1,
        scores: UserPath | None = None,
        backbone: Backbone = "resnet18",
        image_size: Annotated[int, Field(ge=32)] = 96,
        rate: Positive = 2.0,
        window: Count = 1500,
        max_length: Count = MAX_LENGTH,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.paths: dict[Split, Path | None] = {"train": train, "val": val, "test": test}
        self.folds, self.fold, self.val_share, self.scores = folds, fold, val_share, scores
        self.extraction = Extraction(backbone, image_size, rate)
        self.window, self.max_length = window, max_length
        self._videos: dict[Split, list[Video]] = {}

    def videos(self, split: Split) -> list[Video]:
        if split not in self._videos:
            if split != "train" and self._is_given(split):
                source = self._open(split)
                names = source.names
            else:
                source, names = self._main, self._division[split]
            expected = TypeAdapter(FeatureRecord).validate_python(self.model_metadata["features"])
            expected.require(source.record, source.path)
            videos = [source.read(name) for name in names]
            if scores := self._score_file(from_main=split == "train" or not self._is_given(split)):
                videos = [scores.attach(video) for video in videos]
            self._videos[split] = videos
        return self._videos[split]

    def size(self, split: Split) -> int:
        return len(self.videos(split))

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> VideoBatch:
        videos = [self.videos(split)[i] for i in ids]
        if split == "train":
            videos = [_crop(video, self.window, generator) for video in videos]
        return VideoBatch(*pad([video.features for video in videos]), videos)

    def learn_metadata(self) -> dict[str, Any]:
        return {"features": dataclasses.asdict(self._main.record)}

    def notes(self) -> list[str]:
        notes = []
        for split, videos in self._videos.items():
            if self.scores and (lacking := sum(video.scores is None for video in videos)):
                notes.append(f"{self.scores} has no scores for {lacking} of the {split} videos.")
        return notes

    def _is_given(self, split: Split) -> bool:
        return split in self.examples_in_memory or self.paths[split] is not None

    @cached_property
    def _main(self) -> Source:
        return self._open("train")

    def _open(self, split: Split) -> Source:
        options = self.extraction, self.cache_dir, self.max_length
        if split in self.examples_in_memory:
            return VideosInMemory(self.examples_in_memory[split], split, *options)
        if path := self.paths[split]:
            return open_source(path, *options)
        return open_tvsum(self.data_dir / "tvsum", *options)

    def _score_file(self, from_main: bool) -> tvsum.ScoreFile | None:
        if self.scores:
            return tvsum.ScoreFile(self.scores)
        default = self.data_dir / "tvsum" / "ydata-tvsum50.mat"
        is_tvsum = from_main and not self._is_given("train")
        return tvsum.ScoreFile(default) if is_tvsum and default.is_file() else None

    @cached_property
    def _division(self) -> dict[Split, list[str]]:
        """The main source's videos in each split that has no source of its own."""
        # TVSum's split must not move when other test videos are given.
        whole = self._is_given("train") and self._is_given("test")
        train, test = (self._main.names, []) if whole else self._fold()
        count = 0 if self._is_given("val") else share_of(len(train), self.val_share)
        if count >= len(train):
            raise UserError(
                f"{self._main.path} has {len(self._main.names)} videos, which leaves none to train "
                "on after validation and test. Add videos, or give data.val= and data.test=."
            )
        if not count:
            return {"train": train, "test": test}
        parts = hold_out(shuffled(len(train), self.seed, "val"), {"val": count}, "videos")
        return {"test": test, **{split: [train[i] for i in ids] for split, ids in parts.items()}}

    def _fold(self) -> tuple[list[str], list[str]]:
        """The names of the chosen fold's training and test videos."""
        names = self._main.names
        if self.folds in tvsum.TEST_VIDEOS:
            tests = tvsum.TEST_VIDEOS[self.folds]
            if set(names) != set(tvsum.IDS):
                order = [names[i] for i in shuffled(len(names), self.seed, "test")]
                tests = [order[i::_FOLDS] for i in range(min(_FOLDS, len(names)))]
            folds = [([name for name in names if name not in test], test) for test in tests]
        else:
            folds = _read_folds(Path(self.folds), names)
        if self.fold >= len(folds):
            raise UserError(f"data.fold is {self.fold}, but the folds are 0 to {len(folds) - 1}.")
        return folds[self.fold]


def _crop(video: Video, window: int, generator: torch.Generator) -> Video:
    """At most ``window`` steps from a random place. A part keeps its training targets alone."""
    if len(video) <= window:
        return video
    start = int(torch.randint(len(video) - window + 1, (), generator=generator))
    part = slice(start, start + window)
    return Video(
        video.name,
        video.features[part],
        np.arange(window),
        window,
        importance=None if video.importance is None else video.importance[part],
        keyframes=None if video.keyframes is None else video.keyframes[part],
    )


def _read_folds(path: Path, names: list[str]) -> list[tuple[list[str], list[str]]]:
    """A split file as the field writes it: a JSON list of ``train_keys`` and ``test_keys``."""
    if not path.is_file():
        raise UserError(f"data.folds is {str(path)!r}: give disjoint, canonical or a JSON file.")
    try:
        folds = [
            (list(map(str, fold["train_keys"])), list(map(str, fold["test_keys"])))
            for fold in json.loads(path.read_bytes())
        ]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f'{path} must be JSON of the form [{{"train_keys": [...], "test_keys": [...]}}, ...].'
        ) from None
    for train, test in folds:
        if unknown := [name for name in train + test if name not in names]:
            raise UserError(
                f"{path} names {unknown[0]!r}, which is not among the videos. "
                f"{nearest(unknown[0], names[:50])}"
            )
        if both := set(train) & set(test):
            raise UserError(f"{path} has {min(both)!r} in both training and test of one fold.")
    return folds
