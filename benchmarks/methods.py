"""Every method of the loss benchmark. Each maps a split to one record."""

from __future__ import annotations

import logging
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import crepes
import numpy as np
import polars as pl
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import coverfit
from benchmarks.baselines import (
    Predict,
    as_matrix,
    fit_bagged_lightgbm,
    fit_catboost,
    fit_lightgbm,
    fit_mlp,
    fit_realmlp,
)
from benchmarks.protocol import (
    COVER,
    LOSSES,
    Record,
    Split,
    conformal_shift,
    judge,
    loss_at_equal_coverage,
)
from coverfit.frames.tables import as_table

FIVE_SHARES = [0.5, 0.8, 0.9, 0.95, 0.98]
SIZES = (30_000, 300_000)
PEER_ROWS = 6_000
PEERS = {"catboost": fit_catboost, "realmlp": fit_realmlp, "bagged-lightgbm": fit_bagged_lightgbm}
ORDERS = {
    "california_housing": {"median_income": 1},
    "concrete": {"cement": 1, "water": -1},
    "taxi_duration": {"distance": 1},
}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """In processor time. Set OMP_NUM_THREADS=1, since threads that wait for work use some too."""
    start = time.process_time()
    return work(), time.process_time() - start


def warm_up() -> None:
    """Load what the libraries import on first use, so that no method is charged for it."""
    logging.disable(logging.INFO)  # MAPIE reports every crossing of its quantiles
    rows = np.random.default_rng(0).normal(size=(60, 2))
    coverfit.BoundRegressor(verbose=False).fit(rows[:, :1], rows[:, 1])


def booster(split: Split, objective: str, **settings: Any) -> Any:
    fitting, stopping = split.encoded(split.fitting), split.encoded(split.stopping)
    return fit_lightgbm(fitting, stopping, split.seed, objective, **settings)


def lightgbm(split: Split, objective: str, **settings: Any) -> Predict:
    model = booster(split, objective, **settings)
    return lambda features: model.predict(as_matrix(features))


def fitted(split: Split, fit: Callable[..., Predict]) -> Predict:
    return fit(split.encoded(split.fitting), split.encoded(split.stopping), split.seed)


def shifted(fit: Callable[..., Predict], split: Split, /, **settings: Any) -> Record:
    """Fit, then shift by the conformal offset of the calibration rows."""
    predict, seconds = timed(lambda: fit(split, **settings))
    stopping, calibration, test = (
        predict(split.encoded(part)[0]) for part in (split.stopping, split.calibration, split.test)
    )
    bounds = test + conformal_shift(calibration, split.calibration.labels)
    chosen_by = {loss: loss_at_equal_coverage(stopping, split.stopping.labels, loss) for loss in LOSSES}
    return judge(bounds, split.test.labels, LOSSES) | {"seconds": seconds, "stopping": chosen_by}


def fit_coverfit(split: Split, **parameters: Any) -> tuple[np.ndarray, float]:
    model = coverfit.BoundRegressor(random_state=split.seed, verbose=False, **parameters)
    _, seconds = timed(lambda: model.fit(split.given.frame, split.given.labels))
    with warnings.catch_warnings(action="ignore"):  # about values unseen in fitting
        return model.predict(split.test.frame), seconds


def ours(split: Split, by: tuple[str, ...] = (), **parameters: Any) -> Record:
    bounds, seconds = fit_coverfit(split, by=list(by) or None, **parameters)
    record = judge(bounds, split.test.labels, LOSSES if bounds.ndim == 1 else ("width",))
    if parameters.get("learner") == "auto":
        record["noisiest"] = float(np.mean((bounds >= split.test.labels)[noisiest_tenth(split)]))
    return record | {"seconds": seconds} | (by_group(bounds, split, by) if by else {})


