"""Whole recipes, from JPEGs to float32 batches, beside the usual peers. Also draws runs/recipes.svg.

Every peer is a DataLoader. The one of that name has Pillow and torchvision or timm.
"""

import albumentations as A
import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFilter
import timm.data
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

import tensoryard as ty
from benchmarks import bench_detection, recipes
from benchmarks.chart import grouped_chart
from benchmarks.harness import Figure
from benchmarks.peers import WORKERS, compared
from benchmarks.photos import photo_folder
from benchmarks.recipes import BATCH, STATISTICS
from tensoryard import transforms as T
from tensoryard.compat.torchvision import convert

NEEDS_PEERS = True
COUNT, PEER_COUNT = 2048, 1024
TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATISTICS)]


class Files:
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index]), index % 1000


def data_loader(paths, read, collate=default_collate, count=PEER_COUNT):
    """Over some of the files, so that a slow peer does not take minutes."""
    files = Files(paths[:: COUNT // count], read)
    return DataLoader(
        files, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True, collate_fn=collate
    )


def with_pillow(*views):
    def read(path):
        image = PIL.Image.open(path).convert("RGB")
        return views[0](image) if len(views) == 1 else [view(image) for view in views]

    return read


def to_float(steps):
    return v2.Compose([*steps, *TO_FLOAT])


def with_pillows_blur(steps):
    """The same steps with the blur of DINO's own code, which is far faster than torchvision's."""

    def blur(image):
        return image.filter(PIL.ImageFilter.GaussianBlur(torch.empty(1).uniform_(0.1, 2).item()))

    def blurs(step):
        return isinstance(step, v2.RandomApply) and isinstance(step.transforms[0], v2.GaussianBlur)

    return [v2.RandomApply([blur], step.p) if blurs(step) else step for step in steps]


def albumentations(*steps):
    return A.Compose([*steps, A.Normalize(*STATISTICS), A.ToTensorV2()])


def read_with_opencv(path):
    cv2.setNumThreads(0)
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)


def with_opencv(*views):
    def read(path):
        image = read_with_opencv(path)
        return [view(image=image)["image"] for view in views]

    return read


def crop_and_flip(table, paths):
    by_opencv = albumentations(A.RandomResizedCrop((224, 224)), A.HorizontalFlip())
    return {
        "tensoryard": recipes.loader(table, {"image": [*recipes.crop_and_flip(T), T.Normalize(*STATISTICS)]}),
        "DataLoader": data_loader(paths, with_pillow(to_float(recipes.crop_and_flip(v2)))),
        "Albumentations": data_loader(paths, with_opencv(by_opencv)),
    }


def deit_steps():
    return timm.data.create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )


def deit(table, paths):
    return {
        "tensoryard": recipes.loader(table, {"image": convert(deit_steps())}),
        "DataLoader": data_loader(paths, with_pillow(deit_steps())),
    }


def deit_with_mixing(table, paths):
    steps, mix = deit_steps(), recipes.mixing(v2)
    return {
        "tensoryard": recipes.loader(table, {"image": convert(steps)}, batch_transforms=[recipes.mixing(T)]),
        "DataLoader": data_loader(paths, with_pillow(steps), lambda samples: mix(*default_collate(samples))),
    }


def simclr(table, paths):
    by_opencv = albumentations(
        A.RandomResizedCrop((224, 224)),
        A.HorizontalFlip(),
        A.ColorJitter(*recipes.SIMCLR_JITTER, p=0.8),
        A.ToGray(p=0.2),
        A.GaussianBlur(blur_limit=(recipes.SIMCLR_KERNEL,) * 2, sigma_limit=(0.1, 2), p=0.5),
    )
    view, other_blur = to_float(recipes.simclr(v2)), to_float(with_pillows_blur(recipes.simclr(v2)))
    return {
        "tensoryard": recipes.views_loader(table, {"views": (recipes.simclr(T), 2)}),
        "DataLoader": data_loader(paths, with_pillow(view, view), count=512),
        "DataLoader, Pillow's blur": data_loader(paths, with_pillow(other_blur, other_blur), count=512),
        "Albumentations": data_loader(paths, with_opencv(by_opencv, by_opencv)),
    }


