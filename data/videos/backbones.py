"""Features of a video's frames from a pretrained image network."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.files import atomic_write
from scatterzoo.data.videos.decode import Step, VideoFile, upright
from scatterzoo.data.videos.video import Extraction, FeatureRecord, Video, check_length

Backbone = Literal["resnet18", "googlenet"]

_WEIGHTS = {
    "resnet18": ("timm/resnet18.a1_in1k", 512),
    "googlenet": ("torchvision's GoogLeNet IMAGENET1K_V1", 1024),
}
_RESNET_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_BATCH_PIXELS = 32 * 96 * 96


def record_of(extraction: Extraction) -> FeatureRecord:
    """The record of what this module makes. Change the description if the method ever changes."""
    if extraction.backbone not in _WEIGHTS:
        name = extraction.backbone
        raise UserError(f"There is no backbone {name!r}. {nearest(name, _WEIGHTS)}")
    (weights, size), side = _WEIGHTS[extraction.backbone], extraction.image_size
    description = (
        f"{weights}, average pool; whole frame resized bilinearly to {side}x{side}, "
        f"ImageNet mean and deviation; {extraction.rate:g} steps a second"
    )
    return FeatureRecord(size, description, extraction)


@functools.cache
def load_backbone(name: str) -> nn.Module:
    """The network without its classifier, in evaluation mode. Downloads it on first use."""
    from torchvision import models

    with torch.random.fork_rng(devices=[]):
        try:
            if name == "googlenet":
                network = models.googlenet(weights="IMAGENET1K_V1", progress=False)
            else:
                network = models.resnet18()
                network.load_state_dict(load_file(_resnet_file()))
        except OSError as error:
            raise UserError(
                f"The backbone {_WEIGHTS[name][0]} could not be downloaded ({error}). It is needed "
                "once: connect to the internet, or copy the cache of a machine that has it "
                "($HF_HOME for ResNet-18, $TORCH_HOME for GoogLeNet)."
            ) from None
    network.fc = nn.Identity()
    return network.eval().requires_grad_(False)


def _resnet_file() -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = _WEIGHTS["resnet18"][0], "model.safetensors"
    cached = try_to_load_from_cache(*name)
    path = Path(cached if isinstance(cached, str) else hf_hub_download(*name))
    if sha256_of(path) != _RESNET_SHA256:
        raise UserError(f"{path.resolve()} has the wrong checksum. Delete it and try again.")
    return path


def embed(images: Iterable[np.ndarray], backbone: str, device: torch.device) -> Tensor:
    """Half-precision features ``[T, D]`` of RGB images ``[S, S, 3]``, read a few at a time."""
    network, images, parts = load_backbone(backbone).to(device), iter(images), []
    for first in images:
        batch = [first, *itertools.islice(images, _BATCH_PIXELS // len(first) ** 2)]
        pixels = (torch.from_numpy(np.stack(batch)) / 255 - _MEAN) / _STD
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            parts.append(network(pixels.to(device).permute(0, 3, 1, 2)).half().cpu())
    return torch.cat(parts)


def embed_frames(frames: Tensor, extraction: Extraction, device: torch.device) -> Tensor:
    """Features ``[T, D]`` of uint8 RGB frames ``[T, H, W, 3]``, resized as a file's would be."""
    from av import VideoFrame

    side = extraction.image_size
    pictures = (VideoFrame.from_ndarray(f.contiguous().numpy(), format="rgb24") for f in frames)
    return embed((upright(p, side, side) for p in pictures), extraction.backbone, device)


def best_device() -> torch.device:
    """Where a data set extracts its features."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def extract(
    file: VideoFile,
    extraction: Extraction,
    *,
    max_length: int,
    setting: str,
    device: torch.device,
    visit: Callable[[Step], None] | None = None,
) -> Video:
    """Stream a file through the backbone, calling ``visit`` on each step on the way."""
    expected = math.ceil(file.stated_duration * extraction.rate)
    check_length(expected, max_length, file.path, setting)
    picks: list[int] = []

    def images() -> Iterator[np.ndarray]:
        steps = file.steps(extraction.rate)
        for step in tqdm(steps, file.path.name, expected, leave=False, unit="step", disable=None):
            picks.append(step.number)
            check_length(len(picks), max_length, file.path, setting)  # Not all state a length.
            if visit:
                visit(step)
            yield upright(step.frame, extraction.image_size, extraction.image_size)

    features = embed(images(), extraction.backbone, device)
    return Video(file.path.name, features, np.array(picks), file.n_frames, title=file.path.stem)


def cached_video(path: Path, extraction: Extraction, cache_dir: Path, max_length: int) -> Video:
    """A file's features, from the cache if these bytes have been through this extraction before."""
    if not path.is_file():
        raise UserError(f"There is no file at {path}.")
    key = hashlib.sha256(f"{record_of(extraction)} {sha256_of(path)}".encode()).hexdigest()
    entry = cache_dir / "video-features" / f"{key[:32]}.safetensors"
    try:
        saved = load_file(entry)
    except (OSError, SafetensorError):
        device = best_device()
        with VideoFile(path) as file:
            video = extract(
                file, extraction, max_length=max_length, setting="data.max_length", device=device
            )
        picks, n_frames = torch.from_numpy(video.picks), torch.tensor(video.n_frames)
        with atomic_write(entry) as partial:
            save_file({"features": video.features, "picks": picks, "n_frames": n_frames}, partial)
        return video
    check_length(len(saved["picks"]), max_length, path, "data.max_length")
    return Video(
        path.name, saved["features"], saved["picks"].numpy(), int(saved["n_frames"]), path.stem
    )


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
