import torch

import tensoryard as ty
from tests.samples import encoded, picture, table_of

RANKS = 2


def labelled_images(count, path):
    images = [encoded(picture(32, 40, seed)) for seed in range(count)]
    return table_of(
        {"image": ty.Image(), "label": ty.Array("int64")}, [images, torch.arange(count) % 3], path
    )


def prepare(folder):
    labelled_images(7, folder / "val")


def check(folder, names):
    assert names["done"].ids.tolist() == list(range(7))
    if names["predictions"] is not None:
        resumed, in_ram = (names[name].take(range(7))["logits"] for name in ("results", "predictions"))
        assert torch.allclose(resumed, in_ram, atol=1e-5)
        assert [len(record["boxes"]) for record in names["detections"]] == [0, 1, 2, 0, 1, 2, 0]
