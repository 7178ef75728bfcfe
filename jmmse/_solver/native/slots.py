"""A `Problem` as the kernel takes it."""

import jax.numpy as jnp

from ..._base import Results
from ..._native import Layout, input_slot
from ..problem import Problem


def inputs_of(p: Problem) -> Results:
    names = "mean", "prior", "H", "y", "noise", "mask", "map", "added"
    return {input_slot(name): a for name in names if (a := getattr(p, name)) is not None}


def layout_of(p: Problem, reverse: bool) -> Layout:
    """In `reverse` mode each problem has cotangents of its own, so no work on a model is shared."""
    m, n = p.H.shape[-2:]
    return Layout(
        stored_single=jnp.finfo(p.H.dtype).bits == 32,
        given_single=p.limits.bits == 32,
        is_complex=jnp.iscomplexobj(p.H),
        n=n,
        m=m,
        shared=p.batch != p.model_batch and not reverse,
        prior_form=p.prior_form,
        noise_form=p.noise_form,
        prior_cols=p.prior.shape[-1] + (0 if p.map is None else p.added.shape[-1]),
        prior_rows=p.prior.shape[-2],
        noise_rows=p.noise.shape[-2],
        mapped_cols=0 if p.map is None else p.prior.shape[-1],
        only_evidence=p.only_evidence,
    )
