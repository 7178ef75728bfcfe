"""Which methods solve a job, and in what order. Every choice that depends on a size is made here.

The first step is the cheapest of the methods that are valid for the job, by the estimates of costs.py. Each later step
takes the problems that those before it leave pending, and the last one settles every problem.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp

from . import costs
from .job import Job, Sharing, count_of
from .problem import EXTRAS, OF_MODEL, Form

# From this many coordinates, LAPACK does the steps of the exchange in plain JAX faster than loops do.
LARGE = 384
# LAPACK factors fewer matrices than this faster than the kernel, whose lanes they would not fill.
LAPACK_MATRICES = 8
# The kernel is the faster on a batch of matrix products with up to this many multiply-adds each.
SMALL_PRODUCT = 2**16
# From this many data for each model, the kernel's lanes are full enough. From the second, its inverse factor pays.
DATA_FOR_LANES, DATA_FOR_INVERSE = 8, 256
# The gain form loses digits where the data determine a coordinate, and cannot take a flat one. So it is tried only
# with this many coordinates for each row.
WIDE = 1.25
# A reduction is worth its orthogonalisations where it leaves this share of the coordinates.
REDUCED_SHARE = 0.5
# A step that may settle nothing is tried if it would save this factor. Such are the guess that priors which are given
# variance by variance differ only in scale, and the gain form's second try in float64.
GUESS_ADVANTAGE = 8
# From this many rows, an intercept and a few more flat coordinates are worth code of their own.
MANY_ROWS, FEW_SHIFTS = 128, 8
# A GPU gives a problem 32 threads at most. Beyond this many multiply-adds, plain JAX spreads it over the card.
MAX_WARP_WORK = 2**24
# Retries in plain JAX take seconds to compile, whether or not a problem needs them, and the kernel's take none. So they
# are planned only where the kernel's exchange would keep one problem waiting for this many ns: a second try, which many
# large problems need, and the exchange itself, which few do.
WAIT_FOR_SECOND_TRY, WAIT_FOR_EXCHANGE = 5e8, 3e10


class Method(enum.StrEnum):
    KERNEL = "kernel"  # with retries of its own
    INFORMATION = "information"
    GAIN = "gain"
    HARD_GAIN = "hard gain"
    EXCHANGE = "exchange"
    # These two pose another problem, which gets a plan of its own.
    REDUCTION = "reduction"
    WITHOUT_VIEW = "without view"


class Step(NamedTuple):
    method: Method
    sharing: Sharing = Sharing.NOTHING  # anything else is factored in float64
    in_double: bool = False

    @property
    def is_final(self) -> bool:
        """Whether it leaves no problem pending."""
        return self.method in (Method.KERNEL, Method.EXCHANGE, Method.REDUCTION, Method.WITHOUT_VIEW)

    @property
    def has_design(self) -> bool:
        return self.sharing in (Sharing.SCALED, Sharing.WEIGHTED)

    def __repr__(self) -> str:
        shared = f" on a shared {self.sharing}" + " design" * self.has_design
        return self.method + shared * (self.sharing != Sharing.NOTHING) + " in float64" * self.in_double


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    factor_apart: bool = False  # whether the steps leave the factor to a solve of the models with no data


class Device(NamedTuple):
    has_kernel: bool
    starts_in_kernel: bool  # on a GPU, a problem that does not fit in shared memory can only be retried there
    is_gpu: bool = False
    has_float64: bool = True
    prefers_kernel: bool = False  # whatever it costs, for code that seldom runs and should be quick to compile


KERNEL, EXCHANGE = Step(Method.KERNEL), Step(Method.EXCHANGE, in_double=True)
REDUCTION, WITHOUT_VIEW = Step(Method.REDUCTION, in_double=True), Step(Method.WITHOUT_VIEW)
HARD_GAIN = Step(Method.HARD_GAIN, in_double=True)
FIRST_STEPS = (
    KERNEL,
    WITHOUT_VIEW,
    *(Step(method, sharing) for method in (Method.INFORMATION, Method.GAIN) for sharing in Sharing),
)


def plan(job: Job, device: Device, first: Step | None = None) -> Plan:
    """It starts with `first` if that is valid. Tests force each method so."""
    first = first or _preferred(job, device)
    if first is not None and is_valid(first, job, device):
        return Plan((first, *_retries(first, job, device)))
    step = _cheapest(job, device)
    if job.wants("factor") and job.problems > job.models and not job.differentiated and job.view_rows is None:
        parts = job.without_factor(), job.factor_alone()
        if sum(cost(_cheapest(part, device), part, device) for part in parts) < cost(step, job, device):
            return plan(parts[0], device, _cheapest(parts[0], device))._replace(factor_apart=True)
    return Plan((step, *_retries(step, job, device)))


def is_valid(step: Step, job: Job, device: Device) -> bool:
    """Whether a step can give what is wanted. It may yet leave any problem pending."""
    method, sharing = step.method, step.sharing
    if job.view_rows is not None and method == Method.REDUCTION:
        is_of_moments = job.wanted <= {"mean", "var", "cov", "factor"}
        return job.prior_form == Form.DIAGONAL and 0 < job.m <= job.n and is_of_moments
    if job.view_rows is not None:
        return method == Method.WITHOUT_VIEW or (method == Method.GAIN and job.m > 0 and not step.has_design)
    match method:
        case Method.KERNEL:
            return device.has_kernel and not (job.differentiated and job.wants(*EXTRAS))
        case Method.EXCHANGE:
            return True
        case Method.WITHOUT_VIEW:
            return False
        case Method.REDUCTION:
            return job.prior_form == Form.DIAGONAL and 0 < 2 * job.m < job.n and not job.wants("factor", "cov")
        case Method.HARD_GAIN:
            return job.m > 0 and not job.differentiated
        case Method.GAIN if job.m == 0 or job.wants("factor") or sharing == Sharing.WEIGHTED:
            return False
    if sharing == Sharing.MODEL and job.wants("factor") and not job.differentiated:
        return not job.has_low_rank and job.prior_form != Form.DENSE  # a singular prior has no triangular root there
    if sharing == Sharing.WEIGHTED and (job.has_dense_noise or job.wants(*EXTRAS)):
        return False
    return not step.has_design or (job.m > 1 and job.n > 0 and not job.wants("gain"))


def cost(step: Step, job: Job, device: Device) -> float:
    """An estimate of the nanoseconds that a first step takes."""
    if step == WITHOUT_VIEW:
        whole = job._replace(
            view_rows=None, wanted=job.wanted - OF_MODEL | {"factor"} if job.wants(*OF_MODEL) else job.wanted
        )
        return cost(_cheapest(whole, device), whole, device) + costs.of_mapping(job)
    if step == KERNEL:
        return costs.in_kernel(job, updates_row_by_row(job, device))
    return costs.in_xla(job, step.method == Method.GAIN, step.sharing, has_routines=device.has_kernel)


def updates_row_by_row(job: Job, device: Device) -> bool:
    """Whether the kernel updates the prior's factor for one row after another, in place of factoring n x n."""
    can = job.m > 0 and not (device.is_gpu or job.differentiated or job.wants(*EXTRAS))
    return can and costs.row_by_row(job) < costs.at_once(job)


