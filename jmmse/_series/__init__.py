"""Time series: the Kalman filter, the smoother, predictions, left-out readings and paths."""

from .api import kalman_filter, kalman_leave_one_out, kalman_predict, kalman_sample, kalman_smoother
from .info import SeriesInfo

__all__ = ["SeriesInfo", "kalman_filter", "kalman_leave_one_out", "kalman_predict", "kalman_sample", "kalman_smoother"]
