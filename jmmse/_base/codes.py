"""Codes that plain JAX and the kernels share."""

import enum


class Pending(enum.IntEnum):
    """In place of a status, what a fast path leaves to the next path."""

    DATA = -1  # the model's results stand
    MODEL = -2


class Form(enum.IntEnum):
    """How an array stands for a k x k covariance."""

    DIAGONAL = 0  # real variances, (k, 1), or (1, 1) if all are equal
    DENSE = 1  # (k, k)
    FACTOR = 2  # (k, r)
    TRIANGULAR = 3  # a factor, (k, k), whose upper triangle counts as zero and may yet have a tangent
