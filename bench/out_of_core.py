"""Fit a level and a trend to many series with gaps, from one Zarr store to another, in bounded memory.

    python bench/out_of_core.py [problems]

The stores go in a temporary directory (set TMPDIR to choose the disk) and take about 50 bytes a
problem. The exit status is nonzero if an answer is wrong or the process ever held 2 GB.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import dask
import dask.array
import numpy as np
import xarray as xr
from dask.diagnostics import ProgressBar

import jmmse
import jmmse.xarray

DAYS, CHUNK, NOISE, MEMORY_LIMIT = 8, 500_000, 0.25, 2e9
H = xr.DataArray(np.vander(np.linspace(-1, 1, DAYS), 2, increasing=True), dims=("day", "term"))


def write_series(store, problems):
    """Draws from the model, with a tenth of the values missing."""
    rng, options = dask.array.random.default_rng(0), {"chunks": (CHUNK, -1), "dtype": np.float32}
    y = rng.standard_normal((problems, 2), **options) @ H.values.T.astype(np.float32)
    y += NOISE**0.5 * rng.standard_normal(y.shape, **options)
    y[rng.random(y.shape, **options) < 0.1] = np.nan
    xr.Dataset({"y": (("series", "day"), y)}).to_zarr(store, consolidated=False)


def worst_error(y, result):
    """Of a sample of the stored answers from the first to the last, against the normal equations in float64."""
    sample = np.linspace(0, y.sizes["series"] - 1, 1000).astype(int)
    y, result = y.isel(series=sample).values, result.isel(series=sample).compute()
    seen = H.values * ~np.isnan(y)[..., None]
    cov = np.linalg.inv(np.eye(2) + seen.mT @ seen / NOISE)
    mean = (cov @ seen.mT @ np.nan_to_num(y)[..., None])[..., 0] / NOISE
    std = np.sqrt(cov.diagonal(axis1=1, axis2=2))
    return np.max([abs(result.posterior_mean.values - mean), abs(result.posterior_std.values - std)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=int, nargs="?", default=50_000_000)
    parser.add_argument("--threads", type=int, default=2, help="chunks in flight; memory grows with it")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, dask.config.set(num_workers=args.threads):
        source, target = Path(folder, "series.zarr"), Path(folder, "posterior.zarr")
        print(f"Writing {args.problems:,} series of {DAYS} values")
        with ProgressBar(dt=1):
            write_series(source, args.problems)

        print("Solving")
        start = time.perf_counter()
        y = xr.open_zarr(source, consolidated=False, chunks={"series": CHUNK, "day": -1}).y
        prior = jmmse.Gaussian([0.0, 0.0], 1.0)
        result = jmmse.xarray.posterior(prior, H, y, noise=NOISE, obs_dim="day", param_dim="term")
        with ProgressBar(dt=0.2):
            result.to_zarr(target, consolidated=False)
        seconds = time.perf_counter() - start

        stored = xr.open_zarr(target, consolidated=False)
        error, failed = worst_error(y, stored), int((stored.status != 0).sum())

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{args.problems / seconds:,.0f} problems per second, with reading, compiling and writing ({seconds:.1f} s)")
    print(f"peak memory {peak / 1e9:.2f} GB, for {(y.nbytes + stored.nbytes) / 1e9:.2f} GB read and written")
    print(f"{failed} failed; the worst error of a sample against NumPy is {error:.1e}")
    if failed or not error < 1e-4 or peak > MEMORY_LIMIT:
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
