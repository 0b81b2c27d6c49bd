"""Any two options work together through a model's whole life, or are refused at fitting with the reason.

Each fit takes many options at once, so that a few fits hold every allowed pair: a pairwise covering array.
To pair a new option with all others, add a line to `options`.
"""

from itertools import combinations

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import coverfit
from coverfit import BoundRegressor, CoverfitError, Forecaster, report

pytestmark = pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")

SHARE = 0.7
FILL_RATE = 0.988  # for these labels, it covers about that share
NOTATIONS = {"durations": ("{:.0f}s", 1), "sizes": ("{:.0f}Mi", 2**20)}  # the form, and its unit


class Space:
    """Options by name. Two that set the same argument are alternatives, not a pair.

    Args:
        spread: Further values of the same arguments. Each joins one fit, and is not paired with all.
        needs: The option that must come with another.
        refused: The pairs that fitting refuses, with a part of the message.
        apart: Options that shut off a stage or the usual learning. Their fits count only for their own pairs.
        too_slow: Allowed pairs that are left to other tests.
    """

    def __init__(self, options, spread, needs, refused=(), apart=(), too_slow=()):
        self.options, self.needs, self.refused, self.apart = options | spread, needs, dict(refused), {*apart}
        self.avoided = set(map(frozenset, [*refused, *too_slow]))
        self.pairs = [frozenset(pair) for pair in combinations(options, 2) if self.allows(pair)]
        self.fits = self.covering(list(options))
        for name in spread:
            free = [fit for fit in self.fits if self.allows([*fit, name]) and self.adds_one(fit, name)]
            if not free:
                self.fits.append(self.whole([name]))
            else:
                min(free, key=lambda fit: (len(spread.keys() & fit), -len(fit))).append(name)

    def whole(self, names):
        return list(dict.fromkeys([*names, *(self.needs[name] for name in names if name in self.needs)]))

    def adds_one(self, fit, name):
        return self.whole([*fit, name]) == [*fit, name]

    def allows(self, names):
        return not any(
            self.options[a].keys() & self.options[b].keys() or {a, b} in self.avoided
            for a, b in combinations(self.whole(names), 2)
        )

    def held(self, fit):
        """The pairs that a fit counts for."""
        apart = self.apart.intersection(fit)
        return {frozenset(pair) for pair in combinations(fit, 2) if not apart or apart.intersection(pair)}

    def covering(self, names):
        """Greedily: each fit starts from an open pair, and takes the option that closes most others."""
        left, fits = self.pairs, []
        while left:
            fit = self.whole(sorted(left[0]))
            others = [name for name in names if self.apart.intersection(fit) or name not in self.apart]
            while True:
                larger = [self.whole([*fit, name]) for name in others if self.allows({*fit, name})]
                best = max([fit, *larger], key=lambda each: len(self.held(each).intersection(left)))
                if best is fit:
                    break
                fit = best
            held = self.held(fit)
            assert left[0] in held, "An option that needs one of `apart` must be in it too."
            left, fits = [pair for pair in left if pair not in held], [*fits, fit]
        return fits

    def arguments(self, names):
        return {key: value for name in self.whole(names) for key, value in self.options[name].items()}


def own_loss(prediction, label):
    return (prediction - label).abs()


def pipeline():
    return make_pipeline(make_column_transformer(("passthrough", ["a", "b"])), Ridge())


