"""Train a convolutional network under a count with Lightning, on one process or several.

The task: an upper bound on the area of a disc in a noisy image.
Usage: python examples/lightning_bound.py [--devices 2] [--checkpoint out/area.ckpt]
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from coverfit.nn import Bound, CoverLoss, CoverMetric, calibrate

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
        self.metric = CoverMetric(nn.MSELoss(), cover=COVER)
        self.bound = None  # until training ends

    def training_step(self, batch, index):
        images, areas = batch
        return self.criterion(self.network(images), areas)

    def validation_step(self, batch, index):
        images, areas = batch
        self.metric.update(self.network(images), areas)

    def on_validation_epoch_end(self):
        loss, coverage = self.metric.compute()
        self.metric.reset()
        self.log_dict({"val_loss": loss, "val_coverage": coverage}, prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)

    def on_train_end(self):
        # Every process calls `calibrate`. It drops the rows that the sampler repeats as padding.
        held_out = discs(1001, seed=1)
        sampler = DistributedSampler(held_out, self.trainer.world_size, self.global_rank)
        self.bound = calibrate(self.network, DataLoader(held_out, 128, sampler=sampler), cover=COVER)

    def on_load_checkpoint(self, checkpoint):
        # A checkpoint from the middle of training has no bound yet.
        if "bound.offset" in checkpoint["state_dict"]:
            self.bound = Bound.from_state_dict(checkpoint["state_dict"], self.network, prefix="bound.")


def train(checkpoint, **trainer_options):
    """The calibrated bound, read back from the checkpoint. It is the same in every process."""
    torch.manual_seed(0)
    trainer = lightning.Trainer(max_epochs=5, logger=False, enable_checkpointing=False, **trainer_options)
    training, validation = discs(4000, seed=0), discs(500, seed=3)
    trainer.fit(AreaBound(), DataLoader(training, 64, shuffle=True), DataLoader(validation, 128))
    trainer.save_checkpoint(checkpoint)

    bound = AreaBound.load_from_checkpoint(checkpoint, map_location="cpu").bound
    if trainer.is_global_zero:
        images, areas = discs(5000, seed=2).tensors
        print(bound.certificate)
        print(f"Covered on new images: {(bound(images) >= areas).float().mean():.1%}")
    return bound


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--checkpoint", default="out/area.ckpt")
    train(**vars(parser.parse_args()))
