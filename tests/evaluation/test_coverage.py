import numpy as np
import pytest
from scipy import stats

from coverfit.evaluation.coverage import Hits, coverage_of, coverages
from coverfit.evaluation.periods import Periods
from coverfit.evaluation.slices import round_cuts
from coverfit.frames.series import as_column
from coverfit.wording import amount, share_text


@pytest.mark.parametrize(("covered", "rows"), [(0, 5), (5, 5), (1, 1), (9, 10), (870, 1000)])
def test_independent_rows_get_the_exact_binomial_range(covered, rows):
    found = coverage_of(Hits(np.arange(rows) < covered, np.ones(rows)), "all")
    assert (found.rows, found.covered, found.coverage) == (rows, covered, covered / rows)
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(covered, rows).proportion_ci()))


def test_weights_decide_the_share_and_rows_stay_counts():
    hits = Hits(np.array([True, False, True, True]), np.array([1.0, 3, 2, 2]))
    first, second = coverages(hits, np.array([0, 0, 1, 1]), ["a", "b"])
    assert (first.name, first.rows, first.covered, first.coverage) == ("a", 2, 1, 0.25)
    assert (second.coverage, second.high) == (1, 1)


def holds_the_truth(draw):
    random = np.random.default_rng(0)
    found = [coverage_of(draw(random), "all") for _ in range(300)]
    return np.mean([one.low <= 0.9 <= one.high for one in found])


def test_the_range_holds_the_truth_with_uneven_weights():
    assert holds_the_truth(lambda random: Hits(random.random(500) < 0.9, random.lognormal(0, 1, 500))) > 0.93


def test_the_range_holds_the_truth_when_whole_days_miss_together():
    days = np.repeat(np.arange(60), 30)

    def stormy(random):
        return Hits(random.random(len(days)) < random.beta(9, 1, 60)[days], np.ones(len(days)), days)

    assert holds_the_truth(stormy) > 0.91
    assert holds_the_truth(lambda random: stormy(random)._replace(times=None)) < 0.8


def hours(start, count, step=1):
    return np.datetime64(start, "us") + np.arange(count) * np.timedelta64(step, "h")


@pytest.mark.parametrize(
    ("times", "unit", "first", "periods"),
    [
        (hours("2023-01-01", 8760), "month", "2023-01", 12),
        (hours("2024-01-03", 2400), "week", "week of 2024-01-01", 15),
        (hours("1965-05-01", 8760, 4), "quarter", "1965 Q2", 17),
        (hours("2024-01-01", 3, 24).repeat(900), "day", "2024-01-01", 3),
        (hours("2024-01-01T05", 4).repeat(900), "hour", "2024-01-01 05:00", 4),
        (np.arange(2020.0, 2023).repeat(900), "period", "from 2020", 3),
    ],
)
def test_periods_follow_the_calendar(times, unit, first, periods):
    timeline, codes = Periods.of(as_column("when", times))
    assert (timeline.unit, timeline.names[0], len(timeline.names)) == (unit, first, periods)
    assert set(codes) == set(range(periods))


def test_one_moment_makes_no_timeline():
    assert Periods.of(as_column("when", hours("2024-01-01", 1).repeat(9))) is None
    assert Periods.of(as_column("when", np.ones(9))) is None


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1.7e9, 5), (0, 1e-6), (-3e6, 1e6)])
def test_cuts_make_about_equal_parts_at_any_scale(centre, spread):
    values = centre + spread * np.random.default_rng(0).normal(size=5000)
    sizes = np.bincount(np.searchsorted(round_cuts(values, 10), values, side="right"))
    assert len(sizes) == 10
    assert sizes.min() > 250


def test_a_rare_value_is_parted_from_the_common_one():
    assert round_cuts(np.r_[np.zeros(970), np.ones(30)], 10).tolist() == [1]


def test_numbers_read_plainly():
    assert list(map(amount, [0, 0.012345, 61.66, 999.7, 32476.2])) == [
        "0",
        "0.0123",
        "61.7",
        "1,000",
        "32,476",
    ]
    assert list(map(share_text, [0, 0.9066, 0.9938, 0.99999, 1])) == [
        "0%",
        "90.7%",
        "99.38%",
        "99.99900%",
        "100%",
    ]
