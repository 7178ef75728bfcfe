"""Rebuild a landscape from 5% of its heights: one kriging problem for each missing point, all in one batch.

The heights are a Gaussian process. For each point, θ is its own height and y those of its nearest
samples, which given θ are a multiple of it plus correlated noise. Everything is learned from the samples.

    python terrain.py [SIZE]    # only the north-west corner of the map, so many pixels square
"""

import sys
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data
from matplotlib.colors import LightSource, ListedColormap
from scipy.spatial import KDTree

import jmmse

NEIGHBOURS = 16
PIXEL = np.array([0.0926, 0.0744])  # km, southward and eastward

corner = slice(int(sys.argv[1]) if len(sys.argv) > 1 else None)
truth = get_sample_data("jacksboro_fault_dem.npz")["elevation"][corner, corner].astype(float)
kept = np.random.default_rng(0).permutation(truth.size).reshape(truth.shape) < truth.size // 20
sites, targets, heights = np.argwhere(kept) * PIXEL, np.argwhere(~kept) * PIXEL, truth[kept]
level, tree = heights.mean(), KDTree(sites)


def correlation(offset, length, xp=jnp):
    """Matérn, with smoothness 3/2."""
    r = xp.hypot(offset[..., 0], offset[..., 1]) / length
    return (1 + r) * xp.exp(-r)


@jax.jit
def model(offsets, near_heights, length, variance):
    """The prior, H, y and noise of each point, from where its neighbours lie and how high they are."""
    H = correlation(offsets, length)[..., None]
    noise = correlation(offsets[:, :, None] - offsets[:, None], length) - H * H.mT
    return jmmse.Gaussian([0.0], jmmse.Isotropic(variance)), H, near_heights - level, variance[:, None, None] * noise


# Predict each sample from the others. The errors choose the correlation length, and the variance:
# that of a point follows the errors at a window of samples around it, so rough ground gets wide intervals.
others = tree.query(sites, 257)[1][:, 1:]


def leave_one_out(length):
    """For each window: the negative log likelihood of the errors, and the settings that it belongs to."""
    near = others[:, :NEIGHBOURS]
    prior, H, y, noise = model(sites[near] - sites[:, None], heights[near], length, np.ones(len(sites)))
    post, _ = jmmse.posterior(prior, H, y, noise=noise)
    spread = np.asarray(post.mmse)
    roughness = (level + np.asarray(post.mean[:, 0]) - heights) ** 2 / spread
    for window in 32, 64, 128, 256:
        local = roughness[others[:, :window]].mean(1)
        scale = np.mean(roughness / local)  # above 1, since a local average is itself uncertain
        yield np.log(scale * local * spread).mean(), length, window, scale * roughness


_, length, window, roughness = min(trial for length in np.geomspace(0.2, 1, 8) for trial in leave_one_out(length))

# The main job.
near = tree.query(targets, window, workers=-1)[1]
variance, near = roughness[near].mean(1), near[:, :NEIGHBOURS]
offsets = sites[near] - targets[:, None]
prior, H, y, noise = model(offsets, heights[near], length, variance)
jax.block_until_ready(jmmse.posterior(prior, H, y, noise=noise))  # the first call compiles
start = time.perf_counter()
post, _ = jax.block_until_ready(jmmse.posterior(prior, H, y, noise=noise))
seconds = time.perf_counter() - start
report = jmmse.verify(post.mean, prior, H, y, noise=noise)

estimate, std = truth.copy(), np.zeros(truth.shape)
estimate[~kept], std[~kept] = level + post.mean[:, 0], post.std[:, 0]
errors = (estimate - truth)[~kept]
rmse, nearest_rmse = (np.sqrt(np.mean(e**2)) for e in (errors, heights[near[:, 0]] - truth[~kept]))
coverage = np.mean(abs(errors) < 1.96 * std[~kept])

# The textbook kriging equations in float64, at every hundredth point.
d = offsets[::100]
k = correlation(d, length, np)
weights = np.linalg.solve(correlation(d[:, :, None] - d[:, None], length, np), k[..., None])[..., 0]
mean_gap = abs(level + (weights * (heights[near[::100]] - level)).sum(1) - estimate[~kept][::100]).max()
std_gap = abs(np.sqrt(variance[::100] * (1 - (weights * k).sum(1))) - std[~kept][::100]).max()

print(f"{len(targets):,} heights from {len(sites):,} samples; correlation length {length:.2f} km")
print(f"{len(targets) / seconds:,.0f} problems per second on the {jmmse.default_implementation()} implementation")
print(f"RMSE {rmse:.1f} m (nearest neighbour {nearest_rmse:.1f} m); 95% intervals hold {coverage:.1%} of the truth")
print(f"verify: the gradient of the posterior cost vanishes in {report.ok.sum():,} of {len(targets):,} problems")
print(f"largest gap to kriging in NumPy: {mean_gap:.3f} m in the mean, {std_gap:.3f} m in the standard deviation")
assert report.ok.all() and mean_gap < 0.1 and std_gap < 0.1
assert rmse < 0.75 * nearest_rmse and abs(coverage - 0.95) < 1.6 / len(sites) ** 0.5  # 2% on the whole map

figure, axes = plt.subplots(2, 2, figsize=(10, 9.2), sharex=True, sharey=True, layout="constrained")
south, east = truth.shape * PIXEL
land = ListedColormap(plt.cm.gist_earth(np.linspace(0.3, 1, 256)))
frame, colours = {"extent": (0, east, south, 0)}, {"cmap": land, "vmin": 200, "vmax": 1100}
dots = axes[0, 0].scatter(*sites.T[::-1], c=heights, s=4, linewidths=0, **colours)
for ax, surface in (axes[0, 1], estimate), (axes[1, 0], truth):
    ax.imshow(LightSource().shade(surface, blend_mode="soft", dy=1e3 * PIXEL[0], dx=1e3 * PIXEL[1], **colours), **frame)
spread = axes[1, 1].imshow(std, cmap="magma", vmax=60, **frame)
figure.colorbar(dots, ax=axes[0], label="height (m)", shrink=0.8)
figure.colorbar(spread, ax=axes[1], label="standard deviation (m)", shrink=0.8, extend="max")
titles = f"{len(sites):,} samples", f"Posterior mean (RMSE {rmse:.0f} m)", "Truth", "Posterior standard deviation"
for ax, title in zip(axes.flat, titles, strict=True):
    ax.set(title=title, aspect="equal", xlabel="km east", ylabel="km south")
    ax.label_outer()
figure.savefig("terrain.png", dpi=110)
print("saved terrain.png")
