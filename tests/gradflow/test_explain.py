import copy
import gc
import inspect
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from scatterzoo.gradflow import allow, custom_gradient, explain, override_gradient

TABLE = torch.arange(8.0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def weights():
    return torch.tensor([0.3, 1.6, 2.2, 0.9], requires_grad=True)


def marked_line(fn):
    """The line of `fn` that ends in "# here", or else its first."""
    lines, start = inspect.getsourcelines(fn)
    return start + next((i for i, line in enumerate(lines) if line.endswith("# here\n")), 0)


def in_no_grad(h):
    with torch.no_grad():
        a = F.relu(h)  # here
        b = a + h
    return b


@torch.no_grad()
def decorated(h):
    return nn.Tanh()(h)  # here


def in_inference_mode(h):
    with torch.inference_mode():
        a = h * 2  # here
    return a.clone()


def view_in_no_grad(h):
    with torch.no_grad():
        return h[:2]  # here


def written_through_a_view(h):
    out = torch.zeros(2, 4)
    row = out[0]
    row += h.detach()  # here
    return out


def written_by_index(h):
    out = torch.zeros(6)
    out[1:5] = h.data  # here
    return out


def data_assigned(h):
    out = torch.zeros(4)
    out.data = h  # here
    return out


def new_parameter(h):
    leaf = nn.Parameter(h)  # here
    return leaf * 2


def detached_in_place(h):
    h = h * 2
    h.detach_()  # here
    return h


def in_a_loop(h):
    return sum(value.detach() for value in h)  # here


@custom_gradient
def through_numpy(x):
    return torch.from_numpy(np.exp(x.numpy())), lambda grad: grad * x.exp()


CUTS = {
    "detach": ("detach", lambda h: h.detach()),
    "detach-function": ("detach", lambda h: torch.detach(h).exp()),
    "data": ("data", lambda h: h.data),
    "new-leaf": ("detach", lambda h: h.detach().clone().requires_grad_()),
    "variable": ("data", lambda h: torch.autograd.Variable(h.data, requires_grad=True)),
    "tensor": ("tensor", lambda h: torch.tensor([[h[0], h[1]]], requires_grad=True)),
    "new-tensor": ("new_tensor", lambda h: h.new_tensor([h[0], h[1]])),
    "long": ("long", lambda h: TABLE[h.long()]),
    "to": ("to", lambda h: TABLE.gather(0, h.to(torch.int64))),
    "argmax": ("argmax", lambda h: F.one_hot(h.argmax(), 4) * TABLE[:4]),
    "slice": ("argmax", lambda h: TABLE[: h.argmax()]),
    "topk": ("topk", lambda h: TABLE[h.topk(2).indices]),
    "sort": ("sort", lambda h: TABLE[torch.sort(h)[1]]),
    "max": ("max", lambda h: TABLE[h.max(0).indices]),
    "gt": ("gt", lambda h: TABLE[:4][h > 1]),
    "greater": ("gt", lambda h: torch.greater(h, 1).float()),
    "le": ("le", lambda h: TABLE[:4].masked_fill(h <= 1, 0)),
    "round": ("round", lambda h: h.round()),
    "round-in-place": ("round", lambda h: (h * 2).round_()),
    "floor-once": ("floor", lambda h: TABLE[h.floor().long()]),
    "sign": ("sign", lambda h: torch.sign(h)),
    "floor-divide": ("floor_divide", lambda h: h // 2),
    "div": ("div", lambda h: h.div(2, rounding_mode="floor")),
    "normal": ("normal", lambda h: torch.normal(h, 1.0)),
    "grad": ("grad", lambda h: torch.autograd.grad(h.exp().sum(), h, retain_graph=True)[0]),
    "vmap": ("detach", lambda h: torch.vmap(lambda x: x.detach() * 2)(h)),
    "before-a-function": ("detach", lambda h: through_numpy(h + h.detach())),
    "checkpoint": ("data", lambda h: checkpoint(lambda x: x.data * x, h, use_reentrant=False)),
    "reentrant": ("data", lambda h: checkpoint(lambda x: x.data * x, h, use_reentrant=True)),
    "no-grad": ("no_grad", in_no_grad),
    "decorated": ("no_grad", decorated),
    "view-in-no-grad": ("no_grad", view_in_no_grad),
    "inference-mode": ("inference_mode", in_inference_mode),
    "view": ("detach", written_through_a_view),
    "setitem": ("data", written_by_index),
    "data-assigned": ("data", data_assigned),
    "parameter": ("Parameter", new_parameter),
    "detach-in-place": ("detach", detached_in_place),
    "loop": ("detach", in_a_loop),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("case", CUTS)
def test_a_cut_is_found_though_the_parameter_gets_gradient_another_way(case):
    op, branch = CUTS[case]
    w, other = weights(), weights()
    report = explain(lambda: branch(w * 2).sum() + (w * other).sum(), {"w": w, "other": other})

    assert [(cut.op, cut.file, cut.line) for cut in report.cuts] == [
        (op, __file__, marked_line(branch))
    ]
    (cut,) = report.cuts
    assert cut.parameters == ("w",)
    assert cut.text and cut.text in str(report)
    assert not report.ok and not report.missing


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("case", CUTS)
def test_the_same_cut_is_no_fault_if_allowed_or_unused(case):
    _, branch = CUTS[case]
    w = weights()

    def unused():
        h = w * 2
        branch(h)
        return h.sum()

    assert explain(unused, w).ok
    assert explain(lambda: allow()(branch)(w * 2).sum() + w.sum(), w).cuts == []


def overridden(h):
    with override_gradient(torch.round, lambda grad, output, x: grad):
        return h.round()


QUIET = {
    "like": lambda h: h + torch.zeros_like(h) + torch.randn_like(h) + h.new_ones(4),
    "shape-of-detached": lambda h: h + torch.ones_like(h.detach()) + h.data.new_zeros(4),
    "dtype": lambda h: h + TABLE[:4].double().to(h) + TABLE[:1].expand_as(h).half().type_as(h),
    "broadcast": lambda h: sum(torch.broadcast_tensors(h, TABLE[:1])),
    "values": lambda h: h.topk(2).values.sum() + h.sort().values + h.max(0).values,
    "finite": lambda h: h[h.isfinite()] + h.masked_fill(h == -torch.inf, 0),
    "casts": lambda h: h.double().bfloat16().float().contiguous(),
    "constants": lambda h: h * (TABLE[:4] > 1) + TABLE[:4].round(),
    "own-gradient": through_numpy,
    "overridden": overridden,
    "gumbel": lambda h: F.gumbel_softmax(h, hard=True) * TABLE[:4],
    "reinforce": lambda h: (d := torch.distributions.Categorical(logits=h)).log_prob(d.sample()),
    "penalty": lambda h: torch.autograd.grad(h.exp().sum(), h, create_graph=True)[0],
    "func-grad": lambda h: torch.func.grad(lambda x: x.exp().sum())(h),
    "vmap": lambda h: torch.vmap(torch.sin)(h),
    "noise": lambda h: h + h.clone().normal_(),
    "complex": lambda h: torch.fft.rfft(h).abs(),
    "sparse": lambda h: torch.sparse.mm(torch.eye(4).to_sparse(), h[:, None]),
    "masked-softmax": lambda h: h.masked_fill(TABLE[:4] > 1, -torch.inf).softmax(0) * h,
    "jacobian": lambda h: torch.func.jacrev(lambda x: x * x * h)(TABLE[:4]),
}


@pytest.mark.parametrize("case", QUIET)
def test_ordinary_code_raises_no_alarm(case):
    w = weights()
    report = explain(lambda: QUIET[case](w * 2).sum(), w)
    assert report.ok and not report.possible_cuts, report


def test_constraining_a_parameter_is_no_cut():
    w = weights()

    def loss():
        with torch.no_grad():
            w.clamp_(0, 1)
        w.data.mul_(w.data.norm())
        w.data = w.data / 2
        return w.square().sum()

    assert explain(loss, w).ok
    assert w.tolist() == weights().tolist()


def test_an_override_around_explain_counts():
    w = weights()
    with override_gradient(torch.round, lambda grad, output, x: grad):
        assert explain(lambda: w.round().sum(), w).ok


def test_nearest_sampling_cuts_the_grid_alone():
    image, grid = torch.rand(1, 1, 3, 3).requires_grad_(), torch.rand(1, 2, 2, 2).requires_grad_()
    report = explain(
        lambda: F.grid_sample(image, grid, mode="nearest", align_corners=True).sum(),
        {"image": image, "grid": grid},
    )
    assert [(cut.op, cut.parameters) for cut in report.cuts] == [("grid_sample", ("grid",))]


ESCAPES = {
    "item": lambda h: torch.tensor(h[0].item()),
    "tolist": lambda h: torch.tensor(h.tolist()),
    "numpy": lambda h: torch.from_numpy(np.exp(h.detach().numpy())),
    "float": lambda h: TABLE * float(h.detach()[0]),
    "index": lambda h: torch.tensor([1.0, 2.0, 3.0, 4.0][h.argmax()]),
}


@pytest.mark.parametrize("op", ESCAPES)
def test_values_that_leave_pytorch_are_possible_cuts(op):
    w = weights()
    report = explain(lambda: ESCAPES[op](w * 2).sum(), w)
    assert [(cut.op, cut.line) for cut in report.possible_cuts] == [(op, marked_line(ESCAPES[op]))]
    assert report.missing == ["wrt"] and not report.cuts and not report.ok
    assert f"Possible cut: {op}" in str(report)
    assert explain(lambda: ESCAPES[op](w * 2).sum() + w.sum(), w).ok


def test_logged_metrics_and_frozen_parameters_are_not_mentioned():
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2))
    x, y, log = torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1]), []

    def loss():
        logits = model[1](model[0](x).detach())
        value = F.cross_entropy(logits, y)
        log.extend([(logits.argmax(1) == y).float().mean().item(), value.item()])
        return value

    assert str(explain(loss, model)) == "Gradient flow is ok: no cuts, 2 trainable tensors."