@lru_cache(1)
def noisiest_tenth(split: Split) -> np.ndarray:
    """The test rows where LightGBM's 10% and 90% quantiles lie farthest apart."""
    low, high = (
        lightgbm(split, "quantile", alpha=level)(split.encoded(split.test)[0]) for level in (0.1, 0.9)
    )
    return np.argsort(high - low)[-len(low) // 10 :]


def cut(split: Split) -> Split:
    return Split(split.folder, split.name, split.seed, PEER_ROWS)


def peers(split: Split) -> Record:
    """Each peer on the cut set, and the mean of their predictions."""
    split = cut(split)
    fits = {name: timed(partial(fitted, split, fit)) for name, fit in PEERS.items()}
    predictors = {name: predict for name, (predict, _) in fits.items()}
    predictors["mean"] = lambda features: np.mean([predict(features) for predict, _ in fits.values()], 0)
    records = {name: shifted(lambda _, given=given: given, split) for name, given in predictors.items()}
    return records | {"seconds": sum(seconds for _, seconds in fits.values())}


def ours_on_cut(split: Split, loss: str) -> Record:
    return ours(cut(split), loss=loss)


def ours_monotone(split: Split) -> Record:
    return ours(split, loss="padding", monotone=ORDERS[split.name])


def lightgbm_monotone(split: Split) -> Record:
    order = ORDERS[split.name]
    directions = [order.get(name, 0) for name in split.encoder.number_names]
    directions += [0] * len(split.encoder.categorical)
    return shifted(lightgbm, split, objective="l2", monotone_constraints=directions)


def five_shares(split: Split) -> Record:
    bounds, seconds = fit_coverfit(split, cover=FIVE_SHARES)
    record = judge(bounds[:, FIVE_SHARES.index(COVER)], split.test.labels, LOSSES)
    return record | {"seconds": seconds, "coverages": (bounds >= split.test.labels[:, None]).mean(0).tolist()}


def on_frozen(split: Split) -> Record:
    """Build on the squared-loss baseline, given the very rows that it was trained on."""
    encode = FunctionTransformer(lambda frame: as_matrix(split.encoder.transform(as_table(frame))))
    frozen = FrozenEstimator(make_pipeline(encode, booster(split, "l2")))
    model = coverfit.BoundRegressor(learner=frozen, random_state=split.seed, verbose=False)
    rows, calibration = split.learning, (split.calibration.frame, split.calibration.labels)
    _, seconds = timed(lambda: model.fit(rows.frame, rows.labels, calibration=calibration))
    with warnings.catch_warnings(action="ignore"):
        return judge(model.predict(split.test.frame), split.test.labels, LOSSES) | {"seconds": seconds}


def mapie(split: Split, quantiles: bool) -> Record:
    def fit() -> Any:
        if quantiles:
            models = [booster(split, "quantile", alpha=level) for level in (0.05, 0.95, 0.5)]
            model = ConformalizedQuantileRegressor(models, confidence_level=COVER, prefit=True)
        else:
            model = SplitConformalRegressor(booster(split, "l2"), confidence_level=COVER, prefit=True)
        return model.conformalize(as_matrix(split.encoded(split.calibration)[0]), split.calibration.labels)

    with warnings.catch_warnings(action="ignore"):  # about crossing quantiles
        model, seconds = timed(fit)
        _, intervals = model.predict_interval(as_matrix(split.encoded(split.test)[0]))
    return judge(intervals[..., 0], split.test.labels, ("width",)) | {"seconds": seconds}


def crepes_by_carrier(split: Split) -> Record:
    """LightGBM with an offset for each carrier. One with too few rows gets the common offset."""
    predict, seconds = timed(lambda: lightgbm(split, "l2"))
    calibration, test = (predict(split.encoded(part)[0]) for part in (split.calibration, split.test))
    known, asked = (part.frame["carrier"].to_numpy() for part in (split.calibration, split.test))
    system = crepes.ConformalPredictiveSystem().fit(split.calibration.labels - calibration, bins=known)
    bounds, listed = np.full(len(test), np.inf), np.isin(asked, known)
    with warnings.catch_warnings(action="ignore"):
        upper = system.predict_percentiles(test[listed], bins=asked[listed], higher_percentiles=[100 * COVER])
    bounds[listed] = np.ravel(upper)
    bounds = np.where(
        np.isfinite(bounds), bounds, test + conformal_shift(calibration, split.calibration.labels)
    )
    return (
        judge(bounds, split.test.labels, LOSSES)
        | {"seconds": seconds}
        | by_group(bounds, split, ("carrier",))
    )


def by_group(bounds: np.ndarray, split: Split, columns: tuple[str, ...]) -> Record:
    """Each group's test rows and coverage."""
    frame = split.test.frame.with_columns(covered=bounds >= split.test.labels)
    tables = [frame.group_by(column).agg(pl.len(), pl.col("covered").mean()) for column in columns]
    return {"groups": {name: [rows, share] for table in tables for name, rows, share in table.iter_rows()}}


def growth(split: Split) -> Record:
    """The default fit's time and peak memory at each size, each in a fresh process."""
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        sizes = [pool.apply(_fit_alone, (split.folder, split.name, split.seed, rows)) for rows in SIZES]
    return {"sizes": sizes, "seconds": sum(size["seconds"] for size in sizes)}


def _fit_alone(folder: Path, name: str, seed: int, rows: int) -> Record:
    warm_up()
    table = pl.read_parquet(folder / f"{name}.parquet").sample(rows, shuffle=True, seed=seed)
    model = coverfit.BoundRegressor(random_state=seed, verbose=False)
    _, seconds = timed(lambda: model.fit(table[:, :-1], table[:, -1]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"rows": rows, "seconds": seconds, "gigabytes": peak / 1e9}


BASELINES = {
    "lightgbm-squared": partial(shifted, lightgbm, objective="l2"),
    "lightgbm-absolute": partial(shifted, lightgbm, objective="l1"),
    "lightgbm-quantile": partial(shifted, lightgbm, objective="quantile", alpha=COVER),
    "mlp": partial(shifted, fitted, fit=fit_mlp),
}
ON_EVERY_SET: dict[str, Callable[[Split], Record]] = {
    **BASELINES,
    "catboost": partial(shifted, fitted, fit=fit_catboost),
    "peers": peers,
    **{f"cut-{loss}": partial(ours_on_cut, loss=loss) for loss in LOSSES},
    **{
        f"{learner}-{loss}": partial(ours, learner=learner, loss=loss)
        for learner in ("auto", "trees", "network")
        for loss in LOSSES
    },
    "auto-interval": partial(ours, side="both"),
    "mapie-quantiles": partial(mapie, quantiles=True),
    "mapie-split": partial(mapie, quantiles=False),
    "five-shares": five_shares,
    "frozen": on_frozen,
}
ON_FLIGHTS: dict[str, Callable[[Split], Record]] = {
    **{f"carrier-{loss}": partial(ours, by=("carrier",), loss=loss) for loss in LOSSES},
    "carrier-origin": partial(ours, by=("carrier", "origin")),
    "crepes": crepes_by_carrier,
    "growth": growth,
}
ON_ORDERED_SETS = {"monotone": ours_monotone, "lightgbm-monotone": lightgbm_monotone}
METHODS = ON_EVERY_SET | ON_FLIGHTS | ON_ORDERED_SETS


def methods_for(name: str) -> set[str]:
    return {
        *ON_EVERY_SET,
        *(ON_FLIGHTS if name == "flights" else ()),
        *(ON_ORDERED_SETS if name in ORDERS else ()),
    }
