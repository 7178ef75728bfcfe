"""What the doctests see. They run in float32, as a new user's code does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmmse


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jmmse=jmmse)
