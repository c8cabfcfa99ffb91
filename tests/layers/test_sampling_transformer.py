"""The `SpatialTransformer` module."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from scatterzoo.layers import SpatialTransformer, sample, warp_projective, warp_similarity

KINDS = ["translation", "attention", "similarity", "affine", "projective", "tps"]
every_transform = pytest.mark.parametrize(
    "transform", [*KINDS, ["affine", "tps"], ["tps", "projective"]], ids=str
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def localiser(channels=2):
    return nn.Sequential(nn.Conv2d(channels, 2, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(2))


def build(*args, channels=2, **options):
    return SpatialTransformer(localiser(channels), 8, *args, **options)


def shaken(transformer):
    for parameter in transformer.regressors.parameters():
        nn.init.normal_(parameter, std=0.05)
    return transformer


def posed(transformer, *steps):
    for regressor, params in zip(transformer.regressors, steps, strict=True):
        regressor.bias.data[:] = torch.tensor(params)
    return transformer


@every_transform
def test_starts_at_the_identity(transform):
    x = torch.rand(3, 2, 6, 10)
    result = build(transform, heads=2).details(x)
    assert_close(result.output, x.repeat(1, 2, 1, 1))
    assert not result.params.any() and not result.off_image.any()


@every_transform
def test_gradients_are_true(transform):
    transformer = shaken(build(transform, size=(3, 4), heads=2, spline_points=3)).double()
    names, values = zip(*transformer.named_parameters(), strict=True)

    def run(x, *values):
        return torch.func.functional_call(transformer, dict(zip(names, values, strict=True)), x)

    x = torch.rand(2, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(run, (x, *values), fast_mode=True)
    assert all(g.any() for g in torch.autograd.grad(run(x, *values).sum(), values))


@every_transform
def test_details_describe_the_output(transform):
    x = torch.rand(3, 2, 6, 10)
    result = shaken(build(transform, size=(4, 5), heads=2, zoom=1.3)).details(x)
    assert (result.matrix is None) == ("tps" in transform)
    for head, output in enumerate(result.output.split(2, dim=1)):
        assert_close(sample(x, result.coords[:, head]), output)
        if result.matrix is not None:
            assert_close(warp_projective(x, result.matrix[:, head], (4, 5)), output)


@every_transform
def test_an_empty_batch(transform):
    assert build(transform, heads=2)(torch.ones(0, 2, 4, 5)).shape == (0, 4, 4, 5)


def test_another_size_resizes_and_zoom_crops_the_middle():
    x = torch.rand(1, 2, 8, 12)
    assert_close(build(size=(5, 4))(x), F.interpolate(x, (5, 4), mode="bilinear"))
    assert_close(build(size=(4, 6), zoom=2)(x), x[..., 2:6, 3:9])


def test_a_turn_is_a_turn_on_an_oblong_image():
    x = torch.rand(1, 2, 20, 40)
    transformer = posed(build("similarity"), [0, 0, 0, math.pi / 4])
    assert_close(transformer(x), warp_similarity(x, angle=-math.pi / 4), atol=1e-4, rtol=0)


def test_spline_parameters_move_the_grid_points():
    moves = 0.1 * torch.randn(3, 3, 2)
    # The grid reaches the view's edges, which the outer pixels of a fine output nearly do.
    transformer = posed(build("tps", spline_points=3, size=(201, 201)), moves.flatten().tolist())
    coords = transformer.details(torch.rand(1, 2, 10, 20)).coords[0, 0]
    grid = torch.cartesian_prod(torch.linspace(-0.5, 9.5, 3), torch.linspace(-0.5, 19.5, 3))
    assert_close(coords[::100, ::100], grid.view(3, 3, 2) + 10 * moves, atol=0.1, rtol=0)


def test_steps_sample_the_original_once():
    """Half the image leaves the view and comes back, after a fractional shift, unharmed."""
    x = torch.rand(1, 2, 8, 8)
    transformer = posed(build("translation", steps=2), [0, 1.1], [0, -1.1])
    assert_close(transformer(x), x)


def test_a_later_step_sees_and_refines_the_view_so_far():
    x = torch.rand(1, 2, 8, 8)
    first, second = localiser(), localiser()
    seen = []
    second.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    transformer = SpatialTransformer(
        [first, second], 8, ["similarity", "translation"], boundary="wrap"
    )
    output = posed(transformer, [0, 0, 0, -math.pi / 2], [0, 0.25])(x)
    assert_close(seen, [x.rot90(1, (2, 3))])
    assert_close(output, seen[0].roll(-1, 3))


def test_heads_are_independent_through_several_steps():
    x = torch.rand(3, 2, 6, 6)
    pair = shaken(build(heads=2, steps=2))
    for head, output in enumerate(pair(x).split(2, dim=1)):
        single = SpatialTransformer(pair.localisers[0], 8, steps=2)
        state = pair.regressors.state_dict()
        single.regressors.load_state_dict({k: v[head : head + 1] for k, v in state.items()})
        assert_close(single(x), output)


@pytest.mark.parametrize("convert", [list, torch.tensor], ids=["list", "tensor"])
def test_a_blank_normalised_image_gives_no_reason_to_zoom(convert):
    background = [-0.4, 1.5]
    x = torch.tensor(background).reshape(1, 2, 1, 1).expand(1, 2, 8, 8)
    transformer = posed(build("attention", fill=convert(background)), [0, 0, 0.2])
    output = transformer(x)
    output.sum().backward()
    assert_close(output, x)
    assert transformer.regressors[0].bias.grad.abs().max() < 1e-4


def test_a_fill_parameter_is_learned():
    transformer = build(zoom=0.5, fill=nn.Parameter(torch.zeros(2)))
    transformer(torch.rand(1, 2, 4, 4)).sum().backward()
    assert_close(dict(transformer.named_parameters())["fill"].grad, torch.tensor([12.0, 12.0]))


def test_drift_off_the_image_shows():
    transformer = posed(build("translation", heads=3), [[0, 0], [0, 1], [5, 0]])
    assert transformer.details(torch.rand(1, 2, 8, 8)).off_image.tolist() == [[0, 0.5, 1]]


@pytest.mark.parametrize("transform", ["affine", "tps"])
def test_coordinates_stay_in_float32(transform):
    x = torch.rand(1, 2, 4, 1024)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(build(transform)(x), x, atol=1e-3, rtol=0)
    result = build(transform).bfloat16().details(x.bfloat16())
    assert result.coords.dtype == torch.float32
    assert_close(result.output, x.bfloat16(), atol=1e-3, rtol=0)


def test_gradients_for_each_example():
    transformer, x = shaken(build(["affine", "tps"])).double(), torch.rand(2, 2, 6, 6).double()
    params = dict(transformer.named_parameters())

    def loss(params, image):
        return torch.func.functional_call(transformer, params, image[None]).square().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, x)
    expected = torch.autograd.grad(loss(params, x[1]), list(params.values()))
    assert_close([g[1] for g in found.values()], list(expected))


def test_compiles_as_one_graph():
    transformer = shaken(build(["projective", "tps"], fill=[1.0, 2.0], size=4, antialias=True))
    x = torch.rand(2, 2, 8, 8)
    compiled = torch.compile(transformer, fullgraph=True, backend="eager")
    assert_close(compiled(x), transformer(x), atol=1e-4, rtol=0)


def test_learns_to_centre_a_blob():
    line = torch.arange(12.0) - 5.5
    blob = torch.exp(-(line[:, None] ** 2 + line**2) / 8).expand(64, 1, 12, 12)
    x = warp_similarity(blob, shift=4 * torch.rand(64, 2) - 2)
    transformer = SpatialTransformer(nn.Flatten(), 144, "translation")
    optimizer = torch.optim.Adam(transformer.parameters(), lr=0.003)
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(transformer(x), blob).backward()
        optimizer.step()
    assert F.mse_loss(transformer(x), blob) < 0.05 * F.mse_loss(x, blob)


WRONG_CALLS = {
    "transform": (lambda: build("spline"), "one of translation.*tps"),
    "heads": (lambda: build(heads=0), "heads must be"),
    "zoom": (lambda: build(zoom=0), "zoom must be"),
    "fill": (lambda: build(fill=torch.ones(2, requires_grad=True)), "nn.Parameter"),
    "localisers": (lambda: SpatialTransformer([localiser()] * 2, 8, steps=3), "3 steps, got 2"),
    "features": (
        lambda: SpatialTransformer(localiser(), 6)(torch.ones(1, 2, 4, 4)),
        r"features=6\], got \[1, 2, 2, 2\]",
    ),
    "no batch": (lambda: build()(torch.ones(2, 4, 4)), r"\[B, C, H, W\]"),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_wrong_calls_say_what_is_wrong(name):
    call, message = WRONG_CALLS[name]
    with pytest.raises(ValueError, match=message):
        call()
