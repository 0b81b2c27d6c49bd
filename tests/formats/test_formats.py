"""Files of every released format must open, and give the bounds that they gave when they were saved.

`python tests/formats/test_formats.py` writes the folder of the format that coverfit now saves. An unreleased
format's folder is written afresh. A released one only gains the cases that it lacks, so run that with the
release's own source on PYTHONPATH.
"""

import json
import shutil
import tempfile
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from torch import nn
from typer.testing import CliRunner

import coverfit
from coverfit.cli import app
from coverfit.storage.file import FORMAT_VERSION

LAST_RELEASED = 2
HERE = Path(__file__).parent
DATA = HERE.parents[1] / "examples/data"

pytestmark = pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")


class Case:
    """A `BoundRegressor`, fitted on `(X, y)` and updated. Its bounds for the rows `asked` are on record.

    So are its bounds after an update with `later`, which only a whole state gives. `says` is the part of the
    certificate which shows that the fit took the path that the case is for.
    """

    def __init__(self, X, y, asked, *, updates=(), later=None, censored=None, says="", **parameters):
        self.X, self.y, self.asked, self.updates, self.later = X, y, asked, updates, later
        self.censored, self.says, self.parameters = censored, says, {"learner": "linear"} | parameters

    def write(self, path):
        model = self.unfitted().fit(self.X, self.y, censored=self.censored)
        assert self.says in str(model.certificate_), model.certificate_
        for rows in self.updates:
            model.update(*rows)
        model.save(path)
        return model

    def unfitted(self):
        return coverfit.BoundRegressor(**self.parameters)

    def load(self, path):
        learner = self.parameters["learner"]
        return coverfit.load(path, None if isinstance(learner, str) else learner)

    def bounds(self, model):
        return model.predict(self.asked).ravel().tolist()

    def record(self, model):
        record = {"bounds": self.bounds(model)}
        for count in ("rows", "required", "covered"):
            record[count] = [getattr(tally, count) for tally in model.certificate_.tallies]
        if self.later:
            record["outcomes"] = [model.outcomes_, model.update(*self.later).outcomes_]
            record["updated"] = self.bounds(model)
            assert record["updated"] != record["bounds"]
        return record


class ForecasterCase(Case):
    def unfitted(self):
        return coverfit.Forecaster(time="week", series="sku", **self.parameters)

    def bounds(self, model):
        return model.predict(*self.asked).select(model.bound_names_).to_numpy().ravel().tolist()


class CommandCase(Case):
    """`coverfit fit --missing -999`. The command reads the bounds too, since the marker is its option."""

    def write(self, path):
        self.command(
            self.X.with_columns(y=self.y),
            "fit {rows} --target y --learner linear --missing -999 -o {model}",
            path,
        )
        return self.load(path)

    def bounds(self, model):
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := Path(folder, "model"))
            return pl.read_csv(self.command(self.asked, "predict {model} {rows}", path))["bound"].to_list()

    def command(self, rows, line, model):
        with tempfile.TemporaryDirectory() as folder:
            rows.write_csv(path := Path(folder, "rows.csv"))
            words = [word.format(rows=path, model=model) for word in line.split()]
            return CliRunner().invoke(app, words, catch_exceptions=False).stdout_bytes


class NetworkCase(Case):
    """A `coverfit.nn.Bound`."""

    def write(self, path):
        torch.manual_seed(0)
        rows = (torch.tensor(self.X.to_numpy()), torch.tensor(self.y))
        bound = coverfit.nn.calibrate(self.module(), [rows], [0.9, 0.5], round_to=0.25, limits=(9, None))
        bound.save(path)
        return bound

    def module(self):
        return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()

    def load(self, path):
        return coverfit.nn.Bound.load(path, self.module())

    def record(self, model):
        with torch.no_grad():
            bounds = model(torch.tensor(self.asked.to_numpy())).ravel().tolist()
        return {"bounds": bounds, "covered": [tally.covered for tally in model.certificate.tallies]}


def flights(**parameters):
    rows = pl.read_csv(DATA / "flights.csv", try_parse_dates=True)[::80]
    X, y = rows.select("sched_dep", "origin", "distance", "temp_prev_hour"), rows["arr_delay"]
    if parameters.get("learner") == "regressor":
        parameters["learner"] = FrozenEstimator(LinearRegression().fit(X.select("distance"), y))
    updates = [(X[200:220], y[200:220])] if "time" in parameters else []
    return Case(X[:200], y[:200], X[::25], updates=updates, **{"learner": "auto"} | parameters)


