"""Files of every released format must open, and predict what they predicted when they were saved.

`python tests/formats/test_formats.py` adds the files of a new format. Never rewrite an older folder.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from torch import nn

import coverfit
from coverfit.model.file import FORMAT_VERSION

HERE = Path(__file__).parent
FLIGHTS = pl.read_csv(HERE.parents[1] / "examples/data/flights.csv", try_parse_dates=True)[::80]
X, y = FLIGHTS.select("sched_dep", "origin", "distance", "temp_prev_hour"), FLIGHTS["arr_delay"]
MODELS = {
    "default": {"cover": [0.8, 0.5], "side": "both", "by": "origin", "time": "sched_dep", "round_to": 0.5},
    "network": {"learner": "network", "confidence": 0.9},
    "trees": {"learner": "trees", "side": "lower", "loss": "padding"},
    "plain": {"count": 150, "holds_on": "training"},
    "linear": {"learner": "linear", "limits": (-10, None), "loss": nn.L1Loss()},
    "module": {"holds_on": "training"},
    "regressor": {"holds_on": "training"},
}


def own_learner(name):
    if name == "regressor":
        return FrozenEstimator(LinearRegression().fit(X.select("distance"), y))
    return nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.Linear(3, 1)) if name == "module" else None


def test_the_current_format_has_its_files():
    assert {path.stem for path in (HERE / str(FORMAT_VERSION)).glob("*.coverfit")} == set(MODELS)


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/*.coverfit")), ids=lambda path: str(path.relative_to(HERE))
)
def test_a_saved_file_opens_whole(path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    model = coverfit.load(path, own_learner(path.stem))
    assert model.predict(X[::25]).ravel() == pytest.approx(expected["bounds"], rel=1e-9, abs=1e-9)
    assert [tally.covered for tally in model.certificate_.tallies] == expected["covered"]
    if model.time:
        before = model.predict(X)
        assert np.array_equal(model.update(X[200:220], y[200:220]).predict(X), before)
        assert not np.array_equal(model.update(X[220:], y[220:] + 500).predict(X), before)


if __name__ == "__main__":
    folder, expected = HERE / str(FORMAT_VERSION), {}
    folder.mkdir()
    for name, parameters in MODELS.items():
        model = coverfit.BoundRegressor(**{"learner": own_learner(name) or "auto"} | parameters).fit(
            X[:200], y[:200]
        )
        if model.time:
            model.update(X[200:220], y[200:220])
        model.save(folder / f"{name}.coverfit")
        covered = [tally.covered for tally in model.certificate_.tallies]
        expected[name] = {"bounds": model.predict(X[::25]).ravel().tolist(), "covered": covered}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