def takes_shifts(step: Step, job: Job) -> bool:
    """Whether a step in the gain form takes flat coordinates.

    That costs as much again for each model, even if it has none. So models of their own take them only in a retry.
    """
    is_seldom_factored = step.in_double or step.sharing != Sharing.NOTHING
    return (is_seldom_factored and job.may_have_shifts) or (step.has_design and job.prior_form == Form.DENSE)


def shift_counts(m: int) -> tuple[int, ...]:
    """For how many flat coordinates code is compiled. m rows can determine m, which costs a dozen m x m products."""
    return (FEW_SHIFTS, m) if m >= MANY_ROWS else (m,)


def has_many_data(models: tuple[int, ...], y: tuple[int, ...]) -> bool:
    """Whether data of the shape `y` should meet the inverse of their model's m x m factor, in place of the factor."""
    problems = count_of(jnp.broadcast_shapes(models, y[:-2]))
    return problems >= count_of(models) * max(DATA_FOR_INVERSE, count_of(y[-2:])) > 0


def suits_a_warp(job: Job) -> bool:
    return (job.m + job.n) * job.n**2 + job.has_dense_noise * job.m**2 * (job.m // 3 + job.n) <= MAX_WARP_WORK


def gains_by_view(m: int, n: int, k: int) -> bool:
    """Whether k combinations of a posterior's coordinates cost less by a solve of their own than from its factor.

    This is asked while tracing, before the batch and the device are known, so it is answered for a long batch on a CPU.
    """
    many: Any = dict.fromkeys(("problems", "models", "scaled_designs", "weighted_designs"), 1024)
    job = Job(m, n, frozenset({"mean", "var"}), True, view_rows=k)._replace(**many)
    return k < n and _cheapest(job, Device(True, True)) != WITHOUT_VIEW


def is_reducible(job: Job) -> bool:
    """Whether even a hard problem can be solved with no n x n matrix."""
    reduced_size = (4 if job.view_rows is None else 2) * job.m
    return is_valid(REDUCTION, job, Device(False, False)) and reduced_size <= REDUCED_SHARE * job.n


def candidates(job: Job, device: Device) -> list[Step]:
    """The first steps whose costs are compared."""

    def is_worth_trying(step: Step) -> bool:
        if step == KERNEL:
            return device.starts_in_kernel
        shares_something = job.factorisations(step.sharing) < (job.models if step.has_design else job.problems)
        is_wide = WIDE * job.m <= (job.prior_columns if job.has_low_rank else job.n)
        return (step.sharing == Sharing.NOTHING or shares_something) and (step.method != Method.GAIN or is_wide)

    return [step for step in FIRST_STEPS if is_valid(step, job, device) and is_worth_trying(step)]


def _preferred(job: Job, device: Device) -> Step | None:
    """A first step that is better than its own cost says."""
    if device.prefers_kernel and not is_reducible(job):
        return KERNEL
    if job.precedes_derivative and not job.differentiated and not job.wants("factor"):
        # If the derivative starts in plain JAX, XLA does that step once for both.
        of_derivative = _cheapest(job._replace(differentiated=True), device)
        return None if of_derivative.is_final else of_derivative
    return None


def _cheapest(job: Job, device: Device) -> Step:
    def expected_cost(step: Step) -> float:
        # Priors that each meet many data are most likely a grid of strengths.
        is_in_doubt = step.has_design and job.guesses_scale and job.models == job.problems
        return cost(step, job, device) * (GUESS_ADVANTAGE if is_in_doubt else 1)

    return min(candidates(job, device), key=expected_cost) if job.problems else candidates(job, device)[0]


def _retries(first: Step, job: Job, device: Device) -> tuple[Step, ...]:
    if first.is_final:
        return ()
    can_widen = job.is_single and device.has_float64 and first.sharing == Sharing.NOTHING and not first.in_double
    widened = (first._replace(in_double=True),) * can_widen

    def widened_before(last: Step) -> tuple[Step, ...]:
        is_worth_compiling = cost(last, job, device) > GUESS_ADVANTAGE * cost(first, job, device)
        return *widened * is_worth_compiling, last

    if job.view_rows is not None:
        return (REDUCTION,) if is_reducible(job) else widened_before(WITHOUT_VIEW)
    wait = costs.exchange_in_kernel(job)
    last = KERNEL if is_valid(KERNEL, job, device) and wait < WAIT_FOR_EXCHANGE else EXCHANGE
    last = REDUCTION if is_reducible(job) else last
    if first.has_design:
        # A wrong guess at their scales leaves all the models pending.
        alone = _cheapest(job.without_design(), device) if job.guesses_scale else last
        return (alone,) if alone.is_final else (alone, last)
    if last == REDUCTION:
        return *widened, last  # which takes correlated rows and flat coordinates at a tenth of the reduction's cost
    if last == KERNEL and first.method == Method.GAIN and wait < WAIT_FOR_SECOND_TRY:
        return widened_before(last)
    if wait < WAIT_FOR_SECOND_TRY or not device.has_float64:
        return (last,)
    is_hard_gain_next = job.m <= job.n and is_valid(HARD_GAIN, job, device) and first != HARD_GAIN
    return (HARD_GAIN, last) if is_hard_gain_next else (*widened, last)
