"""Labelled arguments: their dimensions checked, their labels in one order, and their entries as plain numbers."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from .._arguments import check_no_units, split_mask
from .._covariance import Diagonal, Isotropic, as_covariance
from .._mixture import Mixture
from .._observations import NO_DATA, observations


class Operand(NamedTuple):
    """An array, and the dimensions that one problem has. The others count problems."""

    array: xr.DataArray
    core_dims: list[Hashable]
    form: Callable[[Any], Any] | None = None  # what a block of it is wrapped in


def second(dim: Hashable) -> str:
    """The name of the copy of `dim` that a covariance matrix has."""
    return f"{dim}_2"


def read_model(
    prior: Any, H: Any, y: Any, noise: Any, obs_dim: Hashable, param_dim: Hashable
) -> tuple[dict[str, Operand], dict[str, Any]]:
    """The arguments of y = Hθ + w as `map_problems` takes them: the operands, and what all problems share."""
    if obs_dim == param_dim:
        raise ValueError(f"obs_dim and param_dim must be two different dimensions of H, but both are {obs_dim!r}.")
    operands, shared = {"y": Operand(y, [obs_dim]), "H": Operand(H, [obs_dim, param_dim])}, {"prior": prior}
    for name, operand in operands.items():
        _check_dims(name, operand.array, operand.core_dims, param_dim)
    if isinstance(noise, xr.DataArray):
        _check_dims("noise", noise, [], param_dim)
        operands["noise"] = _noise_operand(noise, obs_dim, {*y.dims, *H.dims})
    else:
        with jax.enable_x64(True):
            shared["noise"] = as_covariance(noise, "noise")
    if isinstance(prior, xr.Dataset):
        if obs_dim in prior.dims:
            raise ValueError(f"prior has the dimension {obs_dim!r}, which counts observations. Rename it in the prior.")
        operands, shared["prior"] = operands | _result_operands(prior, "prior", param_dim), None
    operands = aligned(operands)
    _check_shared(shared["prior"], shared.get("noise"), operands["H"].array, obs_dim, param_dim)
    return operands, shared


def read_nonlinear_model(
    prior: Any, y: Any, noise: Any, args: Any, start: Any, obs_dim: Hashable, param_dim: Hashable
) -> tuple[dict[str, Operand], dict[str, Any]]:
    """The same for y = f(θ, *args) + w. An H of zeros stands for the Jacobian, and holds the labels of θ."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of DataArrays, not {type(args).__name__}. For one, pass args=(array,).")
    _check_dims("y", y, [obs_dim], param_dim)
    more = {}
    for i, a in enumerate(args):
        more[f"args[{i}]"] = Operand(a, [dim for dim in (obs_dim, param_dim) if dim in getattr(a, "dims", ())])
    if start is not None:
        if isinstance(prior, Mixture):
            raise ValueError("Each component of a Mixture starts at its own mean: leave start out.")
        if obs_dim in getattr(start, "dims", ()):
            raise ValueError(f"start has the dimension {obs_dim!r}, which counts observations.")
        more["start"] = Operand(start, [param_dim])
    for name, operand in more.items():
        _check_dims(name, operand.array, operand.core_dims, param_dim)

    if isinstance(prior, xr.Dataset):
        n, labels = _result_operands(prior, "prior", param_dim)["posterior_mean"].array.sizes[param_dim], None
    else:
        n, labels = prior._size, prior._labels[-1] if prior._labels else None
    if start is not None and start.sizes[param_dim] != n:
        raise ValueError(f"start has {start.sizes[param_dim]} entries along {param_dim!r}, but the prior has {n}.")
    coords = {obs_dim: y[obs_dim].variable} if obs_dim in y.xindexes else {}
    coords |= {} if labels is None else {param_dim: list(labels)}
    H = xr.DataArray(np.zeros((y.sizes[obs_dim], n), bool), coords, (obs_dim, param_dim))
    operands, shared = read_model(prior, H, y, noise, obs_dim, param_dim)
    return aligned(operands | more), shared


