import hypothesis
import jax
import pytest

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
