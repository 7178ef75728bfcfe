"""Writes a pickle of every public class, each with what its attributes were: python write_pickles.py FILE

version_0.pickle was written by commit 631f3c7 of jmmse, and version_1.pickle by f2e0e72, on JAX 0.10.2. Before
a release that changes what is stored, write another file with the release before it.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import jmmse
from jmmse import Diagonal, Factor, Gaussian, Isotropic, Mixture

H, Y = np.vander([0.0, 1, 3], 2), np.array([[1.0, 2, 5], [0, -1, np.nan]])
P, R = np.array([[2.0, 0.5], [0.5, 1]]), np.eye(3) + 0.25
WIDE = np.sin(np.arange(3 * 40.0).reshape(3, 40) ** 2)

ATTRIBUTES = {
    "Gaussian": ["mean", "cov", "std"],
    "Mixture": ["log_weights", "mean", "cov"],
    "Estimator": ["gain", "error_cov", "error_var", "dof", "information", "status"],
    "Isotropic": ["variance"],
    "Diagonal": ["variances"],
    "Factor": ["factor"],
    "Info": ["log_evidence", "status"],
    "Fit": ["log_evidence", "converged", "steps"],
    "Verification": ["gradient", "tolerance", "ok", "status"],
    "Precision": [],
    "StudentT": ["mean", "stderr", "dof"],
    "SeriesInfo": ["log_evidence", "status", "step"],
    "Status": ["value"],
    "EstimationError": ["args"],
}


def values():
    prior = Gaussian([1.0, -1.0], P)
    forms = {"isotropic": Isotropic([1.0, 2.0]), "diagonal": Diagonal([1.0, np.inf]), "factor": Factor(H.T)}
    post, info = jmmse.posterior(prior, H, Y, noise=0.5, check=False)
    mixture = Mixture([0.0, 1.0], Gaussian(np.eye(2), 0.5))
    groups = np.array([[0.0, 2, 1], [4, 6, 5], [1, 1, 3], [9, 7, 7]])
    return {
        **forms,
        **{f"{name} Gaussian": Gaussian([1.0, -1.0], form) for name, form in forms.items()},
        "scalar Gaussian": Gaussian([1, 2], 3),
        "dense Gaussian": prior,
        "complex Gaussian": Gaussian([1j, 2], np.array([[2, 1j], [-1j, 2]])),
        "posterior": post,
        "singular posterior": jmmse.posterior(prior, H[1:2], [1.0], noise=0.0)[0],
        "info": info,
        "mixture": mixture,
        "mixture posterior": jmmse.posterior(mixture, H, Y[0], noise=4.0)[0],
        "estimator": jmmse.estimator(prior, H, noise=R, mask=[True, False, True]),
        "unchecked estimator": jmmse.estimator(prior, H, noise=Isotropic([0.5, -1.0]), check=False),
        "wide estimator": jmmse.estimator(Gaussian(np.zeros(40), 2.0), WIDE, noise=0.5),
        "fit": jmmse.fit(np.ones((3, 1)), groups),
        "verification": jmmse.verify([0.0, 0.0], prior, H, Y[0], noise=0.5),
        "status": jmmse.Status.UNDETERMINED,
        "error": jmmse.EstimationError("The problem failed."),
    }


def values_since_version_1():
    trend = np.array([[1.0, 1], [0, 1]])
    flat, penalty = Gaussian([0.0, 0.0], np.inf), jmmse.Precision(Factor([[1.0], [2.0]]))
    states, info = jmmse.kalman_filter(flat, [[1.0, 0]], Y[0, :, None], noise=1.0, transition=trend, process_noise=0.1)
    return {
        "precision": penalty,
        "penalised posterior": jmmse.posterior(Gaussian([0.0, 0.0], penalty), H, Y[0], noise=0.5)[0],
        "states": states,
        "series info": info,
        "slanted Gaussian": states[0].affine(trend),
        "prediction": states[-1].affine(H, noise=0.5),
        "student": jmmse.regress(H, Y[0])[0],
        "estimator of a posterior": jmmse.estimator(states[-1], H, noise=0.5),
    }


def attributes(value):
    found = {name: np.asarray(getattr(value, name)) for name in ATTRIBUTES[type(value).__name__]}
    if isinstance(value, jmmse.Fit):
        found |= {"mean": np.asarray(value.prior.mean), "cov": np.asarray(value.prior.cov)}
        found |= {"noise": np.asarray(value.noise), "status": np.asarray(value.info.status)}
    return found


if __name__ == "__main__":
    named = values() | values_since_version_1()
    Path(sys.argv[1]).write_bytes(pickle.dumps({name: (value, attributes(value)) for name, value in named.items()}))
