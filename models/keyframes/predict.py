"""Summaries of users' videos: from files or memory, to JSON, contact sheets and video."""

import json
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.streams import Place, text_output
from scatterzoo.data.videos.backbones import embed_frames, extract, record_of
from scatterzoo.data.videos.decode import SUFFIXES, Step, VideoFile, upright
from scatterzoo.data.videos.examples import are_frames
from scatterzoo.data.videos.render import VIDEO_SUFFIXES, write_video
from scatterzoo.data.videos.sheet import SHEET_SUFFIXES, Thumbnails
from scatterzoo.data.videos.sources import is_hdf5, open_features, require_videos
from scatterzoo.data.videos.video import Extraction, FeatureRecord, Video, check_length
from scatterzoo.models.keyframes.summary import Request, Summary, Timing

_LIMIT = "model.max_length"
_BLANK = 8  # A frame is of one colour if its pixels differ by this many levels at most.
_USUAL_RATE = 2.0  # Steps a second in the field's HDF5 files, which do not record it.


@dataclass(frozen=True)
class Summarizer:
    """A trained model's scoring function, with what it reads and how much it is to choose."""

    score: Callable[[Tensor], np.ndarray]
    request: Request
    features: FeatureRecord
    max_length: int
    device: torch.device

    def of_input(self, video: Any) -> Summary:
        """A path, features ``[T, D]`` or uint8 frames ``[T, H, W, 3]``."""
        if isinstance(video, str | os.PathLike):
            return self.of_file(Path(video).expanduser())
        values = (
            video.detach().cpu() if isinstance(video, Tensor) else torch.tensor(np.array(video))
        )
        check_length(len(values) if values.ndim else 0, self.max_length, "The input", _LIMIT)
        if are_frames(values):
            values = embed_frames(values, self._extraction(), self.device)
        if values.ndim != 2 or not len(values) or values.shape[1] != self.features.size:
            raise UserError(
                f"A video must be a path, uint8 frames [steps, height, width, 3] or features "
                f"[steps, {self.features.size}], not {values.dtype} {list(values.shape)}. "
                f"The model was trained on {self.features}."
            )
        if not values.isfinite().all():
            raise UserError("The features must hold finite numbers only.")
        return self.of_features(Video("input", values, np.arange(len(values)), len(values)))

    def of_features(self, video: Video) -> Summary:
        rate = self.features.extraction.rate if self.features.extraction else _USUAL_RATE
        timing = Timing(rate, np.arange(len(video)) / rate, len(video) / rate)
        return self.request.fill(video, self.score(video.features), timing)

    def of_file(self, path: Path, sheet: Path | None = None) -> Summary:
        """A video file. Its contact sheet goes to ``sheet``, if that is given."""
        extraction, times, blank = self._extraction(), [], []
        with VideoFile(path) as file:
            thumbnails = Thumbnails(file)

            def visit(step: Step) -> None:
                times.append(step.time)
                blank.append(np.ptp(upright(step.frame, 64, 64), axis=(0, 1)).max() <= _BLANK)
                if sheet:
                    thumbnails.add(step)

            video = extract(
                file,
                extraction,
                max_length=self.max_length,
                setting=_LIMIT,
                device=self.device,
                visit=visit,
            )
        timing = Timing(extraction.rate, np.array(times), file.duration)
        scores = self.score(video.features)
        scores[blank] = scores.min() - 1  # A black frame is unlike all others, but shows nothing.
        summary = self.request.fill(video, scores, timing)
        if sheet:
            thumbnails.write_sheet([(k.frame, k.timestamp[:-2]) for k in summary.keyframes], sheet)
            print(f"Contact sheet: {sheet}", file=sys.stderr)
        return summary

    def _extraction(self) -> Extraction:
        if self.features.extraction is None:
            raise UserError(
                f"The model was trained on {self.features}, which cannot be made from a video "
                "here. Give it an HDF5 file of the same features, or train on video files."
            )
        self.features.require(record_of(self.features.extraction), "this version's extractor")
        return self.features.extraction


