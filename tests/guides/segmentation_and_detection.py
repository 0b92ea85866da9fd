import json

import PIL.Image
import torch

from tests.samples import image_folder, picture

PEERS = ["torchvision", "torchmetrics", "pycocotools"]
BOX = [10, 6, 50, 40]


def prepare(folder):
    image_folder(folder / "images", ["a.jpg", "b.jpg"])
    mask = PIL.Image.fromarray(picture()[:, :, 0] // 100)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    mask.save(folder / "m.png")
    (folder / "pairs.csv").write_text("image,mask\nimages/a.jpg,m.png\nimages/b.jpg,m.png\n")
    person = {
        "image_id": 1,
        "category_id": 1,
        "bbox": [10, 6, 40, 34],
        "segmentation": [[10, 6, 50, 6, 30, 40]],
    }
    coco = {
        "images": [
            {"id": id, "file_name": f"{name}.jpg", "width": 64, "height": 48}
            for id, name in enumerate("ab", 1)
        ],
        "annotations": [person | {"id": 1, "iscrowd": 0}, person | {"id": 2, "image_id": 2, "iscrowd": 1}],
        "categories": [{"id": 1, "name": "person"}],
    }
    for split in ("train", "val"):
        (folder / f"instances_{split}.json").write_text(json.dumps(coco))


def check(folder, names):
    assert names["loss"].isfinite() and names["model"].roi_heads.mask_head[0][0].weight.grad is not None
    assert [record["labels"].tolist() for record in names["train"]] == [[1], []]
    assert names["found"][0]["masks"].shape[1:] == (1, 48, 64) and 0 <= names["scores"]["segm_map"] <= 1
    assert names["letterboxed"]["boxes"][0].tolist() == [BOX]
    assert torch.allclose(
        names["to_original"][0] @ torch.tensor([640.0, 560, 1]), torch.tensor([64.0, 48, 1])
    )
    assert (
        names["batches"]["YOLO"]["image"].shape
        == names["batches"]["RT-DETR"]["image"].shape
        == (2, 3, 640, 640)
    )
    assert names["masks"].shape == (2, 480, 480) and set(names["masks"].unique().tolist()) - {255} == {
        0,
        1,
        2,
    }
    assert (folder / "masks.png").exists() and (folder / "boxes.png").exists()
