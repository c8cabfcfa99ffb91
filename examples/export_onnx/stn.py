"""Export the shipped digit reader to ONNX, for batches of any size.

python examples/export_onnx/stn.py [FOLDER]
"""

import sys
from pathlib import Path

import torch

import scatterzoo


def export(folder: Path, weights: str = "stn-mnist-rts") -> torch.onnx.ONNXProgram:
    """Write ``folder/stn.onnx``, which takes images [B, C, H, W] from 0 to 1."""
    network = scatterzoo.load_network(weights)
    program = torch.onnx.export(
        network,
        (torch.rand(2, *network.shape),),
        dynamo=True,
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        input_names=["images"],
        output_names=["logits", "views", "coords", "matrix"],
        verbose=False,
    )
    folder.mkdir(parents=True, exist_ok=True)
    program.save(folder / "stn.onnx")
    return program


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    export(folder)
    print(f"Wrote {folder / 'stn.onnx'}")