def test_zero_gradients_are_mentioned_and_missing_ones_are_faults():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    nn.init.zeros_(model[1].weight)
    report = explain(lambda: model(torch.ones(3)).sum(), model)
    assert report.ok and report.zero == ["0.weight", "0.bias"] and "0.bias" in str(report)

    report = explain(lambda: model[0](torch.ones(3)).sum(), model)
    assert not report.ok and report.missing == ["1.weight", "1.bias"]
    assert "does not use them: 1.weight, 1.bias" in str(report)


def test_a_deliberate_cut_is_shown_when_it_explains_a_missing_gradient():
    w = weights()
    report = explain(lambda: torch.distributions.Normal(w, 1).sample().sum(), w)
    assert not report.ok and not report.cuts
    assert "Normal(w, 1).sample()" in report.deliberate_cuts[0].text and "rsample" in str(report)


def test_no_grad_around_a_module_is_found_at_the_users_line():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))

    def loss():
        with torch.no_grad():
            features = model[0](torch.ones(3))  # here
        return model[1](features).sum()

    (cut,) = explain(loss, model).cuts
    assert (cut.op, cut.line) == ("no_grad", marked_line(loss))
    assert cut.parameters == ("0.weight", "0.bias")


def test_values_computed_before_the_call_are_followed_and_their_graph_stays_usable():
    w = weights()
    h = w.exp()
    assert explain(lambda: (h * h.detach()).sum(), w).cuts[0].op == "detach"
    assert explain(lambda: (h * w.detach()).sum(), h).ok
    h.sum().backward()


