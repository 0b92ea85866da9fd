from tests.samples import image_folder

PEERS = ["torchvision"]
RANKS = 2


def prepare(folder):
    image_folder(folder / "imagenet/train", [f"{number:02}/0.jpg" for number in range(16)])


def check(folder, names):
    assert names["images"].shape == (2, 3, 224, 224) and len(names["rest"]) == 2 + 4
    names["sampler"].set_epoch(0)
    assert [label for labels in names["rest"][:2] for label in labels.tolist()] == list(names["sampler"])[4:]
