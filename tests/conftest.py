import contextlib

import jax
import pytest
from emulated_gpu import ON_GPU, emulated_gpu

from jmmse._native import library

with contextlib.suppress(ModuleNotFoundError):  # bench/gpu.sh does without it
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
    hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _float64():
    """Tests choose their precision through their arrays."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[pytest.param("xla", marks=pytest.mark.slow), "native"])
def implementation(request):
    return request.param


INSTRUCTION_SETS = ["scalar", "baseline", "avx2", "avx512"]
ON_THE_HOST = pytest.param("cuda on the host", marks=[pytest.mark.cuda_host, pytest.mark.slow])


@pytest.fixture(params=["cuda"] if ON_GPU else [ON_THE_HOST])
def gpu(request):
    """The card if there is one, and otherwise the emulator."""
    with contextlib.nullcontext() if ON_GPU else emulated_gpu():
        yield request.param


@pytest.fixture(params=["cuda"] if ON_GPU else [*INSTRUCTION_SETS, ON_THE_HOST])
def kernel(request):
    """Makes "native" run one build of the kernel, and gives its name."""
    if "cuda" in request.param:
        with contextlib.nullcontext() if ON_GPU else emulated_gpu():
            yield request.param
        return
    use = library.load().jmmse_use_instruction_set
    if not use(request.param.encode()):
        pytest.skip(f"this processor has no {request.param}")
    yield request.param
    use(None)