def log_of_zero(w):
    p = w.masked_fill(w.new_tensor([1, 0, 0, 0]).bool(), 0)
    logs = p.log()  # here
    return p * logs


def all_masked(w):
    scores = w.masked_fill(torch.ones(4, dtype=torch.bool), -torch.inf)
    return scores.softmax(0)  # here


def root_of_zero(w):
    harmless = (w * 0).sqrt().detach().isnan()
    distance = (w - w).square().sum().sqrt()  # here
    return distance + harmless


def hidden_by_where(w):
    roots = (w - 1).sqrt()  # here
    return torch.where(roots.isnan(), 0, roots)


def after_a_harmless_nan(w):
    fine = (-TABLE[:4]).log().nan_to_num(0, 0, 0)
    return (fine + w * 1000).exp_()  # here


def bad_input(w):
    return w * NAN_INPUT  # here


NAN_INPUT = torch.full((4,), torch.nan)


@pytest.mark.parametrize(
    ("fn", "op", "problem"),
    [
        (log_of_zero, "log", "made a value infinite"),
        (all_masked, "softmax", "made a value NaN"),
        (root_of_zero, "sqrt", "made a gradient infinite"),
        (hidden_by_where, "sqrt", "made a gradient NaN"),
        (after_a_harmless_nan, "exp", "made a value infinite"),
        (bad_input, "mul", "already NaN"),
    ],
)
def test_the_first_operation_behind_a_nan_is_named(fn, op, problem):
    w = weights()
    report = explain(lambda: fn(w).sum(), w)
    assert not report.ok
    assert (report.non_finite.op, report.non_finite.line) == (op, marked_line(fn))
    assert problem in str(report.non_finite) and str(report.non_finite) in str(report)


