import json

import PIL.Image

from tests.samples import image_folder, picture


def prepare(folder):
    image_folder(folder / "images", ["a.jpg", "b.jpg"])
    mask = PIL.Image.fromarray(picture()[:, :, 0] // 100)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    mask.save(folder / "m.png")
    (folder / "pairs.csv").write_text("image,mask\nimages/a.jpg,m.png\nimages/b.jpg,m.png\n")
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "annotations": [{"image_id": 1, "bbox": [4.5, 6, 20, 10], "category_id": 7}],
    }
    (folder / "instances.json").write_text(json.dumps(coco))


def check(folder, names):
    assert names["masks"].shape == (2, 480, 480) and set(names["masks"].unique().tolist()) - {255} == {
        0,
        1,
        2,
    }
    assert sorted(target["labels"].tolist() for target in names["targets"]) == [[], [7]]
    assert (folder / "masks.png").exists() and (folder / "boxes.png").exists()
