"""Table 1 and Figures 1 and 2 of Ben Or, Kolomenkin and Shabat (2020), on the motorcycle data.

Usage: python examples/paper.py [--seeds 5] [--output out]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

from coverfit import BoundRegressor
from coverfit.nn import alternate, calibrate

# The counts nearest to 10, 25, 75 and 90% of 133 rows, with the paper's RMSE.
PAPER = {13: 29.8, 33: 25.1, 100: 23.22, 120: 31.6}
STEPS = 3000  # what BoundRegressor spends on a module with so few rows

times, labels = np.loadtxt(Path(__file__).parent / "data/mcycle.csv", delimiter=",", skiprows=1).T
grid = np.linspace(times.min(), times.max(), 300)
queries = np.r_[times, grid][:, None]
x = torch.tensor((queries - times.mean()) / times.std()).float()
batch = x[: len(times)], torch.tensor((labels - labels.mean()) / labels.std())


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(1, 50), nn.Tanh(), nn.Linear(50, 10), nn.ReLU(), nn.Linear(10, 1))


def unconstrained(seed):
    model = network(seed)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch[0]).ravel(), batch[1].float()).backward()
        optimizer.step()
        schedule.step()
    return model


def curve(model):
    return model(x).detach().numpy().ravel() * labels.std() + labels.mean()


def counted(model, count):
    """The curve, moved to cover exactly `count` rows."""
    return curve(calibrate(model, [batch], count=count, holds_on="training", loss="squared"))


def solved(count, seed, solver):
    model = BoundRegressor(
        count=count, holds_on="training", learner=network(seed), solver=solver, verbose=False
    )
    return model.fit(times[:, None], labels).predict(queries)


def by_algorithm_1(count, seed):
    result = alternate(network(seed), nn.MSELoss(), [batch], count, projection="mean", steps=125)
    return counted(result.model, count)


def rmse(curves):
    errors = np.sqrt(np.mean((np.array(curves)[:, : len(labels)] - labels) ** 2, axis=1))
    return f"{np.median(errors):.2f} ({errors.min():.1f}-{errors.max():.1f})"


def draw_distances(path):
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for count in PAPER:
        distances = alternate(network(0), nn.MSELoss(), [batch], count).distances
        axes.plot(range(1, len(distances) + 1), distances, linewidth=0.8, label=f"{count} rows covered")
    axes.set(xlabel="Round", ylabel="Distance between the two points", xlim=(0, None), ylim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def draw_curves(path, curves, free):
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True).flat
    for axes, (method, by_count) in zip(panels, curves.items(), strict=True):
        axes.scatter(times, labels, s=8, color="0.6")
        for count in PAPER:
            axes.plot(grid, by_count[count][0][len(times) :], linewidth=1.2, label=f"{count} rows covered")
        axes.plot(grid, free[len(times) :], "k--", linewidth=1, label="Unconstrained")
        axes.set(title=method, xlabel="Time after impact (ms)", ylabel="Acceleration (g)")
        axes.label_outer()
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("out"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(options.seeds)
    free = [unconstrained(seed) for seed in seeds]
    methods = {
        "Alternating, nearest": lambda count, seed: solved(count, seed, "alternating"),
        "Alternating, Algorithm 1": by_algorithm_1,
        "Implicit": lambda count, seed: solved(count, seed, "auto"),
        "Fit, then shift": lambda count, seed: counted(free[seed], count),
    }
    curves, ties = {method: {} for method in methods}, []
    print("Training RMSE: the median over seeds, with the least and the most.\n")
    print(f"| Rows covered | Paper | {' | '.join(methods)} |\n{'| --- ' * 6}|")
    for count, published in PAPER.items():
        for method, fit in methods.items():
            curves[method][count] = [fit(count, seed) for seed in seeds]
            counts = [(each[: len(labels)] >= labels).sum() for each in curves[method][count]]
            ties += [f"{method} covers {found} for {count}" for found in counts if found != count]
        print(f"| {count} | {published} | {' | '.join(rmse(each[count]) for each in curves.values())} |")
    print(f"\nUnconstrained: {rmse([curve(model) for model in free])}; the paper has 22.9.")
    print(f"Counts that equal rows made inexact: {'; '.join(ties) or 'none'}.")
    options.output.mkdir(parents=True, exist_ok=True)
    draw_distances(options.output / "paper-distances.png")
    draw_curves(options.output / "paper-curves.png", curves, curve(free[0]))
    print(f"Wrote Figures 1 and 2 to {options.output}.")


if __name__ == "__main__":
    main()