def test_a_failing_backward_pass_is_reported():
    w = weights()
    report = explain(lambda: w.exp().add_(1).sum(), w)
    assert not report.ok and "inplace" in report.error


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Embedding(5, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)
        )
        self.register_buffer("average", torch.zeros(()))
        self.calls = 0
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, fail):
        loss = self.body(torch.randint(5, (6,), generator=self.generator)).square().sum()
        self.average = self.average + loss.detach() + random.random() + np.random.rand()
        self.calls += 1
        loss.backward(retain_graph=True)
        if fail:
            raise KeyError
        return loss


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("as_module", [True, False])
def test_everything_is_left_as_it_was(as_module, fail):
    model = Stateful()
    grad = model.body[3].weight.grad = torch.ones(1, 4)

    def state():
        return {
            **copy.deepcopy(model.state_dict()),
            "torch": torch.get_rng_state(),
            "own": model.generator.get_state(),
            "python": torch.tensor(random.getstate()[1]),
            "numpy": torch.tensor(np.random.get_state()[2]),
        }

    before, new_parameter = state(), nn.Parameter.__new__
    try:
        assert explain(lambda: model(fail), model if as_module else model.body[3].bias).ok
    except KeyError:
        assert fail
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert model.calls == 0 and model.body[3].bias.grad is None
    assert model.body[3].weight.grad is grad and grad.tolist() == [[1, 1, 1, 1]]
    assert nn.Parameter.__new__ is new_parameter
    assert not torch.overrides.has_torch_function([grad])


def test_activations_are_freed_without_waiting_for_the_garbage_collector():
    model, held = nn.Linear(4, 4), []

    def loss():
        h = model(TABLE[:4]).exp()
        held.append(weakref.ref(h.untyped_storage()))
        with torch.no_grad():
            scale = h.max()
        return (h / scale).sum()

    gc.disable()
    try:
        report = explain(loss, model)
        assert report.cuts and held[0]() is None
    finally:
        gc.enable()


def test_a_long_chain():
    w = weights()

    def loss():
        x = w + w.detach()
        for _ in range(3000):
            x = x + 1
        return x.sum()

    with torch.no_grad():
        assert len(explain(loss, w).cuts) == 1


def test_wrong_calls():
    w = weights()
    with pytest.raises(TypeError, match="lambda"):
        explain(w.sum(), w)
    with pytest.raises(TypeError, match="returned a float"):
        explain(lambda: 1.0, w)
    with pytest.raises(ValueError, match="requires_grad_"):
        explain(w.sum, TABLE)
    with pytest.raises(ValueError, match="lazy"):
        explain(w.sum, nn.LazyLinear(2))
