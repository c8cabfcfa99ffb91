"""`explain` on code that knows nothing of it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from scatterzoo.gradflow import allow, explain


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 8))


def transformer():
    return nn.Transformer(8, 2, 1, 1, 16, batch_first=True)


def translate(model, x):
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    causal = model.generate_square_subsequent_mask(5)
    return model(x, x, src_key_padding_mask=padding, tgt_mask=causal)


def packed(model, x):
    sequences = rnn.pack_padded_sequence(x, [3, 5], batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(model(sequences)[0], batch_first=True)[0]


def vision():
    from torchvision.models import SwinTransformer

    return SwinTransformer([2, 2], 4, [2], [2], [2, 2], num_classes=8)


def unpooled(model, x):
    return nn.MaxUnpool1d(2)(*nn.MaxPool1d(2, return_indices=True)(model(x)))


MODELS = {
    "transformer": (transformer, translate),
    "transformer-eval": (lambda: transformer().eval(), translate),
    "autocast": (transformer, torch.autocast("cpu", torch.bfloat16)(translate)),
    "packed-lstm": (lambda: nn.LSTM(8, 4, 2, bidirectional=True), packed),
    "torchvision": (vision, lambda model, x: model(x[:, None].expand(2, 3, 5, 8))[:, None] * x),
    "checkpoint": (mlp, lambda model, x: checkpoint(model, x, use_reentrant=False)),
    "reentrant": (mlp, lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True)),
    "spectral-norm": (lambda: parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Module.__call__),
    "unpool": (mlp, unpooled),
    "compiled": (lambda: torch.compile(mlp(), backend="eager"), lambda model, x: model(x)),
    "vmap": (mlp, lambda model, x: torch.vmap(model, randomness="different")(x)),
}


@pytest.mark.parametrize("case", MODELS)
def test_no_false_alarm_and_no_miss(case):
    torch.manual_seed(0)
    build, run = MODELS[case]
    model, x = build(), torch.randn(2, 5, 8)
    report = explain(lambda: run(model, x).square().mean(), model)
    assert report.ok and not report.possible_cuts, report

    report = explain(lambda: run(model, run(model, x).detach().float()).square().mean(), model)
    assert [(cut.op, cut.file) for cut in report.cuts] == [("detach", __file__)]


def test_a_reentrant_checkpoint_of_the_first_layer_is_a_cut():
    model = mlp()
    report = explain(lambda: checkpoint(model, torch.ones(8), use_reentrant=True).sum(), model)
    (cut,) = report.cuts
    assert (cut.op, cut.file) == ("checkpoint", __file__) and "use_reentrant=False" in cut.hint


def test_allow_does_not_break_a_compiled_graph():
    def centred(x):
        with allow():
            return x - x.max().detach()

    compiled = torch.compile(centred, backend="eager", fullgraph=True)
    assert compiled(torch.tensor([1.0, 3.0])).tolist() == [-2, 0]
