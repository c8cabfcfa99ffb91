"""Export the shipped keyframe selector to ONNX: python keyframes.py [FOLDER]

The graph takes `features [videos, steps, 512]` and gives `scores [videos, steps]`, for any number
of videos of one length. The steps with the highest scores are the keyframes.
"""

import sys
from pathlib import Path

import torch

import scatterzoo


def trace(network: torch.nn.Module) -> torch.export.ExportedProgram:
    features = torch.randn(2, 100, network.feature_size)
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    return torch.export.export(network, (features,), dynamic_shapes=(sizes,))


def export(program: torch.export.ExportedProgram, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "keyframes.onnx"
    torch.onnx.export(program, f=path, dynamo=True, output_names=["scores"], external_data=False)
    return path


if __name__ == "__main__":
    program = trace(scatterzoo.load_network("keyframes"))
    print(export(program, Path(sys.argv[1] if len(sys.argv) > 1 else ".")))
