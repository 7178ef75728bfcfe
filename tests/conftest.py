import hypothesis
import jax
import pytest

from jmmse._solver import library

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _float64():
    """Tests choose their precision through their arrays."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["xla", "native"])
def implementation(request):
    return request.param


INSTRUCTION_SETS = ["scalar", "baseline", "avx2", "avx512"]


@pytest.fixture(params=INSTRUCTION_SETS)
def kernel(request):
    """Makes "native" run one build of the kernel, and gives its name."""
    use = library.load().jmmse_use_instruction_set
    if not use(request.param.encode()):
        pytest.skip(f"this processor has no {request.param}")
    yield request.param
    assert any(use(name.encode()) for name in reversed(INSTRUCTION_SETS))
