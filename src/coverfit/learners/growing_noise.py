"""Whether labels span so many scales that bounds must be learned, and moved, in proportion to their size.

One offset in the label's units cannot serve a series near 1 beside one near 10,000. On the scale
`asinh(label / scale)` an offset is a shift for labels below that scale, and a factor for those above it.
"""

from __future__ import annotations

import numpy as np

from coverfit.learners.boosters import fitted_to_size, quick_predictions
from coverfit.learners.folds import Fold
from coverfit.learners.ridge import fit_ridge
from coverfit.learners.task import Sample
from coverfit.tables.encoding import Features

SPAN = 30.0  # the least ratio between the noise of the largest rows and that of the smallest
FEWEST_ROWS = 60
MOST_ROWS = 6000
PARTS = 8
SETTINGS = {"learning_rate": 0.3, "num_leaves": 16, "min_data_in_leaf": 5, "max_bin": 255}
ROUNDS = 30


def may_span_scales(labels: np.ndarray) -> bool:
    sizes = np.abs(labels[labels != 0])
    return len(sizes) >= FEWEST_ROWS and bool(np.quantile(sizes, 0.95) > SPAN * np.quantile(sizes, 0.05))


def asinh_scale(features: Features, labels: np.ndarray) -> float | None:
    """The size below which noise stops shrinking with the label. None where the noise is more even."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labels))[:MOST_ROWS]
    fitted, held = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    sizes, no_groups = np.abs(labels), np.zeros((len(labels), 0), np.int64)
    logarithms = Sample(features[fitted], np.log(sizes[fitted]), no_groups[fitted])
    settings = fitted_to_size(SETTINGS, len(fitted))
    levels = np.exp(quick_predictions(logarithms, features[held], settings, ROUNDS))
    smallest, *_, largest = np.array_split(np.argsort(levels), PARTS)
    least, most = (float(np.median(np.abs(sizes[held] - levels)[part])) for part in (smallest, largest))
    # The errors of trees grow with the level even where a line would fit with even noise.
    scaled = Sample(features, labels / sizes.mean(), no_groups)
    line = fit_ridge(scaled, [Fold(fitted, held, kept=True)])[0](features[held[largest]]) * sizes.mean()
    if min(most, np.median(np.abs(line - labels[held[largest]]))) <= SPAN * least:
        return None
    return float(f"{max(least / most * np.median(levels[largest]), np.quantile(sizes[rows], 0.01)):.2g}")
