"""Train a reference model in your own Lightning Trainer, on examples in memory."""

import random
import tempfile

import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import scatterzoo


def names(count: int) -> list[tuple[str, str]]:
    """Pairs such as ("bo dixu", "dixu, bo"). Nearly every word is new, so it must be copied."""
    rng = random.Random(0)
    words = ("".join(rng.choices("abdeikorux", k=rng.randint(3, 7))) for _ in range(2 * count))
    return [(f"{a} {b}", f"{b}, {a}") for a, b in zip(words, words, strict=True)]


def main() -> None:
    sizes = ["model.embedding_size=16", "model.encoder_size=32", "model.hidden_size=32"]
    settings = ["experiment=copynet_text", "data.min_count=5", "optimizer.lr=0.02", *sizes]
    model, data = scatterzoo.build(*settings, train=names(600))

    with tempfile.TemporaryDirectory() as folder:
        best = ModelCheckpoint(monitor="val/loss")
        trainer = pl.Trainer(
            max_epochs=5,
            devices=1,
            logger=CSVLogger(folder),
            log_every_n_steps=5,
            callbacks=[best, EarlyStopping("val/loss")],
        )
        trainer.fit(model, data)
        trainer.test(model, data, ckpt_path="best")
        print(scatterzoo.load(best.best_model_path).predict("Ada Lovelace"))


if __name__ == "__main__":
    main()
