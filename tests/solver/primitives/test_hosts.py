"""Two processes on loopback, each with two devices and half of the batch. Each runs this file as a script."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import Model, outputs

import jmmse

pytestmark = pytest.mark.slow

HOSTS, SIZE, FAILED = 2, 24, [17, 22]


def problems():
    model = Model.random(0, SIZE, n=2, m=3)
    return model._replace(mean=model.mean[0], P=model.P[0])


@jax.jit
def gradient(model):
    return jax.grad(lambda model: model.posterior()[1].log_evidence.sum())(model)


def host(address, index, path):
    jax.distributed.initialize(
        address, HOSTS, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2 * HOSTS,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))

    def spread(a):
        return jax.make_array_from_process_local_data(
            jax.NamedSharding(mesh, jax.P("batch")), np.split(a, HOSTS)[index]
        )

    def local(a):
        return np.concatenate([shard.data for shard in sorted(a.addressable_shards, key=lambda s: s.index)])

    whole = problems()
    model = whole._replace(H=spread(whole.H), y=spread(whole.y), r=spread(whole.r))
    results = dict(zip(("mean", "cov", "log_evidence"), map(local, outputs(model.posterior())), strict=True))
    slopes = gradient(model)
    results |= {"d_mean": slopes.mean, "d_P": slopes.P, "d_H": local(slopes.H)}
    whole.y[FAILED] = np.nan
    with pytest.raises(jmmse.EstimationError) as error:
        model._replace(y=spread(whole.y)).posterior()
    np.savez(path, error=str(error.value), **results)
    jax.distributed.shutdown()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """What each host saved."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_X64": "1"}
    paths = [tmp_path_factory.mktemp("host") / "results.npz" for _ in range(HOSTS)]
    processes = [
        subprocess.Popen([sys.executable, __file__, address, str(index), path], env=env)
        for index, path in enumerate(paths)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * HOSTS
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [dict(np.load(path)) for path in paths]


def test_each_host_holds_the_posteriors_of_its_part(hosts):
    for name, want in zip(("mean", "cov", "log_evidence"), problems().answer(), strict=True):
        assert_allclose(np.concatenate([saved[name] for saved in hosts]), want, atol=1e-12)


def test_the_gradient_is_that_of_one_process(hosts):
    want = gradient(problems())
    assert_allclose(np.concatenate([saved["d_H"] for saved in hosts]), want.H, atol=1e-12)
    for saved in hosts:
        assert_allclose(saved["d_mean"], want.mean, atol=1e-12)
        assert_allclose(saved["d_P"], want.P, atol=1e-12)


def test_a_failure_on_one_host_raises_on_all(hosts):
    for saved in hosts:
        assert str(saved["error"]).startswith("2 of 24 problems failed. The first, at index 17, has status INVALID_Y")


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]), sys.argv[3])
