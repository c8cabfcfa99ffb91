"""Export the shipped energy model to ONNX, for batches of any molecules.

python examples/export_onnx/symmetric.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from ase.build import molecule
from torch.export import Dim

import scatterzoo
from scatterzoo.models.symmetric.loading import molecule_inputs

FILE = "energy-qm7.onnx"


def export(folder: Path) -> torch.onnx.ONNXProgram | None:
    """Write a graph from what ``molecule_inputs`` gives to ``[1, molecules]`` kcal/mol."""
    network = scatterzoo.load_network("energy-qm7")
    example = molecule_inputs(network, [molecule("CH4"), molecule("CH3OH")])
    folder.mkdir(parents=True, exist_ok=True)
    return torch.onnx.export(
        network,
        example,
        folder / FILE,
        dynamo=True,
        dynamic_shapes={
            "nodes": {0: Dim("atoms")},
            "features": {0: Dim("pairs")},
            "pairs": {0: Dim.DYNAMIC},  # as many as the features
            "sizes": {0: Dim("molecules")},
        },
        output_names=["energy"],
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    export(folder)
    print(f"Wrote {folder / FILE}")
