"""Train and count your own PyTorch module, in your own loop."""

from coverfit.nn.alternation import Alternation, alternate
from coverfit.nn.bound import Bound
from coverfit.nn.calibration import calibrate
from coverfit.nn.cover_loss import CoverLoss
from coverfit.nn.cover_metric import CoverMetric
from coverfit.nn.loaders import each_row_once

__all__ = ["Alternation", "Bound", "CoverLoss", "CoverMetric", "alternate", "calibrate", "each_row_once"]
