"""The best fixed mix of several models' predictions."""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls

from coverfit.learners.task import Sample

DOUBT = 3.0  # rows' worth of belief that the models err independently
LEAST_SHARE = 0.02  # leaves every model within reach of the rows that it suits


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
