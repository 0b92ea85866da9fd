import numpy as np
import pytest

from tensoryard._native import images


@pytest.fixture(params=["AVX2", "portable"])
def kernels(request):
    """Runs a test on each set of kernels that this CPU has."""
    if request.param == "AVX2" and not images.use_avx2():
        pytest.skip("needs AVX2")
    images.force_portable(request.param == "portable")
    yield request.param
    images.force_portable(False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
