"""Values that lie so far from all others that they are taken for mistakes, or for codes such as 999999."""

from __future__ import annotations

import numpy as np

GAP = 10.0  # times farther from the median than the farthest ordinary value
MOST_WILD = 0.02  # of the rows
FEWEST_ROWS = 20
WITNESSES = 10  # ordinary values off the median for each wild one, so that a rare event is not wild


def are_wild(values: np.ndarray) -> np.ndarray:
    """A mask for the few finite values beyond a wide gap. A long tail has no such gap."""
    known = np.isfinite(values)
    if known.sum() < FEWEST_ROWS:
        return np.zeros(len(values), bool)
    with np.errstate(over="ignore"):
        distances = np.where(known, np.abs(values - np.median(values[known])), 0)
    most = min(max(int(MOST_WILD * known.sum()), 1), int(np.count_nonzero(distances)) // (WITNESSES + 1))
    farthest = np.sort(np.partition(distances, -most - 1)[-most - 1 :])
    gaps = np.flatnonzero(farthest[1:] / GAP > farthest[:-1])
    return distances > (farthest[gaps[0]] if len(gaps) else np.inf)
