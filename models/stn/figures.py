"""Pictures of where the transformer looks."""

from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from scatterzoo.core.task import History

_COLOURS = ("#ff7f0e", "#17becf", "#2ca02c", "#e377c2")
_MOMENTS = 5  # rows of the figure over training


def draw_views(
    images: Tensor, outlines: Tensor, views: Tensor, labels: Sequence[str], guesses: Sequence[str]
) -> Figure:
    """A column an example: its image [C, H, W] with the sampled regions, and below it each view."""
    count = views.shape[1]
    names = ["input", *(["view"] if count == 1 else [f"view {n + 1}" for n in range(count)])]
    figure, axes = _grid(names, images)
    for column, (label, guess) in enumerate(zip(labels, guesses, strict=True)):
        _show(axes[0][column], images[column], outlines[column])
        for row, view in enumerate(views[column], 1):
            _show(axes[row][column], view)
        wrong = guess != label
        axes[0][column].set_title(
            f"{guess[:16]}\nnot {label[:12]}" if wrong else guess[:16],
            color="#d62728" if wrong else "black",
            fontsize=9,
            parse_math=False,
        )
    return figure


def draw_training(images: Tensor, history: History) -> Figure:
    """A row for each of a few validations, with the regions that were sampled then."""
    shares = torch.linspace(0, 1, _MOMENTS) ** 2  # Most of the movement comes early.
    moments = [history[i] for i in (shares * (len(history) - 1)).ceil().int().unique().tolist()]
    figure, axes = _grid([f"step {step:,}" for step, _ in moments], images)
    for row, (_, outlines) in zip(axes, moments, strict=True):
        for cell, image, outline in zip(row, images, outlines, strict=False):
            _show(cell, image, outline)
    return figure


def _grid(rows: Sequence[str], images: Tensor) -> tuple[Figure, list[list[Axes]]]:
    height = min(max(images.shape[2] / images.shape[3], 0.6), 1.6)
    size = (1.15 * len(images) + 0.3, 1.15 * height * len(rows) + 0.3)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(len(rows), len(images), squeeze=False)
    for row, name in zip(axes, rows, strict=True):
        row[0].set_ylabel(name, fontsize=9)
    return figure, axes.tolist()


def _show(axes: Axes, image: Tensor, outlines: Tensor | None = None) -> None:
    """An image, and closed outlines [N, P, 2] with a dot at each view's top left corner."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.amax(0)
    axes.imshow(pixels.clamp(0, 1).cpu(), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], frame_on=False)
    if outlines is None:
        return
    for number, outline in enumerate(outlines.float()):
        colour = _COLOURS[number % len(_COLOURS)]
        axes.plot(outline[:, 1], outline[:, 0], color=colour, linewidth=1.2)
        axes.plot(outline[0, 1], outline[0, 0], "o", color=colour, markersize=3)
    height, width = image.shape[1:]
    axes.set(
        xlim=(-0.1 * width - 0.5, 1.1 * width - 0.5), ylim=(1.1 * height - 0.5, -0.1 * height - 0.5)
    )
