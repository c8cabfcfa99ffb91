import gzip
import math

import pytest
import torch

from scatterzoo.core.data import seeded
from scatterzoo.core.errors import UserError
from scatterzoo.data.images.distortions import CANVAS, add_clutter, distort

SMALL = ("model=stn", "data.train_size=40", "data.val_size=130", "data.test_size=20")


def blobs(row, column, distortion, count=1000):
    """The mass and the centre of a small blob at (row, column) of a digit, once distorted."""
    line = torch.arange(28.0)
    blob = torch.exp(-((line[:, None] - row) ** 2 + (line - column) ** 2) / 3)
    images = distort(blob.expand(count, 1, 28, 28), distortion, seeded(0))[:, 0]
    mass, line = images.sum((1, 2)), torch.arange(images.shape[1]) - (images.shape[1] - 1) / 2
    centre = torch.stack([images.sum(2) @ line, images.sum(1) @ line], 1) / mass[:, None]
    return mass / blob.sum(), centre


@pytest.mark.parametrize(
    ("distortion", "degrees", "scales"), [("r", 90, (1, 1)), ("rts", 45, (0.7, 1.2))]
)
def test_turns_and_scales_span_the_papers_ranges(distortion, degrees, scales):
    arm = blobs(13.5, 21.5, distortion)[1] - blobs(13.5, 13.5, distortion)[1]
    angle, scale = torch.atan2(*arm.T) * 180 / math.pi, arm.norm(dim=1) / 8
    assert [angle.min(), angle.max()] == pytest.approx([-degrees, degrees], abs=1.5)
    assert [scale.min(), scale.max()] == pytest.approx(scales, abs=0.02)


@pytest.mark.parametrize(("distortion", "farthest"), [("rts", (42 - 0.7 * 28) / 2), ("tc", 16)])
def test_digits_go_anywhere_on_the_canvas(distortion, farthest):
    centre = blobs(13.5, 13.5, distortion)[1]
    assert (centre.amin(0) < 1 - farthest).all() and (centre.amax(0) > farthest - 1).all()
    assert centre.abs().max() < farthest + 0.1


def test_the_spline_moves_its_points_by_the_papers_noise():
    mass, centre = blobs(13.5, 13.5, "e")
    # The centre averages its four nearest points, each moved by 1.5 pixels.
    assert 0.9 < centre.std() < 1.5
    assert mass.mean() == pytest.approx((0.75**2 + 0.75 + 1) / 3, abs=0.1)


def test_the_projection_matches_corners_moved_by_five_pixels():
    # A square's centre goes to where the diagonals of its image cross.
    square = 14 * torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
    directions = torch.nn.functional.normalize(torch.randn(4000, 4, 2), dim=2)
    a, b, c, d = (
        square * (0.75 + torch.rand(4000, 1, 1) / 4) + 5 * torch.randn(4000, 4, 1) * directions
    ).unbind(1)
    along = torch.linalg.solve(torch.stack([c - a, b - d], 2), b - a)
    expected = (a + along[:, :1] * (c - a))[((along > 0) & (along < 1)).all(1)]
    found = blobs(13.5, 13.5, "p")[1].nan_to_num()
    assert found.norm(dim=1).median() == pytest.approx(
        float(expected.norm(dim=1).median()), rel=0.1
    )


def test_clutter_is_six_squares_of_six():
    pool = torch.full((3, 28, 28), 17, dtype=torch.uint8)
    images = add_clutter(torch.zeros(5, 1, 60, 60), pool, seeded(0))
    torch.testing.assert_close(images.sum((1, 2, 3)), torch.full((5,), 6 * 36 * 17 / 255))


@pytest.mark.parametrize("distortion", CANVAS)
def test_held_out_examples_are_fixed_and_training_ones_are_not(build, distortion):
    _, data = build(*SMALL, f"data.distortion={distortion}", "data.wobble=1")
    _, other = build(*SMALL, f"data.distortion={distortion}", "seed=5", "data.wobble=0")
    whole = data.batch("val", list(range(130)), seeded(0)).images
    assert whole.shape == (130, 1, CANVAS[distortion], CANVAS[distortion])
    assert whole.min() >= 0 and whole.max() <= 1.0001
    assert torch.equal(other.batch("val", [129, 3], seeded(1)).images, whole[[129, 3]])
    first, again, later = (data.batch("train", [0, 1], seeded(s)).images for s in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, later)


def test_addition_labels_are_the_sums_of_the_channels(build):
    plain = build(*SMALL, "data.distortion=none")[1].batch("test", list(range(20)), seeded(0))
    task, data = build(*SMALL, "data.distortion=none", "data.digits=2")
    pairs = data.batch("test", list(range(20)), seeded(0))
    nearest = torch.cdist(pairs.images.flatten(2), plain.images.flatten(1)).argmin(2)
    assert torch.equal(plain.labels[nearest].sum(1), pairs.labels)
    assert task.classes == [str(n) for n in range(19)]


def test_a_model_for_another_canvas_is_refused(build):
    metadata = build(*SMALL)[1].model_metadata
    with pytest.raises(UserError, match="takes 1x42x42.*data.distortion=r .*makes 1x28x28"):
        build(*SMALL, "data.distortion=r")[1].use_metadata(metadata)


def write_idx(folder, name, values, packed):
    header = bytes([0, 0, 8, values.ndim]) + b"".join(n.to_bytes(4, "big") for n in values.shape)
    content = header + values.byte().numpy().tobytes()
    path = folder / "MNIST" / "raw" / (name + ".gz" * packed)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if packed else content)
    return path


@pytest.mark.parametrize("packed", [True, False])
def test_mnist_splits_are_disjoint_and_damage_is_named(build, tmp_path, packed):
    shades = torch.arange(30)
    images = shades[:, None, None].expand(30, 28, 28)
    path = write_idx(tmp_path, "train-images-idx3-ubyte", images, packed)
    write_idx(tmp_path, "train-labels-idx1-ubyte", shades % 10, packed)
    words = ["experiment=stn_mnist", f"data_dir={tmp_path}", "data.val_size=7"]
    _, data = build(*words, "data.distortion=none", "data.wobble=0")
    seen = []
    for split, size in (("train", 23), ("val", 7)):
        assert data.size(split) == size
        batch = data.batch(split, list(range(size)), seeded(0))
        shade = (255 * batch.images[:, 0, 14, 14]).round().long()
        assert torch.equal(shade % 10, batch.labels)
        seen += shade.tolist()
    assert sorted(seen) == shades.tolist()
    assert seen[-7:] == [26, 11, 20, 29, 17, 23, 14]  # as in the first release

    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="train-images-idx3-ubyte.* is damaged"):
        build(*words)
