"""Estimates of how long each method takes, in ns: counts of its operations, times a few measured weights.

Only their ratios matter. `python bench/plans.py` times every method beside its estimate. The weights are those of two
cores with AVX2. None has been measured on a GPU, which takes the same.
"""

from .job import Job, Sharing
from .problem import Form

# The kernel
KERNEL_MULTIPLY_ADD = 0.024  # with every lane of every thread at work
KERNEL_ENTRY = 0.25  # to move a number into its lane, or out of it
LANES = 16  # on all threads together. Fewer models take as long as this many.
KERNEL_EXCHANGE = 11.0  # for each of (m + n) n², for one problem alone
# Plain JAX
XLA_MULTIPLY_ADD = 0.012  # in a matrix product
XLA_FACTORISATION = 0.03  # a multiply-add in a Cholesky factor and its inverse, and three times that without the kernel
XLA_EIGENVECTORS = 0.4  # for each of n³
XLA_ENTRY = 1.7  # all the passes over one entry of a model's matrices
XLA_PROBLEM = 20.0  # all those over a problem's single numbers, such as χ² and the status
XLA_CALL = 1.5e5  # its hundred operations, and a share of the second that they take to compile
XLA_DERIVATIVE = 3.0  # how many times the value's cost


def at_once(job: Job) -> float:
    """The multiply-adds of the kernel's information form, once the prior is factored."""
    m, n = job.m, job.n
    return (1 + (job.prior_form != Form.DIAGONAL)) * m * n * n / 2 + n**3 / 2


def row_by_row(job: Job) -> float:
    """The same for its update of the prior's factor, with each root and quotient counted as twenty."""
    return job.m * job.n * (2.5 * job.n + 20)


def in_kernel(job: Job, is_row_by_row: bool) -> float:
    m, n = job.m, job.n
    of_inputs = _prior_factorisation(job) + _noise_factorisation(job) + _whitening(job)
    entries = m * n + 2 * n * n + job.has_dense_noise * m * m
    if job.differentiated:  # which shares nothing
        of_each = KERNEL_MULTIPLY_ADD * (5 * (m + n) * n * n + 4 * of_inputs) + 2 * KERNEL_ENTRY * entries
        return max(job.problems, LANES) * of_each
    of_model = KERNEL_MULTIPLY_ADD * (of_inputs + (row_by_row(job) if is_row_by_row else at_once(job)))
    if job.has_low_rank:  # its fast paths take no singular prior
        of_model += exchange_in_kernel(job) / LANES
    of_data = KERNEL_MULTIPLY_ADD * (4 * m * n + 2 * n * n + job.has_dense_noise * m * m) + KERNEL_ENTRY * (m + n)
    return max(job.models, LANES) * (of_model + KERNEL_ENTRY * entries) + job.problems * of_data


def exchange_in_kernel(job: Job) -> float:
    """For one problem alone."""
    return KERNEL_EXCHANGE * ((job.m + job.n) * job.n**2 + _noise_factorisation(job) / 8)


def in_xla(job: Job, is_gain: bool, sharing: Sharing, has_routines: bool) -> float:
    """The information form or the gain form."""
    m, n = job.m, job.n
    rank = job.prior_columns if job.has_low_rank and not job.wants("factor") else n
    side, other = (m, rank) if is_gain else (rank, m)  # the size of the matrix that is factored, and of its terms
    outputs = n if job.view_rows is None else job.view_rows
    factorisation = XLA_FACTORISATION * (1 if has_routines else 3)

    products = side * side * other + (job.prior_form != Form.DIAGONAL) * m * n * rank + _whitening(job)
    products += outputs * side * (side + (job.view_rows is not None) * n) * job.wants("var", "cov", "factor")
    entries = 150 + (m + 8) * n + side * side * (1 if is_gain else 3)
    of_model = XLA_MULTIPLY_ADD * products + factorisation * side**3 * 2 / 3 + XLA_ENTRY * entries
    of_priors = job.priors * _prior_factorisation(job) * (job.prior_form == Form.DENSE or not (is_gain or rank < n))
    of_inputs = (
        3 * XLA_FACTORISATION * (of_priors + min(job.noises, job.factorisations(sharing)) * _noise_factorisation(job))
    )
    of_inputs += XLA_ENTRY * job.noises * job.has_dense_noise * m * m

    if sharing == Sharing.NOTHING:  # with a step of refinement
        of_data = XLA_MULTIPLY_ADD * 8 * m * n + XLA_ENTRY * (m + n)
    else:  # in float64, with two more products
        of_model = 2 * (of_model + XLA_MULTIPLY_ADD * (m + n) * side * side)
        of_data = KERNEL_MULTIPLY_ADD * (m + n) * side + KERNEL_ENTRY * (m + n)

    of_variation = 0.0
    if sharing == Sharing.WEIGHTED or (sharing == Sharing.SCALED and job.wants("factor")):
        weighing = (sharing == Sharing.WEIGHTED) * KERNEL_MULTIPLY_ADD * m * side * side / 2
        of_variation = weighing + (factorisation + XLA_MULTIPLY_ADD) * side**3 + 5 * XLA_ENTRY * side * side
    elif sharing == Sharing.SCALED:
        of_model += XLA_EIGENVECTORS * side**3
        of_variation = XLA_MULTIPLY_ADD * n * side + XLA_ENTRY * (side + n)

    work = of_inputs + job.factorisations(sharing) * of_model + job.models * of_variation
    work += job.problems * (of_data + XLA_PROBLEM)
    return (XLA_CALL + work) * (XLA_DERIVATIVE if job.differentiated else 1)


def of_mapping(job: Job) -> float:
    """From a posterior's factor to its view."""
    k, n = job.view_rows or 0, job.n
    work = job.models * (XLA_MULTIPLY_ADD * k * n * n + XLA_ENTRY * (k + n) * n) * job.wants("var", "cov", "factor")
    work += job.problems * XLA_MULTIPLY_ADD * k * n
    return work * (XLA_DERIVATIVE if job.differentiated else 1)


def _prior_factorisation(job: Job) -> float:
    n = job.n
    return {Form.DENSE: n**3 / 6, Form.FACTOR: n**3 / 6 + n * n * job.prior_columns / 2}.get(job.prior_form, 0)


def _whitening(job: Job) -> float:
    return job.has_dense_noise * job.m**2 * job.n / 2


def _noise_factorisation(job: Job) -> float:
    return job.has_dense_noise * job.m**3 / 3
