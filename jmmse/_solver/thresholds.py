"""Every threshold of the method, with its reason. thresholds.h has the same ones, and a test compares the two.

u is the unit roundoff of the inputs. The *headroom* is how many times finer the arithmetic is: 2²⁹ for float32
inputs in float64, and otherwise 1.
"""

# Inputs

# Rounding leaves less asymmetry than this, relative to sqrt(C_ii C_jj), even in bfloat16.
MAX_ASYMMETRY = 1e-2

# The fast path

# Factoring M multiplies the arithmetic's errors by about its largest variance inflation factor, M_jj (M⁻¹)_jj.
# Up to this, times the headroom, two digits of the inputs' are lost at most.
MAX_INFLATION = 100.0
# Without headroom the arithmetic errs as rounding the inputs does, so the bound on that must be this many times
# under the limits below. The bound is rarely within a factor of 10 of the error.
FAST_MARGIN = 16.0
# Sums of squares within this factor of the ends of the type's range may have lost terms.
RANGE_MARGIN = 1e8

# Rank

# An entry of an exact row is zero, and a pivot of a dense prior is, if this many roundings of the inputs could make
# it so. One would do for inputs that were rounded once; most have been through a product or a sum.
RANK_ROUNDINGS = 2.0
# Exact rows that repeat each other agree if this many roundings of each term explain their difference.
AGREEMENT_ROUNDINGS = 4.0
# A variance that a dense prior cannot resolve lets its row be missed by this many of its standard deviations.
AGREEMENT_SDS = 4.0
# What elimination leaves of a true zero is within this many roundings of the arithmetic.
ARITHMETIC_ROUNDINGS = 16.0
# When a pivot is chosen, no column counts for more than this many times another.
MAX_UNIT_RATIO = 100.0
# For derivatives, nor does a prior spread count for less than this share of the largest. A smaller one is often the
# residue of a zero, whose coordinate has tangents of ordinary size. They then lose half of float64's digits at most.
MIN_SPREAD_SHARE = 1e-8

# Refusal. Status OK promises half a standard deviation in the mean, and 10% in the standard deviation.

# Rounding may move the mean by this many standard deviations, to first order, and the arithmetic as far again.
MAX_MEAN_SHIFT = 0.25
# It may change a standard deviation by this share through the rows, and again through the covariances.
MAX_SD_CHANGE = 0.05
# A χ² over twice its degrees of freedom by this much has a probability under 1e-6.
IMPLAUSIBLE_CHI2 = 30.0

# Derivatives

# A factor is regular if each pivot is over this share of the largest variance. Its own derivative then loses three
# digits at most. A reader of that derivative asks for twice the share, so that it never expects what was not written.
REGULAR_PIVOT = 1e-3
