"""Training, scoring and using the spatial transformer network."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from scatterzoo import layers
from scatterzoo.core.data import Data, seeded
from scatterzoo.core.settings import Count, NonNegative, Positive, Share, UserPath
from scatterzoo.core.task import History, Result, Task, mean_of
from scatterzoo.data.images.base import ImageBatch
from scatterzoo.data.images.pixels import background
from scatterzoo.models.stn.network import Output, SpatialTransformerNetwork, Transform
from scatterzoo.models.stn.prediction import Prediction, predict_files, predict_values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ADRIFT = 0.75  # the share of a view's samples off the image at which to warn
_CHECK_EVERY = 25  # steps, since the check waits for the device
_SHOWN = 8  # examples in the report


class SpatialTransformerTask(Task):
    """Image classification. ``configs/model/stn.yaml`` explains the arguments."""

    kind = "stn"
    architecture = (
        "transform",
        "localiser",
        "classifier",
        "view",
        "zoom",
        "steps",
        "heads",
        "per_channel",
        "batch_norm",
    )

    usual_background: Tensor

    def __init__(
        self,
        *,
        transform: Transform,
        localiser: str,
        classifier: str,
        view: Count | None,
        zoom: Positive,
        steps: Count,
        heads: Count,
        per_channel: bool,
        batch_norm: bool,
        dropout: Share,
        label_smoothing: Share,
        localiser_rate: NonNegative,
        classes: list[str],
        channels: Count,
        size: tuple[Count, Count],
    ) -> None:
        super().__init__()
        self.classes, self.channels, self.size = classes, channels, size
        self.label_smoothing, self.localiser_rate = label_smoothing, localiser_rate
        self.network = SpatialTransformerNetwork(
            (channels, *size),
            len(classes),
            transform=transform,
            localiser=localiser,
            classifier=classifier,
            view=view,
            zoom=zoom,
            steps=steps,
            heads=heads,
            per_channel=per_channel,
            batch_norm=batch_norm,
            dropout=dropout,
        )
        self.register_buffer("usual_background", torch.tensor([0.0, 1.0]))  # darkest, lightest
        self._warned = False

    def forward(self, images: Tensor) -> Output:
        return self.network(images)

    def prepare(self, data: Data) -> None:
        generator = seeded(data.seed, "statistics")
        ids = torch.randperm(data.size("train"), generator=generator)[:256].tolist()
        images = data.batch("train", ids, generator).images
        self.network.mean.copy_(images.mean())
        self.network.deviation.copy_(images.std().clamp(min=1e-3))
        self.usual_background.copy_(torch.stack(background(images).mean(1).aminmax()))

    def rate_scale(self, name: str) -> float:
        return self.localiser_rate if name.startswith("network.transformers.") else 1.0

    def inherit(self, source: Task) -> list[str]:
        """Matches the output's rows by class name, and keeps what is known of the new data."""
        assert isinstance(source, SpatialTransformerTask)
        head, theirs = self.network.head, source.network.head
        own = (self.usual_background, head.weight, head.bias)
        fresh = [tensor.clone() for tensor in own]
        notes = [note for note in super().inherit(source) if not note.startswith("network.head.")]
        for tensor, value in zip(own, fresh, strict=True):
            tensor.copy_(value)
        known = {name: row for row, name in enumerate(source.classes)}
        shared = [(row, known[name]) for row, name in enumerate(self.classes) if name in known]
        if head.in_features != theirs.in_features:
            shared = []
        for row, their_row in shared:
            head.weight[row], head.bias[row] = theirs.weight[their_row], theirs.bias[their_row]
        if new := len(self.classes) - len(shared):
            notes.append(f"network.head starts afresh for {new} of {len(self.classes)} classes")
        return notes

    def loss(self, batch: ImageBatch) -> dict[str, Tensor]:
        output = self(batch.images)
        if not torch.compiler.is_compiling() and self.global_step % _CHECK_EVERY == 1:
            self._warn_if_adrift(self._off_image(output))
        logits = output.logits.float()
        return {"loss": F.cross_entropy(logits, batch.labels, label_smoothing=self.label_smoothing)}

    def assess(self, batch: ImageBatch, *, final: bool) -> list[Result]:
        output = self(batch.images)
        off_image = self._off_image(output)
        if not final:
            self._warn_if_adrift(off_image)
        confidence, predicted = output.logits.softmax(1).max(1)
        nll = F.cross_entropy(output.logits, batch.labels, reduction="none")
        columns = {
            **({"file": batch.names} if batch.names else {}),
            "label": [self.classes[i] for i in batch.labels.tolist()],
            "prediction": [self.classes[i] for i in predicted.tolist()],
            "confidence": confidence.tolist(),
            "error": (predicted != batch.labels).int().tolist(),
            "nll": nll.tolist(),
            "off_image": off_image.mean(1).tolist(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return mean_of(results, "error", "nll", "off_image")

    def predict(self, inputs: Any, *, invert: bool = False) -> list[Prediction]:
        """Classify a list of images of any sizes, or a batch [B, C, H, W].

        Each is a PIL image or an array [H, W], [C, H, W] or [H, W, C], of uint8, uint16 or numbers
        from 0 to 1. ``invert`` swaps dark and light first.
        """
        return predict_values(self, inputs, invert)

    def predict_file(
        self,
        input: str,
        output: str | None,
        *,
        straightened: UserPath | None = None,
        invert: bool = False,
        max_megapixels: Positive = 250,
    ) -> None:
        """Classify an image or a folder of them. ``straightened`` is a folder for their views."""
        predict_files(self, input, output, straightened, invert, max_megapixels)

    def snapshot(self, batch: ImageBatch) -> Tensor:
        return self(batch.images[_shown(batch)]).outlines.half().cpu()

    def figures(self, batch: ImageBatch, history: History) -> dict[str, "Figure"]:
        from scatterzoo.models.stn.figures import draw_training, draw_views

        images, labels = batch.images[_shown(batch)], batch.labels[_shown(batch)]
        output = self(images)
        truth, guesses = (
            [self.classes[i] for i in ids.tolist()] for ids in (labels, output.logits.argmax(1))
        )
        views = draw_views(images, output.outlines.cpu(), output.views, truth, guesses)
        figures = {"Where it looks, and what the classifier sees": views}
        if self.network.transformers and history:
            figures["The sampled region during training"] = draw_training(images, history)
        return figures

    def _off_image(self, output: Output) -> Tensor:
        """[B, N]: the share of each view's samples that miss the image."""
        share = layers.off_image_share(output.coords.flatten(0, 1), self.size)
        return share.reshape(output.coords.shape[:2])

    def _warn_if_adrift(self, off_image: Tensor) -> None:
        if not self._warned and (share := float(off_image.mean(0).max())) > _ADRIFT:
            self._warned = True
            warnings.warn(
                f"The transformer has drifted off the image: at step {self.global_step}, "
                f"{share:.0%} of a view lies outside it, where there is no gradient to bring it "
                "back. Lower model.localiser_rate or optimizer.lr.",
                stacklevel=1,
            )


def _shown(batch: ImageBatch) -> slice:
    """Examples from all over the batch, since files come class by class."""
    stride = max(len(batch.labels) // _SHOWN, 1)
    return slice(0, stride * _SHOWN, stride)
