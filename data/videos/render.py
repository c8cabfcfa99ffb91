"""The summary video: stretches of a video file, joined."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from scatterzoo.core.errors import UserError
from scatterzoo.core.streams import writing
from scatterzoo.data.videos.decode import VideoFile, upright

if TYPE_CHECKING:
    from av import AudioFrame

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")
_TICK = Fraction(1, 60_000)
_SAMPLE_RATE = 48_000


def write_video(source: Path, segments: Sequence[tuple[float, float]], target: Path) -> None:
    """Join stretches of ``source``, in seconds, upright and with their sound."""
    import av

    starts = [start for start, _ in segments]
    offsets = np.cumsum([0, *(end - start for start, end in segments)])
    with (
        VideoFile(source) as file,
        writing(target) as partial,
        av.open(str(partial.absolute()), "w") as container,
        tqdm(None, target.name, round(segments[-1][1]), False, unit="s", disable=None) as bar,
    ):
        codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
        stream: Any = container.add_stream(codec, file.stream.guessed_rate or 25)
        stream.codec_context.time_base = stream.time_base = _TICK
        stream.options = {"preset": "veryfast"} if codec == "libx264" else {}
        track = _SoundTrack(container, segments, offsets) if file.audio else None
        last, previous, opened = -1, None, 0

        def show(frame: Any, at: float) -> None:
            nonlocal last
            if last < 0:  # Encoders need even sizes.
                stream.width, stream.height = (max(s // 2 * 2, 2) for s in file.shape(frame))
            if (tick := round(at / _TICK)) > last:
                pixels = upright(frame, stream.width, stream.height)
                picture = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                picture.pts, picture.time_base, last = tick, _TICK, tick
                container.mux(stream.encode(picture))

        try:
            for time, frame in file.frames(sound=track is not None):
                if isinstance(frame, av.AudioFrame):
                    assert track
                    track.add(time, frame)
                    continue
                bar.update(max(int(min(time, bar.total)) - bar.n, 0))
                # Each stretch opens on the frame that was on screen then, however old it is.
                while opened < len(starts) and starts[opened] <= time + 1e-3:
                    stale = previous is not None and starts[opened] < time - 1e-3
                    show(previous if stale else frame, offsets[opened])
                    opened += 1
                if opened and starts[opened - 1] + 1e-3 < time < segments[opened - 1][1] - 1e-3:
                    show(frame, offsets[opened - 1] + time - starts[opened - 1])
                if track and last >= 0:
                    track.flush()
                previous = frame
                if time > segments[-1][1] + 5:  # Sound can be stored a little after its picture.
                    break
            for offset in offsets[opened:-1]:
                show(previous, offset)
            container.mux(stream.encode(None))
            if track:
                track.flush(final=True)
        except av.FFmpegError as error:
            raise UserError(f"{target} could not be written ({error.strerror}).") from None


class _SoundTrack:
    """The samples inside the stretches, as stereo AAC, with silence where the source has none."""

    def __init__(
        self, container: Any, segments: Sequence[tuple[float, float]], offsets: np.ndarray
    ) -> None:
        self.container, self.segments, self.offsets = container, segments, offsets
        self.ends = [end for _, end in segments]
        self.stream = container.add_stream("aac", _SAMPLE_RATE, layout="stereo")
        self.resamplers: dict[tuple[str, str, int], Any] = {}
        self.pending: list[np.ndarray] = []  # Muxing must wait until the picture's size is known.
        self.taken = self.written = 0

    def add(self, time: float, frame: AudioFrame) -> None:
        import av

        first = bisect_right(self.ends, time)
        if first == len(self.ends) or self.segments[first][0] > time + frame.samples / frame.rate:
            return
        key = frame.format.name, frame.layout.name, frame.rate
        if key not in self.resamplers:
            self.resamplers[key] = av.AudioResampler("fltp", "stereo", _SAMPLE_RATE)
        if not (parts := [part.to_ndarray() for part in self.resamplers[key].resample(frame)]):
            return
        samples = np.concatenate(parts, 1)
        for i in range(first, len(self.ends)):
            start, end = (round((edge - time) * _SAMPLE_RATE) for edge in self.segments[i])
            if start >= samples.shape[1]:
                break
            gap = round(self.offsets[i] * _SAMPLE_RATE) + max(-start, 0) - self.taken
            silence = gap if gap > _SAMPLE_RATE // 50 else 0  # Less is rounding in the timestamps.
            self.pending.append(np.pad(samples[:, max(start, 0) : end], ((0, 0), (silence, 0))))
            self.taken += self.pending[-1].shape[1]

    def flush(self, final: bool = False) -> None:
        import av

        for samples in self.pending:
            if samples.size:
                frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
                frame.sample_rate, frame.time_base = _SAMPLE_RATE, Fraction(1, _SAMPLE_RATE)
                frame.pts, self.written = self.written, self.written + samples.shape[1]
                self.container.mux(self.stream.encode(frame))
        self.pending.clear()
        if final:
            self.container.mux(self.stream.encode(None))
