"""Fill the gaps in the World Bank's fertility rates, with a prior that `fit` learns from all countries at once.

Each country's log fertility is a cubic spline with a knot every five years. The prior says what such
curves look like, so a country with a few years of data borrows its shape from the others.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from scipy.interpolate import BSpline
from statsmodels.datasets import fertility

import jmmse

table = fertility.load_pandas().data.set_index("Country Name").loc[:, "1960":"2011"].dropna(how="all")
years, y = table.columns.astype(int).to_numpy(), np.log(table.to_numpy())
H = BSpline.design_matrix(years, np.pad(np.linspace(1960, 2011, 11), 3, "edge"), 3).toarray()
known = np.isfinite(y)

# As a test, hide 15 years in a row from every third country that has no gaps of its own.
first = np.random.default_rng(0).integers(1961, 1997, (len(y), 1))
tested = known.all(1) & (np.arange(len(y)) % 3 == 0)
hidden = tested[:, None] & (first <= years) & (years < first + 15)
seen = known & ~hidden

fitted = jmmse.fit(H, y, mask=seen)
post, _ = jmmse.posterior(fitted.prior, H, y, noise=fitted.noise, mask=seen)
curves = post.affine(H, noise=fitted.noise)  # the distribution of each year's figure
mean, (low, high) = np.asarray(curves.mean), map(np.asarray, curves.interval(0.95))

lines = np.array([np.interp(years, years[s], row[s]) for row, s in zip(y, seen, strict=True)])
rmse, lines_rmse = (np.sqrt(np.mean((np.exp(a) - np.exp(y))[hidden] ** 2)) for a in (mean, lines))
coverage = np.mean(((low < y) & (y < high))[hidden])
mu, P, noise = (np.asarray(a, float) for a in (fitted.prior.mean, fitted.prior.cov, fitted.noise))
log_evidence = sum(
    stats.multivariate_normal.logpdf(row[s], H[s] @ mu, H[s] @ P @ H[s].T + noise * np.eye(s.sum()))
    for row, s in zip(y, seen, strict=True)
)

print(f"{len(y)} countries and territories, {np.sum(~known.all(1))} with gaps; noise {noise**0.5:.1%} of the rate")
print(f"log evidence {fitted.log_evidence:.1f}; SciPy gives {log_evidence:.1f}")
print(f"on {hidden.sum()} hidden values: RMSE {rmse:.3f} births per woman (straight lines {lines_rmse:.3f})")
print(f"95% bands hold {coverage:.1%} of them")
assert fitted.converged and abs(fitted.log_evidence - log_evidence) < 0.5
assert rmse < 0.8 * lines_rmse and 0.88 < coverage < 0.99

names = ["Greenland", "Seychelles", "Serbia", "West Bank and Gaza", "Bermuda", "St. Kitts and Nevis"]
rows = [*map(table.index.get_loc, names), *np.flatnonzero(tested)[:3]]
figure, axes = plt.subplots(3, 3, figsize=(12, 8), sharex=True, layout="constrained")
for ax, i in zip(axes.flat, rows, strict=True):
    ax.fill_between(years, np.exp(low[i]), np.exp(high[i]), alpha=0.25, linewidth=0, label="95% band")
    ax.plot(years, np.exp(mean[i]), label="posterior median")
    ax.plot(years[seen[i]], np.exp(y[i, seen[i]]), "k.", markersize=4, label="data")
    ax.plot(years[hidden[i]], np.exp(y[i, hidden[i]]), "C3.", markersize=4, label="data hidden as a test")
    ax.set(title=table.index[i], ylim=(0, 1.1 * np.exp(high[i].max())))
figure.supylabel("births per woman")
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig("fertility.png", dpi=100)
print("saved fertility.png")
