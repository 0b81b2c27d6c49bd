"""What the count costs in a training step, in a prediction, and in finding an offset.

Usage: python -m benchmarks.step [--device cuda] [--parts training prediction counting]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from coverfit.learners.plain_network import Head
from coverfit.learners.task import Task
from coverfit.nn import CoverLoss, calibrate
from coverfit.nn.implicit import Batch, ImplicitSolver, Objective
from coverfit.nn.losses import named_loss
from coverfit.promise import calibration
from coverfit.promise.order import quantile
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.encoding import Features

FEATURES = 32
BATCH_SIZE = 512


def side_by_side(jobs: dict[str, Callable[[], object]], calls: int, turns: int, device: torch.device) -> None:
    """Print each job's median wall and processor time, each with its median ratio to the first job's.

    Taking turns shares out the noise.
    """
    seconds = np.empty((turns + 1, len(jobs), 2))
    for turn, job_index in np.ndindex(seconds.shape[:2]):
        job, start = list(jobs.values())[job_index], clocks()
        for _ in range(calls):
            job()
        torch.get_device_module(device).synchronize()
        seconds[turn, job_index] = (clocks() - start) / calls
    medians, ratios = np.median(seconds[1:], 0), np.median(seconds[1:] / seconds[1:, :1], 0)
    for name, times, multiples in zip(jobs, medians, ratios, strict=True):
        pairs = (f"{each * 1e3:9.3f} ms {ratio:6.3f} x" for each, ratio in zip(times, multiples, strict=True))
        print(f"{name:<48}{'  '.join(pairs)}")
    print()


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def operator_calls(job: Callable[[], object]) -> int:
    """PyTorch's alone. On the CPU, `CoverLoss` does most of its work in NumPy."""
    calls = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            calls.append(operator)
            return operator(*arguments, **named or {})

    with Counting():
        job()
    return len(calls)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """`step` as a CUDA graph, after the warm-up on a side stream that PyTorch asks for."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def stepper(
    model: nn.Module, criterion: Callable, inputs: tuple, labels: torch.Tensor, **options: bool
) -> Callable[[], None]:
    # A tiny rate: a network that learns one batch by heart fills up with slow denormal numbers.
    optimizer = torch.optim.Adam(model.to(labels.device).parameters(), 1e-7, **options)

    def step() -> None:
        optimizer.zero_grad()
        criterion(model(*inputs).reshape(-1), labels).backward()
        optimizer.step()

    return step


def mlp() -> nn.Module:
    hidden = [layer for fan in (FEATURES, 256, 256) for layer in (nn.Linear(fan, 256), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(256, 1))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            normed(inputs, outputs, 3, stride), nn.ReLU(), normed(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (self.path(images) + self.shortcut(images)).relu()


def normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def resnet_18() -> nn.Module:
    blocks = starmap(Residual, pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)))
    stem = normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1))


class UNet(nn.Module):
    """Two levels, of 16 and 32 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(normed(3, 16, 3, 1), nn.ReLU(), normed(16, 16, 3, 1), nn.ReLU())
        self.bottom = nn.Sequential(normed(16, 32, 3, 2), nn.ReLU(), nn.ConvTranspose2d(32, 16, 2, 2))
        self.up = nn.Sequential(normed(32, 16, 3, 1), nn.ReLU(), nn.Conv2d(16, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.down(images)
        return self.up(torch.cat([fine, self.bottom(fine)], 1))


def training(device: torch.device) -> None:
    x, y = torch.randn(BATCH_SIZE, FEATURES, device=device), torch.randn(BATCH_SIZE, device=device)

    def pair(title: str, network: Callable, inputs: torch.Tensor, **options: bool) -> dict[str, Callable]:
        losses = {f"{title}, bare loss": nn.MSELoss(), f"{title}, CoverLoss": CoverLoss(nn.MSELoss())}
        labels = y[: len(inputs)]
        return {name: stepper(network(), loss, (inputs,), labels, **options) for name, loss in losses.items()}

    steps = pair("3 x 256 MLP", mlp, x)
    side_by_side(steps, 20, 100, device)
    print(
        "Operator calls in a step: {} bare, {} with CoverLoss\n".format(*map(operator_calls, steps.values()))
    )
    if device.type == "cuda":
        images = torch.randn(64, 3, 224, 224, device=device)
        side_by_side(pair("ResNet-18 on 64 images", resnet_18, images), 5, 15, device)
        steps = pair("3 x 256 MLP, captured", mlp, x, capturable=True, fused=True)
        side_by_side({name: captured(step) for name, step in steps.items()}, 20, 100, device)

    nothing = torch.zeros(BATCH_SIZE, 0, dtype=torch.int64, device=device)
    batch = Batch((x, nothing, torch.zeros_like(y)), y, nothing, None)
    objective = Objective(Promise(), (0.9,), named_loss("squared", "upper", (0.9,)))
    features = Features(x.cpu().numpy(), nothing.cpu().numpy(), ())
    task = Task(Promise(), (0.9,), named_loss("squared", "upper", (0.9,)))
    solver = ImplicitSolver(Head(features, task).to(device), objective, 10**9, 1e-7, [])
    solver.done = solver.warm_steps
    plain = stepper(Head(features, task), nn.MSELoss(), batch.inputs, y)
    jobs = {
        "Tabular network, plain loop": plain,
        "Tabular network, under the count": lambda: solver.step(batch),
    }
    side_by_side(jobs, 10, 30, device)


@torch.no_grad()
def prediction(device: torch.device) -> None:
    """One image at a time, where a fixed cost shows most. The U-Net has a count for each pixel."""
    for name, model, size, calls in (("ResNet-18", resnet_18(), 224, 2), ("U-Net", UNet(), 64, 20)):
        model, images = model.to(device).eval(), torch.randn(10, 3, size, size, device=device)
        bound = calibrate(model, [(images, torch.randn_like(model(images)))])
        jobs = {
            f"{name}, bare": partial(model, images[:1]),
            f"{name}, as a Bound": partial(bound, images[:1]),
        }
        side_by_side(jobs, calls, 60, device)


def counting(device: torch.device) -> None:
    needs = np.random.default_rng(0).normal(size=10_000_000)
    rows = Rows(np.zeros((len(needs), 1, 1)), needs)
    offsets = {
        "numpy.partition, 10 million rows": lambda: np.partition(needs, 8_999_999),
        "The offset, from the needs": lambda: quantile(needs, 0.9),
        "The whole calibration, from bounds and labels": lambda: calibration.calibrate(Promise(), [rows]),
    }
    side_by_side(offsets, 1, 9, torch.device("cpu"))

    groups = np.random.default_rng(1).integers(10_000, size=(1_000_000, 1))
    grouped = Rows(rows.bounds[: len(groups)], needs[: len(groups)], groups)
    job = {
        "10,000 groups on a million rows": lambda: calibration.calibrate(
            Promise(by=("group",)), [grouped], [10_000]
        )
    }
    side_by_side(job, 1, 3, torch.device("cpu"))


def main() -> None:
    parts = {part.__name__: part for part in (training, prediction, counting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    print(torch.cuda.get_device_name(options.device) if on_gpu else f"{torch.get_num_threads()} threads")
    print(f"{'':<48}{'Wall time':>21}{'Processor time':>23}")
    for part in options.parts:
        parts[part](options.device)


if __name__ == "__main__":
    main()
