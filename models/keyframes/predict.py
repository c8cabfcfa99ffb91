"""Summaries of users' videos: from files or memory, to JSON, contact sheets and video."""

import json
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.files import atomic_write
from scatterzoo.data.videos.backbones import embed, extract, record_of
from scatterzoo.data.videos.decode import SUFFIXES, Step, VideoFile, upright
from scatterzoo.data.videos.hdf5 import FeatureFile
from scatterzoo.data.videos.sources import is_hdf5, require_videos
from scatterzoo.data.videos.video import Extraction, FeatureRecord, Video, check_length
from scatterzoo.models.keyframes import render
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
            return self.of_file(Path(video).expanduser(), sheet=False)[0]
        values = (
            video.detach().cpu() if isinstance(video, Tensor) else torch.tensor(np.array(video))
        )
        check_length(len(values) if values.ndim else 0, self.max_length, "The input", _LIMIT)
        if (
            values.ndim == 4
            and values.shape[3] == 3
            and values.dtype == torch.uint8
            and len(values)
        ):
            values = self._embed(values)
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

    def of_file(self, path: Path, *, sheet: bool) -> tuple[Summary, Image.Image | None]:
        extraction, times, blank = self._extraction(), [], []
        with VideoFile(path) as file:
            thumbnails = render.Thumbnails(file)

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
        return summary, thumbnails.sheet(summary.keyframes) if sheet else None

    def _embed(self, frames: Tensor) -> Tensor:
        from av import VideoFrame

        made = self._extraction()
        pictures = (VideoFrame.from_ndarray(f.contiguous().numpy(), format="rgb24") for f in frames)
        images = (upright(picture, made.image_size, made.image_size) for picture in pictures)
        return embed(images, made.backbone, self.device)

    def _extraction(self) -> Extraction:
        if self.features.extraction is None:
            raise UserError(
                f"The model was trained on {self.features}, which cannot be made from a video "
                "here. Give it an HDF5 file of the same features, or train on video files."
            )
        self.features.require(record_of(self.features.extraction), "this version's extractor")
        return self.features.extraction


def write_summaries(
    summarizer: Summarizer, input: str, output: Path | None, sheet: bool | Path, video: Path | None
) -> None:
    """JSON to ``output`` or standard output: an object for one video, a list for a collection."""
    if input == "-":  # Most containers cannot be read without seeking.
        with tempfile.TemporaryDirectory() as scratch:
            with (copy := Path(scratch, "stdin")).open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            return write_summaries(summarizer, str(copy), output, sheet, video)

    source = Path(input).expanduser()
    if output and output.is_dir():
        output = output / f"{source.absolute().stem}.keyframes.json"
    _check_targets(source, output, sheet, video)
    beside = output.parent if output and (output.is_file() or not output.exists()) else Path()
    failures: list[str] = []
    found: Any
    if is_hdf5(source):
        videos = FeatureFile(source, summarizer.max_length, _LIMIT)
        summarizer.features.require(videos.record, source)
        found = [summarizer.of_features(videos.read(name)).to_json() for name in videos.names]
    elif source.is_dir():
        found, folder = [], sheet if isinstance(sheet, Path) else beside
        for name, path in require_videos(source).items():
            try:
                place = folder / f"{name}.keyframes.jpg" if sheet else None
                found.append(replace(_of_file(summarizer, path, place), video=name).to_json())
            except UserError as error:  # One bad file must not cost the others' work.
                warnings.warn(str(error), stacklevel=2)
                failures.append(name)
    else:
        place = beside / f"{source.stem}.keyframes.jpg" if sheet is True else sheet or None
        summary = _of_file(summarizer, source, place)
        found = summary.to_json()

    emit_json(found, output)
    if video:
        render.write_video(source, summary.segments, video)
        print(f"Summary video: {video}", file=sys.stderr)
    if failures:
        raise UserError(f"These could not be read, and were left out: {', '.join(failures)}.")


def emit_json(found: Any, output: Path | None) -> None:
    """To a file, or else to standard output."""
    text = json.dumps(found, indent=2) + "\n"
    if output:
        with atomic_write(output) as partial:
            partial.write_text(text, "utf-8")
    else:
        sys.stdout.write(text)


def _of_file(summarizer: Summarizer, path: Path, sheet: Path | None) -> Summary:
    summary, picture = summarizer.of_file(path, sheet=sheet is not None)
    if sheet and picture:
        with atomic_write(sheet) as partial:
            picture.save(partial, quality=90)
        print(f"Contact sheet: {sheet}", file=sys.stderr)
    return summary


def _check_targets(
    source: Path, output: Path | None, sheet: bool | Path, video: Path | None
) -> None:
    """Refuse what could not be written, before minutes go into decoding."""
    if not source.exists():
        raise UserError(f"There is no file or folder at {source}.")
    targets = [path.resolve() for path in (source, output, sheet, video) if isinstance(path, Path)]
    if len(set(targets)) < len(targets) and not source.is_dir():
        raise UserError("input=, output=, sheet= and video= must name different files.")
    if output and output.suffix.lower() in (*render.SHEET_SUFFIXES, *SUFFIXES):
        raise UserError(f"output= takes the JSON. Give {output.name} as sheet= or video=.")
    if video and (source.is_dir() or is_hdf5(source)):
        raise UserError("video= needs one video file as input.")
    if isinstance(sheet, Path) and is_hdf5(source):
        raise UserError("An HDF5 file holds no pictures, so it cannot give a contact sheet.")
    rules: list[tuple[str, Path | None, tuple[str, ...]]]
    rules = [("video", video, render.VIDEO_SUFFIXES)]
    if isinstance(sheet, Path) and not source.is_dir():
        rules.append(("sheet", sheet, render.SHEET_SUFFIXES))
    for option, path, suffixes in rules:
        if path and path.suffix.lower() not in suffixes:
            raise UserError(f"{option}={path.name} must end in one of {', '.join(suffixes)}.")
