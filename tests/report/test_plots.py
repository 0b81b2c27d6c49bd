from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from coverfit import CoverfitError, report
from coverfit.evaluation.measuring import Breakdown, measure
from coverfit.frames.series import as_column
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.groups import Groups

RANDOM = np.random.default_rng(0)


def evaluated(labels, bounds=10.0, promise=None, **known):
    promise, labels = promise or Promise.of(0.9), np.asarray(labels, float)
    bounds = np.tile(np.reshape(bounds, promise.shape).astype(float), (len(labels), 1, 1))
    codes = None
    for column, (found, names) in known.get("groups", {}).items():
        codes, known["groups"] = found[:, None], Groups((column,), (tuple(names),))
    rows = Rows(bounds, labels, codes, known.pop("weights", None))
    breakdown = Breakdown(**{name: known.pop(name) for name in Breakdown._fields if name in known})
    return replace(measure(promise, promise.shares, rows, None, breakdown), target="$x_$", **known)


def drawn(plot, *arguments, **options):
    ax = Figure((3.5, 3.8), layout="constrained").add_subplot()
    assert plot(*arguments, ax=ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def series(ax, label):
    (line,) = (line for line in ax.lines if line.get_label() == label)
    return line


def test_outcomes_are_parted_into_covered_and_missed():
    ax = drawn(report.plot_bounds, evaluated([1, 5, 10, 12, 14], [5, 12], Promise.of(0.9, side="both")))
    assert sorted(series(ax, "covered").get_ydata()) == [5, 10, 12]
    assert sorted(series(ax, "missed").get_ydata()) == [1, 14]


def test_a_wild_outcome_does_not_flatten_the_rest():
    ax = drawn(report.plot_bounds, evaluated([*np.linspace(-5, 12, 200), 1e9]))
    assert ax.get_ylim()[1] < 50
    assert [len(line.get_xdata()) for line in ax.lines if line.get_marker() == "^"] == [1]


def test_misses_are_counted_into_round_steps():
    ax = drawn(report.plot_misses, evaluated([0, 10, 11, 11, 12, 13, 15, 30]))
    bars = {
        name.get_text(): bar.get_width() for name, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)
    }
    assert bars == {"up to 1": 2, "1 to 2": 1, "2 to 5": 2, "5 to 10": 0, "10 to 20": 1}


@pytest.mark.parametrize("labels", [[10], [0, 0], [11, 11], [10 + 1e-9, 1e15], 10 ** np.arange(-9.0, 30)])
def test_odd_outcomes_still_draw(labels):
    found = evaluated(labels)
    report.plot_slices(found, ax=Figure().add_subplot())
    report.plot_bounds(found, ax=Figure().add_subplot())
    ax = report.plot_misses(found, ax=Figure().add_subplot())
    assert sum(bar.get_width() for bar in ax.patches) == found.rows - found.covered


def test_groups_go_from_least_covered_and_many_become_a_cloud():
    by = Promise.of(0.9, by=("shop",))
    few = evaluated([0, 0, 0, 20], promise=by, groups={"shop": (np.array([0, 0, 1, 1]), ["a", "$b_$"])})
    assert [name.get_text() for name in drawn(report.plot_groups, few).get_yticklabels()] == ["$b_$", "a"]
    groups = {"shop": (np.arange(900) % 300, list(map(str, range(300))))}
    many = evaluated(RANDOM.normal(9, 1, 900), promise=by, groups=groups)
    assert drawn(report.plot_groups, many).get_xlabel() == "Rows in the group"


def test_periods_of_plain_numbers():
    found = evaluated([0, 0, 0, 20], times=as_column("$week_$", np.array([1.0, 1, 2, 2])))
    assert series(drawn(report.plot_periods, found), "covered").get_xydata().tolist() == [[1, 1], [2, 0.5]]


def test_each_share_is_drawn_against_its_own_promise():
    found = evaluated(np.arange(1, 11), [5, 8], Promise.of([0.5, 0.9]))
    assert drawn(report.plot_shares, found).lines[1].get_ydata() == pytest.approx([0, -10])
    assert len(series(drawn(report.plot_bounds, found, share=0.9), "missed").get_xdata()) == 2


def test_the_cost_curve_shows_the_measured_losses(comparison):
    losses = [contest.ours.loss for contest in comparison.contests.values()]
    assert list(series(drawn(report.plot_costs, comparison), "coverfit").get_ydata()) == losses


def test_without_axes_a_new_figure_is_made_and_the_settings_stay():
    from matplotlib import pyplot

    matplotlib.use("svg")
    before = dict(matplotlib.rcParams)
    ax = report.plot_bounds(evaluated([1, 20]))
    assert ax.figure is pyplot.gcf()
    assert dict(matplotlib.rcParams) == before
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("plot", "subject", "message"),
    [
        (report.plot_bounds, evaluated([1], [5, 8], Promise.of([0.5, 0.9])), "share= one of 0.5, 0.9"),
        (report.plot_groups, evaluated([1]), "no groups"),
        (report.plot_groups, evaluated([1], promise=Promise.of(by=("a", "b"))), "column= one of 'a', 'b'"),
        (report.plot_periods, evaluated([1]), "no times"),
        (report.plot_shares, "model", "model.evaluate"),
        (report.plot_methods, evaluated([1]), "coverfit.compare"),
    ],
)
def test_a_figure_that_cannot_be_drawn_says_why(plot, subject, message):
    with pytest.raises(CoverfitError, match=message):
        plot(subject)
