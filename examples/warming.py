"""Fit an S-shaped curve to each pixel of a climate model's air temperature over North America, from 1860 to 2099.

In this scenario emissions fall, so the warming levels off. The curve has four unknowns: where it starts, how far it
rises, the year by which half of that has come, and how many years it takes.
"""

from pathlib import Path

import iris_sample_data
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy.optimize import least_squares

import jmmse.xarray

path = Path(iris_sample_data.path) / "E1_north_america.nc"
kelvin = xr.load_dataset(path, decode_timedelta=False).air_temperature.reset_coords(drop=True)
kelvin = kelvin.assign_coords(time=kelvin.time.dt.year.astype(np.float32))
y = kelvin - kelvin.sel(time=slice(None, 1900)).mean("time")
noise = y.diff("time").var("time") / 2  # the weather's part, which is taken as independent from year to year


def curve(theta, year, xp=jnp):
    start, rise, halfway, width = theta
    return start + rise * (1 + xp.tanh((year - halfway) / width)) / 2


MEAN, SD = np.array([0.0, 3.0, 2020.0, 50.0]), np.array([1.0, 5.0, 50.0, 25.0])
prior = jmmse.Gaussian(xr.DataArray(MEAN, {"term": ["start", "rise", "halfway", "width"]}), jmmse.Diagonal(SD**2))
result = jmmse.xarray.laplace(prior, curve, y, noise=noise, args=(y.time,), obs_dim="time", param_dim="term")
mean, std = result.posterior_mean, result.posterior_std

worst = 0.0
for flat_index in range(0, noise.size, 50):
    pixel = dict(zip(noise.dims, np.unravel_index(flat_index, noise.shape), strict=True))

    def residuals(theta, seen=y[pixel].values, sd=float(noise[pixel]) ** 0.5):
        return np.r_[(curve(theta, y.time.values, np) - seen) / sd, (theta - MEAN) / SD]

    best = least_squares(residuals, MEAN, x_scale=SD, ftol=1e-12)
    worst = max(worst, float((abs(mean[pixel] - best.x) / std[pixel]).max()))
    assert np.allclose(std[pixel], np.diag(np.linalg.inv(best.jac.T @ best.jac)) ** 0.5, rtol=0.01)
(rise, year), (rise_sd, year_sd) = (a.sel(term=["rise", "halfway"]).median(noise.dims).values for a in (mean, std))
print(
    f"{noise.size:,} pixels. The median rise is {rise:.1f} ± {rise_sd:.1f} K, half of it by {year:.0f} ± {year_sd:.0f}"
)
print(f"every 50th is within {worst:.4f} standard deviations of SciPy's answer")
assert worst < 0.05

figure, axes = plt.subplots(2, 3, figsize=(13, 6.5), layout="constrained")
for row, term, title in zip(axes, ["rise", "halfway"], ["Rise in K", "Year by which half has come"], strict=True):
    for ax, a, name, colours in zip(
        row, [mean, std], [title, "Its standard deviation"], ["magma", "viridis"], strict=False
    ):
        a.sel(term=term).plot(ax=ax, x="longitude", cmap=colours, robust=True, cbar_kwargs={"label": ""})
        ax.set(title=name, xlabel="degrees east", ylabel="degrees north")
for ax, north, east in zip(axes[:, 2], [58, 20], [275, 300], strict=True):
    pixel = {"latitude": north, "longitude": east, "method": "nearest"}
    ax.plot(y.time, y.sel(**pixel), "k.", markersize=3)
    ax.plot(y.time, curve(mean.sel(**pixel).values, y.time.values, np))
    ax.set(title=f"At {north}° north, {east}° east", ylabel="K above 1860 to 1900")
figure.savefig("warming.png", dpi=90)
print("saved warming.png")
