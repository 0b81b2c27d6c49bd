"""What each tuned heuristic of the forecaster is worth: the benchmark's scores with that one switched off.

    python -m benchmarks.forecasting_ablations smoothing DATA
    python -m benchmarks.forecasting_ablations fit DATA [--learner auto] [--only blur "blur+winsorizing"]

`smoothing` needs no learner, and so has no seed: its bound is the baseline plus a multiple of the scale.
`fit` scores whole fits, without updates. Both use the benchmark's origins, on a sample of the series.
"""

import argparse
import contextlib
import re
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import polars as pl

from benchmarks.forecasting import forecaster, forecasts, history, outcomes, padding
from benchmarks.forecasting_peers import CAR_PARTS, HORIZON, PANELS, SHARE
from coverfit.forecasting import counting, fit
from coverfit.series import smoothing
from coverfit.series.examples import Examples
from coverfit.series.panel import LongTable, Reading

MOST_VALUES = 20_000  # of a panel
NEW_VALUES = 3  # that a new series shows


def tuned(**changes):
    before = smoothing.Tuning
    return patch.object(smoothing, "Tuning", partial(before, **changes))


def changed(owner, name, change):
    """Passes a function's result through `change`."""
    before = getattr(owner, name)
    return patch.object(owner, name, lambda *given, **named: change(before(*given, **named)))


def speeds(*kept):
    usual = smoothing.Tuning()
    return tuned(
        **{
            name: tuple(getattr(usual, name)[each] for each in kept)
            for name in ("level_speeds", "trend_speeds")
        }
    )


def patterns(kept):
    return changed(smoothing._Run, "_patterns", partial(filter, kept))


def without(features):
    def change(table):
        return table.without([name for name in table.names if re.fullmatch(features, name)])

    return changed(fit._Fit, "_to_learn_from", change)


def without_margins():
    return changed(counting, "_margins", lambda margins: replace(margins, amounts=0 * margins.amounts))


OF_SMOOTHING = {
    "shared pattern": lambda: changed(smoothing.Smoother, "pattern", np.zeros_like),
    "own patterns": lambda: patterns(lambda each: not each.own),
    "slowest and fastest own pattern": lambda: tuned(multiplicative=((0.15, 0.7),)),
    "additive pattern": lambda: tuned(additive=()),
    "kernel-smoothed pattern": lambda: tuned(long_season=10**9),
    "trends": lambda: speeds(0, 1, 2, 3, 4),
    "every other speed": lambda: speeds(0, 2, 4, 6),
    "weights by error": lambda: tuned(most_sharpness=1e-9, pooling=0.0),
    "errors on all series": lambda: tuned(pooling=0.0),
    "clipping of holidays": lambda: tuned(clipped_seasons=()),
    "errors of lumpy sales": lambda: tuned(lumpiness=0.0, most_error=np.inf, errors_from=0),
    "fast error estimate": lambda: tuned(speed_blend=(1.0, 0.0)),
    "prior from the step before": lambda: tuned(step_prior=1e-3),
    "least error of sparse series": lambda: tuned(sparse_error=0.0),
}
OF_THE_FIT = {
    "steadiness in the scale": lambda: tuned(steadiness=(1.0, 1.0)),
    "smoothers as features": lambda: without(r"smoother \d+"),
    "recent errors as features": lambda: without("(lasting )?bias|last error|error before"),
    "seasonal features": lambda: without(r"error \d+ before|place in \d+"),
    "size and noise as features": lambda: without(
        "(recent )?noise|size|baseline|rise|zeros|idle|sales|age|silence"
    ),
    "blur": lambda: patch.multiple(fit, BLUR=0.0, SHARP=("",)),
    "new series to learn from": lambda: patch.object(fit, "NEW_SHARE", 0.0),
    "margins of new series": without_margins,
    "unseen cluster": lambda: patch.object(counting, "MOST_UNSEEN", 0.0),
    "winsorizing": lambda: patch.object(fit, "WINSORIZED", None),
    "count of mostly-zero series": lambda: patch.object(fit, "Examples", partial(Examples, mostly_zeros=1.0)),
}


