"""Learn what to measure: train a measurement matrix through the solve, with optax.

A sensor takes 12 noisy linear measurements of an 8 x 8 digit, at a fixed total power, and the posterior
mean rebuilds the image. Theory knows the least error that any such sensor can have, so the result can be checked.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy.optimize import brentq
from sklearn.datasets import load_digits

import jmmse

MEASUREMENTS, NOISE, STEPS, BATCH = 12, 0.01, 120, 256
images = np.random.default_rng(0).permutation(load_digits().data / 16)
train, test = images[:1400], images[1400:]
cov = np.cov(train.T, bias=True)  # singular, since some pixels are always blank
prior = jmmse.Gaussian(train.mean(0), cov)


def sensor(weights):
    return weights * (MEASUREMENTS / jnp.sum(weights**2)) ** 0.5


@jax.jit
def rebuild(weights, images, key):
    H = sensor(weights)
    y = images @ H.T + NOISE**0.5 * jax.random.normal(key, (len(images), MEASUREMENTS))
    return jmmse.posterior(prior, H, y, noise=NOISE)[0]


def loss(weights, images, key):
    return jnp.sum((rebuild(weights, images, key).mean - images) ** 2, -1).mean()


def step(state, key):
    weights, moments = state
    batch_key, noise_key = jax.random.split(key)
    value, gradient = jax.value_and_grad(loss)(weights, jax.random.choice(batch_key, train, (BATCH,)), noise_key)
    updates, moments = optimizer.update(gradient, moments, weights)
    return (optax.apply_updates(weights, updates), moments), value


start_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
random = jax.random.normal(start_key, (MEASUREMENTS, 64))
optimizer = optax.adamw(optax.cosine_decay_schedule(0.2, STEPS), weight_decay=0.05)
(learned, _), history = jax.lax.scan(step, (random, optimizer.init(random)), jax.random.split(train_key, STEPS))

# The best sensor measures the leading principal components, and shares out its power by water filling.
rest, leading = np.split(np.linalg.eigvalsh(cov), [-MEASUREMENTS])
water = brentq(lambda level: NOISE * np.maximum(level - 1 / leading, 0).sum() - MEASUREMENTS, 0, 1e9)
bound = rest.sum() + np.minimum(leading, 1 / water).sum()

before, after = (rebuild(weights, test, test_key) for weights in (random, learned))
before_error, after_error = (np.sum((post.mean - test) ** 2, -1).mean() for post in (before, after))
print("Squared error per image   expected   on held-out digits")
print(f"random sensor {before.mmse[0]:20.3f}{before_error:21.3f}")
print(f"learned sensor{after.mmse[0]:20.3f}{after_error:21.3f}")
print(f"best possible {bound:20.3f}")
assert 0.999 * bound < after.mmse[0] < 1.02 * bound
assert abs(after_error / after.mmse[0] - 1) < 0.1

figure = plt.figure(figsize=(13, 3.3), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[1, 2.2])
ax = left.subplots()
ax.plot(history, linewidth=1, label="training batches")
ax.axhline(bound, color="k", linestyle="--", label="best possible")
ax.set(title="Training through the posterior", xlabel="step", ylabel="squared error per image", ylim=0)
ax.legend(frameon=False)
ink, signed = {"cmap": "gray_r", "vmin": 0, "vmax": 1}, {"cmap": "RdBu_r", "vmin": -0.4, "vmax": 0.4}
rows = {
    "held-out digits": (test, ink),
    "rebuilt from\na random H": (before.mean, ink),
    "rebuilt from\nthe learned H": (after.mean, ink),
    "rows of\nthe learned H": (sensor(learned), signed),
}
for axes, (name, (tiles, colours)) in zip(right.subplots(4, MEASUREMENTS), rows.items(), strict=True):
    for ax, tile in zip(axes, np.asarray(tiles), strict=False):
        ax.imshow(tile.reshape(8, 8), **colours)
        ax.set(xticks=[], yticks=[])
    axes[0].set_ylabel(name, rotation=0, ha="right", va="center")
figure.savefig("digits.png", dpi=110)
print("saved digits.png")
