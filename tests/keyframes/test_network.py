"""The networks on their own: model.py as a copied file, and load_network."""

import ast
import doctest
import inspect
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import scatterzoo
from scatterzoo.models.keyframes import loading, model
from scatterzoo.models.keyframes.module import KeyframeTask, PlantedTask
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"
SAVED = ["keyframes", "keyframes_paper", "keyframes_planted"]


def test_model_py_imports_torch_and_the_layers_alone():
    nodes = list(ast.walk(ast.parse(inspect.getsource(model))))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    foreign = {n for n in names if n.split(".")[0] not in {"torch", *sys.stdlib_module_names}}
    assert foreign == {"scatterzoo.layers"}
    assert doctest.testmod(model) == (0, 5)


@pytest.mark.parametrize("supervised", [True, False])
def test_a_copy_of_model_py_trains(tmp_path, supervised):
    copied = runpy.run_path(str(shutil.copy(model.__file__, tmp_path)))
    network, unsupervised = copied["SumFCN"](), copied["UnsupervisedLoss"](1024, 32)
    features, keyframes = torch.randn(2, 40, 1024), torch.rand(2, 40) < 0.2

    def loss():
        logits, decoded = network(features)
        if supervised:
            return copied["supervised_loss"](logits, keyframes)
        return sum(unsupervised(features, decoded, copied["choose"](logits, 5)))

    (before := loss()).backward()
    torch.optim.SGD(network.parameters(), lr=1e-3).step()
    assert loss() < before
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize(
    "settings",
    [{"widths": (0,)}, {"skips": (-1,)}, {"skips": (1,)}, {"norm": "group"}, {"dropout": 2}],
    ids=str,
)
def test_a_bad_shape_is_a_plain_value_error(settings):
    with pytest.raises(ValueError, match=next(iter(settings))) as caught:
        model.FCNConfig(**settings)
    assert caught.type is ValueError


@pytest.mark.parametrize("name", SAVED)
def test_load_network_gives_the_tasks_finished_output(name):
    network, task = scatterzoo.load_network(FIXTURES / name), scatterzoo.load(FIXTURES / name)
    features = torch.randn(2, 41, network.feature_size)
    torch.testing.assert_close(network(features), task(features), atol=0, rtol=0)


def test_load_network_imports_neither_lightning_nor_hydra():
    script = (
        "import sys, scatterzoo\n"
        "for name in sys.argv[1:]: scatterzoo.load_network(name)\n"
        "print([m for m in sys.modules if m in ('pytorch_lightning', 'lightning', 'hydra')])"
    )
    words = [sys.executable, "-c", script, "keyframes", FIXTURES / "keyframes_planted"]
    assert subprocess.check_output(words, cwd=ROOT, text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("task", "network", "metadata"),
    [
        (
            KeyframeTask,
            loading.keyframe_network,
            {"features": {"size": 8, "description": "any", "extraction": None}},
        ),
        (PlantedTask, loading.planted_network, {"feature_size": 8, "classes": 3}),
    ],
    ids=["keyframes", "keyframes_planted"],
)
def test_a_missing_setting_takes_the_tasks_default(task, network, metadata):
    full, bare = task(**metadata).eval(), network(metadata).eval()
    bare.load_state_dict(full.network.state_dict())
    features = torch.randn(2, 20, 8)
    torch.testing.assert_close(bare(features), full(features), atol=0, rtol=0)
