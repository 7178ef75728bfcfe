"""Learning the prior and the noise from a batch."""

from .api import Fit, fit

__all__ = ["Fit", "fit"]
