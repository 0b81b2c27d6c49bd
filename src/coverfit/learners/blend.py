"""Combining several models' predictions, and testing one of them for leaked labels."""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls
from scipy.stats import rankdata

from coverfit.learners.task import Sample

PRIOR_ROWS = 3.0  # the weight of the prior that the models err independently
LEAST_SHARE = 0.02  # leaves every model within reach of the rows that it suits
LEAK = 0.1  # a weaker correlation also arises from an honest model that was shrunk


def best_blend(anchors: np.ndarray, sample: Sample) -> np.ndarray:
    """Positive shares `(models,)` that sum to 1, for out-of-fold `anchors` `(rows, models)`.

    The minimum-variance combination: they minimise `w' C w`, where `C` is the covariance of the errors.
    """
    errors = anchors - sample.labels[:, None]
    covariance = np.atleast_2d(np.cov(errors.T, aweights=sample.weights, ddof=0))
    covariance += np.diag(covariance.diagonal() * PRIOR_ROWS / len(errors) + 1e-12)
    # Up to scale, that is the least `w' C w - 2 sum(w)` over `w >= 0`: a non-negative least squares problem.
    root = np.linalg.cholesky(covariance)
    shares, _ = nnls(root.T, np.linalg.solve(root, np.ones(len(root))))
    shares = shares / shares.sum() + LEAST_SHARE
    return shares / shares.sum()


def remembers(base: np.ndarray, references: list[np.ndarray], labels: np.ndarray) -> bool:
    """Whether `base` was fitted to these very labels, so that its errors here say nothing about new rows.

    Such a model has moved part of the way from an out-of-fold prediction, a reference, to each label. The
    partial correlation of label and reference, given `base`, is then negative. A model that never saw the
    rows shows no such sign, however good it is.
    """
    design = np.column_stack([np.ones(len(base)), base])
    for reference in references:
        both = np.column_stack([labels, reference])
        left = both - design @ np.linalg.lstsq(design, both)[0]
        # Values reveal a model that remembers the outliers, and ranks one that saw only most of the rows.
        if _opposed(left) or _opposed(rankdata(left, axis=0) - (len(left) + 1) / 2):
            return True
    return False


def _opposed(pairs: np.ndarray) -> bool:
    """Whether centred `(rows, 2)` correlate below `-LEAK`, and by more than chance."""
    products = pairs.prod(1)
    chance = 2.5 * np.sqrt(np.square(products).sum())
    return bool(-products.sum() > max(chance, LEAK * np.sqrt(np.square(pairs).sum(0).prod())))