def dino(table, paths):
    def by_opencv(size, scale, blurred, *more):
        return albumentations(
            A.RandomResizedCrop((size, size), scale, interpolation=cv2.INTER_CUBIC),
            A.HorizontalFlip(),
            A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur(blur_limit=(9, 9), sigma_limit=(0.1, 2), p=blurred),
            *more,
        )

    kinds = recipes.dino(v2, v2.InterpolationMode.BICUBIC).values()
    views = [steps for steps, count in kinds for _ in range(count)]
    reads = {
        "DataLoader": with_pillow(*map(to_float, views)),
        "DataLoader, Pillow's blur": with_pillow(*map(to_float, map(with_pillows_blur, views))),
        "Albumentations": with_opencv(
            by_opencv(224, (0.4, 1), 1),
            by_opencv(224, (0.4, 1), 0.1, A.Solarize(p=0.2)),
            *[by_opencv(96, (0.05, 0.4), 0.5)] * 8,
        ),
    }
    peers = {name: data_loader(paths, read, count=256) for name, read in reads.items()}
    return {"tensoryard": recipes.views_loader(table, recipes.dino(T, "bicubic")), **peers}


def draw_mask(path, rng):
    """A few objects with outlines of 255, in a palette PNG, as Pascal VOC has them."""
    mask = PIL.Image.new("P", PIL.Image.open(path).size)
    mask.putpalette(rng.bytes(768))
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for _ in range(4):
        radii = rng.uniform(0.7, 1, (24, 1)) * rng.uniform(0.1, 0.4) * min(mask.size)
        points = rng.uniform(0, mask.size) + radii * np.c_[np.cos(angles), np.sin(angles)]
        PIL.ImageDraw.Draw(mask).polygon(points.ravel().tolist(), int(rng.integers(1, 21)), 255, 4)
    mask.save(path.with_suffix(".png"))


def segmentation(_, paths):
    def read(path):
        return both(
            PIL.Image.open(path).convert("RGB"), tv_tensors.Mask(PIL.Image.open(path.with_suffix(".png")))
        )

    def read_as_arrays(path):
        return by_opencv(
            image=read_with_opencv(path), mask=np.array(PIL.Image.open(path.with_suffix(".png")))
        )

    by_opencv = albumentations(
        A.SmallestMaxSize(list(range(160, 640))),
        A.HorizontalFlip(),
        A.RandomCrop(320, 320, pad_if_needed=True, fill_mask=255),
    )
    rng = np.random.default_rng(0)
    with ty.TableWriter(paths[0].parents[2] / "masks", {"image": ty.Image(), "mask": ty.Mask()}) as writer:
        for path in paths:
            draw_mask(path, rng)
            writer.put({"image": path, "mask": path.with_suffix(".png")})
    both = to_float(recipes.segmentation(v2, fill={tv_tensors.Mask: 255, "others": 0}))
    steps = {
        "image": [*recipes.segmentation(T), T.Normalize(*STATISTICS)],
        "mask": [T.GeometryOf("image", fill=255)],
    }
    return {
        "tensoryard": recipes.loader(writer.close(), steps, fields=None),
        "DataLoader": data_loader(paths, read),
        "Albumentations": data_loader(paths, read_as_arrays),
    }


def detection(_, paths):
    return bench_detection.rt_detr(bench_detection.Coco(paths[0].parents[2]))


# Each recipe's loaders, and the least ratios to its peers.
RECIPES = {
    "Crop and flip": (crop_and_flip, {}),
    "DeiT": (deit, {"DataLoader": 15}),
    "DeiT with Mixup and CutMix": (deit_with_mixing, {"DataLoader": 6}),
    "SimCLR, 2 views": (simclr, {"DataLoader, Pillow's blur": 10, "Albumentations": 3}),
    "DINO, 10 views": (dino, {"DataLoader, Pillow's blur": 10}),
    "Segmentation, 320 pixels": (segmentation, {"DataLoader": 18}),
    "Detection: RT-DETR, 640 pixels": (detection, {"DataLoader": 10}),
}


def run(scratch):
    root = photo_folder(scratch, COUNT)
    table, paths = ty.pack(root, scratch / "table", workers=WORKERS), sorted(root.glob("*/*"))
    rates = {}
    for recipe, (make_loaders, targets) in RECIPES.items():
        rates[recipe] = yield from compared(recipe, make_loaders(table, paths), targets)
        ours, *peers = rates[recipe].values()
        yield Figure(f"{recipe}: to the fastest peer", ours / max(peers), "x")
    title = f"Samples a second from JPEGs to float32 on {WORKERS} cores, and the ratio to the fastest peer"
    (scratch.parent / "recipes.svg").write_text(grouped_chart(title, rates))
