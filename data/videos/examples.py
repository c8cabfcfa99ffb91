"""Videos that a caller holds in memory: features, frames or paths, with or without labels."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.examples import each_example
from scatterzoo.data.videos.backbones import best_device, cached_video, embed_frames, record_of
from scatterzoo.data.videos.video import IN_MEMORY, Extraction, FeatureRecord, Video, check_length

_KEYS = ("video", "features", "frames", "path")
_FORMS = "a path, uint8 frames [steps, height, width, 3] or features [steps, size]"


class VideosInMemory:
    """One split's examples, each named by its place, such as ``train[3]``."""

    def __init__(
        self, examples: Any, split: str, extraction: Extraction, cache_dir: Path, max_length: int
    ) -> None:
        self.path = f"{split}="
        self.extraction, self.cache_dir, self.max_length = extraction, cache_dir, max_length
        self.videos: dict[str, Video] = {}
        self.extracted = False
        for name, example in each_example(examples, split):
            given, labels = _parts(example, name)
            self.videos[name] = _labelled(self._video(given, name), labels)
        if not self.videos:
            raise UserError(f"{split}= holds no videos. Give some, or leave it out.")
        self.names = list(self.videos)

        first, *others = self.videos.values()
        size = first.features.shape[1]
        if odd := [video for video in others if video.features.shape[1] != size]:
            raise UserError(
                f"{odd[0].name} has {odd[0].features.shape[1]} features a step, but {first.name} "
                f"has {size}. Make every video's features in the same way."
            )
        unknown = FeatureRecord(size, IN_MEMORY, None)
        self.record = record_of(extraction) if self.extracted else unknown

    def read(self, name: str) -> Video:
        return self.videos[name]

    def _video(self, given: Any, name: str) -> Video:
        if isinstance(given, str | os.PathLike):
            path, self.extracted = Path(given).expanduser(), True
            try:
                video = cached_video(path, self.extraction, self.cache_dir, self.max_length)
            except UserError as error:
                raise UserError(f"{name}: {error}") from None
            return dataclasses.replace(video, name=name)
        values = _numbers(given, name)
        if not (are_frames(values) or (values.ndim == 2 and values.numel())):
            raise UserError(f"{name} is {values.dtype} {list(values.shape)}. Give {_FORMS}.")
        check_length(len(values), self.max_length, name, "data.max_length")
        if are_frames(values):
            values, self.extracted = embed_frames(values, self.extraction, best_device()), True
        return Video(name, values.float(), np.arange(len(values)), len(values))


def are_frames(values: Tensor) -> bool:
    """Whether these are RGB frames ``[T, H, W, 3]``."""
    shaped = values.ndim == 4 and values.shape[3] == 3 and values.numel() > 0
    return shaped and values.dtype == torch.uint8


def _parts(example: Any, name: str) -> tuple[Any, dict[str, Any]]:
    """An example's video, and the labels that it has."""
    if isinstance(example, Mapping):
        if not (keys := [key for key in _KEYS if _is_given(example.get(key))]):
            raise UserError(
                f"{name} has the keys {list(example)}, and no video. "
                f"Put {_FORMS} under one of: {', '.join(_KEYS)}."
            )
        labels = {key: example.get(key) for key in ("importance", "keyframes")}
        return example[keys[0]], {key: value for key, value in labels.items() if _is_given(value)}
    if isinstance(example, tuple | list) and len(example) in (1, 2) and _is_video(example[0]):
        return _parts(dict(zip(("video", "importance"), example, strict=False)), name)
    return example, {}


def _is_given(cell: Any) -> bool:
    """A table marks an empty cell with None or NaN."""
    return cell is not None and not (isinstance(cell, float) and np.isnan(cell))


def _is_video(value: Any) -> bool:
    """Whether this is a whole video, and not the first row of features written as lists."""
    if isinstance(value, tuple | list):
        return bool(value) and not np.isscalar(value[0])
    return isinstance(value, str | os.PathLike) or getattr(value, "ndim", 0) in (2, 4)


def _numbers(value: Any, what: str) -> Tensor:
    try:
        if isinstance(value, Tensor):
            values = value.detach().cpu()
        else:  # Tables hold nested lists, or arrays of arrays, and forget that pixels were uint8.
            nested = getattr(value, "dtype", None) == np.dtype(object)
            values = torch.from_numpy(np.array(list(value) if nested else value))
            if isinstance(value, list) and values.ndim == 4 and values.dtype == torch.int64:
                values = values.byte() if values.byte().eq(values).all() else values
    except (TypeError, ValueError):
        raise UserError(f"{what} must be an array of numbers, with rows of one length.") from None
    if values.dtype != torch.uint8 and not values.float().isfinite().all():
        raise UserError(f"{what} must hold finite numbers only.")
    return values


def _labelled(video: Video, labels: dict[str, Any]) -> Video:
    """``video`` with both targets. Zeros and ones serve as either."""
    found = {key: _per_step(value, video, key) for key, value in labels.items()}
    binary = {key: values for key, values in found.items() if np.isin(values, (0, 1)).all()}
    if "keyframes" in found and "keyframes" not in binary:
        raise UserError(
            f"`keyframes` of {video.name} must be zeros and ones. Give grades as `importance`."
        )
    return dataclasses.replace(
        video,
        importance=found.get("importance", found.get("keyframes")),
        keyframes=binary.get("keyframes", binary.get("importance")),
    )


def _per_step(labels: Any, video: Video, key: str) -> np.ndarray:
    what = f"`{key}` of {video.name}"
    values = _numbers(labels, what).float().numpy()
    if values.shape not in ((len(video),), (video.n_frames,)):
        frames = f", or of its {video.n_frames} frames" if video.n_frames != len(video) else ""
        raise UserError(
            f"{what} has shape {list(values.shape)}. "
            f"Give one number for each of its {len(video)} steps{frames}."
        )
    return values if len(values) == len(video) else video.per_step(values)
