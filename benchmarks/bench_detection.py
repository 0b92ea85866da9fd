"""Detection recipes, from COCO's JSON and JPEGs to float32 images with their targets, beside a DataLoader."""

import contextlib
import io
import json

import cv2
import numpy as np
import PIL.Image
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import tensoryard as ty
from benchmarks.harness import Figure
from benchmarks.opencv_mosaic import Mosaics
from benchmarks.peers import WORKERS, compared
from benchmarks.photos import original_photos
from tensoryard import transforms as T

NEEDS_PEERS = True
BATCH, COUNT, PEER_COUNT = 16, 512, 96
PASSES = 3  # In one of our epochs, whose start would else weigh far more than on a real dataset.
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)


class Coco:
    """Photos of COCO's size, with as many polygons as it has: seven to a photo, most of them small."""

    def __init__(self, scratch):
        self.folder, self.json = scratch / "coco", scratch / "instances.json"
        self.folder.mkdir()
        rng, images, objects = np.random.default_rng(0), [], []
        for number, path in enumerate(original_photos(scratch)[:128]):
            photo = PIL.Image.open(path).convert("RGB")
            width, height = (round(side * 640 / max(photo.size)) for side in photo.size)
            photo.resize((width, height)).save(self.folder / f"{number}.jpg", quality=96, subsampling=0)
            images.append({"file_name": f"{number}.jpg", "width": width, "height": height})
        images = [images[number % len(images)] | {"id": number} for number in range(COUNT)]
        for image in images:
            objects += [random_object(rng, image) for _ in range(rng.integers(1, 14))]
        objects = [each | {"id": number} for number, each in enumerate(objects)]
        categories = [{"id": number, "name": str(number)} for number in range(1, 81)]
        self.json.write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
        self.table = ty.pack(ty.sources.Coco(self.json, self.folder), scratch / "coco-table", workers=WORKERS)

    def ours(self, steps, *more):
        fields, indices = ["image", "boxes", "labels", *more], np.tile(np.arange(COUNT), PASSES)
        return ty.Loader(
            self.table,
            BATCH,
            "random",
            indices=indices,
            fields=fields,
            transforms={"image": steps},
            workers=WORKERS,
        )

    def dataset(self, steps=None):
        with contextlib.redirect_stdout(io.StringIO()):
            return datasets.CocoDetection(self.folder, self.json, transforms=steps)

    def torchvision(self, steps, *more):
        dataset = self.dataset(v2.Compose([v2.ToImage(), *steps]))
        return data_loader(datasets.wrap_dataset_for_transforms_v2(dataset, ["boxes", "labels", *more]))


def random_object(rng, image):
    size, angles = np.array([image["width"], image["height"]]), np.linspace(0, 2 * np.pi, 24, endpoint=False)
    radii = rng.uniform(0.7, 1, (24, 1)) * np.exp(rng.uniform(np.log(0.03), np.log(0.45))) * size.min()
    points = (rng.uniform(0, size) + radii * np.c_[np.cos(angles), np.sin(angles)]).clip(0, size).round(2)
    return {
        "image_id": image["id"],
        "category_id": int(rng.integers(1, 81)),
        "iscrowd": 0,
        "bbox": [*points.min(0), *np.ptp(points, axis=0)],
        "segmentation": [points.ravel().tolist()],
    }


def as_lists(samples):
    return list(zip(*samples))


def data_loader(dataset):
    """Over some of the samples, so that a slow peer does not take minutes."""
    some = torch.utils.data.Subset(dataset, range(PEER_COUNT))
    return DataLoader(some, BATCH, True, num_workers=WORKERS, persistent_workers=True, collate_fn=as_lists)


def ssd(coco):
    def steps(T):
        return [
            T.RandomPhotometricDistort(),
            T.RandomZoomOut(fill=(123, 117, 104)),
            T.RandomIoUCrop(),
            T.RandomHorizontalFlip(),
            T.SanitizeBoundingBoxes(),
        ]

    return {
        "tensoryard": coco.ours([*steps(T), T.Normalize(0, 1)]),
        "DataLoader": coco.torchvision([*steps(v2), TO_FLOAT]),
    }


def rt_detr(coco):
    def steps(T):
        return [
            T.RandomPhotometricDistort(),
            T.RandomZoomOut(),
            T.RandomApply([T.RandomIoUCrop()], 0.8),
            T.SanitizeBoundingBoxes(),
            T.RandomHorizontalFlip(),
            T.Resize((640, 640)),
            T.SanitizeBoundingBoxes(),
        ]

    return {
        "tensoryard": coco.ours(
            [*steps(T), T.Normalize(0, 1), T.ConvertBoundingBoxFormat("cxcywh", normalized=True)]
        ),
        "DataLoader": coco.torchvision([*steps(v2), TO_FLOAT, v2.ConvertBoundingBoxFormat("CXCYWH")]),
    }


def large_scale_jitter(coco):
    def steps(T, fill):
        return [
            T.ScaleJitter((1024, 1024)),
            T.RandomCrop(1024, pad_if_needed=True, fill=fill),
            T.RandomHorizontalFlip(),
            T.SanitizeBoundingBoxes(),
        ]

    return {
        "tensoryard": coco.ours([*steps(T, 114), T.Normalize(0, 1)], "masks"),
        "DataLoader": coco.torchvision([*steps(v2, {tv_tensors.Mask: 0, "others": 114}), TO_FLOAT], "masks"),
    }


def yolo(coco):
    """Both end at uint8, as YOLO's trainers divide by 255 on the GPU."""
    cv2.setNumThreads(0)
    steps = [
        T.Mosaic(640),
        T.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), None, "bilinear", 114),
        T.CenterCrop(640),
        T.SanitizeBoundingBoxes(2, min_visibility=0.1),
        T.RandomHSV(),
        T.RandomHorizontalFlip(),
    ]
    return {"tensoryard": coco.ours(steps), "DataLoader with OpenCV": data_loader(Mosaics(coco.dataset()))}


# Each recipe's loaders, and the least ratio to its peer. bench_recipes.py times `rt_detr`, for its chart.
RECIPES = {
    "SSD": (ssd, {"DataLoader": 10}),
    "Large-scale jitter with instance masks": (large_scale_jitter, {"DataLoader": 10}),
    "YOLO's mosaic": (yolo, {"DataLoader with OpenCV": 5}),
}


def run(scratch):
    coco = Coco(scratch)
    for recipe, (make_loaders, targets) in RECIPES.items():
        yield from compared(recipe, make_loaders(coco), targets, rounds=2)
    ty.pack(coco.table.drop(["masks"]), scratch / "without-masks")
    whole, without = (
        sum(path.stat().st_size for path in (scratch / name).rglob("*"))
        for name in ("coco-table", "without-masks")
    )
    yield Figure("Instance masks: what they add to the table", 100 * (whole / without - 1), "%", at_most=20)
