"""The rules for every layer: precision, repeatability, transforms and compilation."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from scatterzoo import layers
from scatterzoo.layers._scatter import groups

REDUCTIONS = ["replace", "sum", "mean", "prod", "min", "max", "logsumexp"]


def update(x, index, size, **options):
    base = x[:1].expand(size, -1) / 2
    return layers.scatter_nd_update(base, index[:, None], x, **options)


def along(fn, **fixed):
    return lambda x, index, size, **options: fn(x, index, 0, size, **fixed, **options)


LAYERS = {  # each takes rows, an index and a number of slots
    **{reduce: along(layers.scatter, reduce=reduce) for reduce in REDUCTIONS},
    **{f"update {reduce}": partial(update, reduce=reduce) for reduce in REDUCTIONS},
    "softmax": along(layers.scatter_softmax),
    "log_softmax": along(layers.scatter_log_softmax),
    "gather": lambda x, index, size, **options: layers.gather_nd(
        x[:size], index[:, None], **options
    ),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def problem(rows=9, width=3, slots=4):
    torch.manual_seed(0)
    return 1 + torch.randn(rows, width) / 20, torch.randint(slots, (rows,)), slots


def weights_for(out):
    return torch.arange(out.numel()).remainder(7).view(out.shape).to(out.dtype)


def forward_and_backward(fn, x, *arguments):
    x = x.clone().requires_grad_()
    out = fn(x, *arguments)
    return out.detach(), torch.autograd.grad(out, x, weights_for(out))[0]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_is_the_float32_result_rounded(name, dtype):
    x, index, size = problem(rows=2000)
    x, layer = x.to(dtype), partial(LAYERS[name], out_of_range="drop")
    index[0] = -1
    expected = [t.to(dtype) for t in forward_and_backward(layer, x.float(), index, size)]
    first = int("update" in name)  # the test's own base adds a rounded gradient to row 0
    for autocast in (False, True):
        with torch.autocast("cpu", enabled=autocast):
            out, grad = forward_and_backward(layer, x, index, size)
        assert_close(out, expected[0], atol=0, rtol=0)
        assert_close(grad[first:], expected[1][first:], atol=0, rtol=0)


def test_bfloat16_mean_of_a_thousand_threes():
    threes = torch.full((1000,), 3, dtype=torch.bfloat16)
    assert layers.scatter(threes, torch.zeros(1000).long(), reduce="mean").tolist() == [3]


def test_mixed_dtypes_are_promoted():
    out = layers.scatter_nd_update(torch.zeros(2), torch.tensor([[1]]), torch.ones(1).bfloat16())
    assert_close(out, torch.tensor([0.0, 1.0]))


@pytest.mark.usefixtures("two_threads")
def test_a_million_writes_into_a_thousand_slots():
    x, index, size = problem(1_000_000, 1, 1000)
    last = dict(zip(index.tolist(), range(len(index)), strict=True))
    winners = torch.tensor([last[slot] for slot in range(size)])
    assert torch.equal(LAYERS["replace"](x, index, size), x[winners])
    for name in ("replace", "sum", "gather"):
        first, second = (forward_and_backward(LAYERS[name], x, index, size) for _ in range(2))
        assert_close(first, second, atol=0, rtol=0)


@every_layer
@pytest.mark.usefixtures("two_threads")
def test_large_calls_repeat_their_bits_and_match_float64(layer):
    x, index, size = problem(rows=2**15, width=17, slots=3000)
    x, index = (x * 64).round() / 64, index.clamp(min=2)  # with ties and empty slots
    first, second = (forward_and_backward(layer, x, index, size) for _ in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(
        first,
        forward_and_backward(layer, x.double(), index, size),
        check_dtype=False,
        atol=1e-4,
        rtol=1e-4,
    )


@every_layer
def test_paths_for_large_input_have_every_derivative(layer, monkeypatch):
    x, index, size = problem()

    def derivatives():
        def fn(x):
            return layer(x, index, size).nan_to_num(neginf=0)

        return (
            forward_and_backward(fn, x),
            torch.autograd.functional.jacobian(fn, x, vectorize=True),
            torch.autograd.functional.hessian(lambda x: fn(x).square().sum(), x),
        )

    expected = derivatives()
    monkeypatch.setattr(groups, "_SORT_FROM", 1)
    monkeypatch.setattr(groups, "_LARGE", 0)
    monkeypatch.setattr(groups, "_PIECE", 6)
    assert_close(derivatives(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("width", [3, 32])
def test_large_calls_along_a_middle_axis(reduce, width):
    x, index, size = problem(rows=12_000 // width, width=8 * width, slots=100)
    x = x.unflatten(1, (8, width))
    middle = forward_and_backward(
        lambda x: layers.scatter(x.transpose(0, 1), index, 1, size, reduce).transpose(0, 1), x
    )
    out, backward = torch.func.vjp(lambda x: layers.scatter(x, index, 0, size, reduce), x)
    assert_close(middle, (out, *backward(weights_for(out))), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["replace", "sum", "mean", "gather"])
@pytest.mark.parametrize("rows", [9, 2**15])
def test_output_can_be_changed_in_place(name, rows):
    x, index, size = problem(rows)
    changed = forward_and_backward(lambda x: LAYERS[name](x, index, size).mul_(2), x)
    assert_close(changed, forward_and_backward(lambda x: LAYERS[name](x, index, size) * 2, x))


@pytest.mark.parametrize("name", ["sum", "max", "softmax", "gather"])
def test_an_index_changed_before_backward_is_an_error(name):
    x, index, size = problem(2**15)
    out = LAYERS[name](x.requires_grad_(), index, size)
    index.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@every_layer
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_torch_func(layer):
    x, index, size = problem()
    xs, indices = torch.stack([x, x.flip(0)]), torch.stack([index, index - 1])
    fn = partial(layer, size=size, out_of_range="drop")

    def loss(x, index):
        return fn(x, index).nan_to_num(neginf=0).square().sum()

    for in_dims in [(0, 0), (0, None), (None, 0)]:
        calls = [(xs[i * (in_dims[0] == 0)], indices[i * (in_dims[1] == 0)]) for i in (0, 1)]
        inputs = [t if d == 0 else t[0] for t, d in zip((xs, indices), in_dims, strict=True)]
        assert_close(torch.vmap(fn, in_dims)(*inputs), torch.stack([fn(*c) for c in calls]))
        expected = [torch.autograd.functional.jacobian(partial(loss, index=i), x) for x, i in calls]
        assert_close(torch.vmap(torch.func.grad(loss), in_dims)(*inputs), torch.stack(expected))
    expected = torch.autograd.functional.hessian(partial(loss, index=index), x)
    assert_close(torch.func.hessian(loss)(x, index), expected, atol=1e-4, rtol=1e-4)


def test_vmap_checks_sizes_and_ranges():
    x, indices = torch.ones(2, 2), torch.tensor([[0, 1], [2, 0]])
    assert torch.vmap(layers.scatter, (0, None))(x, indices[1]).tolist() == [[1, 0, 1]] * 2
    assert torch.vmap(partial(layers.scatter_argmax, dim_size=3))(x, indices)[1].tolist() == [
        1,
        -1,
        0,
    ]
    with pytest.raises(ValueError, match="dim_size is needed under vmap"):
        torch.vmap(layers.scatter)(x, indices)
    with pytest.raises(IndexError, match="got 2"):
        torch.vmap(partial(layers.scatter, dim_size=2))(x, indices)


def test_compile_in_one_graph():
    x, index, size = problem()
    chosen = [*REDUCTIONS, "update max", "softmax", "log_softmax", "gather"]

    def everything(x, index):
        outs = [LAYERS[name](x, index, size) for name in chosen]
        outs.append(layers.scatter(x, index - 1, 0, size, out_of_range="drop"))
        outs.append(layers.scatter_nd(index, x[:, 0], size))
        outs.append(layers.scatter_argmax(x, index, 0, size))
        return torch.cat([out.flatten() for out in outs])

    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True)
    assert_close(
        forward_and_backward(compiled, x, index), forward_and_backward(everything, x, index)
    )
    with pytest.raises(RuntimeError, match="index is out of range"):
        forward_and_backward(compiled, x, index - 1)


@every_layer
def test_meta_device(layer):
    x, index, size = problem()
    assert layer(x.to("meta"), index.to("meta"), size).shape == layer(x, index, size).shape


@every_layer
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_and_repeats(layer):
    x, index, size = problem(rows=5000, width=16, slots=300)

    def on_cuda(x):
        return layer(x.cuda(), index.cuda(), size).cpu()

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (forward_and_backward(on_cuda, x) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(before)
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, forward_and_backward(layer, x, index, size), atol=1e-4, rtol=1e-4)
