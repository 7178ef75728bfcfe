"""Fit a trend and a seasonal cycle to each pixel of the equatorial ocean's surface temperature.

A warm month tends to follow a warm month, and a test that ignores this finds too many trends. So each pixel's errors
are taken as AR(1), with a level and a correlation of its own.
"""

from pathlib import Path

import iris_sample_data
import matplotlib.pyplot as plt
import numpy as np
import statsmodels.api as sm
import xarray as xr
from matplotlib import dates

import jmmse.xarray

sst = xr.load_dataset(Path(iris_sample_data.path) / "ostia_monthly.nc").surface_temperature.reset_coords(drop=True)
years = (sst.time - sst.time.mean()) / np.timedelta64(1, "D") / 365.25
columns = {"level": xr.ones_like(years), "trend": years}
for cycles in 1, 2:
    columns |= {f"{wave.__name__} {cycles}": wave(2 * np.pi * cycles * years) for wave in (np.cos, np.sin)}
H = xr.Dataset(columns).to_dataarray("term")

# As a test, hide a tenth of the values, as clouds would. Land has none, so its pixels get a status and NaN.
hidden = sst.notnull() & (np.random.default_rng(0).random(sst.shape) < 0.1)
seen = sst.where(~hidden)
options = {"obs_dim": "time", "param_dim": "term", "cov": True, "check": False}
white = jmmse.xarray.regress(H, seen, **options)

residuals = seen - xr.dot(H, white.posterior_mean, dim="term")
correlation = xr.corr(residuals, residuals.shift(time=1), "time")
month = xr.DataArray(np.arange(sst.sizes["time"]), {"time": sst.time})
R = correlation.fillna(0) ** abs(month - month.rename(time="time_2"))
result = jmmse.xarray.regress(H, seen, noise=R, **options)
band = jmmse.xarray.predict(result, H, param_dim="term", noise=1.0)

sea, trend = result.status == 0, result.sel(term="trend")
naive, significant = (float((r.p_value.sel(term="trend") < 0.05).sum() / sea.sum()) for r in (white, result))
coverage = float((hidden & (band.lower < sst) & (sst < band.upper)).sum() / hidden.sum())
places = {"Indian Ocean": 70, "Eastern Pacific": 260, "Atlantic": 335}
pixels = {name: {"latitude": 0, "longitude": east, "method": "nearest"} for name, east in places.items()}
worst = 0.0
for pixel in pixels.values():
    y, found = seen.sel(**pixel).values, result.sel(**pixel)
    rows = np.isfinite(y)
    fit = sm.GLS(y[rows].astype(float), H.values.T[rows], R.sel(**pixel).values[rows][:, rows]).fit()
    worst = max(
        worst, *abs(found.posterior_mean.values - fit.params) / fit.bse, *abs(found.stderr.values / fit.bse - 1)
    )

print(f"{int(sea.sum())} pixels of water; from month to month, the median correlation is {correlation.median():.2f}")
print(f"trends with p < 0.05: {significant:.0%} of the pixels ({naive:.0%} if the errors are taken as independent)")
print(f"95% prediction intervals hold {coverage:.1%} of the {int(hidden.sum())} hidden values")
print(f"statsmodels' GLS differs by {worst:.0e} standard errors")
assert (sea == sst.notnull().any("time")).all() and worst < 1e-6 and 0.9 < coverage < 0.99 and significant < naive

layout = [[name] * 3 for name in ("season", "trend", "p")] + [list(places)]
figure, axes = plt.subplot_mosaic(layout, figsize=(12, 8), height_ratios=[1, 1, 1, 2], layout="constrained")
season = np.hypot(*result.posterior_mean.sel(term=["cos 1", "sin 1"]).transpose("term", ...))
maps = {
    "season": (season, "Amplitude of the annual cycle, K", {"cmap": "viridis"}),
    "trend": (trend.posterior_mean, "Trend from 2006 to 2010, K a year", {"cmap": "RdBu_r"}),
    "p": (trend.p_value, "Its p-value", {"cmap": "magma", "levels": [0, 0.01, 0.05, 0.2, 1]}),
}
for name, (field, title, style) in maps.items():
    field.plot(ax=axes[name], cbar_kwargs={"label": "", "pad": 0.01, "aspect": 6}, **style)
    axes[name].set(title=title, xlabel="degrees east" if name == "p" else "", ylabel="degrees north", facecolor="0.6")
for name, pixel in pixels.items():
    ax, here = axes[name], band.sel(**pixel) - 273.15
    ax.fill_between(sst.time, here.lower, here.upper, alpha=0.25, linewidth=0, label="95% prediction interval")
    ax.plot(sst.time, here.predicted_mean, label="fit")
    ax.plot(sst.time, seen.sel(**pixel) - 273.15, "k.", markersize=4, label="data")
    ax.plot(sst.time, sst.where(hidden).sel(**pixel) - 273.15, "C3.", label="data hidden as a test")
    ax.set(title=f"{name}, {places[name]}° east", ylabel="°C")
    ax.xaxis.set(major_locator=dates.YearLocator(), major_formatter=dates.DateFormatter("%Y"))
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig("ocean.png", dpi=100)
print("saved ocean.png")
