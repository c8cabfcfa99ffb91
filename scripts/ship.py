"""Copy a run's weights into the package as a shipped model."""

import argparse

from scatterzoo.core import weights
from scatterzoo.core.places import SHIPPED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("name")
    parser.add_argument("--half", action="store_true", help="store matrices and kernels as float16")
    arguments = parser.parse_args()

    saved = weights.read(arguments.run_dir)
    tensors = dict(saved.tensors)
    for name, parameter in saved.build().named_parameters(remove_duplicate=False):
        if arguments.half and parameter.ndim > 1:
            tensors[name] = tensors[name].half()
    path = SHIPPED / f"{arguments.name}.safetensors"
    weights.write(path, tensors, saved.description)
    print(f"{path}: {path.stat().st_size / 1e6:.2f} MB. Now put its score on its card.")


if __name__ == "__main__":
    main()