def write_summaries(
    summarizer: Summarizer,
    source: Path,
    output: Path | None,
    sheet: bool | Path,
    video: Path | None,
) -> None:
    """JSON to ``output`` or standard output: an object for one video, a list for a collection."""
    if output and output.is_dir():
        output = output / f"{source.absolute().stem}.keyframes.json"
    _check_targets(source, output, sheet, video)
    beside = output.parent if output and (output.is_file() or not output.exists()) else Path()
    failures: list[str] = []
    found: Any
    if is_hdf5(source):
        videos = open_features(source, summarizer.max_length, _LIMIT)
        summarizer.features.require(videos.record, source)
        found = [summarizer.of_features(videos.read(name)).to_json() for name in videos.names]
    elif source.is_dir():
        found, folder = [], sheet if isinstance(sheet, Path) else beside
        for name, path in require_videos(source).items():
            try:
                place = folder / f"{name}.keyframes.jpg" if sheet else None
                found.append(replace(summarizer.of_file(path, place), video=name).to_json())
            except UserError as error:  # One bad file must not cost the others' work.
                warnings.warn(str(error), stacklevel=2)
                failures.append(name)
    else:
        place = beside / f"{source.stem}.keyframes.jpg" if sheet is True else sheet or None
        summary = summarizer.of_file(source, place)
        found = summary.to_json()

    emit_json(found, output)
    if video:
        write_video(source, summary.segments, video)
        print(f"Summary video: {video}", file=sys.stderr)
    if failures:
        raise UserError(f"These failed, and were left out: {', '.join(failures)}.")


def emit_json(found: Any, output: Place) -> None:
    """To a file, or else to standard output."""
    with text_output(output) as file:
        print(json.dumps(found, indent=2), file=file)


def is_batch(inputs: Any) -> bool:
    """Whether ``inputs`` are several videos, and not one."""
    if isinstance(inputs, list | tuple):
        return not inputs or isinstance(inputs[0], str | os.PathLike) or np.ndim(inputs[0]) > 1
    return getattr(inputs, "ndim", 0) in (3, 5)


def as_sequences(inputs: Any, size: int) -> Tensor:
    """The planted task's ``[B, T, size]``, from that or from one sequence."""
    features = torch.as_tensor(inputs, dtype=torch.float32)
    if features.ndim not in (2, 3) or features.shape[-1] != size:
        raise UserError(
            f"The input must have shape [sequences, frames, {size}], not {list(features.shape)}."
        )
    if not features.isfinite().all():
        raise UserError("The input must hold finite numbers only.")
    return features if features.ndim == 3 else features[None]


def _check_targets(
    source: Path, output: Path | None, sheet: bool | Path, video: Path | None
) -> None:
    """Refuse what could not be written, before minutes go into decoding."""
    if not source.exists():
        raise UserError(f"There is no file or folder at {source}.")
    targets = [path.resolve() for path in (source, output, sheet, video) if isinstance(path, Path)]
    if len(set(targets)) < len(targets) and not source.is_dir():
        raise UserError("input=, output=, sheet= and video= must name different files.")
    if output and output.suffix.lower() in (*SHEET_SUFFIXES, *SUFFIXES):
        raise UserError(f"output= takes the JSON. Give {output.name} as sheet= or video=.")
    if video and (source.is_dir() or is_hdf5(source)):
        raise UserError("video= needs one video file as input.")
    if isinstance(sheet, Path) and is_hdf5(source):
        raise UserError("An HDF5 file holds no pictures, so it cannot give a contact sheet.")
    rules: list[tuple[str, Path | None, tuple[str, ...]]]
    rules = [("video", video, VIDEO_SUFFIXES)]
    if isinstance(sheet, Path) and not source.is_dir():
        rules.append(("sheet", sheet, SHEET_SUFFIXES))
    for option, path, suffixes in rules:
        if path and path.suffix.lower() not in suffixes:
            raise UserError(f"{option}={path.name} must end in one of {', '.join(suffixes)}.")
