"""A function of arrays, applied to labelled problems in memory or a chunk at a time."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from .._arguments import cast
from .._base import jit, ready
from .._gaussian import is_penalty
from .inputs import Operand, as_numbers, second

# Takes the operands, what is shared and the options by name, and gives the result's variables. If y is an operand,
# it also takes `mask`, which is false where y is NaN, or None.
Summaries = Callable[..., dict[str, Array]]


@dataclasses.dataclass(frozen=True)
class _Job:
    """All that is done to a block but its arrays. Equal jobs share one compilation."""

    summaries: Summaries
    forms: tuple[tuple[str, Any], ...]  # the name and the form of each operand
    options: tuple[tuple[str, Hashable], ...]
    precision: np.dtype

    def solve(self, shared: dict[str, Any], *blocks: Any) -> tuple[np.ndarray, ...]:
        return tuple(np.array(ready(a)) for a in self.run(_summarise, shared, blocks).values())

    def run(self, summarise: Callable[..., Any], shared: dict[str, Any], blocks: Iterable[Any]) -> dict[str, Any]:
        arrays = {name: as_numbers(block, name) for (name, _), block in zip(self.forms, blocks, strict=True)}
        arguments = _in_precision(arrays, self.precision) | shared
        if "y" in arrays:
            missing = np.isnan(arguments["y"])
            arguments["mask"] = ~missing if missing.any() else None  # without a mask, a shared model is factored once
        with jax.enable_x64(self.precision == np.float64):  # for this thread only
            return summarise(self, arguments)


@partial(jit, static_argnums=0)
def _summarise(job: _Job, arguments: dict[str, Any]) -> dict[str, Array]:
    arguments |= {name: form(arguments[name]) for name, form in job.forms if form}
    return OrderedDict(job.summaries(**arguments, **dict(job.options)))  # JAX would sort the keys of a dict


def _types(job: _Job, arguments: dict[str, Any]) -> dict[str, Any]:
    return jax.eval_shape(partial(_summarise, job), arguments)


def map_problems(
    summaries: Summaries, operands: dict[str, Operand], shared: dict[str, Any], dim: Hashable, **options: Hashable
) -> xr.Dataset:
    """`summaries` of each problem, in the precision of the operands. It is lazy if any of them is.

    `shared` holds the pytrees that all problems use. A variable has no axis of its own, or `dim`, or that and its copy.
    """
    one = [as_numbers(np.zeros([a.sizes[d] for d in core], a.dtype), name) for name, (a, core, _) in operands.items()]
    forms = tuple((name, operand.form) for name, operand in operands.items())
    job = _Job(summaries, forms, tuple(options.items()), _precision(one))
    # NumPy arrays reach a worker unchanged, whereas it would narrow JAX arrays on receiving them.
    shared = _in_precision(shared, job.precision)
    # Tracing one problem gives the types, and raises now what would otherwise be raised in a worker.
    outputs = job.run(_types, shared, one)

    variable_dims = {name: [dim, second(dim)][: a.ndim] for name, a in outputs.items()}
    _check_names(operands, variable_dims)
    results = xr.apply_ufunc(
        partial(job.solve, shared),
        *map(_in_whole_problems, operands.values()),
        input_core_dims=[operand.core_dims for operand in operands.values()],
        output_core_dims=list(variable_dims.values()),
        keep_attrs="drop_conflicts",
        dask="parallelized",
        dask_gufunc_kwargs={
            "allow_rechunk": True,
            "meta": tuple(np.empty(0, a.dtype) for a in outputs.values()),
            "output_sizes": {second(dim): a.shape[1] for a in outputs.values() if a.ndim == 2},
        },
    )
    dataset = xr.Dataset(dict(zip(outputs, results, strict=True)))
    if second(dim) in dataset.dims and dim in dataset.coords:
        dataset.coords[second(dim)] = dataset[dim].values
    return dataset


def _in_whole_problems(operand: Operand) -> xr.DataArray:
    """Its array, in chunks that split no problem. Merging alone could make one chunk of the whole array."""
    a, core_dims, _ = operand
    if a.chunks is None or all(len(a.variable.chunksizes[dim]) == 1 for dim in core_dims):
        return a
    return a.chunk({dim: -1 if dim in core_dims else "auto" for dim in a.dims})


def _precision(arrays: list[np.ndarray]) -> np.dtype:
    """float32 if that holds every one of these types, and otherwise float64. Integers alone get float64."""
    has_floats = any(jnp.issubdtype(a.dtype, jnp.inexact) for a in arrays)
    return np.dtype(np.float32 if has_floats and all(np.can_cast(a.dtype, np.complex64) for a in arrays) else float)


def _in_precision(tree: Any, precision: np.dtype) -> Any:
    def one(a: Any) -> np.ndarray:
        return cast(np.asarray(a), np.result_type(precision, 1j) if jnp.iscomplexobj(a) else precision)

    def part(value: Any) -> Any:
        # The rank of a Precision is judged by its type. Widened, its rounding would pass for information.
        keeps_type = is_penalty(value) and precision == np.float64
        return jax.tree.map(lambda a: np.asarray(a) if keeps_type else one(a), value)

    return jax.tree.map(part, tree, is_leaf=is_penalty)


def _check_names(operands: dict[str, Operand], variable_dims: dict[str, list[Hashable]]) -> None:
    """Raise if the result would inherit a coordinate or a dimension whose name it needs."""
    core = {dim for operand in operands.values() for dim in operand.core_dims}
    own = {dim for dims in variable_dims.values() for dim in dims}
    for name, (a, _, _) in operands.items():
        inherited = {*a.dims, *(key for key, coord in a.coords.items() if not (core - own) & set(coord.dims))}
        for taken in inherited & {*variable_dims, *(own - core)}:
            raise ValueError(
                f"{name} has a coordinate or dimension named {taken!r}, and the result needs that name. "
                f"Pass {name}.rename({{{taken!r}: {f'input_{taken}'!r}}})."
            )