def table(rows=600):
    """Two columns and standard normal noise. NumPy keeps `RandomState`'s streams the same for good."""
    random = np.random.RandomState(0)
    a, b, noise = random.rand(rows), random.rand(rows), random.randn(rows)
    return pl.DataFrame({"a": a, "b": b}), a, noise, random


def plain(labels=lambda a, noise: 10 + 5 * a + noise, kind=Case, **parameters):
    X, a, noise, _ = table()
    return kind(X, labels(a, noise), X[:10], **parameters)


def sales(columns, **parameters):
    rows = pl.read_csv(DATA / "sales.csv", try_parse_dates=True).filter(pl.col("sku").str.contains("0[1-3]$"))
    rows = rows.with_columns(aisle=pl.col("sku").str.head(-3), pack=pl.col("sku").str.tail(1).cast(int))
    fitted, updated, whole = (
        (part.select("week", "sku", *columns), part["units"])
        for part in (
            rows.filter(pl.col("week") < date(*end, 1)) for end in [(2024, 11), (2025, 2), (2026, 1)]
        )
    )
    plan = pl.read_csv(DATA / "sales_plan.csv", try_parse_dates=True) if columns else None
    updates = [] if columns else [updated]
    # Bounds are whole numbers here, so it takes a rise in sales to move them.
    risen = (whole[0], whole[1] * (1 + (rows["week"] >= date(2025, 2, 1)).cast(int)))
    return ForecasterCase(*fitted, (*whole, plan), updates=updates, later=risen, **parameters)


