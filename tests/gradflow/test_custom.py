import operator
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from scatterzoo.gradflow import check_gradient, custom_gradient, gradients, override_gradient


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def slope(fn):
    x = leaf(0.7)
    return gradients(fn(x * 1), x)[0].item()


def times(factor):
    return lambda grad, output, x: grad * factor


@custom_gradient
def softplus(x, scale=1.0):
    e = torch.exp(x * scale)
    return torch.log1p(e), lambda grad: grad * scale * (1 - 1 / (1 + e))


def test_the_hand_written_backward_is_used():
    assert gradients(softplus(x := leaf(100), scale=2.0), x)[0].item() == 2
    assert slope(custom_gradient(lambda x: (x, lambda grad: -grad))) == -1
    assert torch.func.grad(softplus)(torch.tensor(0.0)) == 0.5


def test_second_derivatives_are_right_or_refused():
    assert torch.autograd.gradgradcheck(softplus, (leaf(-1, 0.5),))

    @custom_gradient
    def noisy(x):
        noise = torch.rand_like(x)
        return x * noise, lambda grad: grad * noise

    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradients(noisy(x := leaf(1, 2)), x, create_graph=True)


def test_several_inputs_and_outputs():
    @custom_gradient
    def both(a, index, b):
        return (a + b, a - b), lambda s, d: (s + d, None, s - d)

    a, b = leaf(1), leaf(2)
    total, difference = both(b=b, index=torch.tensor(0), a=a)
    assert [g.item() for g in gradients(total + 3 * difference, [a, b])] == [4, -2]


def test_the_result_may_be_changed_in_place_and_is_freed_at_once():
    held = []

    @custom_gradient
    def exp(x):
        y = x.exp()
        held.append(weakref.ref(y))
        return y, lambda grad: grad * y

    assert gradients(exp(x := leaf(0)).add_(5), x)[0].item() == 1
    assert held[0]() is None


def in_place_multiply(x):
    x *= 3
    return x


SPELLINGS = {
    "round": (torch.round, [torch.round, lambda x: x.round(), lambda x: x.round_()]),
    "round-by-name": ("round", [torch.special.round, lambda x: torch.round(input=x, decimals=1)]),
    "mul": (torch.mul, [lambda x: x * 3, lambda x: 3 * x, lambda x: x.multiply(3)]),
    "imul": (operator.mul, [in_place_multiply]),
    "div": (torch.Tensor.div, [lambda x: x / 2, lambda x: 2 / x, lambda x: x.true_divide(2)]),
    "sub": (torch.sub, [lambda x: x - 2, lambda x: 2 - x]),
    "pow": (torch.pow, [lambda x: x**2, lambda x: 2**x]),
    "neg": (torch.neg, [lambda x: -x, torch.negative]),
    "abs": (torch.abs, [abs, torch.absolute]),
    "relu": (F.relu, [torch.relu, torch.nn.ReLU(), torch.nn.ReLU(inplace=True)]),
    "clamp": (torch.clamp, [lambda x: x.clip(0, 0.5), lambda x: torch.clamp(x, max=0.5)]),
    "floor-divide": (torch.floor_divide, [lambda x: x // 2]),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_an_override_holds_however_the_operation_is_spelt(case):
    op, spellings = SPELLINGS[case]
    for spelling in spellings:
        x = leaf(0.7)
        copy = x.clone()
        with override_gradient(op, times(7)):
            y = spelling(copy)
        assert y.item() == spelling(x.detach().clone()).item()
        assert gradients(y, x)[0].item() == 7


def test_what_a_rule_is_given():
    with override_gradient(
        torch.sub, lambda grad, output, a, b: grad * (100 * a + 10 * b + output)
    ):
        assert slope(lambda x: 2 - x) == pytest.approx(200 + 7 + 1.3)
    with override_gradient(torch.exp, lambda grad, output, x: grad * x):
        assert slope(lambda x: x.exp_()) == 0.7
    with override_gradient(torch.sort, lambda grad, output, x: grad[0] * 5):
        assert slope(lambda x: x.sort().values) == 5
    with override_gradient(torch.add, lambda grad, output, a, b: (grad, 2 * grad)):
        assert slope(lambda x: torch.zeros(3) + x) == 6


def test_other_operations_and_pytorchs_own_calls_keep_their_gradient():
    with override_gradient(torch.abs, times(7)):
        assert slope(torch.floor) == 0
        assert slope(F.softsign) == pytest.approx(1 / 1.7**2)  # It calls abs inside.


def test_blocks_nest_restore_on_error_and_stay_on_their_thread():
    with override_gradient(torch.round, times(2)):
        with pytest.raises(KeyError), override_gradient(torch.round, times(3)):
            assert slope(torch.round) == 3
            raise KeyError
        with override_gradient(torch.floor, times(5)):
            assert slope(lambda x: x.round().floor()) == 10
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(slope, torch.round).result() == 0
    assert slope(torch.round) == 0


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda grad: (grad, grad), ValueError, "so 1, but returned 2"),
        (lambda grad: grad.expand(2, 1), ValueError, r"shape \[2, 1\] .* shape \[1\]"),
        (lambda grad: 1.0, TypeError, "returned a float"),
    ],
    ids=["count", "shape", "type"],
)
def test_a_wrong_rule_gets_a_clear_error(backward, error, message):
    with pytest.raises(error, match=message):
        slope(custom_gradient(lambda x: (x, backward)))
    rule = override_gradient(torch.round, lambda grad, *_: backward(grad))
    with rule, pytest.raises(error, match=f"rule for round.*{message}"):
        slope(torch.round)


