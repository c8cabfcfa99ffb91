"""A user's own classes, none of which knows of scatterzoo."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    """Two classes on either side of a line, with fresh noise at each reading."""

    def __init__(self, count=64, seed=0, noise=0.0):
        self.x = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(2), int(self.x[index].sum() > 0)


class Network(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Linear(2, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 2))


class Module(pl.LightningModule):
    def __init__(self, network=None, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.network = network or Network()

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_acc", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def test_step(self, batch):
        self.log("test_acc", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Alone(Module):
    """Has its own loader, and neither validates nor tests."""

    validation_step = pl.LightningModule.validation_step

    def train_dataloader(self):
        return DataLoader(Points(), 16)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=16):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.sets = [Points(seed=seed) for seed in range(3)]

    def train_dataloader(self):
        return DataLoader(self.sets[0], self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.sets[1], self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.sets[2], self.batch_size)


class Note(pl.Callback):
    """Writes a line at each validation."""

    def __init__(self, path, text="validated"):
        self.path, self.text = path, text

    def on_validation_end(self, trainer, module):
        with open(self.path, "a") as file:  # noqa: PTH123
            print(self.text, trainer.global_step, file=file)
