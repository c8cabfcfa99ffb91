"""Spatial Transformer Networks, Jaderberg et al. 2015 (arXiv:1506.02025).

A localisation network predicts a transform, the image is sampled through it, and a classifier sees
only that view. The class label is the only supervision. The defaults are the paper's ST-CNN for
rotated, translated and scaled digits.

    >>> network = SpatialTransformerNetwork()
    >>> images, labels = torch.rand(8, 1, 42, 42), torch.randint(10, (8,))
    >>> loss(network(images).logits, labels).backward()

Shapes: B images of C channels and H x W pixels, each seen in N views of h x w pixels. N is 1 here.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scatterzoo import layers

__all__ = ["Output", "SpatialTransformerNetwork", "Transformer", "loss"]

Shape = tuple[int, int, int]  # C, H, W
Look = tuple[Tensor, Tensor, Tensor | None]  # views, coords and matrix, with B * N on one axis


class Output(NamedTuple):
    logits: Tensor  # [B, classes]
    views: Tensor  # [B, N, C, h, w]: what the classifier saw
    coords: Tensor  # [B, N, h, w, 2]: the (row, column) that each of their pixels was read from
    matrix: Tensor | None  # [B, N, 3, 3]: the same map as a matrix, unless it is a spline

    @property
    def outlines(self) -> Tensor:
        """[B, N, P, 2]: the rim of each view, clockwise from its top left corner and back."""
        top, bottom = self.coords[:, :, 0], self.coords[:, :, -1]
        left, right = self.coords[:, :, :, 0], self.coords[:, :, :, -1]
        return torch.cat([top, right, bottom.flip(2), left.flip(2)], dim=2)


class Transformer(layers.SpatialTransformer):
    """The spatial transformer of section 3, on the layer's weights and families of transforms.

    Args:
        localiser: Any module from images [B, C, H, W] to [B, features].
        transform: `affine`, `projective`, `tps`, `similarity`, `attention` or `translation`.
        size: (h, w) of the view. By default the image's.
        zoom: The view's magnification before training.
        antialias: Blur the image as much as the view shrinks it.
    """

    def __init__(
        self,
        localiser: nn.Module,
        features: int,
        transform: str = "affine",
        *,
        size: tuple[int, int] | None = None,
        zoom: float = 1.0,
        antialias: bool = False,
    ) -> None:
        super().__init__(localiser, features, transform, size=size, zoom=zoom, antialias=antialias)

    def forward(self, images: Tensor) -> Look:  # type: ignore[override]
        batch, _, height, width = images.shape

        # 3.1 Localisation network: theta = f_loc(U). Its last layer starts at the identity.
        features = self.localisers[0](images)  # [B, features]
        theta = self.regressors[0](features, batch, shared=True)  # [B, 1, 6] if affine

        # 3.2 Grid generator: pixel i of the view reads the image at (y_i, x_i) = T_theta(G_i).
        frame = (height, width)
        coords, matrix = self.grid([theta], frame, self.size or frame)  # [B, h, w, 2], [B, 3, 3]

        # 3.3 Sampler: V_i = sum_nm U_nm max(0, 1 - |y_i - n|) max(0, 1 - |x_i - m|). This has a
        # derivative in y_i and x_i, through which the classifier's loss reaches theta.
        views = layers.sample(images, coords, antialias=self.antialias)  # [B, C, h, w]
        return views, coords, matrix


def localisation_network(shape: Shape) -> nn.Sequential:
    """The ST-CNN's: [B, C, H, W] -> [B, 20]."""
    convolutions = nn.Sequential(
        nn.AvgPool2d(2),
        nn.Conv2d(shape[0], 20, 5),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(20, 20, 5),
        nn.ReLU(),
        nn.Flatten(),
    )
    return convolutions.extend([nn.Linear(count_features(convolutions, shape), 20), nn.ReLU()])


def classification_network(shape: Shape) -> nn.Sequential:
    """The ST-CNN's, up to its last layer: [B, C, h, w] -> [B, features]."""
    return nn.Sequential(
        nn.AvgPool2d(2) if max(shape[1:]) > 28 else nn.Identity(),  # on the larger canvases
        nn.Conv2d(shape[0], 64, 9),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(64, 64, 7),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Flatten(),
    )


class SpatialTransformerNetwork(nn.Module):
    """A transformer, and a classifier that sees its view (section 4.1).

    Args:
        shape: (C, H, W) of an image.
        classes: How many there are.
        transformer: A `Transformer` in place of the paper's affine one.
        classifier: Any module from views [B, C, h, w] to [B, features], in place of the paper's.
        features: How many the classifier gives. By default they are counted on a blank view.
    """

    def __init__(
        self,
        shape: Shape = (1, 42, 42),
        classes: int = 10,
        *,
        transformer: nn.Module | None = None,
        classifier: nn.Module | None = None,
        features: int | None = None,
    ) -> None:
        super().__init__()
        if transformer is None:
            transformer = Transformer(localisation_network(shape), features=20)
        height, width = getattr(transformer, "size", None) or shape[1:]
        view = (shape[0], height, width)
        self.transformers = nn.ModuleList([transformer])  # A subclass may add more.
        self.classifier = classification_network(view) if classifier is None else classifier
        self.head = nn.Linear(features or count_features(self.classifier, view), classes)

    def forward(self, images: Tensor) -> Output:
        """images [B, C, H, W]."""
        views, coords, matrix = self.look(images)
        each = (images.shape[0], -1)  # B * N -> B, N
        views, coords = views.unflatten(0, each), coords.unflatten(0, each)
        logits = self.classify(views.flatten(1, 2))
        return Output(logits, views, coords, None if matrix is None else matrix.unflatten(0, each))

    def look(self, images: Tensor) -> Look:
        return self.transformers[0](images)

    def classify(self, views: Tensor) -> Tensor:
        """[B, N * C, h, w] -> logits [B, classes]."""
        return self.head(self.classifier(views))


def loss(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Cross-entropy with labels [B]. Nothing else tells the transformer where to look."""
    return F.cross_entropy(logits.float(), labels, label_smoothing=label_smoothing)


@torch.no_grad()
def count_features(network: nn.Module, shape: Shape) -> int:
    """How many values `network` gives for one image."""
    try:
        return copy.deepcopy(network).eval()(torch.zeros(1, *shape)).numel()
    except RuntimeError as error:
        raise ValueError(
            f"The layers do not fit images of shape {shape}. Use larger images, or layers of your "
            f"own. {error}"
        ) from error