def test_wrong_calls():
    with pytest.raises(TypeError, match=r"\(value, backward\)"):
        custom_gradient(lambda x: x)(leaf(1))
    for op in ("rond", softplus, torch.nn.ReLU()):
        with pytest.raises(TypeError, match="PyTorch operation"), override_gradient(op, times(1)):
            pass
    with pytest.raises(TypeError, match="floating-point"), override_gradient("gt", times(1)):
        leaf(1).gt(0)


def test_the_check_catches_the_classic_overwrite():
    @custom_gradient
    def overwrite(base, index, updates):
        value = base.index_put((index,), updates)
        return value, lambda grad: (grad, None, torch.zeros_like(updates))

    check = check_gradient(overwrite, torch.zeros(4), torch.tensor([3, 1]), torch.ones(2))
    assert not check.ok and not check
    assert [(m.name, m.element, m.output_element) for m in check.mismatches] == [
        ("base", (1,), (1,)),
        ("base", (3,), (3,)),
        ("updates", (0,), (3,)),
        ("updates", (1,), (1,)),
    ]
    assert (
        "d output[3] / d updates[0] (input 2): backward gives 0, finite differences give 1"
        in str(check)
    )


def test_the_check_catches_errors_that_cancel_in_a_sum():
    flip = custom_gradient(lambda x: (x.flip(1), lambda grad: grad))
    assert [m.element for m in check_gradient(flip, torch.ones(1, 3)).mismatches] == [
        (0, 0),
        (0, 2),
    ]
    assert not check_gradient(lambda x: x.detach().softmax(0), torch.ones(3))
    assert not check_gradient(custom_gradient(lambda x: (x, lambda g: g * torch.nan)), leaf(1))


@pytest.mark.parametrize(
    "fn",
    [softplus, torch.relu_, F.dropout, torch.sort, lambda x: x.sum() * 1e6, lambda x: x.exp() * x],
    ids=["custom", "kink", "random", "two-outputs", "large", "smooth"],
)
def test_the_check_passes_true_gradients(fn):
    x = torch.tensor([[-1.0, 0.0], [2.0, 5.0]])
    check = check_gradient(fn, x)
    assert check.ok and check.checked == 4, check
    assert x.tolist() == [[-1, 0], [2, 5]] and not x.requires_grad


def test_the_check_samples_large_inputs_and_needs_float64():
    assert check_gradient(torch.sin, torch.ones(1000), max_elements=5).checked == 5
    with pytest.raises(TypeError, match="float64"):
        check_gradient(lambda x: x.float(), torch.ones(2))
