"""The plain networks under torch.export and ONNX, at other sizes than were traced."""

import runpy

import onnxruntime
import pytest
import torch

import scatterzoo
from scatterzoo.layers import SelectTopK
from scatterzoo.models.keyframes.loading import keyframe_network
from tests.support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "export_onnx" / "keyframes.py"))


def run_onnx(path, features):
    session = onnxruntime.InferenceSession(path)
    return [torch.from_numpy(x) for x in session.run(None, {"features": features.numpy()})]


def test_the_shipped_model(scenes, tmp_path):
    network = scatterzoo.load_network("keyframes").requires_grad_(False)
    program = EXAMPLE["trace"](network)
    path = EXAMPLE["export"](program, tmp_path)
    for videos, shots in (1, [3, 4]), (3, [9, 20, 4]), (1, [60] * 5):  # The last is two blocks.
        features = torch.stack([torch.tensor(scenes(shots, 512, 0.5, n)) for n in range(videos)])
        expected = network(features)
        torch.testing.assert_close(program.module()(features), expected, atol=5e-3, rtol=0)
        torch.testing.assert_close(run_onnx(path, features), [expected], atol=5e-3, rtol=0)


def test_resampling_batch_normalisation_and_the_other_inputs():
    inputs = {"raw": True, "content": 2, "position": True, "similarity": False}
    shape = {"depths": [1], "norm": "batch", "upsample": "learned"}
    settings = {"inputs": inputs, "network": shape, "resample": 21, "suppress": 0}
    network = keyframe_network({"features": {"size": 6}, **settings}).eval()
    exported = EXAMPLE["trace"](network).module()
    for features in torch.randn(1, 9, 6), torch.randn(3, 50, 6):
        torch.testing.assert_close(exported(features), network(features))


def test_the_planted_model():
    network = scatterzoo.load_network(ROOT / "tests/fixtures/format-1/keyframes_planted")
    exported = EXAMPLE["trace"](network).module()
    for features in torch.randn(1, 9, 32), torch.randn(3, 320, 32):
        torch.testing.assert_close(exported(features), network(features))


def test_the_hard_choice_reaches_onnx():
    features, scores = torch.randn(2, 9, 4), torch.rand(2, 9).mul(3).round()  # With ties.
    program = torch.onnx.export(SelectTopK(3).eval(), (features, scores), dynamo=True)
    steps = scores.argsort(descending=True, stable=True)[:, :3].sort().values
    expected = features.take_along_dim(steps[..., None], 1), steps
    torch.testing.assert_close(tuple(program(features, scores)), expected)


def test_padding_is_refused_where_an_export_would_ignore_it():
    inputs = torch.randn(2, 9, 512), torch.ones(2, 9, dtype=torch.bool)
    with pytest.raises(ValueError, match="without `valid`"):
        torch.export.export(scatterzoo.load_network("keyframes"), inputs)
