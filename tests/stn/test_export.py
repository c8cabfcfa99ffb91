import runpy

import onnxruntime
import pytest
import torch

import scatterzoo
from scatterzoo.core.data import seeded
from scatterzoo.data.images.digits import DrawnDigits
from scatterzoo.layers._sampling.antialias import _blur
from tests.support import ROOT


def run_onnx(model, **inputs):
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return tuple(map(torch.from_numpy, onnxruntime.InferenceSession(model).run(None, arrays)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    program = runpy.run_path(str(ROOT / "examples" / "export_onnx" / "stn.py"))["export"](folder)
    return program.exported_program.module(), folder / "stn.onnx"


def test_the_exported_digit_reader_agrees_at_other_batch_sizes(exported):
    (module, file), network = exported, scatterzoo.load_network("stn-mnist-rts")
    for count in (1, 7):
        images = DrawnDigits(test_size=10).batch("test", list(range(count)), seeded(0)).images
        expected = tuple(network(images))
        torch.testing.assert_close(tuple(module(images)), expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(run_onnx(file, images=images), expected, atol=1e-3, rtol=0)


def test_the_blur_before_a_small_view_converts_with_a_free_batch_size():
    class Blur(torch.nn.Module):
        def forward(self, x, width):
            return _blur(x, 2, width, wrap=False)

    def inputs(count):
        return {"x": torch.rand(count, 2, 9, 13), "width": 1 + 8 * torch.rand(count)}

    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in ("x", "width")}
    program = torch.onnx.export(
        Blur().eval(), kwargs=inputs(3), dynamo=True, dynamic_shapes=shapes, verbose=False
    )
    other = inputs(5)
    (blurred,) = run_onnx(program.model_proto.SerializeToString(), **other)
    torch.testing.assert_close(blurred, Blur()(**other))
