"""Print the float32 errors of jmmse and of the two textbook formulas, against 150 digits.

    python bench/accuracy.py [--problems 100] [--implementation xla]

A cell holds the worst error over the problems: of the mean, in posterior standard deviations, and of
the covariance, as |ΔC_ij| / sqrt(C_ii C_jj). It says NaN if any problem gave one.
"""

import argparse
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import regimes
from reference import precise


def gain_form(mean, P, H, y, r):
    """K = PHᵀ(HPHᵀ + R)⁻¹."""
    gain = cho_solve(cho_factor(H @ P @ H.T + jnp.diag(r)), H @ P).T
    return mean + gain @ (y - H @ mean), P - gain @ H @ P


def information_form(mean, P, H, y, r):
    """C = (P⁻¹ + HᵀR⁻¹H)⁻¹."""
    eye = jnp.eye(len(mean))
    factor = cho_factor(cho_solve(cho_factor(P), eye) + (H.T / r) @ H)
    return mean + cho_solve(factor, (H.T / r) @ (y - H @ mean)), cho_solve(factor, eye)


@jax.jit(static_argnums=0)
def textbook(form, model):
    """One problem at a time, with each missing row made harmless."""
    with jax.default_matmul_precision("highest"):
        return jax.lax.map(lambda one: form(*one), model._replace(r=jnp.where(jnp.isinf(model.r), 1, model.r)))


def number(error):
    return f"{error:.0e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e") if np.isfinite(error) else "NaN"


def cell(mean, cov, truth):
    sd = np.sqrt(np.diagonal(truth[1], 0, -2, -1))
    errors = abs(np.asarray(mean) - truth[0]) / sd, abs(np.asarray(cov) - truth[1]) / sd[:, None] / sd[..., None]
    return " / ".join(number(error.max()) for error in errors).replace("NaN / NaN", "NaN")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, default=100)
    parser.add_argument("--implementation", choices=["native", "xla"])
    args = parser.parse_args()
    print("| Regime | Gain form | Information form | jmmse | jmmse's log evidence |\n|---|---|---|---|---|")
    for name in regimes.REGIMES:
        model = regimes.problems(name, args.problems)
        truth = precise(model)
        post, info = model.posterior(implementation=args.implementation, check=False)
        results = textbook(gain_form, model), textbook(information_form, model), (post.mean, post.cov)
        evidence = number(abs(np.asarray(info.log_evidence) - truth[2]).max())
        print("|", " | ".join([name, *(cell(*result, truth) for result in results), evidence]), "|")


if __name__ == "__main__":
    main()
