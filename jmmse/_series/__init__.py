"""Time series: the Kalman filter and the smoother."""

from .api import kalman_filter, kalman_smoother
from .info import SeriesInfo

__all__ = ["SeriesInfo", "kalman_filter", "kalman_smoother"]
