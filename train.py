"""``python train.py ARGS`` is ``scatterzoo train ARGS``."""

from scatterzoo.app import main

if __name__ == "__main__":
    main(default="train")