def sampled(panel, data):
    rows, periods, grid = panel.read(data)
    names = np.unique(rows[:, 1].to_numpy())
    chosen = np.sort(np.random.default_rng(0).permutation(len(names))[: MOST_VALUES // grid.shape[1]])
    kept = np.isin(rows[:, 1].to_numpy(), names[chosen])
    kept &= np.isfinite(rows[:, 2].to_numpy())
    return rows.filter(kept), periods[kept], grid[chosen]


def special_cases(data):
    """What some heuristics are for, and no panel has: short histories, growth or decline, and both signs."""
    random, months = np.random.default_rng(0), np.arange(72)
    growing = np.exp(random.uniform(-0.03, 0.03, (100, 1)) * months) * random.lognormal(0, 0.03, (100, 72))
    signed = np.sin(2 * np.pi * (months / 12 + random.random((100, 1)))) + random.normal(0, 0.3, (100, 72))
    for grid in (PANELS[1].read(data)[2][:, -45:], growing, signed):
        series, periods = np.nonzero(np.isfinite(grid))
        rows = pl.DataFrame({"month": periods, "series": series, "value": grid[series, periods]})
        yield PANELS[1], rows, periods, grid


def losses(bounds, labels, levels):
    """Padding at equal coverage, pinball loss and coverage."""
    kept = np.isfinite(labels + bounds) & (levels > 0)
    needs = (labels - bounds)[kept] / levels[kept]
    pinball = np.maximum(SHARE * needs, (SHARE - 1) * needs).mean()
    return [padding(bounds[kept], labels[kept], levels[kept]), pinball, (needs <= 0).mean()]


def smoothing_losses(panel, rows, periods, grid):
    ends, (labels, levels) = panel.ends(grid), outcomes(panel, grid)
    given = LongTable.of(rows[:, :2], rows[:, 2])
    gaps = "zero" if panel.absent == 0 else "unknown"
    read = Reading.fit(given, rows.columns[0], (rows.columns[1],), HORIZON, gaps, None).panel(given)
    read = read.take(np.argsort(rows[:, 1].to_numpy()[read.rows]))
    smoother = smoothing.Smoother.fit(read.until(ends[0]), (panel.season,), ends[0])
    steps = [(step.baseline, step.scale) for step in smoother.steps(read, HORIZON, total=False)]
    baselines, scales = np.array(steps)[..., ends - 1].transpose(1, 3, 2, 0)
    multiple = np.nanquantile(np.where(levels > 0, (labels - baselines) / scales, np.nan), SHARE)
    return losses(baselines + multiple * scales, labels, levels)


def fit_losses(panel, rows, periods, grid, **settings):
    """And the same for new series."""
    ends, truth = panel.ends(grid), outcomes(panel, grid)
    model = forecaster(rows, **settings).fit(*history(rows, periods, ends[0]))
    usual, new = (forecasts(model, rows, periods, ends, shown=shown) for shown in (np.inf, NEW_VALUES))
    return losses(usual, *truth) + losses(new, *truth)


def report(name, found, usual):
    """Both are `(panels, losses)`. A loss is given as its change: the geometric mean, then each panel's."""

    def change(column):
        ratios = found[:, column] / usual[:, column]
        return " ".join(f"{each - 1:+.1%}" for each in (np.exp(np.log(ratios).mean()), *ratios))

    line = f"{name}: padding {change(0)}; pinball {change(1)}"
    if found.shape[1] > 3:
        line += f"; covered {found[:, 2].round(3)}; new series: covered {found[:, 5].round(3)}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["smoothing", "fit"])
    parser.add_argument("data")
    parser.add_argument("--learner", default="trees")
    parser.add_argument("--only", nargs="+", help="join several with +")
    given = parser.parse_args()
    whole = given.part == "fit"
    # A fit on the jewelry's two years depends on its seed more than on any heuristic.
    panels = [*PANELS[:3], CAR_PARTS] if whole else [*PANELS, CAR_PARTS]
    samples = [(panel, *sampled(panel, given.data)) for panel in panels]
    samples += [] if whole else special_cases(given.data)
    score = partial(fit_losses, learner=given.learner) if whole else smoothing_losses

    def measured(**settings):
        return np.array([score(*sample, **settings) for sample in samples])

    usual = measured()
    report("nothing", usual, usual)
    if whole and not given.only:
        report("another seed", measured(random_state=1), usual)
    for names in given.only or (OF_THE_FIT if whole else OF_SMOOTHING):
        with contextlib.ExitStack() as patches:
            for name in names.split("+"):
                patches.enter_context((OF_SMOOTHING | OF_THE_FIT)[name]())
            report(names, measured(), usual)


if __name__ == "__main__":
    main()
