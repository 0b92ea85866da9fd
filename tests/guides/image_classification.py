import torch

from tests.samples import image_folder

PEERS = ["timm"]


def prepare(folder):
    image_folder(folder / "imagenet/train", [f"{name}/{i}.jpg" for name in ("cat", "dog") for i in range(2)])
    image_folder(folder / "imagenet/val", ["cat/0.jpg", "dog/0.jpg"])
    (folder / "recipes.py").write_text(
        "import timm\nsteps = timm.data.create_transform(32, is_training=True)"
    )


def check(folder, names):
    assert torch.isfinite(names["loss"]) and len(names["val"]) == 2 and (folder / "sheet.png").exists()
    batch = next(iter(names["loader"]))
    assert batch["image"].shape[1:] == (3, 176, 176) and torch.allclose(batch["label"].sum(1), torch.ones(1))
