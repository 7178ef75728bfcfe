"""The recursion as JAX primitives: its value, its tangent and its cotangent, and which code computes each."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import (
    Operation,
    Output,
    Outputs,
    Results,
    Target,
    batch_of,
    jvp_in_float64,
    nan_where_failed,
    operands,
    pull_back_around_failures,
    spanning,
    widen,
)
from .._native import with_fallback
from . import native, plain
from .problem import DATA, DIFFERENTIABLE, OF_MODEL, OF_READINGS, OF_STATES, Series, describe_output

# The results that have derivatives. The log normalizer, which only `pull_back` has, is the log evidence plus χ² / 2.
OF_EVIDENCE = frozenset({"log_evidence", "chi2", "log_normalizer"})
MOVING = OF_EVIDENCE | {"mean", "slack", "cov", "var", *OF_READINGS}


def run(s: Series, names: Collection[str]) -> Results:
    """These results of a batch of series. Under ``jit``, one that is not used is not computed."""
    s = operands(s)
    return _value(s, tuple(describe_output(name, s) for name in names))


def pull_back(s: Series, failed: Array, cotangents: Results, events: dict[str, tuple[int, int]]) -> Results:
    """Each series' own cotangents of the inputs that `events` names, with these last two axes."""
    s, failed, cotangents = operands((s, failed, cotangents))
    wanted = tuple(Output.over(name, s.batch, event, s.y.dtype) for name, event in events.items())
    return _transpose((s, dict.fromkeys(("status", *cotangents), failed)), cotangents, wanted, None)


def _lower_value(s: Series, outputs: Outputs, target: Target, _: None) -> Results:
    wanted = {o.name for o in outputs} - {"slack"}

    def lower(target: Target) -> Results:
        return native.run(s, wanted, target) if native.takes(s, target) else plain.run(_widest(s, target), wanted)

    return with_fallback(lower, target, s.options.implementation) | {"slack": jnp.zeros(())}


def _value_jvp(s: Series, ds: Series, outputs: Outputs, _: None) -> tuple[Results, Results]:
    values = run(s, sorted({o.name for o in outputs} | {"status"}))
    moving = {name: t for name in DIFFERENTIABLE if (t := getattr(ds, name)) is not None}
    changing = MOVING if moving.keys() - set(DATA) else MOVING - OF_MODEL
    wanted = tuple(o for o in outputs if o.name in changing)
    if not (moving and wanted):
        return values, {}
    failed = {name: jnp.isnan(a) if name in OF_EVIDENCE else values["status"] != 0 for name, a in values.items()}
    return values, _tangent(((s, failed), moving), wanted)


def _tangents(args: Any, outputs: Outputs) -> Results:
    """Of the `outputs`, given those of some inputs. `failed` says where a series, or one of its results, has."""
    (s, failed), moving = args
    batch = batch_of(jax.tree.leaves(args))
    function, primals = _of_inputs(s, failed, {name: a.shape for name, a in moving.items()}, outputs, batch)
    moving = {name: jnp.broadcast_to(a, primals[name].shape) for name, a in moving.items()}
    _, tangents, lost = jax.jvp(function, (primals,), (moving,), has_aux=True)
    return nan_where_failed(tangents | {name: jnp.where(lost[name], jnp.nan, tangents[name]) for name in lost}, failed)


@dataclasses.dataclass(frozen=True)
class _Cotangents:
    """The transpose of `_tangents`, for cotangents of the outputs `given`. With a `kernel`, that computes it."""

    given: Outputs
    kernel: Target | None = None

    def __call__(self, args: Any, outputs: Outputs) -> Results:
        s, failed, cotangents = args
        batch = batch_of(jax.tree.leaves(args))
        shapes = {o.name: o.shape(batch) for o in outputs}
        cotangents = {o.name: jnp.broadcast_to(cotangents[o.name], o.shape(batch)) for o in self.given}

        def pull_back(cotangents: Results) -> Results:
            if self.kernel:
                return native.cotangents(s, failed["status"], cotangents, shapes, self.kernel)
            function, primals = _of_inputs(s, failed, shapes, self.given, batch)
            _, transpose, lost = jax.vjp(function, primals, has_aux=True)
            asked = {name: lost[name] & (cotangents[name] != 0) for name in lost}
            return transpose(cotangents | {name: jnp.where(asked[name], jnp.nan, cotangents[name]) for name in lost})[0]

        return pull_back_around_failures(pull_back, cotangents, failed)


def _of_inputs(s: Series, failed: Results, shapes: dict[str, Any], outputs: Outputs, batch: Any) -> tuple[Any, Results]:
    """The `outputs` as a smooth function of the inputs that `shapes` names, and those inputs, of these shapes.

    The function also says at which steps some of the outputs have lost their digits.
    """
    innovation_var = run(lax.stop_gradient(s), ["innovation_var"])["innovation_var"]

    def function(inputs: Results) -> tuple[Results, Results]:
        results = plain.differentiable(
            s.replace(**inputs), innovation_var, ~failed["status"], [o.name for o in outputs]
        )
        lost = {o.name: results["has_cancelled"] for o in outputs if s.options.smooth and o.name in OF_STATES}
        return {o.name: jnp.broadcast_to(results[o.name], o.shape(batch)) for o in outputs}, lost

    return function, spanning(s, shapes)


def _lower_cotangent(args: Any, outputs: Outputs, target: Target, given: Outputs) -> Results:
    def lower(target: Target) -> Results:
        if native.takes(args[0], target):
            return _Cotangents(given, target)(args, outputs)
        return _Cotangents(given)(_widest(args, target), outputs)

    return with_fallback(lower, target, args[0].options.implementation)


def _transpose(fixed: Any, cotangents: Results, wanted: Outputs, _: None) -> Results:
    return _cotangent((*fixed, cotangents), wanted, tuple(Output.like(*item) for item in cotangents.items()))


def _tangent_jvp(args: Any, tangents: Any, outputs: Outputs, _: None) -> tuple[Results, Results]:
    return _tangent(args, outputs), jvp_in_float64(_tangents, args, tangents, outputs)


def _cotangent_jvp(args: Any, tangents: Any, outputs: Outputs, given: Outputs) -> tuple[Results, Results]:
    return _cotangent(args, outputs, given), jvp_in_float64(_Cotangents(given), args, tangents, outputs)


def _widest(tree: Any, target: Target) -> Any:
    return widen(tree) if target.has_float64 else tree


_value = Operation("series", _lower_value, lambda mapped: () if any(mapped.model) else OF_MODEL)
_tangent = Operation("series_tangent", lambda args, outputs, target, _: _tangents(_widest(args, target), outputs))
_cotangent = Operation("series_cotangent", _lower_cotangent)
_value.defjvp(_value_jvp)
_tangent.defjvp(_tangent_jvp)
_tangent.deftranspose(_transpose)
_cotangent.defjvp(_cotangent_jvp)
