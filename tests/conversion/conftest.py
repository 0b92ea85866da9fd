import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On tiny images, torch's threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
