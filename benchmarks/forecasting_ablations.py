"""What each tuned heuristic of the forecaster is worth: the benchmark's scores with that one switched off.

    python -m benchmarks.forecasting_ablations DATA [--learner auto] [--only "blur" "trial period+blur"]

Each fit is scored without updates, on at most 100 series of each panel. New series show only 3 periods.
"""

import argparse
import contextlib
import re
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from benchmarks.forecasting import forecaster, forecasts, history, outcomes, padding
from benchmarks.forecasting_peers import PANELS, SHARE, Panel
from coverfit.forecasting import counting, fit
from coverfit.series import smoothing
from coverfit.series.examples import Examples

MOST_SERIES = 100
NEW_VALUES = 3
# A long season, and counts that are mostly zero: the three panels have neither.
MORE_PANELS = [Panel("jewelry", 52, 26, 5, 7, np.nan), Panel("car_parts", 12, 12, 3, 4, np.nan)]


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


ABLATIONS = {
    "shared pattern": lambda: changed(smoothing.Smoother, "pattern", np.zeros_like),
    "own patterns": lambda: patterns(lambda each: not each.own),
    "slowest and fastest own pattern": lambda: tuned(multiplicative=((0.15, 0.7),)),
    "additive pattern": lambda: tuned(additive=()),
    "kernel-smoothed pattern": lambda: tuned(long_season=10**9),
    "trends": lambda: speeds(0, 1, 2, 3, 4),
    "every other speed": lambda: speeds(0, 2, 4, 6),
    "weights by error": lambda: tuned(most_sharpness=1e-9),
    "trial period": lambda: tuned(trial_start=1.0),
    "fast error estimate": lambda: tuned(speed_blend=(1.0, 0.0)),
    "prior from the step before": lambda: tuned(step_prior=1e-3),
    "least error of sparse series": lambda: tuned(sparse_error=0.0),
    "steadiness in the scale": lambda: tuned(steadiness=(1.0, 1.0)),
    "smoothers as features": lambda: without(r"smoother \d+"),
    "recent errors as features": lambda: without("(lasting )?bias|last error|error before"),
    "seasonal features": lambda: without(r"error \d+ before|place in \d+"),
    "size and noise as features": lambda: without("(recent )?noise|size|baseline|rise|zeros|age|silence"),
    "blur": lambda: patch.object(fit, "BLUR", 0.0),
    "new series to learn from": lambda: patch.object(fit, "NEW_SHARE", 0.0),
    "margins of new series": without_margins,
    "unseen cluster": lambda: patch.object(counting, "MOST_UNSEEN", 0.0),
    "winsorizing": lambda: patch.object(fit, "WINSORIZED", None),
    "count of mostly-zero series": lambda: patch.object(fit, "Examples", partial(Examples, mostly_zeros=1.0)),
}


def sampled(panel, data):
    rows, periods, grid = panel.read(data)
    names = np.unique(rows[:, 1].to_numpy())
    chosen = np.sort(np.random.default_rng(0).permutation(len(names))[:MOST_SERIES])
    kept = np.isin(rows[:, 1].to_numpy(), names[chosen])
    kept &= np.isfinite(rows[:, 2].to_numpy())
    return rows.filter(kept), periods[kept], grid[chosen]


def scores(panel, rows, periods, grid, **settings):
    """Padding at equal coverage, pinball loss and coverage; and the last two for new series."""
    ends, (labels, levels), found = panel.ends(grid), outcomes(panel, grid), []
    model = forecaster(rows, **settings).fit(*history(rows, periods, ends[0]))
    for shown in (np.inf, NEW_VALUES):
        bounds = forecasts(model, rows, periods, ends, shown=shown)
        kept = np.isfinite(labels + bounds) & (levels > 0)
        needs = (labels - bounds)[kept] / levels[kept]
        pinball = np.maximum(SHARE * needs, (SHARE - 1) * needs).mean()
        found.append([padding(bounds[kept], labels[kept], levels[kept]), pinball, (needs <= 0).mean()])
    return [*found[0], *found[1][1:]]


def line(name, found, usual):
    """Both are `(panels, scores)`. Losses are given as changes, of their geometric mean over the panels."""
    ratios = found / usual
    mean, least = np.exp(np.log(ratios).mean(0)) - 1, found.min(0)
    return (
        f"{name}: padding {mean[0]:+.1%} ({' '.join(f'{each - 1:+.1%}' for each in ratios[:, 0])}), "
        f"pinball {mean[1]:+.1%} ({' '.join(f'{each - 1:+.1%}' for each in ratios[:, 1])}), "
        f"least coverage {least[2]:.1%}; new series: pinball {mean[3]:+.1%}, least coverage {least[4]:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--learner", default="trees")
    parser.add_argument("--only", nargs="+", default=list(ABLATIONS), help="join several with +")
    given = parser.parse_args()
    panels = [(panel, *sampled(panel, given.data)) for panel in PANELS + MORE_PANELS]

    def measured(seed=0):
        return np.array([scores(*each, learner=given.learner, random_state=seed) for each in panels])

    usual = measured()
    print(line("nothing", usual, usual), line("another seed", measured(1), usual), sep="\n", flush=True)
    for names in given.only:
        with contextlib.ExitStack() as patches:
            for name in names.split("+"):
                patches.enter_context(ABLATIONS[name]())
            print(line(names, measured(), usual), flush=True)


if __name__ == "__main__":
    main()
