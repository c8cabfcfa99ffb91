"""The paper's network, as one file that stands alone."""

import ast
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import scatterzoo
from scatterzoo.models.stn import loading, model
from scatterzoo.models.stn.model import SpatialTransformerNetwork, Transformer
from tests.support import ROOT


def test_a_copy_of_the_file_trains_with_its_defaults(tmp_path):
    copied = runpy.run_path(str(shutil.copy(model.__file__, tmp_path)))
    network = copied["SpatialTransformerNetwork"]()
    images, labels = torch.rand(8, 1, 42, 42), torch.arange(8)
    before = network(images)
    first = copied["loss"](before.logits, labels)
    first.backward()
    torch.optim.SGD(network.parameters(), lr=0.01).step()
    after = network(images)
    assert copied["loss"](after.logits, labels) < first
    assert not torch.equal(after.coords, before.coords)


def test_the_file_imports_only_torch_and_the_layers():
    names = []
    for node in ast.walk(ast.parse(Path(model.__file__).read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [start + alias.name for alias in node.names]
    allowed = {"torch", *sys.stdlib_module_names}
    assert [name for name in names if name.split(".")[0] not in allowed] == ["scatterzoo.layers"]


def test_the_defaults_are_the_network_of_the_papers_config(build):
    task, _ = build("experiment=stn", "model=stn_cnn", "data.train_size=10")
    task.network.mean.zero_(), task.network.deviation.fill_(1)
    nn.init.normal_(task.network.transformers[0].regressors[0].weight, std=0.3)
    network = SpatialTransformerNetwork()
    network.load_state_dict(dict(task.network.named_parameters()))
    images = F.pad(torch.rand(4, 1, 40, 40), (1, 1, 1, 1))
    # Coordinates near 40 are rounded to 4e-6 in float32, and neighbouring pixels differ by up to 1.
    torch.testing.assert_close(network(images), task(images), atol=1e-4, rtol=1e-4)


def test_the_view_is_what_torchs_own_grid_and_sampler_give():
    transformer = Transformer(nn.Flatten(), 81, size=(5, 5))
    theta = torch.tensor([[0.8, -0.3, 0.1], [0.2, 0.6, -0.2]])
    transformer.regressors[0].bias.data[0] = (theta - torch.eye(2, 3)).flatten()
    images = torch.rand(1, 1, 9, 9)
    grid = F.affine_grid(theta[None], (1, 1, 5, 5), align_corners=False)
    # Torch puts the column first, so it applies the same matrix to the transposed image.
    expected = F.grid_sample(images.mT, grid, align_corners=False).mT
    torch.testing.assert_close(transformer(images)[0], expected)


@pytest.mark.parametrize("transform", ["attention", "projective", "tps"])
def test_the_transformer_does_what_the_layer_does(transform):
    transformer = Transformer(nn.Flatten(), 54, transform, size=(4, 5), zoom=1.5)
    nn.init.normal_(transformer.regressors[0].weight, std=0.02)
    images = torch.rand(3, 1, 6, 9)
    views, coords, _ = transformer(images)
    found = transformer.details(images)
    assert torch.equal(views, found.output) and torch.equal(coords, found.coords[:, 0])


def test_any_modules_serve_as_localiser_and_classifier():
    classifier = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
    transformer = Transformer(nn.Flatten(), 3 * 10 * 12, "tps", size=(6, 8))
    network = SpatialTransformerNetwork(
        (3, 10, 12), 5, transformer=transformer, classifier=classifier
    )
    assert classifier.training and classifier[1].num_batches_tracked == 0
    output = network(torch.rand(2, 3, 10, 12))
    assert (output.logits.shape, output.views.shape) == ((2, 5), (2, 1, 3, 6, 8))


def test_images_too_small_for_the_papers_layers_are_explained():
    with pytest.raises(ValueError, match=r"do not fit images of shape \(1, 12, 12\)"):
        SpatialTransformerNetwork((1, 12, 12))


def test_a_missing_setting_takes_its_default():
    network = loading.network({"classes": ["a", "b"], "channels": 3, "size": [30, 60], "steps": 1})
    assert network(torch.rand(2, 3, 30, 60)).views.shape == (2, 1, 3, 10, 20)


def test_the_shipped_network_loads_without_lightning_or_hydra(tmp_path):
    program = (
        "import sys, torch, scatterzoo\n"
        "images = torch.rand(3, 1, 42, 42)\n"
        "torch.save((images, scatterzoo.load_network('stn-mnist-rts')(images)[0]), sys.argv[1])\n"
        "assert not {'pytorch_lightning', 'hydra', 'scatterzoo.data'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "out.pt"], check=True, cwd=ROOT)
    images, logits = torch.load(tmp_path / "out.pt")
    torch.testing.assert_close(logits, scatterzoo.load("stn-mnist-rts")(images).logits)
