"""A constant in white noise: the smallest Bayesian problem, where every answer has a closed form."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import jmmse

MU, V, S = 0.0, 1.0, 4.0  # the prior's mean and variance, and the noise variance
prior, rng = jmmse.Gaussian([MU], V), np.random.default_rng(0)

# One data set. The estimate moves a share alpha of the way from the prior mean to the sample mean.
H, y = np.ones((8, 1)), rng.normal(2.0, S**0.5, 8)
post, _ = jmmse.posterior(prior, H, y, noise=S)
mean, mmse, alpha = float(post.mean[0]), float(post.mmse), len(y) * V / (len(y) * V + S)

# The expected squared error of each guess u, and its gradient by automatic differentiation.
u = np.linspace(-3, 4.5, 301)
cost, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda u: jmmse.posterior_cost(u[None], prior, H, y, noise=S))))(u)
crossing = np.interp(0, slope, u)

# Before any data: one estimator for each number of samples N. A flat prior gives the classical one.
N = np.arange(1, 101)
bayes, classical = (
    jmmse.estimator(p, np.ones((100, 1)), noise=S, mask=N[:, None] >= N) for p in (prior, jmmse.Gaussian([MU], np.inf))
)
theta = rng.normal(MU, V**0.5, (4000, 1, 1))
simulated = np.mean((bayes(theta + rng.normal(0, S**0.5, (4000, 1, 100))) - theta) ** 2, axis=(0, 2))
far, alphas = MU + 2 * V**0.5, N * V / (N * V + S)

for name, found, expected, tolerance in [
    ("posterior mean", mean, alpha * y.mean() + (1 - alpha) * MU, 1e-4),
    ("posterior variance", mmse, alpha * S / len(y), 1e-4),
    ("zero of the cost's gradient", crossing, alpha * y.mean() + (1 - alpha) * MU, 1e-3),
    ("Bayesian MSE", bayes.bmse, alphas * S / N, 1e-4),
    ("Bayesian MSE by simulation", simulated, alphas * S / N, 0.1),
    (f"classical MSE at θ = {far:g}", bayes.mse([far]), alphas**2 * S / N + ((1 - alphas) * (far - MU)) ** 2, 1e-4),
    ("Cramér-Rao bound", classical.bmse, S / N, 1e-4),
]:
    at_eight = [np.broadcast_to(a, N.shape)[len(y) - 1] for a in (found, expected)]
    print(f"{name:30}{at_eight[0]:.4f}   closed form {at_eight[1]:.4f}")
    np.testing.assert_allclose(found, expected, rtol=tolerance, err_msg=name)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
left.plot(u, np.exp(prior.log_prob(u[:, None])), "C7", label="prior")
left.plot(u, stats.norm.pdf(u, y.mean(), (S / len(y)) ** 0.5), "C1", label="likelihood, scaled")
left.fill_between(u, np.exp(post.log_prob(u[:, None])), color="C0", alpha=0.4, label="posterior")
left.set(title=f"Bayes' rule on {len(y)} samples", xlabel="θ", ylabel="density", ylim=0)
middle.loglog(N, classical.bmse, "C1", label="Cramér-Rao bound")
middle.loglog(N, bayes.mse([far]), "C3--", label=f"classical MSE at θ = {far:g}")
middle.loglog(N, bayes.bmse, "C0", label="Bayesian MSE")
middle.loglog(N, bayes.mse([MU]), "C2--", label=f"classical MSE at θ = {MU:g}")
shown = np.geomspace(1, 100, 8).round().astype(int)
middle.loglog(shown, simulated[shown - 1], "C0o", label="simulation")
middle.set(title="Mean square error", xlabel="number of samples N")
right.plot(u, cost, "C0", label="E[(u − θ)² | y]")
right.plot(u, slope, "C1", label="its gradient")
right.plot([mean, mean], [0, mmse], "ko", markersize=4, label="posterior mean")
right.axhline(0, color="k", linewidth=0.5)
right.set(title="The cost is least at the mean", xlabel="guess u", xlim=(mean - 2, mean + 2), ylim=(-3, 4.5))
for ax in left, middle, right:
    ax.legend(frameon=False)
figure.savefig("constant.png", dpi=110)
print("saved constant.png")