def read_prediction(result: Any, H: Any, noise: Any, param_dim: Hashable) -> tuple[dict[str, Operand], dict[str, Any]]:
    """The same for the arguments of `predict`."""
    if not isinstance(result, xr.Dataset):
        raise TypeError(
            f"result must be the Dataset that jmmse.xarray.posterior or regress returned, not {type(result).__name__}. "
            "A Gaussian and a StudentT have the methods affine and interval."
        )
    _check_dims("H", H, [param_dim], param_dim)
    operands = _result_operands(result, "result", param_dim) | {"H": Operand(H, [param_dim])}
    if isinstance(noise, xr.DataArray):
        _check_dims("noise", noise, [], param_dim)
        return aligned(operands | {"noise": Operand(noise, [])}), {}
    if np.ndim(noise := as_numbers(noise, "noise")):
        raise ValueError("noise must be one variance, or a DataArray of them, whose dimensions have names to match.")
    return aligned(operands), {"noise": noise}


def _result_operands(result: xr.Dataset, name: str, param_dim: Hashable) -> dict[str, Operand]:
    """The variables that describe the distributions of a result, by their own names."""
    dims = {"posterior_mean": [param_dim], "posterior_cov": [param_dim, second(param_dim)]}
    dims |= {"noise_scale": [], "dof": []} if {"noise_scale", "dof", "stderr"} & set(result.data_vars) else {}
    for variable, needed in dims.items():
        if variable not in result:
            raise ValueError(f"{name} has no {variable}. Make it with cov=True, and pass the whole Dataset.")
        if not set(needed) <= set(result[variable].dims):
            raise ValueError(f"param_dim is {param_dim!r}, but the {variable} of {name} has {result[variable].dims}.")
    result = result.assign(posterior_cov=_label_both_ways(result.posterior_cov, *dims["posterior_cov"]))
    return {variable: Operand(result[variable], needed) for variable, needed in dims.items()}


def aligned(operands: dict[str, Operand]) -> dict[str, Operand]:
    """The operands with their labels in one order, and their entries as plain numbers unless they are lazy."""
    core = {dim for operand in operands.values() for dim in operand.core_dims}
    # Selecting one entry of a dimension leaves its label behind as a scalar coordinate, which says nothing here.
    arrays = {name: o.array.drop_vars(core - set(o.array.dims), errors="ignore") for name, o in operands.items()}
    arrays = _align({name: _plain(name, a) for name, a in arrays.items()})
    return {name: _columns_like_rows(name, o._replace(array=arrays[name])) for name, o in operands.items()}


def as_numbers(block: Any, name: str) -> np.ndarray:
    """A NumPy array with all the digits that `block` has, and NaN for its gaps."""
    with jax.enable_x64(True):
        array, present = split_mask(block, name)
    return np.asarray(array) if present is None else np.where(present, array, np.nan)


def _check_dims(name: str, a: Any, needed: list[Hashable], param_dim: Hashable) -> None:
    if not isinstance(a, xr.DataArray):
        raise TypeError(
            f"{name} must be an xarray.DataArray, not {type(a).__name__}. Pick one variable of a Dataset, "
            "and give unlabelled arrays to jmmse.posterior."
        )
    for dim in needed:
        if dim not in a.dims:
            argument = "param_dim" if dim == param_dim else "obs_dim"
            raise ValueError(f"{argument} is {dim!r}, but the dimensions of {name} are {a.dims}.")
    if param_dim in a.dims and param_dim not in needed:
        raise ValueError(f"Only H may have param_dim, but {name} has {param_dim!r} too. Rename that dimension.")


def _check_shared(prior: Any, noise: Any, H: xr.DataArray, obs_dim: Hashable, param_dim: Hashable) -> None:
    """What is no DataArray has no names to match, and is taken in the order of H's rows and columns."""
    if batch := getattr(prior, "batch_shape", ()) or getattr(noise, "_batch_shape", ()):
        raise ValueError(
            f"The prior or the noise has batch axes {batch}, which have no names to match. "
            "Pass a prior that differs between problems as a Dataset of posterior_mean and posterior_cov, and such a "
            "noise as a DataArray."
        )
    m, n = H.sizes[obs_dim], H.sizes[param_dim]
    coords = {dim: H[dim].values for dim in (obs_dim, param_dim) if dim in H.xindexes}
    one = xr.DataArray(np.broadcast_to(False, (m, n)), coords, (obs_dim, param_dim))
    observations(n if prior is None else prior._size, (), one, NO_DATA, 1.0 if noise is None else noise, None, prior)


