import numpy as np
import pytest
from PIL import Image

from scatterzoo.models.stn.module import SpatialTransformerTask


@pytest.fixture(scope="session")
def make_task():
    """A small untrained task."""

    def make(**changes):
        settings = {
            "transform": "affine",
            "localiser": "shrink8 dense8",
            "classifier": "conv4x3 pool2 dense8",
            "view": None,
            "zoom": 1,
            "steps": 2,
            "heads": 1,
            "per_channel": False,
            "batch_norm": True,
            "dropout": 0,
            "label_smoothing": 0,
            "localiser_rate": 0.1,
            "classes": ["a", "b", "c"],
            "channels": 1,
            "size": (12, 16),
        }
        return SpatialTransformerTask(**settings | changes)

    return make


@pytest.fixture(scope="session")
def write_bars():
    """Writes classes of dark bars on paper, in mixed sizes, colours and formats."""

    def write(folder, count=12, classes=("lying", "standing")):
        random = np.random.default_rng(0)
        for name in classes:
            (folder / name).mkdir(parents=True)
            for i in range(count):
                height = int(random.integers(24, 40))
                pixels = np.full((height, 2 * height, 3), 230, np.uint8)
                row, column = height // 2 + random.integers(-3, 4, 2) + (0, height // 2)
                down, across = (2, 9) if name == "lying" else (8, 2)
                pixels[row - down : row + down, column - across : column + across] = (90, 20, 20)
                image = Image.fromarray(pixels).convert(("RGB", "L")[i % 2])
                image.save(folder / name / f"{i}.{('png', 'JPG', 'bmp')[i % 3]}")
        return folder

    return write
