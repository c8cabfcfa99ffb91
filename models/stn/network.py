"""Spatial Transformer Networks, Jaderberg et al. 2015 (arXiv:1506.02025).

A localiser looks at the image and predicts a transform, the image is sampled through it, and a
classifier sees only that view. The class label is the only supervision.

Shapes: B images, C channels, H x W pixels, N views of h x w pixels.
"""

from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from scatterzoo import layers
from scatterzoo.data.images.pixels import Placement, background
from scatterzoo.models.stn.stack import Stack, scaled

Transform = Literal["none", "translation", "attention", "similarity", "affine", "projective", "tps"]


class Output(NamedTuple):
    logits: Tensor  # [B, classes]
    views: Tensor  # [B, N, C or 1, h, w]: what the classifier saw
    coords: Tensor  # [B, N, h, w, 2]: the (row, column) that each of their pixels was read from
    matrix: Tensor | None  # [B, N, 3, 3]: the same map as a matrix, unless it is a spline

    @property
    def outlines(self) -> Tensor:
        """[B, N, P, 2]: the rim of each view, clockwise from its top left corner and back."""
        top, bottom = self.coords[:, :, 0], self.coords[:, :, -1]
        left, right = self.coords[:, :, :, 0], self.coords[:, :, :, -1]
        return torch.cat([top, right, bottom.flip(2), left.flip(2)], dim=2)


class SpatialTransformerNetwork(nn.Module):
    """``configs/model/stn.yaml`` explains the arguments."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        shape: tuple[int, int, int],
        classes: int,
        *,
        transform: Transform,
        localiser: str,
        classifier: str,
        view: int | None,
        zoom: float,
        steps: int,
        heads: int,
        per_channel: bool,
        batch_norm: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        channels, height, width = shape
        self.transform = transform
        self.view = scaled((height, width), view) if view else (height, width)
        self.antialias = max(height, width) > 3 * max(self.view)  # or strokes get skipped
        self.groups = channels if per_channel else 1  # of channels that are transformed together
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("deviation", torch.ones(()))

        self.transformers = nn.ModuleList()
        if transform != "none":
            # Only the last step may be a spline, so that the steps before it are one matrix.
            kinds = ["affine" if transform == "tps" else transform] * (steps - 1) + [transform]
            for step, kind in enumerate(kinds):
                seen = (channels // self.groups, *(self.view if step else (height, width)))
                stack = Stack(localiser, seen, batch_norm, "model.localiser")
                first = {"heads": heads, "zoom": zoom, "antialias": self.antialias}
                options: dict[str, Any] = {} if step else first
                self.transformers.append(
                    layers.SpatialTransformer(
                        stack, stack.features, kind, size=self.view, **options
                    )
                )
            channels *= heads
        self.classifier = Stack(classifier, (channels, *self.view), batch_norm, "model.classifier")
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(self.classifier.features, classes)

    def forward(self, images: Tensor) -> Output:
        """images [B, C, H, W], from 0 to 1."""
        x = images.unflatten(1, (self.groups, -1)).flatten(0, 1)
        # Beyond its edge an image goes on as its own background. Any other fill would draw a
        # frame around it, and the localiser would learn to zoom out and look at that.
        fill = background(x)
        look = self._transform if self.transformers else self._resize
        views, coords, matrix = look((x - fill) / self.deviation)  # B * N of each
        views = views.unflatten(0, (len(x), -1)) * self.deviation + fill[:, None]

        views = views.reshape(len(images), -1, *views.shape[2:])  # [B, N, C, h, w]
        features = self.classifier((views.flatten(1, 2) - self.mean) / self.deviation)
        return Output(
            logits=self.head(self.dropout(features)),
            views=views,
            coords=coords.unflatten(0, views.shape[:2]),
            matrix=None if matrix is None else matrix.unflatten(0, views.shape[:2]),
        )

    def _transform(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each later step looks only at the small view so far, then reads the image afresh."""
        first, *later = cast(list[layers.SpatialTransformer], self.transformers)
        found = first.details(x)
        views = found.output.reshape(-1, x.shape[1], *self.view)
        coords, matrix = found.coords.flatten(0, 1), _flat_matrix(found)
        x = x[:, None].expand(-1, first.heads, -1, -1, -1).flatten(0, 1)
        for transformer in later:
            assert matrix is not None
            found = transformer.details(views)
            with torch.autocast(x.device.type, enabled=False):
                if (step := _flat_matrix(found)) is None:  # a spline, after affine steps
                    coords = matrix[:, :2, :2] @ found.coords.flatten(1, 3).mT + matrix[:, :2, 2:]
                    coords, matrix = coords.mT.unflatten(1, self.view), None
                else:
                    matrix = matrix @ step
                    coords = (
                        layers.projective_coords(matrix, self.view)
                        if self.transform == "projective"
                        else layers.affine_coords(matrix[:, :2], self.view)
                    )
            views = layers.sample(x, coords, antialias=self.antialias)
        return views, coords, matrix

    def _resize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """With no transformer, the view is the whole image."""
        matrix = Placement(0, 0, *self.view).matrix(x.shape[2:]).to(x.device)
        coords = layers.affine_coords(matrix[:2], self.view).expand(len(x), -1, -1, -1)
        views = x if x.shape[2:] == self.view else layers.sample(x, coords, antialias=True)
        return views, coords, matrix.expand(len(x), 3, 3)


def _flat_matrix(found: layers.Transformed) -> Tensor | None:
    return None if found.matrix is None else found.matrix.flatten(0, 1)
