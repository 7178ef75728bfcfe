"""XLA compiles jmmse for two GPUs that are not there. It needs JAX's CUDA plugin, which `bash .ci/run gpu` installs."""

import importlib.util
import math
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from reference import Case, outputs, score

import jmmse
from jmmse._native import cuda

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="JAX's CUDA plugin is not installed"),
]

# What XLA's compiler asks about a card, here an A100.
CARD = """
platform_name: "CUDA"
device_description_str: "NVIDIA A100-SXM4-40GB"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 8 minor: 0 }
  driver_version: "13.0.0"  runtime_version: "13.0.0"
  core_count: 108  fpus_per_core: 64  clock_rate_ghz: 1.41
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 166912  shared_memory_per_core: 167936
  l2_cache_size: 41943040  device_memory_size: 42949672960  memory_bandwidth: 1555000000000
}
"""
SIZE = 4096
SMALL = Case(3, 4, "float32", batch=(SIZE,))


def compiled_text(loss, inputs):
    """Of the value and the gradient, with the batch spread over the two."""
    devices = topologies.get_topology_desc("absent", "cuda", target_config=CARD, topology="1x1x2").devices
    mesh = jax.sharding.Mesh(np.array(devices), ["batch"])

    def placed(a):
        spec = jax.P("batch") if a.shape[:1] == (SIZE,) else jax.P()
        return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, spec))

    inputs = jax.tree.map(placed, inputs)
    # Left to choose, JAX 0.10.2 gathers on a GPU the results of a `cond` that are also the program's.
    shardings = None, jax.tree.map(lambda a: a.sharding, inputs)
    # To XLA a kernel is only bytes. test_cuda.py has NVRTC compile them, which takes minutes.
    with jax.enable_x64(False), mock.patch.object(cuda, "compiled", lambda *_: b""):
        return jax.jit(jax.value_and_grad(loss), out_shardings=shardings).lower(inputs).compile().as_text()


def largest_exchange(text):
    """The most numbers in an array that passes between devices."""
    results = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\(", text)
    assert results, "the loss itself is a sum over the devices"
    shapes = re.findall(r"\w\[([\d,]*)\]", " ".join(results))
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


@pytest.mark.parametrize(
    ("case", "implementation"),
    [
        (SMALL, None),
        (SMALL, "xla"),
        (Case(12, 20, "complex64", batch=(SIZE,), models=()), "xla"),
        (Case(9, 67, "float32", batch=(SIZE,), models=()), None),
    ],
    ids=str,
)
def test_value_and_gradient_compile_and_leave_the_batch_in_place(case, implementation):
    def loss(inputs):
        return score(*outputs(case.posterior(inputs, implementation=implementation))).sum()

    text = compiled_text(loss, case.inputs())
    assert ('custom_call_target="jmmse_cuda"' in text) == (implementation is None)
    assert "jmmse_cpu" not in text and "callback" not in " ".join(re.findall(r"custom_call_target=\S+", text))
    assert largest_exchange(text) < SIZE / 2


def test_series_compile_to_a_few_launches_and_stay_in_place():
    def loss(inputs):
        q, y = inputs
        model = dict(noise=1.0, transition=np.eye(2) + np.eye(2, k=1), process_noise=q, mask=y == y)
        return jmmse.kalman_filter(jmmse.Gaussian(np.zeros(2), np.inf), np.eye(1, 2), y, **model)[1].log_evidence.sum()

    text = compiled_text(loss, (np.float32(1), np.zeros((SIZE, 50, 1), "f")))
    assert text.count('custom_call_target="jmmse_cuda"') == 2 and " while(" not in text
    assert largest_exchange(text) < SIZE / 2
