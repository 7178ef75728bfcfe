"""All that the planner knows of a batch: its sizes, what its problems share, and what is wanted of it."""

import enum
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from .._base import batch_of
from .problem import Form, Problem

# What a size counts as while it is symbolic, in a program that is exported for any batch.
SYMBOLIC_SIZE = 2**16


class Sharing(enum.StrEnum):
    """What a method factors only once."""

    NOTHING = "nothing"
    MODEL = "model"  # only the prior mean and y differ
    SCALED = "scaled"  # one design H, and for each model a noise variance and a prior variance
    WEIGHTED = "weighted"  # one design H, and for each model a mask, noise variances and a prior variance


def has_noise_level(p: Problem) -> bool:
    return p.noise_form == Form.DIAGONAL and p.noise.shape[-2] == 1


def has_prior_scale(p: Problem) -> bool:
    return p.prior_form == Form.DIAGONAL and p.prior.shape[-2] == 1


def may_have_shifts(p: Problem) -> bool:
    """Whether the prior has a variance for each coordinate, so that some may be flat, as an intercept is."""
    return p.prior_form == Form.DIAGONAL and not has_prior_scale(p)


def guesses_scale(p: Problem) -> bool:
    """Whether a design takes its models' diagonal priors for multiples of one, and leaves those pending that are not.

    That is how a ridge with a flat intercept comes. The derivative in each variance would be lost.
    """
    differs = batch_of([p.prior, p.H]) != batch_of([p.H])
    return p.prior_form == Form.DIAGONAL and differs and not (has_prior_scale(p) or p.differentiated)


def design_batch(p: Problem, sharing: Sharing) -> tuple[int, ...]:
    """The batch of what is left of the models, once the variations that `sharing` allows are taken out."""
    arrays = [p.H, p.slack, p.map, p.added, None if has_prior_scale(p) or guesses_scale(p) else p.prior]
    if sharing == Sharing.SCALED:
        arrays += [p.mask, None if has_noise_level(p) else p.noise]
    return batch_of(a for a in arrays if a is not None)


class Job(NamedTuple):
    m: int
    n: int
    wanted: frozenset[str] = frozenset({"mean"})
    differentiated: bool = False
    precedes_derivative: bool = False  # whether a value's derivative is taken too
    prior_form: Form = Form.DIAGONAL
    prior_columns: int = 1
    may_have_shifts: bool = False
    guesses_scale: bool = False
    has_dense_noise: bool = False
    is_single: bool = True  # whether its numbers are float32
    view_rows: int | None = None
    # How many there are of each in the batch
    problems: int = 1
    models: int = 1
    priors: int = 1
    noises: int = 1
    scaled_designs: int = 1
    weighted_designs: int = 1

    @classmethod
    def of(cls, p: Problem, wanted: Collection[str], differentiated: bool = False) -> "Job":
        m, n = map(_concrete, p.H.shape[-2:])
        return cls(
            m=m,
            n=n,
            wanted=frozenset("factor" if name == "slack" else name for name in wanted) - {"status"},
            differentiated=differentiated,
            prior_form=p.prior_form,
            prior_columns=_concrete(p.prior.shape[-1]) + (0 if p.map is None else p.added.shape[-1]),
            may_have_shifts=may_have_shifts(p),
            guesses_scale=guesses_scale(p),
            has_dense_noise=p.noise_form == Form.DENSE,
            is_single=p.H.real.dtype.itemsize == 4,
            view_rows=None if p.view is None else p.view.shape[-2],
            problems=count_of(p.batch),
            models=count_of(p.model_batch),
            priors=count_of(batch_of(a for a in (p.prior, p.slack, p.map, p.added) if a is not None)),
            noises=count_of(batch_of(a for a in (p.noise, p.mask) if a is not None)),
            scaled_designs=count_of(design_batch(p, Sharing.SCALED)),
            weighted_designs=count_of(design_batch(p, Sharing.WEIGHTED)),
        )

    @property
    def has_low_rank(self) -> bool:
        """Whether the prior's shape alone makes it singular."""
        return self.prior_form == Form.FACTOR and self.prior_columns < self.n

    def wants(self, *names: str) -> bool:
        return not self.wanted.isdisjoint(names)

    def factorisations(self, sharing: Sharing) -> int:
        designs = {Sharing.SCALED: self.scaled_designs, Sharing.WEIGHTED: self.weighted_designs}
        return designs.get(sharing, self.models)

    def without_design(self) -> "Job":
        """Models that share nothing."""
        return self._replace(scaled_designs=self.models, weighted_designs=self.models)

    def without_factor(self) -> "Job":
        return self._replace(wanted=self.wanted - {"factor"})

    def factor_alone(self) -> "Job":
        return self._replace(wanted=frozenset({"factor"}), problems=self.models)


def _concrete(size: Any) -> int:
    return SYMBOLIC_SIZE if jax.export.is_symbolic_dim(size) else size


def count_of(batch: tuple[int, ...]) -> int:
    return math.prod(map(_concrete, batch))
