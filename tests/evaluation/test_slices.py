import numpy as np

from coverfit.evaluation.coverage import Hits
from coverfit.evaluation.slices import Cut, weakest_slices

ROWS = 4000


def search(chance, random, **columns):
    """The slices when each row is covered with its `chance`, among the columns and some noise."""
    covered = random.random(ROWS) < chance
    cuts = [Cut.of_numbers(f"noise{number}", random.normal(size=ROWS)) for number in range(8)]
    cuts += [Cut.of_numbers(name, values) for name, values in columns.items()]
    cuts.append(Cut.of_categories("shop", np.arange(ROWS) % 20, [f"s{code}" for code in range(20)]))
    return covered, weakest_slices(Hits(covered, np.ones(ROWS)), cuts, 0.9)


def test_a_planted_range_is_found_and_can_be_recounted():
    random = np.random.default_rng(0)
    floor = random.integers(1, 9, ROWS).astype(float)
    weak = (floor >= 3) & (floor <= 4)
    covered, (first, *others) = search(np.where(weak, 0.7, 0.95), random, floor=floor)
    assert (first.name, first.rows, first.covered) == ("floor is 3 to 4", weak.sum(), covered[weak].sum())
    assert first.low < 0.7 < first.high < 0.9
    assert all(other.high >= 0.9 for other in others)


def test_a_planted_category_is_found():
    _, found = search(np.where(np.arange(ROWS) % 20 == 7, 0.6, 0.92), np.random.default_rng(0))
    assert found[0].name == "shop is s7"


def test_missing_values_form_a_slice():
    random = np.random.default_rng(0)
    age = np.where(random.random(ROWS) < 0.05, np.nan, random.normal(size=ROWS))
    _, found = search(np.where(np.isnan(age), 0.6, 0.92), random, age=age, empty=np.full(ROWS, np.nan))
    assert found[0].name == "age is missing"


def test_a_weakness_that_needs_two_conditions_is_found():
    random = np.random.default_rng(0)
    rain, hour = (random.integers(0, 4, ROWS).astype(float) for _ in range(2))
    _, found = search(np.where((rain == 3) & (hour == 0), 0.4, 0.93), random, rain=rain, hour=hour)
    assert set(found[0].name.split(" and ")) == {"rain is 3 or more", "hour is below 1"}


def test_searching_pure_noise_seldom_finds_a_weak_slice():
    random = np.random.default_rng(0)
    searches = [search(0.9, random)[1] for _ in range(40)]
    assert all(found[0].coverage < 0.89 for found in searches)  # a search always finds something
    assert sum(any(one.high < 0.9 for one in found) for found in searches) <= 2
