"""The thresholds that only a series needs. _kernels/series/thresholds.h has the same, and a test compares the two.

u is the unit roundoff of the inputs.
"""

# A probe can fall short of the worst case, so it may reach only this share of the error that status OK allows.
PROBE_MARGIN = 0.3
# In standard deviations, of which OK allows a half. The probe of the rows may also take what the others leave.
MAX_PROBE = PROBE_MARGIN / 2
# A variance over this is taken to stand for "unknown", so zeros are kept exact beside it, as beside a flat one. For a
# state that merely has large units, that changes no more than rounding does.
VAGUE = 1e10
# A square within this factor of the arithmetic's smallest number may have lost digits, and counts as zero.
UNDERFLOW_MARGIN = 1e9
# The most that rows may learn by their rounding, as a share of the information in a state. Its root bounds the
# change in a standard deviation, which must be under 10%.
MAX_LEAK = 0.01
# What a dense covariance may hide is a variance, which changes a result by its square. So a probe is fed this share.
PROBE_OF_UNRESOLVED = 0.4
# This share of one rounding of a mean is no error, whatever its variance: the mean cannot even be stored so well.
NEGLIGIBLE_ROUNDINGS = 0.0625
# Rows whose terms are this many times y owe their rounding to an offset in H, and not to one in y.
OFFSET_IN_H = 8.0
# A row determines a flat direction once its share is over this many roundings of its terms. With less, the variance
# would have no digit, and the direction stays flat until a later row resolves it.
FLAT_ROUNDINGS = 32.0
# What a state carries may be off by this many roundings, whatever its variance.
FEW_ROUNDINGS = 16.0
# What the arithmetic leaves of a zero in a finite column, in its own roundings of the terms.
RESIDUE_ROUNDINGS = 1024.0
