"""Draw the picture in the README: one model for each of coverfit's two promises.

python examples/readme_picture.py [docs/images/promise.png]
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import coverfit
from coverfit.report import plot_bounds
from coverfit.report.drawing import BLUE, GREY, INK, ORANGE, PALE_BLUE, prepared

EXAMPLES = Path(__file__).resolve().parent


def draw_count(ax: Axes) -> None:
    """Exactly 120 of 133 given rows."""
    crash = pl.read_csv(EXAMPLES / "data/mcycle.csv")
    X, y = crash.select("times"), crash["accel"].to_numpy()
    model = coverfit.BoundRegressor(count=120, holds_on="training").fit(X, y)
    times = crash["times"].to_numpy()
    grid = np.union1d(np.linspace(times.min(), times.max(), 300), times)
    bound, covered = model.predict(pl.DataFrame({"times": grid})), model.predict(X) >= y

    prepared(ax, "y")
    ax.fill_between(grid, -150, bound, color=PALE_BLUE, linewidth=0, zorder=0)
    ax.plot(grid, bound, color=BLUE, linewidth=2, label="bound")
    for rows, colour, name in ((covered, GREY, "covered"), (~covered, ORANGE, "missed")):
        ax.plot(times[rows], y[rows], "o", color=colour, markersize=4.5, markeredgewidth=0, label=name)
    ax.legend(loc="lower right", framealpha=1, edgecolor="none", fontsize=11)
    ax.set(xlim=(grid[0], grid[-1]), ylim=(-150, 90))
    ax.set(xlabel="Milliseconds after a crash", ylabel="Acceleration, g")
    headline(ax, "An exact count of your rows", f"Asked for 120 of {len(y)}. Covered {covered.sum()}.")


def draw_promise(ax: Axes) -> None:
    """90% of flights that the model has never seen."""
    past, new = (
        pl.read_csv(EXAMPLES / f"data/{name}.csv", try_parse_dates=True)
        for name in ("flights", "flights_new")
    )
    model = coverfit.BoundRegressor(0.9, loss="padding").fit(past.drop("arr_delay"), past["arr_delay"])
    evaluation = model.evaluate(new.drop("arr_delay"), new["arr_delay"])

    plot_bounds(evaluation, ax=ax)
    ax.get_legend().remove()
    ax.set(xlabel="Flights, from lowest bound to highest", ylabel="Arrival delay, minutes")
    counted = f"Covered {evaluation.coverage:.1%} of {evaluation.rows:,} new flights."
    headline(ax, "A promise about new rows", f"Asked for 90%. {counted}")


def headline(ax: Axes, title: str, result: str) -> None:
    ax.set_title(title, loc="left", pad=30, color=INK, fontsize=14, fontweight="bold")
    ax.text(0, 1.05, result, transform=ax.transAxes, color=INK, fontsize=11.5)


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else EXAMPLES.parent / "docs/images/promise.png"
    figure = Figure((10, 4.1), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)
    left, right = figure.subplots(1, 2, gridspec_kw={"wspace": 0.06})
    draw_promise(left)
    draw_count(right)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