def subjects(**parameters):
    """Ten rows for each of 100 people. The rows asked for are of five of them, and of five new ones."""
    random, who = np.random.RandomState(0), np.r_[np.arange(1000) // 10, 95:105]
    traits, effects = random.rand(105, 3), 3 * random.randn(105)
    X = pl.DataFrame(traits[who], list("abc")).with_columns(person=who, hour=random.rand(len(who)))
    y = effects[who] + 0.5 * random.randn(len(who))
    return Case(X[:1000], y[:1000], X[1000:], side="both", **parameters)


def censored():
    X, a, noise, random = table()
    lives, ends = np.exp(1 + a + 0.5 * noise), random.exponential(15, len(a))
    return Case(X, np.minimum(lives, ends), X[:10], censored=ends < lives, side="lower", says="cut")


def gaps():
    X, a, noise, random = table()
    shops = random.randint(0, 12, len(a))
    X = X.with_columns(b=np.where(X["b"] < 0.2, np.nan, X["b"]), shop=np.char.add("shop ", shops.astype(str)))
    changes = [{"a": np.nan}, {"shop": pl.lit("new")}, {"a": np.nan, "shop": pl.lit(None, str)}]
    asked = pl.concat([X[:8], *(X[:3].with_columns(**change) for change in changes)])
    return Case(X, 10 * a + shops + noise, asked, side="both")


def growing():
    X, a, noise, _ = table(640)
    X, y = X.with_columns(day=np.arange(640)), 20 + 0.1 * np.arange(640) + a + noise
    asked = X[:5].with_columns(day=np.array([600, 650, 800, 1500, 5000]))
    later = (X[600:], y[600:] + 3)
    return Case(X[:600], y[:600], asked, later=later, time="day", learner="trees", says="trend")


def updated():
    X, a, noise, random = table(900)
    shops, order = random.randint(0, 3, 900), np.arange(900)
    X = X.with_columns(day=order // 10, shop=np.array(list("xyz"))[shops], order=order + 5000)
    y = 10 + 5 * a + (1 + shops) * noise + 4 * (order > 650) * (shops == 1)
    updates = [(X[start : start + 50], y[start : start + 50]) for start in range(600, 800, 50)]
    later = (X[780:], y[780:])  # twenty of these have been counted, as only the saved IDs can tell
    roles = {"time": "day", "by": "shop", "row_id": "order"}
    return Case(X[:600], y[:600], X[-12:], updates=updates, later=later, cover=[0.8, 0.5], **roles)


def wide():
    """Too many columns to make dense, so a line over all of them feeds the learner."""
    random = np.random.RandomState(0)
    X = sparse.csr_array(random.rand(1500, 1200) * (random.rand(1500, 1200) < 0.02))
    return Case(X, X @ random.randn(1200) + 0.2 * random.randn(1500), X[:10], learner="auto")


def marked():
    X, a, noise, _ = table()
    X = X.with_columns(a=np.where(X["b"] < 0.2, -999, a))
    return CommandCase(X, 10 + 5 * a + noise, X[:20])


CASES = {
    "default": lambda: flights(cover=[0.8, 0.5], side="both", by="origin", time="sched_dep", round_to=0.5),
    "network": lambda: flights(learner="network", confidence=0.9),
    "trees": lambda: flights(learner="trees", side="lower", loss="padding"),
    "plain": lambda: flights(count=150, holds_on="training"),
    "linear": lambda: flights(learner="linear", limits=(-10, None), loss=nn.L1Loss()),
    "module": lambda: flights(
        learner=nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.Linear(3, 1)), holds_on="training"
    ),
    "regressor": lambda: flights(learner="regressor", holds_on="training"),
    "forecast_totals": lambda: sales(["promo", "aisle", "pack"], horizon=3, total=True, learner="trees"),
    "forecast_intervals": lambda: sales([], horizon=2, cover=[0.9, 0.6], side="both"),
    "cluster": lambda: subjects(cluster="person", says="new subjects"),
    "found_subjects": lambda: subjects(learner="trees", says="100 subjects"),
    "censored": censored,
    "monotone": lambda: plain(monotone={"a": 1, "b": -1}, learner="trees"),
    "sizes": lambda: plain(
        lambda a, noise: [f"{size:.0f}Mi" for size in 900 + 4000 * a + 99 * noise], round_to="256Mi"
    ),
    "durations": lambda: plain(
        lambda a, noise: [
            f"{1 + int(9 * x):02}:{int(30 + 8 * e):02}:00" for x, e in zip(a, noise, strict=True)
        ],
        limits=(None, "09:00:00"),
    ),
    "relative": lambda: plain(lambda a, noise: np.exp(4 * a + 0.3 * noise), loss="relative"),
    "asinh": lambda: plain(
        lambda a, noise: np.exp(8 * a) * (1 + 0.5 * noise), learner="trees", says="noise grows"
    ),
    "mostly_zero": lambda: plain(
        lambda a, noise: np.maximum(20 * a - 13 + noise, 0),
        loss="pinball",
        learner="trees",
        says="lie on the limit",
    ),
    "gaps": gaps,
    "growing": growing,
    "updated": updated,
    "sparse": wide,
    "marked": marked,
    "nn_bound": lambda: plain(kind=NetworkCase),
}


def records(folder):
    return json.loads((folder / "expected.json").read_text()) if folder.exists() else {}


def test_the_current_format_has_every_case():
    assert set(records(HERE / str(FORMAT_VERSION))) == set(CASES)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (path.parent.name, name)
        for path in sorted(HERE.glob("*/expected.json"))
        for name in records(path.parent)
    ],
)
def test_a_saved_file_opens_whole_and_can_be_saved_again(version, name, tmp_path):
    case, path = CASES[name](), HERE / version / f"{name}.coverfit"
    case.load(path).save(tmp_path / "again")
    for each in (path, tmp_path / "again"):
        record = case.record(case.load(each))
        for key, expected in records(HERE / version)[name].items():
            wanted = expected if isinstance(expected[0], str) else pytest.approx(expected, rel=1e-9, abs=1e-9)
            if key == "updated" and int(version) < FORMAT_VERSION:
                # Today's updates round each error, which the release that saved this file did not.
                moved = np.abs(np.subtract(expected, record["bounds"])).max()
                wanted = pytest.approx(expected, abs=moved / 4)
            assert record[key] == wanted, (each, key)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/default.coverfit")), ids=lambda path: path.parent.name)
def test_a_saved_file_knows_the_outcomes_that_it_has_counted(path):
    case, model = CASES["default"](), coverfit.load(path)
    [(X, y)], before = case.updates, case.bounds(model)
    assert case.bounds(model.update(X, y)) == before
    assert (
        case.bounds(model.update(X.with_columns(pl.col("sched_dep").dt.offset_by("1mo")), y + 500)) != before
    )


if __name__ == "__main__":
    folder = HERE / str(FORMAT_VERSION)
    if FORMAT_VERSION > LAST_RELEASED and folder.exists():
        shutil.rmtree(folder)
    expected = records(folder)
    folder.mkdir(exist_ok=True)
    for name in [name for name in CASES if name not in expected]:
        case = CASES[name]()
        expected[name] = case.record(case.write(folder / f"{name}.coverfit"))
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
