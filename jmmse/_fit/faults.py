"""Why a batch has no fit."""

import enum


class Fault(enum.IntEnum):
    """0 is none. `MESSAGES` explains the others."""

    NOTHING_OBSERVED = 1
    TOO_FEW_PROBLEMS = 2
    COLLINEAR = 3
    LONE_COEFFICIENT = 4
    COVARIANCE_UNDETERMINED = 5
    NO_SPARE_ROWS = 6
    NO_SPARE_ROWS_IN_ANY = 7
    OUT_OF_RANGE = 8
    ROUNDING = 9


MESSAGES = {
    Fault.NOTHING_OBSERVED: "Nothing is observed, so there is nothing to learn from. mask must be True where y is "
    "observed.",
    Fault.TOO_FEW_PROBLEMS: "The prior is learned from how the problems differ, which takes more problems than H has "
    "columns: with fewer, some variances would be 0 whatever the data. Pass y of shape (problems, m) with more "
    "problems, or drop columns. To learn only the noise of a regression, hold the prior: "
    "prior=jmmse.Gaussian(np.zeros(n), np.inf).",
    Fault.COLLINEAR: "The columns of H are zero or collinear, at this precision, over all that is observed in the "
    "batch, so no data bear on part of the prior. Drop the redundant columns, or centre them.",
    Fault.LONE_COEFFICIENT: "A column of H, or a combination of columns, is nonzero in only one problem, so nothing "
    "tells how its coefficient varies between problems. Drop that column, or hold the prior.",
    Fault.COVARIANCE_UNDETERMINED: "Many prior covariances fit equally well, because some columns of H never vary "
    "together within a problem. A column that marks which of two groups a problem is in does this. Fit each group "
    "apart without that column, or hold the prior.",
    Fault.NO_SPARE_ROWS: "No row is left over to measure the noise: the prior can explain all of y by itself. Give "
    "some problems more observations than H has columns, or hold the noise with noise=.",
    Fault.NO_SPARE_ROWS_IN_ANY: "noise_per_problem needs problems with more observations than H has columns, and "
    "there are none. Add observations, or hold the noise with noise=.",
    Fault.OUT_OF_RANGE: "The fitted variances are too large or too small for this precision. Rescale H and y to units "
    "nearer 1.",
    Fault.ROUNDING: "The noise is no larger than a few roundings of y, or of the terms of Hθ, so rounding would be "
    "taken for noise. Subtract a reference from y and from columns of H that are far from 0, before they are rounded. "
    "If the data are free of noise, hold a small one with noise=.",
}
# The faults that more digits may cure.
OF_PRECISION = (Fault.COLLINEAR, Fault.OUT_OF_RANGE, Fault.ROUNDING)
