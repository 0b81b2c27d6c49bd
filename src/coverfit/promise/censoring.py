"""Labels that are cut short, completed so that everything else can count them.

A cut label's error is known to exceed some value. It gets an error from the Kaplan-Meier estimate of the
errors beyond that value, among rows with about the same bound. Past the largest uncut error, the estimate
goes on as an exponential tail.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from coverfit.promise.link import IDENTITY
from coverfit.promise.margins import GOLDEN
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows

STRATUM_ROWS = 120
MOST_STRATA = 8


class Completed(NamedTuple):
    values: np.ndarray
    guessed: np.ndarray  # true where no uncut value was large enough to take


def completed(
    values: np.ndarray,
    censored: np.ndarray,
    weights: np.ndarray | None = None,
    strata: np.ndarray | None = None,
    tail: float = 0.0,
    *,
    careful: bool = False,
) -> Completed:
    """`values`, with a larger one for each that is `censored`. `strata` orders rows by how alike they are.

    `tail` is the mean excess over the largest uncut value, where the rows are too few to tell. `careful` is
    for values that set a bound, and not for those that judge one.
    """
    weights = np.ones(len(values)) if weights is None else weights
    cut = np.flatnonzero(censored)
    # Evenly spread chances, in place of random ones, add next to no noise to a count.
    chances = np.ones(len(values))
    chances[cut[np.argsort(values[cut], kind="stable")]] = (0.5 + GOLDEN * np.arange(len(cut))) % 1
    count = 1 if strata is None else int(np.clip(len(values) // STRATUM_ROWS, 1, MOST_STRATA))
    parts = (
        np.array_split(np.argsort(strata, kind="stable"), count) if strata is not None and count > 1 else []
    )
    if careful and parts:
        # Where more is cut than elsewhere, the model learned from little, and the uncut rows are mostly those
        # that it overshot. So the draws there go higher, and where few are uncut, all rows have a say.
        uncut = np.empty(len(values))
        for rows in parts:
            uncut[rows] = min((np.mean(~censored[rows]) + 0.01) / (np.mean(~censored) + 0.01), 1)
        alike, pooled = (
            _drawn(values, censored, weights, each, chances * uncut, tail) for each in (parts, [])
        )
        return alike._replace(
            values=np.where(uncut < 0.5, np.maximum(alike.values, pooled.values), alike.values)
        )
    return _drawn(values, censored, weights, parts, chances, tail)


def _drawn(
    values: np.ndarray,
    censored: np.ndarray,
    weights: np.ndarray,
    parts: list[np.ndarray],
    chances: np.ndarray,
    tail: float,
) -> Completed:
    """Each cut value becomes the one that is exceeded with its chance, given that it is beyond the cut."""
    found, guessed, everything = values.copy(), censored.copy(), np.arange(len(values))
    floors = values.copy()
    for rows in [*parts, everything]:  # what its own stratum cannot complete, all rows may
        times, survival = _kaplan_meier(values[rows], censored[rows], weights[rows])
        waiting = rows[guessed[rows]]
        before, last = (
            np.r_[1, survival][np.searchsorted(times, floors[waiting], side="right")],
            np.r_[1, survival][-1],
        )
        wanted = chances[waiting] * before
        places = np.searchsorted(-survival, -wanted)
        inside = (places < len(times)) & (before > last)
        found[waiting[inside]], guessed[waiting[inside]] = times[places[inside]], False
        beyond = waiting[~inside]
        floors[beyond] = np.maximum(floors[beyond], times[-1] if len(times) else -np.inf)
        chances[beyond] = np.clip(wanted[~inside] / last, 1e-9, 1) if last else chances[beyond]
    low, high = np.quantile(values, [0.25, 0.75])
    tail = tail or (high - low) / 2 or float(values.std()) or 0.1 * float(np.abs(values).max()) or 1.0
    found[guessed] = floors[guessed] - tail * np.log(chances[guessed] * 0.99)
    return Completed(found, guessed)


def with_whole_labels(
    promise: Promise, rows: Rows, *, raw: bool, tail: float = 0.0
) -> tuple[Rows, np.ndarray]:
    """The rows with completed labels, and which of those are guesses. `raw` says what their bounds are."""
    if rows.censored is None or not rows.censored.any():
        return rows._replace(censored=None), np.zeros(len(rows.labels), bool)
    edge, link = rows.bounds[:, -1, -1], promise.on(rows).link
    if link.is_log and not (rows.labels.min() > 0 and (raw or edge.min() > 0)):
        link = IDENTITY
    edge, values = edge if raw else link.to_raw(edge), link.to_raw(rows.labels)
    careful = raw and promise.side != "lower"  # larger labels would flatter a lower bound
    errors, guessed = completed(values - edge, rows.censored, rows.weights, edge, tail, careful=careful)
    labels = link.to_labels(edge + errors)
    if (rows.labels % 1 == 0).all():
        labels = np.maximum(np.rint(labels), rows.labels + 1)
    labels = np.where(rows.censored, np.maximum(labels, np.nextafter(rows.labels, np.inf)), rows.labels)
    return rows._replace(labels=labels, censored=None), guessed


def _kaplan_meier(
    values: np.ndarray, censored: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct uncut values, and the chance of exceeding each. A cut value outlasts an equal one."""
    times, codes = np.unique(values, return_inverse=True)
    ended, at_risk = np.bincount(codes, weights * ~censored), np.bincount(codes, weights)[::-1].cumsum()[::-1]
    return times[ended > 0], np.cumprod(np.maximum(1 - ended / at_risk, 0))[ended > 0]
