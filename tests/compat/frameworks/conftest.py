import pytest

import tensoryard as ty
from tests.samples import image_folder


@pytest.fixture(scope="package")
def photos(tmp_path_factory):
    """Five steps an epoch for the examples."""
    folder = tmp_path_factory.mktemp("photos")
    ty.pack(
        image_folder(folder / "files", [f"{n % 3}/{n}.jpg" for n in range(71)]), folder / "table", workers=0
    )
    return folder / "table"
