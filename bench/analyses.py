"""`regress` beside xarray's and nilearn's least squares, and `leave_one_out` beside the solve.

    pip install xarray nilearn

Each peer gets NumPy arrays laid out as it likes them, and so does jmmse unless the row says otherwise.
The script fails if the answers disagree.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from harness import disagreement, print_header, print_row, race, random_batch
from nilearn.glm import OLSModel

import jmmse
import jmmse.xarray

RNG = np.random.default_rng(0)


class Contest(NamedTuple):
    name: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    difference: float
    tolerance: float


def cube_with_gaps(dtype: str) -> Contest:
    """A trend with its standard error for each pixel, with a fifth of the values missing."""
    years = np.arange(68.0) - 33.5
    values = 0.02 * years[:, None, None] + RNG.normal(size=(68, 180, 360))
    values[RNG.random(values.shape) < 0.2] = np.nan
    y = xr.DataArray(values.astype(dtype), {"year": years}, ("year", "lat", "lon"))
    H = xr.DataArray(np.vander(years, 2).astype(dtype), {"year": years, "degree": [1, 0]})

    def ours() -> xr.Dataset:
        return jmmse.xarray.regress(H, y, obs_dim="year", param_dim="degree")

    def theirs() -> xr.Dataset:
        return y.polyfit("year", 1, skipna=True, full=True)

    found, fit = ours(), theirs()
    want = fit.polyfit_coefficients.transpose(..., "degree").values, fit.polyfit_residuals.values
    difference = disagreement((found.posterior_mean.values, (found.noise_scale * found.dof).values), want)
    return Contest(f"`xarray.polyfit`: 64,800 × 68 × 2 with gaps, {dtype}", ours, theirs, difference, 1e-4)


def cube_without_gaps(dtype: str, on_device: bool = False) -> Contest:
    """The coefficients and the noise of each voxel of a scan."""
    H = np.c_[np.ones(200), RNG.normal(size=(200, 9))].astype(dtype)
    y = (100 + RNG.normal(size=(100_000, 200))).astype(dtype)
    by_time, name = np.ascontiguousarray(y.T), f"nilearn's OLS: 100,000 × 200 × 10, {dtype}"
    if on_device:  # JAX copies a NumPy array that is not aligned to 64 bytes
        y, name = jnp.asarray(y), f"{name}, from a JAX array"

    def ours() -> tuple[Any, Any]:
        with jax.enable_x64(dtype == "float64"):
            post, _ = jmmse.regress(H, y)
            return post.mean, post.noise_scale

    def theirs() -> tuple[Any, Any]:
        fit = OLSModel(H).fit(by_time)
        return fit.theta.T, fit.dispersion

    difference = disagreement(jax.device_get(ours()), theirs())
    return Contest(name, ours, theirs, difference, 1e-4)


def left_out(name: str, prior: jmmse.Gaussian, H: Any, y: Any, noise: Any) -> Contest:
    """The check is the first row, predicted by a solve that has it masked."""

    @jax.jit
    def solve(prior: jmmse.Gaussian, H: Any, y: Any, mask: Any = None) -> Any:
        return jmmse.posterior(prior, H, y, noise=noise, mask=mask)

    @jax.jit
    def validate(prior: jmmse.Gaussian, H: Any, y: Any) -> Any:
        return jmmse.leave_one_out(prior, H, y, noise=noise)

    found = validate(prior, H, y)[0].marginal([0])
    want = solve(prior, H, y, np.arange(y.shape[-1]) > 0)[0].affine(H[..., :1, :], noise=noise)
    difference = disagreement((found.mean, found.var), (want.mean, want.var))
    return Contest(name, lambda: validate(prior, H, y), lambda: solve(prior, H, y), difference, 1e-3)


def validations() -> Iterator[Contest]:
    for size, n, m in (2**17, 4, 8), (2**14, 8, 32):
        b = random_batch(size, n, m)
        yield left_out(f"{size:,} models, n = {n}, m = {m}", jmmse.Gaussian(b.mean, b.P), b.H, b.y, 1.0)
    H, y = (jnp.asarray(RNG.normal(size=shape), "float32") for shape in [(200, 50), (20_000, 200)])
    yield left_out("Ridge: 20,000 targets, n = 50, m = 200", jmmse.Gaussian(jnp.zeros(50), 0.1), H, y, 1.0)
    sites = RNG.uniform(0, 3, (4096, 16, 2))
    K = np.exp(-np.linalg.norm(sites[:, None] - sites[:, :, None], axis=-1))
    z = jnp.asarray(RNG.normal(size=(4096, 16)), "float32")
    yield left_out("Kriging: 4,096 sets of 16 sites", jmmse.Gaussian(jnp.zeros(16), K), jnp.eye(16), z, 0.1)


def report(contest: Contest, ratio: Callable[[float, float], float]) -> None:
    assert contest.difference < contest.tolerance, f"{contest.name}: the answers differ by {contest.difference:.1e}"
    ours, theirs = race([contest.ours, contest.theirs])
    print_row(
        contest.name,
        f"{ours * 1e3:.1f}",
        f"{theirs * 1e3:.1f}",
        f"{ratio(ours, theirs):.1f}",
        f"{contest.difference:.0e}",
    )


if __name__ == "__main__":
    print_header(
        "Regression (problems × rows × columns)", "Peer", "jmmse, ms", "Peer, ms", "Times as fast", "Difference"
    )
    for cube in cube_with_gaps, cube_without_gaps:
        for dtype in "float32", "float64":
            report(cube(dtype), lambda ours, theirs: theirs / ours)
    report(cube_without_gaps("float32", on_device=True), lambda ours, theirs: theirs / ours)
    print_header(
        "Cross-validation", "Problems", "`leave_one_out`, ms", "`posterior`, ms", "Times the cost", "Difference"
    )
    for contest in validations():
        report(contest, lambda ours, theirs: ours / theirs)
