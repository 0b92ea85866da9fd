import numpy as np
import pytest

from tensoryard._native import images
from tests.support import instruction_set


@pytest.fixture(params=images.instruction_sets())
def kernels(request):
    """Runs a test on each set of kernels that this CPU has."""
    with instruction_set(request.param):
        yield request.param


@pytest.fixture(params=images.instruction_sets()[1:])
def lanes(request):
    """Runs a test on each set that has a JPEG decoder of its own, which is all but the portable one."""
    with instruction_set(request.param):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
