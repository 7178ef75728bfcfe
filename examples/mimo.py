"""Detect QPSK symbols sent from four antennas to four, over Rayleigh fading. Three detectors, three priors.

A flat prior gives zero forcing, a Gaussian one the linear MMSE detector, and a mixture with one point
for each of the 256 possible transmissions gives the fewest bit errors that any detector can have.
"""

import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import softmax

import jmmse

ANTENNAS, CHANNELS, SNR_DB = 4, 5000, np.arange(0, 16, 3)
QPSK = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]) / 2**0.5
points = np.array(list(itertools.product(QPSK, repeat=ANTENNAS)))
priors = {
    "zero forcing": jmmse.Gaussian(np.zeros(ANTENNAS), np.inf),
    "linear MMSE": jmmse.Gaussian(np.zeros(ANTENNAS), 1.0),
    "constellation prior": jmmse.Mixture(np.zeros(len(points)), jmmse.Gaussian(points, 0.0)),
}

rng = np.random.default_rng(0)
H = rng.normal(0, (2 * ANTENNAS) ** -0.5, (CHANNELS, ANTENNAS, ANTENNAS, 2)) @ [1, 1j]  # each antenna receives power 1
sent, w = rng.choice(points, CHANNELS), rng.normal(0, 0.5**0.5, (CHANNELS, ANTENNAS, 2)) @ [1, 1j]
noises = 10 ** (-SNR_DB / 10)
received = (H @ sent[..., None])[..., 0] + np.sqrt(noises)[:, None, None] * w


@jax.jit
def detect(prior, H, y, noise):
    return jmmse.posterior(prior, H, y, noise=noise)[0].mean


estimates, error_rates = {}, {}
for name, prior in priors.items():
    x = estimates[name] = np.array([detect(prior, H, y, noise) for y, noise in zip(received, noises, strict=True)])
    error_rates[name] = 1 - np.mean([x.real * sent.real > 0, x.imag * sent.imag > 0], axis=(0, 2, 3))

# Zero forcing has a closed form, and the other two means are short sums for a few channels.
per_bit = 1 / (2 * ANTENNAS * noises)
theory = (1 - np.sqrt(per_bit / (1 + per_bit))) / 2
h, y, s = H[:100], received[:, :100, :, None], noises[:, None, None, None]
by_hand = {
    "linear MMSE": np.linalg.solve(h.conj().mT @ h + s * np.eye(ANTENNAS), h.conj().mT @ y)[..., 0],
    "constellation prior": softmax(-np.sum(abs(y - h @ points.T) ** 2 / s, axis=-2), axis=-1) @ points,
}

print(f"Bit error rates\n{'SNR (dB)':>8}" + "".join(f"{name:>21}" for name in ["zero forcing, theory", *priors]))
for snr, *rates in zip(SNR_DB, theory, *error_rates.values(), strict=True):
    print(f"{snr:8}" + "".join(f"{rate:21.4f}" for rate in rates))
for name, expected in by_hand.items():
    gap = abs(estimates[name][:, :100] - expected).max()
    print(f"{name}: largest gap to NumPy {gap:.0e}")
    assert gap < 1e-3
np.testing.assert_allclose(error_rates["zero forcing"], theory, rtol=0.1)
assert (np.diff(list(error_rates.values()), axis=0) < 0).all(), "a truer prior should make fewer errors"

figure, (curves, *clouds) = plt.subplots(1, 4, figsize=(14, 3.8), width_ratios=[1.5, 1, 1, 1], layout="constrained")
curves.semilogy(SNR_DB, theory, "k:", label="zero forcing, theory", zorder=3)
for i, (name, ax) in enumerate(zip(priors, clouds, strict=True)):
    curves.semilogy(SNR_DB, error_rates[name], f"C{i}o-", markersize=4, label=name)
    x = estimates[name][SNR_DB == 12, :1000].ravel()
    ax.plot(x.real, x.imag, f"C{i}.", markersize=2, alpha=0.4)
    ax.plot(QPSK.real, QPSK.imag, "k+")
    ax.set(title=f"{name}, 12 dB", xlim=(-1.6, 1.6), ylim=(-1.6, 1.6), xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    ax.set(xlabel="real part of the estimate", aspect="equal")
clouds[0].set(ylabel="imaginary part")
curves.set(title="4 × 4 QPSK", xlabel="SNR (dB)", ylabel="bit error rate")
curves.legend(frameon=False)
figure.savefig("mimo.png", dpi=110)
print("saved mimo.png")
