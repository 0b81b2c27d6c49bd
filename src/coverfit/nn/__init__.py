"""Train and count your own PyTorch module, in your own loop."""

from coverfit.nn.alternation import Alternation, alternate
from coverfit.nn.bound import Bound, calibrate
from coverfit.nn.cover_loss import CoverLoss

__all__ = ["Alternation", "Bound", "CoverLoss", "alternate", "calibrate"]
