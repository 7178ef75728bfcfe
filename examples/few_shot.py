"""Meta-learning through a Bayesian last layer: fill in a photograph from a sixth of its pixels.

Each task is a patch. A small network turns a position in the patch into features, which the three colours share.
The posterior over the last layer's weights is the whole of each task's learning, and the network is trained through
it, on the predictive log density of pixels that the task has not seen.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy.stats import norm
from sklearn.datasets import load_sample_image

import jmmse

SIDE, SHOTS, QUERIES, FEATURES, TASKS, STEPS = 10, 16, 48, 32, 16, 500
photo = load_sample_image("flower.jpg")[:420:2, :640:2] / 255 - 0.3
train_photo, test_photo = photo[105:], photo[:100]
positions = np.stack(np.divmod(np.arange(SIDE**2), SIDE), -1) / (SIDE - 1) * 2 - 1
# Every patch of the lower half, as (patches, colours, pixels).
train = np.lib.stride_tricks.sliding_window_view(train_photo, (SIDE, SIDE), (0, 1)).reshape(-1, 3, SIDE**2)
test = test_photo.reshape(-1, SIDE, 32, SIDE, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 3, SIDE**2)


def features(params):
    return jnp.sin(positions @ params["frequencies"] + params["phases"]) @ params["mixing"]


def predict(params, patches, seen, asked):
    """The distribution of each patch's pixels `asked`, given those `seen`. The colours are a batch axis."""
    table, noise = features(params), jnp.exp(params["log_noise"])
    shots = jnp.take_along_axis(patches, seen[:, None], -1)
    post, _ = jmmse.posterior(jmmse.Gaussian(jnp.zeros(FEATURES), 1.0), table[seen][:, None], shots, noise=noise)
    return post.affine(table[asked][:, None], noise=noise)


def shuffled(key, count):
    return jax.random.permutation(key, jnp.tile(jnp.arange(SIDE**2), (count, 1)), -1, independent=True)


def loss(params, patches, order):
    seen, asked = order[:, :SHOTS], order[:, SHOTS : SHOTS + QUERIES]
    truth = jnp.take_along_axis(patches, asked[:, None], -1)
    return -predict(params, patches, seen, asked).log_prob(truth).mean() / QUERIES


def step(state, key):
    params, moments = state
    for_patches, for_pixels = jax.random.split(key)
    value, gradient = jax.value_and_grad(loss)(
        params, jax.random.choice(for_patches, train, (TASKS,)), shuffled(for_pixels, TASKS)
    )
    updates, moments = optimizer.update(gradient, moments)
    return (optax.apply_updates(params, updates), moments), value


rng = np.random.default_rng(0)
start = {
    "frequencies": jnp.asarray(3 * rng.normal(size=(2, 64))),
    "phases": jnp.asarray(rng.uniform(0, 2 * np.pi, 64)),
    "mixing": jnp.asarray(0.005 * rng.normal(size=(64, FEATURES))),
    "log_noise": jnp.array(np.log(0.01), jnp.float32),
}
rates = {"frequencies": 0.03, "phases": 0.03, "mixing": 0.001, "log_noise": 0.03}
optimizer = optax.partition(
    {name: optax.adam(optax.cosine_decay_schedule(rate, STEPS)) for name, rate in rates.items()}, {k: k for k in rates}
)
(learned, _), history = jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(jax.random.key(0), STEPS))

seen = np.asarray(shuffled(jax.random.key(1), len(test)))[:, :SHOTS]
everywhere = np.tile(np.arange(SIDE**2), (len(test), 1))
hidden = ~(everywhere[..., None] == seen[:, None]).any(-1)[:, None].repeat(3, 1)
before, after = (predict(params, test, seen, everywhere) for params in (start, learned))


def krige(cov):
    """The same prediction in NumPy, from the covariance of a patch's pixels."""
    gain = np.linalg.solve(cov[seen[:, :, None], seen[:, None]], cov[seen])
    variance = np.diag(cov) - (gain * cov[seen]).sum(1)
    return np.take_along_axis(test, seen[:, None], -1) @ gain, np.sqrt(abs(variance))[:, None] + 0 * test


def log_density(mean, sd):
    return norm.logpdf(test[hidden], np.asarray(mean)[hidden], np.asarray(sd)[hidden]).mean()


# No Gaussian model fits the training patches better than their own second moments.
pixels, table = train.reshape(-1, SIDE**2), np.asarray(features(learned), float)
best = log_density(*krige(pixels.T @ pixels / len(pixels)))
scores = log_density(before.mean, before.std), log_density(after.mean, after.std)
print("Log density of a held-out pixel, in nats")
print(f"random features  {scores[0]:6.2f}\nlearned features {scores[1]:6.2f}\nfull covariance  {best:6.2f}")
assert abs(log_density(*krige(table @ table.T + np.exp(learned["log_noise"]) * np.eye(SIDE**2))) - scores[1]) < 1e-3
assert scores[1] > best - 0.1 > scores[0] + 0.3


def picture(patches):
    tiles = np.asarray(patches).reshape(-1, 32, 3, SIDE, SIDE).transpose(0, 3, 1, 4, 2)
    return np.clip(tiles.reshape(test_photo.shape) + 0.3, 0, 1)[10:, 70:250]


figure, axes = plt.subplot_mosaic("LAB;LCD", figsize=(12, 4.2), width_ratios=[0.9, 1, 1], layout="constrained")
axes["L"].plot(-np.convolve(history, np.ones(40) / 40, "valid"), linewidth=1)
axes["L"].set(title="Training through the posterior", xlabel="step", ylabel="predictive log density per pixel, nats")
panels = {
    "A": (f"{SHOTS} pixels of each {SIDE} x {SIDE} patch", np.where(hidden, -1, test)),
    "B": ("The held-out half of the photograph", test),
    "C": ("From random features", before.mean),
    "D": ("From learned features", after.mean),
}
for name, (title, patches) in panels.items():
    axes[name].imshow(picture(patches))
    axes[name].set(title=title, xticks=[], yticks=[])
figure.savefig("few_shot.png", dpi=100)
print("saved few_shot.png")
