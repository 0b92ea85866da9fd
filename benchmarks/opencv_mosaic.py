"""YOLO's training steps on OpenCV and NumPy, as the peer of bench_detection.py."""

import cv2
import numpy as np
import torch

SIDE, GREY = 640, (114, 114, 114)


class Mosaics:
    """Over the files and boxes of a torchvision CocoDetection."""

    def __init__(self, dataset):
        self.samples = []
        for number in dataset.ids:
            objects = dataset.coco.imgToAnns[number]
            boxes = np.array([each["bbox"] for each in objects], np.float32)
            boxes[:, 2:] += boxes[:, :2]
            path = f"{dataset.root}/{dataset.coco.imgs[number]['file_name']}"
            self.samples.append((path, boxes, np.array([each["category_id"] for each in objects])))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        chosen = [self.samples[each] for each in (index, *rng.integers(len(self), size=3))]
        image, boxes = joined(rng, chosen)
        image, boxes, kept = scaled_and_shifted(rng, image, boxes)
        image = with_hsv_gains(rng, image)
        if rng.random() < 0.5:
            image, boxes[:, [0, 2]] = cv2.flip(image, 1), SIDE - boxes[:, [2, 0]]
        labels = np.concatenate([labels for _, _, labels in chosen])
        return torch.from_numpy(image).permute(2, 0, 1), boxes[kept], labels[kept]


def joined(rng, samples):
    canvas, moved = np.full((2 * SIDE, 2 * SIDE, 3), GREY[0], np.uint8), []
    meeting = rng.integers(SIDE // 2, 3 * SIDE // 2, 2)
    for (path, boxes, _), ends_there in zip(samples, [(1, 1), (0, 1), (1, 0), (0, 0)]):
        tile = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        if (scale := SIDE / max(tile.shape)) != 1:
            tile = cv2.resize(tile, None, fx=scale, fy=scale)
        size = np.array(tile.shape[1::-1])
        corner = meeting - size * ends_there
        (left, top), (right, bottom) = corner.clip(0), (corner + size).clip(max=2 * SIDE)
        canvas[top:bottom, left:right] = tile[
            top - corner[1] : bottom - corner[1], left - corner[0] : right - corner[0]
        ]
        moved.append(boxes * scale + np.tile(corner, 2))
    return canvas, np.concatenate(moved).clip(0, 2 * SIDE)


def scaled_and_shifted(rng, canvas, boxes):
    scale = rng.uniform(0.5, 1.5)
    shift = rng.uniform(0.4, 0.6, 2) * SIDE - scale * SIDE
    image = cv2.warpAffine(canvas, np.c_[scale * np.eye(2), shift], (SIDE, SIDE), borderValue=GREY)
    whole = boxes * scale + np.tile(shift, 2)
    seen = whole.clip(0, SIDE)
    whole_sides, sides = (each[:, 2:] - each[:, :2] for each in (whole, seen))
    return image, seen, (sides > 2).all(1) & (sides.prod(1) > 0.1 * whole_sides.prod(1))


def with_hsv_gains(rng, image):
    hue, saturation, value = rng.uniform(-1, 1, 3) * (0.015, 0.7, 0.4)
    levels = np.arange(256)
    table = np.c_[(levels + 180 * hue) % 180, levels * (1 + saturation), levels * (1 + value)]
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table.clip(0, 255).astype(np.uint8)[None])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
