"""Learn, smooth and forecast the fertility rates of some 200 countries, each with variances of its own.

The log of a country's rate is a level that moves by a slope, both of which take random steps, and it is read with
noise. Nothing is assumed of the first year. The last ten years are held back, to test the forecasts.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import statsmodels.api as sm

import jmmse

table = sm.datasets.fertility.load_pandas().data.set_index("Country Name").loc[:, "1960":"2011"]
table = table[table.loc[:, :"2001"].count(axis=1) >= 6]  # two readings fix the start, and the rest the variances
years, y = table.columns.astype(int).to_numpy(), np.log(table.to_numpy())[..., None]
is_past = years[:, None] <= 2001
seen, held_back = np.isfinite(y) & is_past, np.isfinite(y) & ~is_past

H, A, unknown = np.array([[1.0, 0.0]]), np.array([[1.0, 1.0], [0.0, 1.0]]), jmmse.Gaussian(np.zeros(2), np.inf)
LEAST = 1e-7  # a variance: the rates are given to three decimals


def run(method, log_variances):
    """Each row holds a country's three: of a reading, of a step in the level, and of one in the slope."""
    variances = LEAST + jnp.exp(log_variances)[:, None]  # with a time axis of size 1
    noise, steps = jmmse.Isotropic(variances[..., 0]), jmmse.Diagonal(variances[..., 1:])
    return *method(unknown, H, y, noise=noise, transition=A, process_noise=steps, mask=seen), noise


@jax.jit
def learn(guess):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.3, 400), b2=0.9)

    def climb(state, _):
        point, moments = state
        gradient = jax.grad(lambda point: -run(jmmse.kalman_filter, point)[1].log_evidence.sum())(point)
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(point, updates), moments), None

    return jax.lax.scan(climb, (guess, optimizer.init(guess)), length=400)[0][0]


found = learn(jnp.full((len(y), 3), np.log(1e-4), np.float32))
states, info, noise = run(jmmse.kalman_smoother, found)
readings = states.affine(H, noise=noise)  # the masked years at the end are the forecast
mean, (low, high) = np.asarray(readings.mean), map(np.asarray, readings.interval(0.95))

error = np.sqrt(np.mean((np.exp(mean) - np.exp(y))[held_back] ** 2))
last_known = table.loc[:, :"2001"].ffill(axis=1).to_numpy()[:, -1, None, None]
no_change = np.sqrt(np.mean((last_known - np.exp(y))[held_back] ** 2))
covered = ((low < y) & (y < high))[held_back].mean()
print(f"{len(y)} countries, {(~seen & is_past).any((1, 2)).sum()} of them with gaps")
print(f"forecasts are off by {error:.2f} births per woman (no change: {no_change:.2f}); 95% bands hold {covered:.0%}")
assert error < no_change

SHOWN = ["Ireland", "Korea, Rep.", "Luxembourg", "Greenland", "Singapore", "Seychelles"]
print(f"{'log likelihood':16}{'jmmse':>9}{'statsmodels':>13}{'at its own fit':>16}")
figure, axes = plt.subplots(2, 3, figsize=(12, 6), sharex=True, layout="constrained")
for name, ax in zip(SHOWN, axes.flat, strict=True):
    i = table.index.get_loc(name)
    model = sm.tsa.UnobservedComponents(np.where(seen[i], y[i], np.nan), "local linear trend", use_exact_diffuse=True)
    same = model.smooth(LEAST + np.exp(np.float64(found[i])))
    own_fit = model.smooth(np.maximum(model.fit(disp=False, method="nm", maxiter=2000).params, LEAST))
    # statsmodels counts -log(2π) / 2 for each of the two flat coordinates.
    ours, theirs, best = info.log_evidence[i], same.llf + np.log(2 * np.pi), own_fit.llf + np.log(2 * np.pi)
    print(f"{name:16}{ours:9.2f}{theirs:13.2f}{best:16.2f}")
    assert abs(ours - theirs) < 0.02 and ours > best - 0.1
    assert np.allclose(states.mean[i], same.smoothed_state.T, atol=1e-4)
    assert np.allclose(states.var[i], np.diagonal(same.smoothed_state_cov), rtol=0.01)

    ax.fill_between(years, np.exp(low[i, :, 0]), np.exp(high[i, :, 0]), alpha=0.25, linewidth=0, label="95% band")
    ax.plot(years, np.exp(mean[i, :, 0]), label="smoothed, then forecast")
    ax.plot(years, np.where(seen[i], np.exp(y[i]), np.nan), "k.", markersize=4, label="seen")
    ax.plot(years, np.where(held_back[i], np.exp(y[i]), np.nan), "C1.", markersize=5, label="held back")
    ax.set(title=name, ylim=(0.5, 1.25 * np.nanmax(np.exp(y[i])) + 0.5))
figure.supylabel("births per woman")
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig("kalman.png", dpi=100)
print("saved kalman.png")
