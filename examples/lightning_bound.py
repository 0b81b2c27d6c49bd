"""Train a convolutional network under a count with Lightning, on one process or several.

The task: an upper bound on the area of a disc in a noisy image.
Usage: python examples/lightning_bound.py [--devices 2]
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from coverfit.nn import CoverLoss, calibrate

COVER = 0.9


def discs(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    radii, noise = 1 + 4 * torch.rand(rows, generator=generator), torch.rand(rows, generator=generator)
    steps = torch.arange(12) - 5.5
    images = (steps[:, None].hypot(steps) <= radii[:, None, None]).float()
    images += noise[:, None, None] * torch.randn(images.shape, generator=generator)
    return TensorDataset(images[:, None], radii**2 / 10)


class AreaBound(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(1, 8, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(200, 1))
        self.criterion = CoverLoss(nn.MSELoss(), cover=COVER)

    def training_step(self, batch, index):
        images, areas = batch
        return self.criterion(self.network(images), areas)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)

    def on_train_end(self):
        # Every process calls `calibrate`. It drops the rows that the sampler repeats as padding.
        held_out = discs(1001, seed=1)
        sampler = DistributedSampler(held_out, self.trainer.world_size, self.global_rank)
        self.bound = calibrate(self.network, DataLoader(held_out, 128, sampler=sampler), cover=COVER)


def train(**trainer_options):
    """The calibrated bound, which is the same in every process."""
    torch.manual_seed(0)
    model = AreaBound()
    trainer = lightning.Trainer(max_epochs=5, logger=False, enable_checkpointing=False, **trainer_options)
    trainer.fit(model, DataLoader(discs(4000, seed=0), 64, shuffle=True))
    if trainer.is_global_zero:
        images, areas = discs(5000, seed=2).tensors
        print(model.bound.certificate)
        print(f"Covered on new images: {(model.bound(images).cpu() >= areas).float().mean():.1%}")
    return model.bound


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    train(devices=parser.parse_args().devices)
