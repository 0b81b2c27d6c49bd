"""How far to trust each of several models' predictions."""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls
from scipy.stats import rankdata

from coverfit.learners.task import Sample

DOUBT = 3.0  # rows' worth of belief that the models err independently
LEAST_SHARE = 0.02  # leaves every model within reach of the rows that it suits
LEAK = 0.1  # a weaker correlation also arises from an honest model that was shrunk


def best_blend(anchors: np.ndarray, sample: Sample) -> np.ndarray:
    """Positive shares `(models,)` that sum to 1, for out-of-fold `anchors` `(rows, models)`.

    They minimise `w' C w`, where `C` is the covariance of the models' errors.
    """
    errors = anchors - sample.labels[:, None]
    covariance = np.atleast_2d(np.cov(errors.T, aweights=sample.weights, ddof=0))
    covariance += np.diag(covariance.diagonal() * DOUBT / len(errors) + 1e-12)
    # Up to scale, that is the least `w' C w - 2 sum(w)` over `w >= 0`: a non-negative least squares problem.
    root = np.linalg.cholesky(covariance)
    shares, _ = nnls(root.T, np.linalg.solve(root, np.ones(len(root))))
    shares = shares / shares.sum() + LEAST_SHARE
    return shares / shares.sum()


def remembers(base: np.ndarray, witnesses: list[np.ndarray], labels: np.ndarray) -> bool:
    """Whether `base` was fitted to these very labels, so that its errors here say nothing about new rows.

    Such a model has moved part of the way from an out-of-fold prediction, a witness, to each label. The
    label then lies beyond it, on the side away from the witness: given `base`, the two correlate
    negatively. A model that never saw the rows shows no such sign, however good it is.
    """
    design = np.column_stack([np.ones(len(base)), base])
    for witness in witnesses:
        both = np.column_stack([labels, witness])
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