COMMON = {
    "trees": {"learner": "trees"},
    "shares": {"cover": [SHARE, 0.5]},
    "fill rate": {"fill_rate": FILL_RATE, "cover": None},
    "interval": {"side": "both"},
    "lower": {"side": "lower"},
    "relative": {"loss": "relative"},
    "step": {"round_to": 5},
    "values": {"round_to": [100, 500, 550, 600, 650, 700, 750, 800, 1400, 1600, 2100, 2400, 4000]},
    "limits": {"limits": (100, 4000)},
    "censored": {"censored": True},
    "durations": {"notation": "durations"},
    "sizes": {"notation": "sizes"},
    "seed, device and bar": {"random_state": 7, "device": "cpu", "verbose": True},
}
NOT_WITH_A_FILL_RATE = {
    **{("fill rate", side): "needs an upper bound" for side in ("interval", "lower")},
    **{("fill rate", loss): "least padding" for loss in ("relative", "own loss", "pinball")},
}
ESTIMATOR = Space(
    {
        "auto": {"learner": "auto"},
        **COMMON,
        "own loss": {"loss": own_loss},
        "training": {"holds_on": "training"},
        "count": {"count": 280, "cover": None},
        "confidence": {"confidence": 0.8},
        "by": {"by": "shop"},
        "time": {"time": "day"},
        "cluster": {"cluster": "person"},
        "row_id": {"row_id": "order"},
        "cross": {"calibration_size": "cross"},
        "calibration": {"calibration": True},
        "monotone": {"monotone": {"a": 1}},
        "alternating": {"solver": "alternating"},
        "weights": {"sample_weight": True},
    },
    needs={"count": "training", "row_id": "time", "frozen": "calibration", "width": "interval"},
    refused={
        **NOT_WITH_A_FILL_RATE,
        **{("fill rate", loss): "least padding" for loss in ("torch loss", "absolute", "huber")},
        ("fill rate", "confidence"): "no count of rows",
        ("module", "monotone"): "cannot constrain your own module",
        ("alternating", "regressor"): "needs a network or linear learner",
        ("alternating", "frozen"): "needs a network or linear learner",
        ("alternating", "trees"): "needs a network or linear learner",
        ("alternating", "shares"): "fits one bound",
        ("alternating", "interval"): "fits one bound",
        ("alternating", "weights"): "takes no weights",
        ("training", "confidence"): "confidence has no meaning",
        ("training", "cluster"): "promise about new subjects",
        ("training", "cross"): "counts every row",
        ("training", "calibration"): "takes no calibration rows",
        ("count", "by"): "cannot hold by group",
        ("count", "weights"): "cannot be weighted",
        ("confidence", "weights"): "rows of equal weight",
        ("cross", "confidence"): "neither time nor confidence",
        ("cross", "time"): "neither time nor confidence",
        ("cross", "calibration"): "gives the calibration rows",
    },
    apart=["training", "count", "confidence", "alternating"],
    too_slow=[
        ("alternating", "network"),
        *(("cross", each) for each in ("auto", "network", "module", "regressor")),
    ],
    spread={
        **{name: {"learner": name} for name in ("network", "module", "regressor", "frozen")},
        "implicit": {"solver": "implicit", "learner": "linear"},
        "no limits": {"limits": None},
        "torch loss": {"loss": torch.nn.L1Loss()},
        **{name: {"loss": name} for name in ("absolute", "huber", "padding", "pinball", "width")},
    },
)
FORECASTER = Space(
    {
        **COMMON,
        "horizon": {"horizon": 3},
        "total": {"total": True},
        "season": {"season": 4},
        "one series": {"series": None},
        "two names": {"series": ["shop", "item"]},
        "gaps": {"gaps": "unknown"},
        "known ahead": {"known_ahead": ["a"]},
    },
    needs={"total": "horizon"},
    refused=NOT_WITH_A_FILL_RATE,
    spread={
        "pinball": {"loss": "pinball"},
        "own loss": {"loss": own_loss},
        "period": {"period": "week"},
        "by": {"by": "a", "known_ahead": ["a"]},
    },
)


def written(value, notation):
    """Numbers, or a list or tuple of them, in the labels' notation."""
    if notation is None or value is None:
        return value
    if np.ndim(value):
        return (tuple if isinstance(value, tuple) else list)(written(each, notation) for each in value)
    return NOTATIONS[notation][0].format(value)


class Trial:
    """The arguments that some options stand for, and rows to go with them."""

    def __init__(self, space, names, **usual):
        given = space.arguments(names)
        self.notation, self.cut = given.pop("notation", None), given.pop("censored", False)
        self.weighted, self.held_out = given.pop("sample_weight", False), given.pop("calibration", False)
        self.unit = NOTATIONS[self.notation][1] if self.notation else 1
        self.grid = given.get("round_to")
        given |= {key: written(given[key], self.notation) for key in ("round_to", "limits") if key in given}
        self.parameters = {"cover": SHARE, "learner": "linear"} | usual | given

    def outcomes(self, labels, random):
        """The labels as a user would give them, and the `censored` argument."""
        ends = np.where(
            self.cut & (random.random(len(labels)) < 0.15), random.uniform(500, 900, len(labels)), 1e9
        )
        return written(np.minimum(labels, ends).round(), self.notation), (ends < labels) if self.cut else None

    def check_bounds(self, bounds, labels, share=None):
        """They lie on the grid, and cover about the share of the labels."""
        bounds, side = bounds / self.unit, self.parameters.get("side", "upper")
        if self.grid:
            assert np.isin(bounds, self.grid if np.ndim(self.grid) else np.arange(0, 9999, self.grid)).all()
        widest = bounds.reshape(len(labels), 1 + (side == "both"), -1)[:, :, 0]
        covered = (labels <= widest[:, -1]) | (side == "lower")
        covered &= (labels >= widest[:, 0]) | (side == "upper")
        if share is None and "fill_rate" in self.parameters:
            met = np.minimum(bounds, labels).sum() / labels.sum()
            assert FILL_RATE - 0.01 < met < (1 if np.ndim(self.grid) else FILL_RATE + 0.01)
        else:
            share = share or SHARE
            assert share - 0.15 < covered.mean() < (1 if np.ndim(self.grid) else share + 0.25)

    def check_tradeoff(self, model):
        """A larger share moves the bound outward."""
        table, sign = model.tradeoff(), -1 if self.parameters.get("side") == "lower" else 1
        assert len(table) > 3 and table["cover"].is_sorted() and table["loss"].is_finite().all()
        assert (sign * table.unique("cover", maintain_order=True)["mean_bound"]).is_sorted()


