"""A row's distribution, held as its quantiles at fixed levels.

The levels are evenly spaced normal scores, so the tails are resolved as finely as the middle.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor, nn

STEP = 0.2
MIDDLE = 19  # the index of the median
SCORES = STEP * np.arange(-MIDDLE, MIDDLE + 1)
LEVELS = ndtr(SCORES)
# The probability that each quantile stands for, so that `quantiles @ MASSES` is the mean.
MASSES = np.diff(ndtr(SCORES[1:] - STEP / 2), prepend=0, append=1)
KNOTS = (-2.6, -1.6, -0.8, 0.0, 0.8, 1.6, 2.6)
SHAPE_OUTPUTS = 2 + len(KNOTS)  # a shift, a log scale, and a log slope at each knot


class Quantiles(nn.Module):
    """Turns a network's outputs into ordered quantiles. Outputs of 0 give a normal law around the anchors.

    The median is a softmax mix of the row's anchors (other models' predictions) plus a shift. The logarithm
    of the gap between neighbouring quantiles is piecewise linear in the score.
    """

    slopes: Tensor
    sums: Tensor
    levels: Tensor
    emphasis: Tensor

    def __init__(self, unit: float) -> None:
        super().__init__()
        self.unit = unit
        gaps, places = np.arange(len(SCORES) - 1)[:, None], np.arange(len(SCORES))
        hats = [np.interp(SCORES[1:] - STEP / 2, KNOTS, knot) for knot in np.eye(len(KNOTS))]
        # Between equal weight on every score and on every level: the tails matter, but hold few rows.
        emphasis = np.sqrt(MASSES)
        constants = {
            "slopes": np.array([np.ones(len(gaps)), *hats]),
            "sums": unit * STEP * ((places > gaps).astype(float) - (gaps < MIDDLE)),
            "levels": LEVELS,
            "emphasis": emphasis / (unit * emphasis @ np.exp(-(SCORES**2) / 2)),
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values))

    def forward(self, outputs: Tensor, anchors: Tensor) -> Tensor:
        """Map `(..., SHAPE_OUTPUTS + anchors)` and anchors `(..., anchors)` to quantiles `(..., levels)`."""
        shift, shape, gates = outputs.split([1, SHAPE_OUTPUTS - 1, anchors.shape[-1]], -1)
        median = self.unit * shift
        if anchors.shape[-1]:
            median = median + (gates.softmax(-1) * anchors).sum(-1, keepdim=True)
        return median + (shape @ self.slopes).clamp(-12, 6).exp() @ self.sums

    def pinball(self, quantiles: Tensor, labels: Tensor) -> Tensor:
        """Each row's pinball loss, summed over the levels; of order 1 when `unit` is the labels' spread."""
        margins = quantiles - labels[..., None]
        # The slope is a constant on either side, so the backward pass is a single product.
        slopes = margins.detach().sign().mul_(0.5).add_(0.5 - self.levels)
        return (margins * slopes) @ self.emphasis


def at_scores(quantiles: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Interpolate quantiles `(rows, levels)` at normal scores `(rows, ...)`."""
    places = (scores.reshape(len(scores), -1) / STEP + MIDDLE).clip(0, len(SCORES) - 1)
    below = places.astype(np.int64).clip(max=len(SCORES) - 2)
    low, high = (np.take_along_axis(quantiles, below + step, 1) for step in (0, 1))
    return (low + (places - below) * (high - low)).reshape(scores.shape)


def log_gaps(quantiles: np.ndarray, scores: tuple[float, ...]) -> np.ndarray:
    """The logarithms of the distances between the quantiles at successive `scores`, `(rows, scores - 1)`."""
    places = [MIDDLE + round(score / STEP) for score in scores]
    return np.log(np.diff(quantiles[:, places]).clip(min=0) + 1e-6)
