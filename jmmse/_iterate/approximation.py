"""Laplace's approximation, compiled: search for each mode, and solve the model that is linearised there."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import jit, with_rank
from .._gaussian import Gaussian
from .._info import Info
from .._mixture import Mixture, reweight_gaussians, updated_components
from .._penalty import as_results_of
from .._solver import Noise, Solution, Status
from .batches import as_columns, with_axes
from .coordinates import coordinates
from .linearised import Inputs, Model, as_mode
from .loop import iterate
from .mode import Data, Descend, Examine, Search


@partial(jit, static_argnames="model")
def approximate(
    model: Model, inputs: Inputs, log_weights: Array | None, start: Array | None, max_steps: Any
) -> tuple[Gaussian | Mixture, Info]:
    """With `log_weights`, the last batch axis counts the components of a mixture, and each has its own mode."""
    H = jnp.zeros((*model.f.result.shape, inputs.prior._size), model.f.result.dtype)
    inputs = inputs._replace(data=inputs.data._replace(H=H))
    found = _search(model, *lax.stop_gradient((inputs, start)), max_steps)
    theta = as_mode(model, found.theta, found.status == Status.OK, inputs)
    posed = model.posed_at(theta, inputs)
    s = _merged(posed.solve(model.implementation)._replace(mean=theta[..., None]), found)
    if log_weights is None:
        rank = theta.ndim - 1
        given = inputs._replace(data=inputs.data._replace(H=None), constants=with_axes(inputs.constants, rank))
        s = as_results_of(as_columns(given, rank), s)
        return Gaussian._from_solution(s), Info._from_solution(s)
    weights = reweight_gaussians(posed, inputs.prior._cov, s, log_weights.astype(H.dtype), model.implementation)
    kept, whole = (jnp.where(a == Status.NOT_CONVERGED, 0, a) for a in (s.status, weights.status[..., None, None]))
    components = updated_components(s._replace(status=kept), posed.problem, whole != 0)
    return Mixture._from_fields(weights.log_weights, components), weights.info(is_complex=False)


def _search(model: Model, inputs: Inputs, start: Array | None, max_steps: Any) -> Search:
    p, rank = inputs.data.problem(inputs.prior), inputs.data.y.ndim - 1
    (m, n), noise = p.H.shape, Noise.of(p)
    z = coordinates(inputs.prior, start, p.H.dtype, model.implementation)
    is_exact, noise = noise.sd == 0, noise._replace(sd=jnp.where(noise.sd == 0, 1, noise.sd))
    z, noise, y, is_exact = jax.tree.map(lambda a: with_rank(a, rank + 2), (z, noise, p.y, is_exact))
    constants, max_steps = with_axes((inputs.constants, max_steps), rank)
    data = Data(y[..., 0], noise, is_exact[..., 0], z.F, z.is_flat[..., 0], constants, inputs.args, max_steps)
    stages = Descend(model.f, model.implementation), Examine(model.f, model.implementation)
    jacobians = 4 * m * (n + 1) * p.H.dtype.itemsize
    return iterate(stages, Search.at(z.theta[..., 0], z.z[..., 0]), data, rank, jacobians)


def _merged(s: Solution, found: Search) -> Solution:
    """The solution of the linearised model, with the verdict of the search."""
    chi2, searched = found.chi2[..., None, None], found.status[..., None, None]
    is_short = searched == Status.NOT_CONVERGED
    is_invalid = (s.status != 0) & (s.status <= Status.INVALID_Y) & ~is_short
    status = jnp.where(is_invalid | (searched == 0), s.status, searched)
    # At the mode the linearised model has the χ² of f. Short of it, that model promises a smaller one.
    s = s._replace(
        chi2=jnp.where(is_short, chi2, s.chi2), log_evidence=s.log_evidence - jnp.where(is_short, chi2 - s.chi2, 0) / 2
    )
    names = "mean", "factor", "log_evidence", "chi2", "dof"
    kept = {name: jnp.where((status == 0) | is_short, getattr(s, name), jnp.nan) for name in names}
    return s._replace(**kept, status=status)