class EstimatorTrial(Trial):
    def __init__(self, names):
        super().__init__(ESTIMATOR, names)
        if not self.held_out and "holds_on" not in self.parameters:
            self.parameters.setdefault("calibration_size", 0.4)
        X, y = self.rows(9)[0][0], self.rows(9)[1] * self.unit
        self.parameters["learner"] = {
            "module": lambda: torch.nn.LazyLinear(1),
            "regressor": pipeline,
            "frozen": lambda: FrozenEstimator(pipeline().fit(X, y)),
        }.get(learner := self.parameters["learner"], lambda: learner)()

    def rows(self, part):
        """`(X, y, sample_weight, censored)` of the `part`-th 400 rows, and their true labels."""
        random, order = np.random.default_rng(part), 400 * part + np.arange(400)
        a, b, shops = random.random(400), random.random(400), random.choice(["x", "y"], 400)
        columns = {"a": a, "b": b, "shop": shops, "day": order // 4, "person": order // 2, "order": order}
        named = {"a", "b", "shop", *(self.parameters.get(role) for role in ("time", "cluster", "row_id"))}
        labels = 550 + 200 * a + 40 * random.normal(size=400)
        y, censored = self.outcomes(labels, random)
        X = pl.DataFrame({name: values for name, values in columns.items() if name in named})
        return (X, y, random.uniform(1, 2, 400) if self.weighted else None, censored), labels

    def fitted(self):
        *rows, censored = self.rows(0)[0]
        calibration = self.rows(1)[0] if self.held_out else None
        return BoundRegressor(**self.parameters).fit(*rows, calibration=calibration, censored=censored)


class ForecasterTrial(Trial):
    def __init__(self, names):
        super().__init__(FORECASTER, names, time="week", series="item")

    def rows(self, weeks):
        """`(X, y)` of the first weeks, `censored`, and the rows after them."""
        random, series = np.random.default_rng(0), 4 if self.parameters["series"] else 1
        weeks, (week, item) = weeks * (1 if series > 1 else 4), np.divmod(np.arange(400 * series), series)
        a = random.integers(0, 2, len(week)) * ("known_ahead" in self.parameters)
        labels = 600 + 10 * item + 30 * (week % 4) + 50 * a + 30 * random.normal(size=len(week))
        X = pl.DataFrame({"week": week, "item": item.astype(str), "shop": (item % 2).astype(str), "a": a})
        if "period" in self.parameters:
            X = X.with_columns(week=np.datetime64("2024-01-01") + 7 * week)
        y, censored = self.outcomes(labels, random)
        kept = np.flatnonzero((week < weeks) & ~((week == 9) & ("gaps" in self.parameters)))
        return (
            (X[kept], np.array(y)[kept]),
            None if censored is None else censored[kept],
            X.filter(week >= weeks),
        )

    def fitted(self):
        history, censored, _ = self.rows(60)
        return Forecaster(**self.parameters).fit(*history, censored=censored)


@pytest.mark.parametrize(("space", "model"), [(ESTIMATOR, BoundRegressor), (FORECASTER, Forecaster)])
def test_the_fits_hold_every_parameter_and_every_allowed_pair(space, model):
    assert all(any(pair <= set(fit) for fit in space.fits) for pair in space.pairs)
    assert {name for fit in space.fits for name in fit} == set(space.options)
    assert set(model().get_params()) - {"time"} <= set(space.arguments(space.options))


@pytest.mark.parametrize(
    ("trial", "pair", "reason"),
    [
        pytest.param(trial, pair, reason, id=f"{trial.__name__}: {' + '.join(pair)}")
        for trial, space in ((EstimatorTrial, ESTIMATOR), (ForecasterTrial, FORECASTER))
        for pair, reason in space.refused.items()
    ],
)
def test_a_pair_without_a_meaning_is_refused_at_fitting(trial, pair, reason):
    with pytest.raises(CoverfitError, match=reason):
        trial(pair).fitted()


def exported_bounds(model, X, path, cover=None):
    model.export(path, cover=cover)
    session = onnxruntime.InferenceSession(path)
    columns = (X[given.name] for given in session.get_inputs())
    inputs = {
        each.name: each.to_numpy().astype(object if each.dtype == pl.String else float) for each in columns
    }
    return session.run(["bounds"], inputs)[0]


@pytest.mark.parametrize("names", ESTIMATOR.fits, ids=" + ".join)
def test_the_estimators_options_work_together(names, tmp_path):
    trial = EstimatorTrial(names)
    model, (X, y, weights, censored) = trial.fitted(), trial.rows(2)[0]
    own = None if isinstance(model.learner, str) else getattr(model, "regressor_", model.learner)

    def reloaded(model):
        model.save(tmp_path / "model")
        loaded = coverfit.load(tmp_path / "model", own, own_loss if "own loss" in names else None)
        assert np.array_equal(loaded.predict(X), model.predict(X))
        return loaded

    (promised, *_), promised_labels = trial.rows(0 if "training" in names else 2)
    trial.check_bounds(model.predict(promised, as_numbers=True), promised_labels)
    model = reloaded(model)

    shown = report.write_report(model, X, y, weights, censored=censored, path=tmp_path / "page.html")
    if "training" in names:
        assert shown is None
        with pytest.raises(CoverfitError, match="no promise to check"):
            model.check(X, y, weights, censored=censored)
    else:
        assert shown == model.check(X, y, weights, censored=censored)
        assert shown.overall[-1].coverage > SHARE - 0.15

    if "time" in names and not {"training", "confidence"}.intersection(names):
        model = reloaded(model.update(X, y, weights, censored=censored))
        assert model.outcomes_ == len(X)
        (X, y, weights, censored), labels = trial.rows(3)
        trial.check_bounds(model.predict(X, as_numbers=True), labels)
    else:
        with pytest.raises(CoverfitError, match=r"time|training|fixed offsets"):
            model.update(X, y, weights, censored=censored)

    bounds, explanation = model.predict(X, as_numbers=True), model.explain(X[:3])
    total = explanation.base + explanation.contributions.sum(1)
    assert total == pytest.approx(
        bounds[:3], abs=trial.unit * np.diff(np.r_[0.0, trial.grid or (1 if trial.notation else 1e-6)]).max()
    )

    labels = trial.rows(3 if model.outcomes_ else 2)[1]
    other = model.predict(X, cover=0.6, as_numbers=True)
    counted = (promised, promised_labels) if "training" in names else (X, labels)
    trial.check_bounds(model.predict(counted[0], cover=0.6, as_numbers=True), counted[1], 0.6)
    trial.check_tradeoff(model)
    assert model.chance(X, 650 * trial.unit).mean() == pytest.approx((labels <= 650).mean(), abs=0.1)
    assert model.expected(X).mean() / trial.unit == pytest.approx(labels.mean(), rel=0.03)

    if own is None:
        assert exported_bounds(model, X, tmp_path / "model.onnx") == pytest.approx(bounds, rel=1e-9)
        assert exported_bounds(model, X, tmp_path / "model.onnx", 0.6) == pytest.approx(other, rel=1e-9)
    else:
        with pytest.raises(CoverfitError, match="your own module or regressor"):
            model.export(tmp_path / "model.onnx")

    if "time" in names:
        with pytest.raises(CoverfitError, match="Give these rows to update"):
            model.recalibrate(X, y, weights, censored=censored)
    else:
        model = reloaded(model.recalibrate(X, y, weights, censored=censored))
        trial.check_bounds(model.predict(X, as_numbers=True), labels)


@pytest.mark.parametrize("names", FORECASTER.fits, ids=" + ".join)
def test_the_forecasters_options_work_together(names, tmp_path):
    trial = ForecasterTrial(names)
    model, (history, censored, future) = trial.fitted(), trial.rows(80)

    def reloaded(model):
        model.save(tmp_path / "model")
        loaded = coverfit.load(tmp_path / "model", loss=own_loss if "own loss" in names else None)
        assert loaded.predict(*history, future, censored=censored).equals(
            model.predict(*history, future, censored=censored)
        )
        return loaded

    model = reloaded(model)
    verdict = model.check(*history, censored=censored)
    assert verdict.overall[-1].coverage > SHARE - 0.15
    model = reloaded(model.update(*history, censored=censored))
    assert model.outcomes_ > 0
    trial.check_tradeoff(model)
    others = model.predict(*history, future, cover=[0.4, 0.8], censored=censored, as_numbers=True)
    narrow, wide = others[:, -2:].to_numpy().T * (-1 if "lower" in names else 1)
    assert (narrow <= wide).all() and (narrow < wide).any()
    replay = report.write_forecast(model, *history, future, censored=censored, path=tmp_path / "page.html")
    assert replay.overall[-1].coverage > SHARE - 0.15
