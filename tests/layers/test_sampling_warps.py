"""Warps, their transforms and anti-aliasing."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.interpolate import RBFInterpolator
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from scatterzoo.layers import (
    affine_coords,
    homography_from_corners,
    off_image_share,
    projective_coords,
    sample,
    similarity_matrix,
    thin_plate_coords,
    warp_affine,
    warp_projective,
    warp_similarity,
    warp_thin_plate,
)

SQUARE = torch.tensor([[0.0, 0], [0, 9], [9, 9], [9, 0]])
FIVE = torch.cat([SQUARE, torch.tensor([[4.0, 5]])])

# Each warp as a function of the images and one tensor of parameters, with its identity.
WARPS = {
    "affine": (warp_affine, torch.eye(2, 3)),
    "projective": (warp_projective, torch.eye(3)),
    "similarity": (
        lambda x, p, **kw: warp_similarity(
            x, angle=p[..., 0], scale=p[..., 1], shift=p[..., 2:], **kw
        ),
        torch.tensor([0.0, 1, 0, 0]),
    ),
    "corners": (
        lambda x, p, **kw: warp_projective(x, homography_from_corners(p, SQUARE), **kw),
        SQUARE,
    ),
    "spline inputs": (lambda x, p, **kw: warp_thin_plate(x, FIVE, p, **kw), FIVE),
    "spline outputs": (lambda x, p, **kw: warp_thin_plate(x, p, FIVE, **kw), FIVE),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def near(identity, batch=2):
    return identity.double() + 0.03 * torch.randn(batch, *identity.shape, dtype=torch.float64)


@pytest.mark.parametrize("name", WARPS)
class TestEveryWarp:
    @pytest.mark.parametrize("antialias", [False, True])
    @pytest.mark.parametrize("order", [0, 1, 3])
    def test_the_identity_keeps_ones_up_to_the_corners(self, name, order, antialias):
        warp, identity = WARPS[name]
        ones = torch.ones(1, 1, 4, 4)
        assert_close(warp(ones, identity, order=order, antialias=antialias), ones)

    def test_a_wide_identity_under_bfloat16_autocast_is_the_input(self, name):
        warp, identity = WARPS[name]
        x = torch.rand(2, 1, 3, 1024)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(warp(x, identity), x, atol=1e-3, rtol=0)
        assert_close(warp(x.bfloat16(), identity.bfloat16()), x.bfloat16(), atol=1e-3, rtol=0)

    def test_autocast_changes_nothing(self, name):
        warp, identity = WARPS[name]
        x, params = torch.rand(2, 1, 30, 30), near(identity).float()
        with torch.autocast("cpu", torch.bfloat16):
            result = warp(x, params, antialias=True)
        assert torch.equal(result, warp(x, params, antialias=True))

    def test_first_and_second_derivatives(self, name):
        warp, identity = WARPS[name]
        inputs = torch.rand(2, 2, 5, 6).double().requires_grad_(), near(identity).requires_grad_()
        assert gradcheck(lambda x, p: warp(x, p, size=(4, 7)), inputs, fast_mode=True)
        assert gradgradcheck(lambda x, p: warp(x, p, size=(4, 7)), inputs, fast_mode=True)

    def test_a_batch_is_its_examples_one_by_one(self, name):
        warp, identity = WARPS[name]
        x, params = torch.rand(3, 2, 8, 9).double(), near(identity, 3)

        def one(image, p):
            return warp(image[None], p, size=6, antialias=True)[0]

        expected = torch.stack([one(*pair) for pair in zip(x, params, strict=True)])
        assert_close(warp(x, params, size=6, antialias=True), expected)
        assert_close(torch.func.vmap(one)(x, params), expected)

    def test_an_empty_batch(self, name):
        warp, identity = WARPS[name]
        for params in identity, near(identity, 0):
            assert warp(torch.ones(0, 2, 4, 4), params, antialias=True).shape == (0, 2, 4, 4)


@pytest.mark.parametrize("size", [(9,), (7, 9), (4, 5, 6)], ids=str)
def test_affine_equals_scipy(size):
    ndim = len(size)
    x = torch.rand(size, dtype=torch.float64)
    matrix = (torch.eye(ndim, ndim + 1) + 0.3 * torch.randn(ndim, ndim + 1)).double()
    out = tuple(n + 2 for n in size)
    expected = ndimage.affine_transform(x, matrix, output_shape=out, order=1, mode="grid-constant")
    assert_close(warp_affine(x[None, None], matrix, out)[0, 0], torch.from_numpy(expected))


class TestSimilarity:
    def test_a_turned_disc_in_an_oblong_image_stays_round(self):
        rows, columns = torch.arange(20.0)[:, None] - 9.5, torch.arange(40.0) - 19.5
        disc = torch.sigmoid(7 - rows.hypot(columns))[None, None]
        inner = rows.hypot(columns) < 9
        assert (warp_similarity(disc, angle=math.pi / 4) - disc)[0, 0, inner].abs().max() < 0.03

    def test_angles_are_anticlockwise(self):
        x = torch.rand(1, 1, 3, 5)
        assert_close(warp_similarity(x, (5, 3), angle=math.pi / 2), x.rot90(1, (2, 3)))

    def test_shifts_are_down_and_right(self):
        x = torch.rand(1, 1, 4, 5)
        assert_close(warp_similarity(x, shift=(1, 2), boundary="wrap"), x.roll((1, 2), (2, 3)))

    def test_scale_magnifies(self):
        x = torch.rand(1, 1, 4, 5)
        expected = F.interpolate(x, scale_factor=2, mode="bilinear")
        assert_close(warp_similarity(x, (8, 10), scale=2, boundary="border"), expected)


class TestHomography:
    def test_by_hand(self):
        coords = projective_coords(torch.tensor([[2.0, 0, 1], [0, 1, 0], [0, 0.5, 1]]), (2, 3))
        assert coords[0, 1, 2].tolist() == [1.5, 1]

    @pytest.mark.parametrize("side", [9, 900])
    def test_corners_read_their_partners(self, side):
        corners = SQUARE / 9 * side
        partners = corners + side * 0.1 * torch.randn(2, 4, 2)
        coords = projective_coords(homography_from_corners(corners, partners), side + 1)
        assert_close(coords[:, *corners.long().T], partners, atol=1e-5 * side, rtol=0)

    def test_recovers_a_known_matrix(self):
        matrix = torch.tensor([[[1.1, 0.2, -3], [0.1, 0.9, 2], [0.01, -0.02, 1]]])
        partners = projective_coords(matrix, 10)[:, *SQUARE.long().T]
        assert_close(homography_from_corners(SQUARE, partners), matrix)

    def test_equal_corners_are_named(self):
        corners = SQUARE.repeat(2, 1, 1)
        corners[1, 3] = corners[1, 1]
        with pytest.raises(ValueError, match=r"input_corners.*example 1 numbers 1 and 3.*9\.0"):
            homography_from_corners(SQUARE, corners)

    def test_corners_on_a_line_are_named(self):
        with pytest.raises(ValueError, match="output_corners.*numbers 0, 2 and 3"):
            homography_from_corners([[0, 0], [0, 9], [3, 3], [5, 5]], SQUARE)

    def test_the_horizon_reads_the_fill(self):
        matrix = torch.tensor([[1.0, 0, 0], [0, 1, 0], [-0.5, 0, 1]], requires_grad=True)
        result = warp_projective(torch.ones(1, 1, 4, 4), matrix, fill=5.0)
        result.sum().backward()
        assert result[0, 0, 2].tolist() == [5] * 4
        assert matrix.grad.isfinite().all()


class TestThinPlate:
    @pytest.mark.parametrize("size", [(8, 11), (4, 5, 6)], ids=str)
    def test_equals_scipy(self, size):
        points = torch.rand(9, len(size), dtype=torch.float64) * torch.tensor(size)
        partners = points + torch.randn_like(points)
        grid = torch.cartesian_prod(*map(torch.arange, size))
        expected = RBFInterpolator(points, partners, kernel="thin_plate_spline")(grid)
        coords = thin_plate_coords(points, partners, size)
        assert_close(coords.reshape(grid.shape), torch.from_numpy(expected))

    def test_points_read_their_partners_on_a_large_image_in_float32(self):
        points = torch.cartesian_prod(torch.linspace(0, 40, 5), torch.linspace(0, 2000, 5))
        partners = points + 3 * torch.randn(2, 25, 2)
        coords = thin_plate_coords(points, partners, (41, 2001))
        assert_close(coords[:, *points.long().T], partners, atol=0.05, rtol=0)

    def test_heavy_smoothing_gives_the_best_affine_fit(self):
        points = torch.cat([FIVE, FIVE[:1]]).double()  # with smoothing, points may repeat
        partners = points + torch.randn_like(points)
        fit = torch.linalg.lstsq(F.pad(points, (0, 1), value=1), partners).solution.T
        coords = thin_plate_coords(points, partners, 10, smoothing=1e9)
        assert_close(coords, affine_coords(fit, 10), atol=1e-6, rtol=0)


class TestAntialias:
    @pytest.mark.parametrize("shrink", [(3, 3), (1, 5), (3, 1)], ids=str)
    def test_equals_pytorchs_resize_away_from_the_edges(self, shrink):
        x = torch.rand(2, 2, 30, 45)
        size = (30 // shrink[0], 45 // shrink[1])
        matrix = [[shrink[0], 0, (shrink[0] - 1) / 2], [0, shrink[1], (shrink[1] - 1) / 2]]
        expected = F.interpolate(x, size, mode="bilinear", antialias=True)
        result = warp_affine(x, matrix, size, antialias=True)
        assert_close(result[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=1e-4, rtol=0)

    @pytest.mark.parametrize("boundary", ["constant", "wrap"])
    @pytest.mark.parametrize("ndim", [1, 2, 3])
    def test_fine_stripes_turn_grey(self, ndim, boundary):
        matrix = 2 * torch.eye(ndim, ndim + 1)
        matrix[:, -1] = 0 if boundary == "wrap" else 2
        for dim in range(ndim):
            stripes = (torch.arange(12.0) % 2).expand(2, 2, *[12] * ndim).movedim(-1, 2 + dim)
            plain = warp_affine(stripes, matrix, 4, boundary=boundary)
            smooth = warp_affine(stripes, matrix, 4, boundary=boundary, antialias=True)
            assert plain.max() < 1e-4
            assert_close(smooth, torch.full_like(smooth, 0.5))

    def test_turning_and_enlarging_blur_nothing_and_edges_stay_bright(self):
        x = torch.rand(2, 1, 16, 16)
        pose = {"angle": 0.7, "scale": torch.tensor([1.0, 2.0])}
        assert_close(warp_similarity(x, **pose, antialias=True), warp_similarity(x, **pose))
        small = warp_similarity(torch.ones_like(x), 4, scale=0.25, antialias=True)
        assert_close(small, torch.ones_like(small))

    @pytest.mark.parametrize("step", [1, 2])
    def test_points_that_are_not_finite_do_not_change_the_blur(self, step):
        image = torch.rand(1, 1, 16, 16)
        coords = affine_coords(step * torch.eye(2, 3), 8)
        holes = torch.rand(1, 8, 8, 1) < 0.2
        found = sample(image, coords.masked_fill(holes, torch.nan), antialias=True)
        expected = sample(image, coords, antialias=True).masked_fill(holes[None, ..., 0], torch.nan)
        assert_close(found, expected, equal_nan=True)

    def test_the_blur_is_part_of_the_derivative(self):
        x = torch.rand(2, 1, 9, 10, dtype=torch.float64, requires_grad=True)
        matrix = near(2.5 * torch.eye(2, 3)).requires_grad_()

        def warp(x, matrix):
            return warp_affine(x, matrix, 3, antialias=True)

        assert gradcheck(warp, (x, matrix), fast_mode=True, check_forward_ad=True)
        assert gradgradcheck(warp, (x, matrix), fast_mode=True)

    @pytest.mark.parametrize("scale", [1e-3, 1e-30, math.nan])
    @pytest.mark.parametrize("size", [1, 3])
    def test_a_wild_transform_spares_the_rest_of_the_batch(self, scale, size):
        x = torch.rand(2, 1, 8, 8)
        result = warp_similarity(x, size, scale=torch.tensor([scale, 0.5]), antialias=True)
        assert_close(result[1:], warp_similarity(x[1:], size, scale=0.5, antialias=True))


def test_off_image_share():
    matrix = similarity_matrix((4, 8), shift=torch.tensor([[0, 0], [0, 2], [9, 0], [math.nan, 0]]))
    assert off_image_share(affine_coords(matrix, (4, 8)), (4, 8)).tolist() == [0, 0.25, 1, 1]


def test_the_alignment_example_finds_the_warp():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "align_images.py"))
    assert example["main"]() < 0.25


X = torch.ones(2, 1, 4, 4)
WRONG_CALLS = {
    "projective as affine": (lambda: warp_affine(X, torch.eye(3)), "is projective"),
    "affine as projective": (lambda: warp_projective(X, torch.eye(2, 3)), "is affine"),
    "3-D matrix": (lambda: warp_affine(X, torch.eye(3, 4)), "3-D transform needs x"),
    "no channels": (lambda: warp_affine(X[:, 0], torch.eye(2, 3)), r"\[B, C, \*size\]"),
    "batch": (lambda: warp_affine(X, torch.ones(3, 2, 3)), "each of the 2 images, got 3"),
    "size": (lambda: warp_affine(X, torch.eye(2, 3), X.shape), "size must be 2"),
    "zero scale": (lambda: warp_similarity(X, scale=0), "scale must not be 0"),
    "shift": (lambda: warp_similarity(X, shift=1.0), r"shift \[2\]"),
    "angles": (lambda: similarity_matrix(4, angle=torch.ones(2), scale=torch.ones(3)), "one B"),
    "volume": (lambda: warp_similarity(X[None]), "warp_affine"),
    "five corners": (lambda: homography_from_corners(FIVE, FIVE), "thin_plate_coords"),
    "unpaired": (lambda: thin_plate_coords(FIVE, SQUARE, 4), "pair up"),
    "two points": (lambda: thin_plate_coords(FIVE[:2], FIVE[:2], 4), "at least 3"),
    "repeat": (lambda: thin_plate_coords(FIVE[[0, 1, 2, 1]], SQUARE, 4), "numbers 1 and 3"),
    "line": (lambda: thin_plate_coords([[0, 0], [1, 1], [2, 2]], FIVE[:3], 4), "one line"),
    "smoothing": (lambda: thin_plate_coords(FIVE, FIVE, 4, smoothing=-1), "smoothing"),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_wrong_calls_say_what_is_wrong(name):
    call, message = WRONG_CALLS[name]
    with pytest.raises(ValueError, match=message):
        call()
