"""Exported programs and ONNX files give PyTorch's outputs, at sizes that were not traced."""

import runpy

import onnxruntime
import pytest
import torch

import scatterzoo
from scatterzoo.models.copynet.export import DecoderStep, Encoder
from scatterzoo.models.copynet.model import END, PAD, START
from tests.support import ROOT


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "export_onnx" / "copynet.py"))


@torch.no_grad()
def decoded(encoder, step, source, tags):
    """The log-probabilities of a few greedy steps."""
    memory, state = encoder(source, tags)
    word, steps = torch.full((len(source),), START), []
    for _ in range(4):
        log_probs, state = step(word, memory, state)
        word = log_probs.argmax(-1)
        steps.append(log_probs)
    return steps


def assert_decodes_alike(network, encoder, step):
    for batch, length, tags in ((5, 14, 2), (1, 3, 1)):
        source = torch.randint(4, len(network.vocabulary) + 2, (batch, length))
        source[:, -1] = END
        source[1:2, 2], source[1:2, 3:] = END, PAD
        inputs = source, torch.randint(4, len(network.vocabulary), (batch, tags))
        expected = decoded(Encoder(network), DecoderStep(network), *inputs)
        torch.testing.assert_close(decoded(encoder, step, *inputs), expected, atol=1e-4, rtol=1e-4)


def onnx_halves(folder):
    def run(name, *tensors):
        session = onnxruntime.InferenceSession(folder / f"{name}.onnx")
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    def encoder(source, tags):
        outputs = run("encoder", source, tags)
        return outputs[:5], outputs[5:]

    def step(word, memory, state):
        log_probs, *state = run("decoder_step", word, *memory, *state)
        return log_probs, state

    return encoder, step


def test_the_shipped_model_exports_to_onnx(example, tmp_path):
    network = scatterzoo.load_network("inflection-english")
    programs = example["export"](network, tmp_path)
    assert_decodes_alike(network, *(program.module() for program in programs))
    assert_decodes_alike(network, *onnx_halves(tmp_path))


@pytest.mark.parametrize("name", ["copynet_pointer", "copynet_transformer"])
def test_the_other_parts_export(example, name):
    network = scatterzoo.load_network(ROOT / "tests" / "fixtures" / "format-1" / name)
    assert_decodes_alike(network, *(program.module() for program in example["trace"](network)))
