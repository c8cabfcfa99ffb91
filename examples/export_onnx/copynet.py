"""Export the shipped inflection model to ONNX: its encoder, and one step of its decoder.

    python examples/export_onnx/copynet.py [FOLDER]

A search runs ``encoder.onnx`` once, then ``decoder_step.onnx`` for each token, starting from the id
2 and stopping at 3. ``tokens.json`` spells the ids. The batch and the lengths may have any size.
"""

import json
import sys
from pathlib import Path

import torch

import scatterzoo
from scatterzoo.models.copynet.export import DecoderStep, Encoder
from scatterzoo.models.copynet.model import END, START, Memory


def examples(network, batch, length):
    """Inputs of the encoder and of a step, some way into a search."""
    source, tags = torch.full((batch, length), END), torch.full((batch, length + 1), END)
    with torch.no_grad():
        memory, state = network.encode(source, tags)
        _, state = network.decode(torch.full((batch, length + 2), START), memory, state)
    state = tuple(x.contiguous() for x in state)
    return (source, tags), (torch.full((batch,), START), tuple(memory), state)


def trace(network):
    """Both halves as exported programs. The sizes that differ between two examples stay free."""
    halves = Encoder(network).eval(), DecoderStep(network).eval()
    small, large = examples(network, 2, 7), examples(network, 3, 11)
    for half, *inputs in zip(halves, small, large, strict=True):
        shapes = torch.export.AdditionalInputs()
        for example in inputs:
            shapes.add(example)
        yield torch.export.export(half, inputs[0], dynamic_shapes=shapes)


def export(network, folder):
    """Write both halves into ``folder``, and return their exported programs."""
    encoder, step = trace(network)
    states = [f"state_{i}" for i in range(len(step.example_inputs[0][-1]))]
    encoded = [*(f"memory_{name}" for name in Memory._fields), *states]
    for program, name, inputs, outputs in (
        (encoder, "encoder", ["source", "tags"], encoded),
        (step, "decoder_step", ["word", *encoded], ["log_probs", *(f"next_{s}" for s in states)]),
    ):
        onnx = torch.onnx.export(
            program, dynamo=True, input_names=inputs, output_names=outputs, verbose=False
        )
        onnx.save(Path(folder, f"{name}.onnx"))
    return encoder, step


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "inflection-english-onnx")
    folder.mkdir(parents=True, exist_ok=True)
    network = scatterzoo.load_network("inflection-english")
    export(network, folder)
    tokens = network.vocabulary.spell(range(len(network.vocabulary)))
    (folder / "tokens.json").write_text(json.dumps(tokens), "utf-8")
    print(f"Wrote encoder.onnx, decoder_step.onnx and tokens.json to {folder}")
