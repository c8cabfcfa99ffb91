"""The scatter layers against plain loops and finite differences, on seeded random problems."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from scatterzoo.layers import (
    gather_nd,
    scatter,
    scatter_argmax,
    scatter_argmin,
    scatter_log_softmax,
    scatter_nd,
    scatter_nd_update,
    scatter_softmax,
)

LOOPS = {  # how a list of numbers reduces, and what an empty one gives
    "replace": (lambda xs: xs[-1], 0),
    "sum": (sum, 0),
    "mean": (lambda xs: sum(xs) / len(xs), 0),
    "prod": (math.prod, 1),
    "min": (min, 0),
    "max": (max, 0),
    "logsumexp": (lambda xs: math.log(sum(map(math.exp, xs))), -math.inf),
}
POLICIES = ["raise", "drop", "clamp", "wrap"]


def places(shape):
    return itertools.product(*map(range, shape))


def settle(i, size, policy):
    if policy == "clamp":
        return min(max(i, 0), size - 1)
    if policy == "wrap":
        return i % size
    return i if 0 <= i < size else None


def values(shape):
    """Random, not contiguous, and wanting a gradient."""
    return torch.randn(*shape, 2, dtype=torch.float64)[..., 0].requires_grad_()


def draw(shape, size, policy):
    return torch.randint(size, shape) if policy == "raise" else torch.randint(-1, size + 2, shape)


def axis_problem(seed):
    """Returns src, the other arguments, and the places in src that reach each output place."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    dim, size, policy = rng.randrange(len(shape)), rng.randint(1, 4), POLICIES[seed % 4]
    shape[dim] = rng.choice([0, 1, 3, 5, 6, 7])
    index = draw(rng.choice([[shape[dim]], shape]), size, policy)
    members = {place: [] for place in places([*shape[:dim], size, *shape[dim + 1 :]])}
    for place in places(shape):
        slot = settle(int(index[place[dim] if index.ndim == 1 else place]), size, policy)
        if slot is not None:
            members[*place[:dim], slot, *place[dim + 1 :]].append(place)
    arguments = {
        "index": index.to(rng.choice([torch.int32, torch.int64])),
        "dim": rng.choice([dim, dim - len(shape)]),
        "dim_size": size,
        "out_of_range": policy,
    }
    return values(shape), arguments, members


def nd_problem(seed):
    """Returns base, updates, the other arguments, and the updates that reach each place."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch = [rng.randint(1, 2) for _ in range(rng.choice([0, 0, 1, 2]))]
    axes = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))]
    inner, points = rng.choice([[], [2], [1, 2]]), rng.choice([[], [0], [2], [5], [2, 2]])
    policy = POLICIES[seed % 4]
    indices = torch.zeros(*batch, *points, len(axes), dtype=rng.choice([torch.int32, torch.int64]))
    for k, size in enumerate(axes):
        indices[..., k] = draw([*batch, *points], size, policy)
    members = {place: [] for place in places([*batch, *axes, *inner])}
    for point in places([*batch, *points]):
        at = [settle(i, n, policy) for i, n in zip(indices[point].tolist(), axes, strict=True)]
        if None not in at:
            for rest in places(inner):
                members[*point[: len(batch)], *at, *rest].append((*point, *rest))
    arguments = {"indices": indices, "batch_dims": len(batch), "out_of_range": policy}
    return values([*batch, *axes, *inner]), values([*batch, *points, *inner]), arguments, members


def assert_reduces(out, reduce, src, members, base=None):
    fold, empty = LOOPS[reduce]
    expected = []
    for place, group in members.items():
        xs = ([] if base is None else [base[place].item()]) + [src[p].item() for p in group]
        expected.append(fold(xs) if xs else empty)
    assert list(places(out.shape)) == list(members)
    assert out.flatten().tolist() == pytest.approx(expected)


def assert_derivatives(fn, *inputs):
    """First and second, reverse and forward, and batched over gradients."""

    def finite(*xs):
        return fn(*xs).nan_to_num(neginf=0)

    if all(x.numel() for x in (*inputs, finite(*inputs))):
        gradcheck(finite, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        gradgradcheck(finite, inputs, fast_mode=True)
    else:
        assert not any(g.any() for g in torch.autograd.grad(0 * finite(*inputs).sum(), inputs))


@pytest.mark.parametrize("reduce", LOOPS)
def test_scatter(reduce):
    for seed in range(40):
        src, arguments, members = axis_problem(seed)
        fn = partial(scatter, reduce=reduce, **arguments)
        assert_reduces(fn(src), reduce, src, members)
        assert_derivatives(fn, src)


@pytest.mark.parametrize("reduce", LOOPS)
def test_scatter_nd(reduce):
    for seed in range(40):
        base, updates, arguments, members = nd_problem(seed)

        def fn(x, shape=base.shape, arguments=arguments):
            return scatter_nd(updates=x, shape=shape, reduce=reduce, **arguments)

        assert_reduces(fn(updates), reduce, updates, members)
        if seed < 12:
            assert_derivatives(fn, updates)


@pytest.mark.parametrize("reduce", LOOPS)
def test_scatter_nd_update(reduce):
    for seed in range(40):
        base, updates, arguments, members = nd_problem(seed)

        def fn(b, x, arguments=arguments):
            return scatter_nd_update(b, updates=x, reduce=reduce, **arguments)

        before = base.detach().clone()
        out = fn(base, updates)
        assert_reduces(out, reduce, updates, members, base)
        assert_derivatives(fn, base, updates)
        out.detach().zero_()
        assert torch.equal(base, before)


def test_gather_nd():
    for seed in range(60):
        source, like, arguments, members = nd_problem(seed)
        expected = torch.zeros_like(like)
        for place, group in members.items():
            for reader in group:
                expected[reader] = source[place].item()
        assert torch.equal(gather_nd(source, **arguments), expected)
        assert_derivatives(partial(gather_nd, **arguments), source)


@pytest.mark.parametrize("log", [False, True])
def test_softmaxes(log):
    for seed in range(40):
        src, arguments, members = axis_problem(seed)
        expected = torch.zeros_like(src)
        for group in members.values():
            for place in group:
                expected[place] = 1 / sum(math.exp((src[p] - src[place]).item()) for p in group)
        fn = partial(scatter_log_softmax if log else scatter_softmax, **arguments)
        torch.testing.assert_close(fn(src), expected.log() if log else expected)
        assert_derivatives(fn, src)


@pytest.mark.parametrize(("fn", "pick"), [(scatter_argmax, max), (scatter_argmin, min)])
def test_arg_functions(fn, pick):
    for seed in range(40):
        src, arguments, members = axis_problem(seed)
        src = src.detach().round()  # for ties
        expected = [
            pick(group, key=src.__getitem__)[arguments["dim"]] if group else -1
            for group in members.values()
        ]
        assert fn(src, **arguments).flatten().tolist() == expected
        assert fn(src.long(), **arguments).flatten().tolist() == expected


def test_products_with_zeros():
    for seed in range(40):
        src, arguments, members = axis_problem(seed)
        src = src.detach().relu().requires_grad_()
        fn = partial(scatter, reduce="prod", **arguments)
        assert_reduces(fn(src), "prod", src, members)
        assert_derivatives(fn, src)
