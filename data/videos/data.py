"""Batches of videos, split by video into training, validation and test sets."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, TypeAdapter
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from scatterzoo.core.data import Data, Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural, PathOrName, Positive, Share, UserPath
from scatterzoo.core.splits import describe_held_out, share_of, shuffled
from scatterzoo.data.videos import tvsum
from scatterzoo.data.videos.backbones import native_size
from scatterzoo.data.videos.examples import VideosInMemory
from scatterzoo.data.videos.folds import SplitFile
from scatterzoo.data.videos.sources import FeatureFiles, Source, is_source, open_source, open_tvsum
from scatterzoo.data.videos.video import MAX_LENGTH, USUAL_RATE, Extraction, FeatureRecord, Video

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
    """TVSum, HDF5 files of features, folders of videos or of embeddings, or examples in memory.

    Args:
        train: A folder of videos or of ``.npy`` files, or an HDF5 file. None is the files that
            ``folds`` names, or else TVSum, from ``tvsum/`` in ``data_dir``.
        val: The same, or one video. None is ``val_share`` of the training videos.
        test: The same, or one video. None is the fold's test videos.
        folds: TVSum's ``disjoint`` or ``canonical`` folds (for other data, five seeded ones), or
            a JSON or YAML file.
        fold: The fold that is tested, from 0.
        val_share: The share of the training videos that validate.
        scores: Human scores. For TVSum, None is ``tvsum/ydata-tvsum50.mat`` in ``data_dir``, if
            it is there.
        backbone: What makes the features of video files: ``resnet18``, ``googlenet``, any of
            timm's names, or a SigLIP model.
        image_size: Pixels a side. None is the backbone's own.
        rate: Steps a second.
        window: A longer video trains on a random part of this many steps.
        max_length: The most steps that a video may have.
        encoding: Of a text file, if it is not to be detected.
    """

    kind = "videos"
    takes_examples = True
    _target: ClassVar = "importance"  # The key of an example's label.
    _needs: ClassVar[str | None] = None  # What `train` must be, where TVSum will not do.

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
        backbone: str = "resnet18",
        image_size: Annotated[int, Field(ge=32)] | None = 96,
        rate: Positive = USUAL_RATE,
        window: Count = 1500,
        max_length: Count = MAX_LENGTH,
        encoding: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.paths: dict[Split, Path | None] = {"train": train, "val": val, "test": test}
        self.folds, self.fold, self.val_share, self.scores = folds, fold, val_share, scores
        self.extraction = Extraction(backbone, image_size or native_size(backbone), rate)
        self.window, self.max_length, self.encoding = window, max_length, encoding
        self._videos: dict[Split, list[Video]] = {}
        self._sources: dict[Split, Source] = {}

    def videos(self, split: Split) -> list[Video]:
        if split not in self._videos:
            origin: Split = split if self._is_given(split) else "train"
            names = self._names(split) if origin != "train" else self._division[split]
            source = self._source(origin)
            expected = TypeAdapter(FeatureRecord).validate_python(self.model_metadata["features"])
            expected.require(source.record, source.path)
            for name in names:
                self._check(name, origin)
            bar = tqdm(names, split, leave=False, unit="video", disable=None)
            videos = [self._annotated(source.read(name), origin) for name in bar]
            if scores := self._score_file(from_main=origin == "train"):
                videos = [scores.attach(video) for video in videos]
            if self.scores and (lacking := sum(video.scores is None for video in videos)):
                self._note(f"{self.scores} has no scores for {lacking} of the {split} videos.")
            self._videos[split] = videos
            self._note_copies()
        return self._videos[split]

    def reads_in_folder(self, path: Path) -> bool:
        return is_source(path)

    def size(self, split: Split) -> int:
        return len(self.videos(split))

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> VideoBatch:
        videos = [self.videos(split)[i] for i in ids]
        if split == "train":
            videos = [_crop(video, self.window, generator) for video in videos]
        return VideoBatch(*pad([video.features for video in videos]), videos)

    def learn_metadata(self) -> dict[str, Any]:
        record, rate = self._source("train").record, self.extraction.rate
        unusual = {"rate": rate} if record.extraction is None and rate != USUAL_RATE else {}
        return {"features": dataclasses.asdict(record), **unusual}

    # What data with other labels changes. Each `split` is one that has a source of its own.

    def _names(self, split: Split) -> list[str]:
        """The videos that can be validated or tested on."""
        return self._source(split).names

    def _always_trained_on(self) -> list[str]:
        return []

    def _check(self, name: str, split: Split) -> None:
        """Refuse a video before any is decoded."""

    def _annotated(self, video: Video, split: Split) -> Video:
        return video

    def _fold_order(self, names: list[str]) -> list[str]:
        return names

    def _validation_order(self, names: list[str]) -> list[str]:
        return names

    # Sources and splits.

    def _note_copies(self) -> None:
        """A folder inside the training folder, or a file in two places, is easily overlooked."""
        trained = {_fingerprint(video): video for video in self._videos.get("train", ())}
        for split, videos in self._videos.items():
            pairs = ((video, trained.get(_fingerprint(video))) for video in videos)
            copies = [(a, b) for a, b in pairs if b is not None and a.features.equal(b.features)]
            if copies and split != "train":
                self._note(
                    f"{len(copies)} of the {len(videos)} {split} videos are also trained on, such "
                    f"as {copies[0][0].name} (as {copies[0][1].name}), so the {split} figures are "
                    "too good. Keep each video in one place, and other splits outside data.train."
                )

    def _is_given(self, split: Split) -> bool:
        return split in self.examples_in_memory or self.paths[split] is not None

    def _source(self, split: Split) -> Source:
        if split not in self._sources:
            self._sources[split] = self._open(split)
        return self._sources[split]

    def _open(self, split: Split) -> Source:
        options = self.extraction, self.cache_dir, self.max_length
        if split in self.examples_in_memory:
            return VideosInMemory(self.examples_in_memory[split], split, self._target, *options)
        path = self.paths[split]
        if path is None and self._needs:
            raise UserError(f"Give data.train= {self._needs}.")
        if split == "train" and self._split_file and (files := self._files_of(self._split_file)):
            if len(files) > 1:
                return FeatureFiles(files, self.max_length)
            path = files[0]
        if path:
            return open_source(path, *options)
        return open_tvsum(self.data_dir / "tvsum", *options)

    @cached_property
    def _split_file(self) -> SplitFile | None:
        unused = self.folds in tvsum.TEST_VIDEOS or self._is_whole
        return None if unused else SplitFile(Path(self.folds), self.encoding)

    @property
    def _is_whole(self) -> bool:
        """Whether no fold is cut out. TVSum's split must not move when other tests are given."""
        return self._is_given("train") and self._is_given("test")

    def _files_of(self, splits: SplitFile) -> list[Path]:
        """The HDF5 files that its keys name, unless ``train`` or TVSum stands in for the one."""
        given, found = self.paths["train"], []
        for file in splits.files:
            place, alone = splits.locate(file, given), len(splits.files) == 1
            if alone and (given.is_file() if given else not place and tvsum.is_named(file.name)):
                if not given or given.name != file.name:
                    self._note(f"{splits.path} names {file.name}; {given or 'TVSum'} is used.")
            elif place:
                found.append(place)
            else:
                raise UserError(
                    f"{splits.path} names {file}, which was not found. Give the folder that holds "
                    "it as data.train=DIR."
                )
        return found

    def _score_file(self, from_main: bool) -> tvsum.ScoreFile | None:
        if self.scores:
            return tvsum.ScoreFile(self.scores)
        default = self.data_dir / "tvsum" / "ydata-tvsum50.mat"
        own_files = from_main and self._split_file and self._files_of(self._split_file)
        is_tvsum = from_main and not self._is_given("train") and not own_files
        return tvsum.ScoreFile(default) if is_tvsum and default.is_file() else None

    @cached_property
    def _division(self) -> dict[Split, list[str]]:
        """The main source's videos in each split that has no source of its own."""
        names = self._names("train")
        train, test = (names, []) if self._is_whole else self._fold()
        count = 0 if self._is_given("val") else share_of(len(train), self.val_share)
        if count >= len(train):
            raise UserError(
                f"{self._source('train').path} has {len(names)} videos, which leaves none to train "
                "on after validation and test. Add videos, or give data.val= and data.test=."
            )
        if count:
            train = self._validation_order(
                [train[i] for i in shuffled(len(train), self.seed, "val")]
            )
        extra = self._always_trained_on()
        if self._is_given("train") and not self._split_file:
            total = len(names) + len(extra)
            self._note(*describe_held_out({"val": count, "test": len(test)}, total, "videos"))
        if extra and self._split_file:  # It alone says what is trained on.
            listed, _ = self._split_file.named(self._source("train").names)[self.fold]
            extra = [name for name in extra if name in listed]
        return {"train": train[count:] + extra, "val": train[:count], "test": test}

    def _fold(self) -> tuple[list[str], list[str]]:
        """The names of the chosen fold's training and test videos."""
        names = self._names("train")
        if self._split_file:
            usable, listed = set(names), self._split_file.named(self._source("train").names)
            folds = [[[name for name in part if name in usable] for part in f] for f in listed]
        else:
            tests = tvsum.TEST_VIDEOS[self.folds]
            if set(names) != set(tvsum.IDS):
                order = self._fold_order(
                    [names[i] for i in shuffled(len(names), self.seed, "test")]
                )
                tests = [order[i::_FOLDS] for i in range(min(_FOLDS, len(names)))]
            folds = [[[name for name in names if name not in test], test] for test in tests]
        if self.fold >= len(folds):
            raise UserError(f"data.fold is {self.fold}, but the folds are 0 to {len(folds) - 1}.")
        train, test = folds[self.fold]
        return train, test


def _fingerprint(video: Video) -> tuple[int, bytes]:
    return len(video), video.features[len(video) // 2].float().numpy().tobytes()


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