def _noise_operand(noise: xr.DataArray, obs_dim: Hashable, data_dims: set[Hashable]) -> Operand:
    """One variance, a variance for each entry of `obs_dim`, or a matrix over that and its copy."""
    copy = second(obs_dim)
    rule = f"A covariance matrix has the dimensions {obs_dim!r} and {copy!r}"
    if copy in noise.dims:
        if obs_dim not in noise.dims or copy in data_dims:
            raise ValueError(f"{rule}, and only noise may have the second. If {copy!r} counts problems, rename it.")
        if noise.sizes[copy] != noise.sizes[obs_dim]:
            raise ValueError(f"{rule}, of one size, but noise has the sizes {dict(noise.sizes)}.")
        return Operand(_label_both_ways(noise, obs_dim, copy), [obs_dim, copy])
    if obs_dim not in noise.dims:
        return Operand(noise, [], Isotropic)
    if noise.dims.count(obs_dim) > 1:
        raise ValueError(f"{rule}, but noise has {obs_dim!r} twice.")
    for dim in set(noise.dims) - data_dims:
        has_own_labels = dim in noise.xindexes and set(noise.get_index(dim)) != set(noise.get_index(obs_dim))
        if noise.sizes[dim] == noise.sizes[obs_dim] > 1 and not has_own_labels:
            raise ValueError(
                f"noise is square in {obs_dim!r} and {dim!r}. {rule}: if it is one, pass noise.rename({{{dim!r}: "
                f"{copy!r}}}). If {dim!r} counts problems, give it labels of its own."
            )
    return Operand(noise, [obs_dim], Diagonal)


def _label_both_ways(matrix: xr.DataArray, rows: Hashable, columns: Hashable) -> xr.DataArray:
    """A matrix that is labelled along only one of its dimensions has the same order along the other."""
    for labelled, other in (rows, columns), (columns, rows):
        if labelled in matrix.xindexes and other not in matrix.xindexes:
            return matrix.assign_coords({other: matrix[labelled].values})
    return matrix


def _columns_like_rows(name: str, operand: Operand) -> Operand:
    """If it is a covariance matrix, with its columns in the order of its rows."""
    if len(operand.core_dims) != 2 or operand.core_dims[1] != second(operand.core_dims[0]):
        return operand
    matrix, (rows, columns) = operand.array, operand.core_dims
    if columns not in matrix.xindexes or matrix.get_index(columns).equals(matrix.get_index(rows)):
        return operand
    wanted, given = matrix.get_index(rows), matrix.get_index(columns)
    _check_same_labels(f"The rows and the columns of {name}", columns, wanted, given)
    return operand._replace(array=matrix.isel({columns: given.get_indexer(wanted)}))


def _plain(name: str, a: xr.DataArray) -> xr.DataArray:
    """`a` around a NumPy array of numbers, unless it is lazy."""
    if a.chunks is None:
        return a.copy(deep=False, data=as_numbers(a.data, name))
    check_no_units(a.data, name)
    return a


def _align(arrays: dict[str, xr.DataArray]) -> dict[str, xr.DataArray]:
    """The arrays with their labels in one order, that of the first to have them. Nothing is dropped or filled."""
    first: dict[Hashable, tuple[str, Any]] = {}
    for name, a in arrays.items():
        for dim in filter(a.xindexes.__contains__, a.dims):
            labels = a.get_index(dim)
            owner, expected = first.setdefault(dim, (name, labels))
            _check_same_labels(f"{owner} and {name}", dim, expected, labels)
    return dict(zip(arrays, xr.align(*arrays.values(), join="left", copy=False), strict=True))


def _check_same_labels(both: str, dim: Hashable, expected: Any, labels: Any) -> None:
    if labels.equals(expected):
        return
    if len(odd := labels.symmetric_difference(expected, sort=False)):
        raise ValueError(
            f"{both} have different labels along {dim!r}: only one of them has "
            f"{odd[:3].tolist()}{f' and {len(odd) - 3} more' if len(odd) > 3 else ''}. "
            'To keep the labels that they share, call xarray.align(..., join="inner") first.'
        )
    if not (labels.is_unique and expected.is_unique):
        raise ValueError(f"Labels repeat along {dim!r}, so {both} must list them in the same order.")
