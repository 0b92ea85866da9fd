from tests.samples import image_folder


def prepare(folder):
    image_folder(folder / "photos", ["a.jpg", "b.jpg", "c.jpg"])


def check(folder, names):
    assert names["first"].shape == (3, 3, 224, 224) and not names["first"].equal(names["second"])
    assert names["batch"]["local"].shape == (3, 8, 3, 96, 96) and "image" not in names["batch"]
    assert names["located"]["boxes"].shape == (3, 2, 4)
