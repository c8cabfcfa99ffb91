"""The scatterzoo command, with this folder's model and configs added.

python examples/own_model/run.py train experiment=baskets
"""

from pathlib import Path

import baskets  # noqa: F401  Defining the classes is what makes their kinds known.

from scatterzoo.app import main

if __name__ == "__main__":
    main(config_dir=Path(__file__).parent / "configs")
