import random

import pytest
import torch

from scatterzoo.gradflow import gradients, path


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def names(nodes):
    return [node.name().partition("Backward")[0] for node in nodes]


def test_gradients_leave_grad_and_the_graph_alone():
    x, unused = leaf(1, 2), leaf(3)
    square = x * x
    square.retain_grad()
    y = square * 3
    found = gradients(y, [x, unused, square, torch.ones(2)], grad_output=y.new_tensor([1, 10]))
    assert [g if g is None else g.tolist() for g in found] == [[6, 120], None, [3, 30], None]
    assert x.grad is None and square.grad is None
    y.sum().backward()
    assert x.grad.tolist() == [6, 12]
    assert gradients(y.detach(), x) == [None]


def test_a_stop_receives_gradient_and_passes_none_on():
    a = leaf(1)
    b = 2 * a
    assert [g.item() for g in gradients(a + b, [a, b], stop_at=[a, b])] == [1, 1]
    assert [g.item() for g in gradients(a + b, [a, b])] == [3, 1]
    assert gradients(b * b, [a], stop_at=b) == [None]


def test_a_stop_holds_for_one_output_of_an_operation():
    x = leaf(1, 2)
    first, second = x.unbind()
    assert gradients(first * second, x, stop_at=first)[0].tolist() == [0, 1]


def test_an_infinite_slope_behind_a_stop_does_not_leak():
    class Root(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sqrt())
        backward = staticmethod(lambda ctx, grad: grad * torch.inf)

    x = leaf(0)
    for root in (x.sqrt() * 2, Root.apply(x) * 2):
        assert gradients(root + x, x, stop_at=root)[0].item() == 1


@pytest.mark.parametrize("seed", range(10))
def test_stops_equal_detaching_on_random_graphs(seed):
    rng = random.Random(seed)
    pairs = [(rng.randrange(i + 1), rng.randrange(i + 1)) for i in range(10)]
    stops = rng.sample(range(1, 11), 3)

    def build(x, detached):
        values = [x]
        for i, (a, b) in enumerate(pairs, 1):
            value = values[a].sin() * values[b].cos()
            values.append(value.detach() if i in detached else value)
        return values

    x = leaf(0.3, 0.8)
    (expected,) = torch.autograd.grad(sum(build(x, stops)).sum(), x)
    values = build(x, ())
    (found,) = gradients(sum(values), x, stop_at=[values[i] for i in stops])
    torch.testing.assert_close(found, expected)


def test_second_derivatives():
    x = leaf(2)
    assert gradients(gradients(x**3, x, create_graph=True), x)[0].item() == 12


def test_path_holds_only_what_lies_between():
    x, other = leaf(1), leaf(2)
    start = x.exp()
    first, second = start.sin(), start.cos()
    y = second * other.log() + first
    y.tanh()
    assert names(path(y, start)) == ["Sin", "Cos", "Mul", "Add"]
    assert names(path(y, x)) == ["Exp", "Sin", "Cos", "Mul", "Add"]
    assert path(y, leaf(0)) == path(y, y) == path(x, y) == path(y.detach(), x) == []


def test_path_tells_the_outputs_of_one_operation_apart():
    first, second = leaf(1, 2).unbind()
    assert names(path(first.sin() + second.cos(), first)) == ["Sin", "Add"]


def test_drawings():
    x = leaf(1)
    found = path(x.sin() * x, x)
    arrows = ["input -> n0", "n0 -> n1", "input -> n1", "n1 -> output"]
    assert [line.strip(" ;") for line in found.to_dot().splitlines() if "->" in line] == arrows
    assert 'n0["SinBackward0"]' in found.to_mermaid() and "n0 --> n1" in found.to_mermaid()


def test_a_long_chain_and_stacked_diamonds():
    x = y = leaf(1)
    for _ in range(10_000):
        y = y + 1
    assert len(path(y, x)) == 10_000
    assert gradients(y, x)[0].item() == 1

    y = middle = x
    for i in range(50):
        y = y * 0.5 + y * 0.5
        middle = y if i == 25 else middle
    assert len(path(y, x)) == 150
    assert [g.item() for g in gradients(y + x, [x, middle], stop_at=middle)] == [1, 1]


def test_wrong_calls():
    x = leaf(1, 2)
    with pytest.raises(ValueError, match=r"shape \[2\], but has \[3\]"):
        gradients(x * 2, x, grad_output=torch.ones(3))
    with pytest.raises(TypeError, match="inputs must be"):
        gradients(x * 2, [1.0])
    with pytest.raises(TypeError, match="two tensors"):
        path(x * 2, [x])
