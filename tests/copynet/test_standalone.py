"""The network outside the application: as one copied file, loaded plain, and in half precision."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import scatterzoo
from scatterzoo.data.text import tokens
from scatterzoo.models.copynet import model
from tests.support import ROOT, assert_same_tensors


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["CopyNet", "PointerGenerator"])
def test_a_copy_of_the_file_trains(tmp_path, name):
    network = runpy.run_path(shutil.copy(model.__file__, tmp_path))[name]().eval()
    unknown = network.config.vocabulary_size
    source, target = torch.tensor([[5, unknown, 6, 3]]), torch.tensor([[unknown, 7, 3]])
    before = network.loss(source, target)
    before.backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    torch.optim.SGD(network.parameters(), 0.01).step()
    assert network.loss(source, target) < before
    assert network(source, target).shape == (1, 3, unknown + 4)


def test_the_file_imports_only_torch_and_the_layers():
    nodes = list(ast.walk(ast.parse(Path(model.__file__).read_bytes())))
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    allowed = {"torch", *sys.stdlib_module_names}
    assert {name for name in names if name.split(".")[0] not in allowed} == {"scatterzoo.layers"}


def test_the_file_and_the_data_agree_on_the_special_ids():
    for name in ("PAD", "UNK", "START", "END"):
        assert getattr(model, name) == getattr(tokens, name)


def test_wrong_sizes_are_told_in_pythons_terms():
    with pytest.raises(ValueError, match="^encoder_size must be even, got 7"):
        model.CopyNet(model.Config(encoder_size=7))
    with pytest.raises(ValueError, match="^encoder_cell must be 'gru' or 'lstm'"):
        model.CopyNet(model.Config(encoder_cell="rnn"))


def test_the_pointer_generators_loss_adds_coverage(batch):
    network = model.PointerGenerator(model.Config(vocabulary_size=7, dropout=0.0))
    output, real = network.teacher_force(*batch), batch[1] != 0
    attention = output.attention
    overlap = [attention[:, t].minimum(attention[:, :t].sum(1)).sum(-1) for t in range(5)]
    losses = torch.stack(overlap, 1) - network(*batch).gather(2, batch[1][..., None])[..., 0]
    torch.testing.assert_close(network.loss(*batch), losses[real].mean())


def test_loading_the_network_imports_neither_lightning_nor_hydra():
    code = (
        "import sys, scatterzoo; scatterzoo.load_network('inflection-english'); print(*sys.modules)"
    )
    assert not {"pytorch_lightning", "hydra", "omegaconf"} & set(python(code).split())


@pytest.mark.parametrize("name", ["copynet", "copynet_pointer", "copynet_transformer"])
def test_the_loaded_network_is_the_tasks(name):
    folder = ROOT / "tests" / "fixtures" / "format-1" / name
    plain, task = scatterzoo.load_network(folder), scatterzoo.load(folder)
    assert_same_tensors(plain.state_dict(), task.network.state_dict())


HALF_PRECISION = """
import itertools, torch
from scatterzoo.models.copynet.loading import network

source, target = torch.tensor([[4, 7, 5, 3], [6, 3, 0, 0]]), torch.tensor([[7, 4, 3], [5, 3, 0]])
parts = ["lstm", "gru", "transformer"], ["copynet", "pointer", "transformer"]
dtypes = torch.bfloat16, torch.float16
for encoder, decoder, dtype, mixed in itertools.product(*parts, dtypes, [True, False]):
    torch.manual_seed(0)
    settings = {"encoder": encoder, "decoder": decoder, "encoder_layers": 2, "dropout": 0.0}
    built = network({"vocabulary": list("abc"), **settings})
    expected = built.loss(source, target).item()
    with torch.autocast("cpu", dtype, enabled=mixed):
        loss = (built if mixed else built.to(dtype)).loss(source, target)
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in built.parameters())
    print(loss.item() / expected)
"""


def test_half_precision_trains_on_a_cpu_without_it():
    ratios = python(HALF_PRECISION, ONEDNN_MAX_CPU_ISA="AVX2").split()
    assert list(map(float, ratios)) == pytest.approx([1] * 36, abs=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_cudnn_does_not_turn_bfloat16_into_float16(cell):
    encoder = model.RecurrentEncoder(model.Config(encoder_cell=cell)).cuda()
    x = torch.randn(2, 3, 64, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        states, _ = encoder(x, torch.ones(2, 3, dtype=torch.bool, device="cuda"))
    assert states.dtype == torch.float32
