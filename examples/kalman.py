"""A bank of Kalman filters on the flow of the Nile, with the noise learned by gradient.

The level walks at random with variance q a year, and is read with noise of variance r. A Kalman
filter is `posterior` and `affine` in a `lax.scan`; arrays of q and r make it a bank of filters.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import statsmodels.api as sm

import jmmse

nile = sm.datasets.nile.load_pandas().data
years, flow = nile["year"].to_numpy(), nile["volume"].to_numpy()


@jax.jit
def kalman(log_variances):
    """The filtered levels and the log likelihood, for each pair (log r, log q) on the last axis."""
    r, q = (jmmse.Isotropic(jnp.exp(log_variances[..., i])) for i in range(2))

    def step(level, y):
        level, info = jmmse.posterior(level, jnp.eye(1), y, noise=r)
        return level.affine(jnp.eye(1), noise=q), (level, info.log_evidence)

    unknown = jmmse.Gaussian([0.0], np.inf).expand(log_variances.shape[:-1])
    _, (levels, log_evidence) = jax.lax.scan(step, unknown, flow[:, None])
    return levels, log_evidence.sum(0)


def climb(state, _):
    point, moments = state
    updates, moments = optimizer.update(jax.grad(lambda p: -kalman(p)[1].sum())(point), moments)
    return (optax.apply_updates(point, updates), moments), point


# Four filters climb the likelihood from four guesses, and 2,500 more map it.
guesses = jnp.log(jnp.array([[4e3, 2e2], [5e4, 1e2], [4e4, 2e4], [3e3, 2e4]]))
optimizer = optax.adam(0.1, b1=0.6, b2=0.99)
(found, _), paths = jax.lax.scan(climb, (guesses, optimizer.init(guesses)), length=150)
grid = np.stack(np.meshgrid(np.geomspace(2e3, 7e4, 50), np.geomspace(50, 4e4, 50)), -1)
surface = kalman(np.log(grid))[1]
levels, log_likelihood = kalman(found)
level, (low, high) = levels.mean[:, 0, 0], (bound[:, 0, 0] for bound in levels.interval(0.95))

reference = sm.tsa.UnobservedComponents(flow, "local level", use_exact_diffuse=True).fit(disp=False, pgtol=1e-9)
expected = reference.llf_obs[1:].sum()  # under a flat prior the first reading has evidence 1
gap = abs(level - reference.filtered_state[0]).max()
print(f"{'':14}{'r':>8}{'q':>8}{'log likelihood':>16}")
for i, (r, q) in enumerate(np.exp(found)):
    print(f"from guess {i + 1:<3}{r:8.0f}{q:8.0f}{log_likelihood[i]:16.3f}")
print(f"{'statsmodels':14}{reference.params[0]:8.0f}{reference.params[1]:8.0f}{expected:16.3f}")
print(f"largest gap between the filtered levels: {gap:.2f}")
assert np.allclose(np.exp(found), reference.params, rtol=0.02) and np.allclose(log_likelihood, expected, 0, 0.01)
assert gap < 1 and surface.max() < expected + 0.01

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.2), width_ratios=[1.5, 1], layout="constrained")
left.fill_between(years, low, high, alpha=0.25, linewidth=0, label="95% interval")
left.plot(years, level, label="filtered level")
left.plot(years, flow, "k.", markersize=4, label="reading")
left.set(title="The Nile at Aswan", xlabel="year", ylabel="yearly flow (10⁸ m³)")
left.legend(frameon=False, ncols=3)
drops = [-64, -32, -16, -8, -4, -2, -1, 0]
bands = right.contourf(*grid.T.mT, surface - expected, drops, colors=plt.cm.Blues(np.linspace(0.1, 0.9, 7)))
right.plot(*np.exp(paths).T.mT, "C1")
right.plot(*np.exp(guesses).T, "C1o", label="guesses")
right.plot(*reference.params, "w*", markersize=13, markeredgecolor="k", label="statsmodels")
right.set(title="Gradient ascent on the likelihood", xscale="log", yscale="log")
right.set(xlabel="variance of a reading, r", ylabel="variance of a step, q")
right.minorticks_off()
right.set_xticks([3e3, 1e4, 3e4], ["3,000", "10,000", "30,000"])
right.set_yticks([1e2, 1e3, 1e4], ["100", "1,000", "10,000"])
right.legend(loc="lower left", frameon=False)
figure.colorbar(bands, label="log likelihood, from its peak")
figure.savefig("kalman.png", dpi=110)
print("saved kalman.png")
