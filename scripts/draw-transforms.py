"""Draw the pictures of the transforms in docs/pictures: python scripts/draw-transforms.py"""

import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.cli import main

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"
WIDTH, HEIGHT, TILE, DRAWS, COLUMNS = 128, 96, 72, 4, 3
SHAPES = [  # Class, how to draw it, where, and its colour.
    (1, "ellipse", [92, 8, 116, 32], "#ffd23f"),
    (2, "rectangle", [20, 46, 64, 82], "#f4e3c1"),
    (2, "polygon", [14, 46, 42, 22, 70, 46], "#c8452f"),
    (2, "rectangle", [28, 60, 38, 82], "#6b4226"),
    (2, "rectangle", [46, 54, 57, 65], "#3a6ea5"),
    (3, "rectangle", [94, 66, 100, 86], "#6b4226"),
    (3, "ellipse", [82, 42, 112, 72], "#1f7a3d"),
]
BOXES = [[92, 8, 117, 33], [14, 22, 71, 83], [82, 42, 113, 87]]
STEPS = [
    T.RandomResizedCrop(72),
    T.CenterCrop(56),
    T.RandomCrop(96, padding=16),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.Resize((72, 40)),
    T.RandomRotation(40, "bilinear"),
    T.RandomAffine(10, (0.2, 0.2), (0.6, 1.1), 25, "bilinear"),
    T.RandomPerspective(p=1),
    T.RandomZoomOut(p=1),
    T.Letterbox(72),
    T.Mosaic(36),
    T.RandomResize(24, 54),
    T.RandomShortestSize([24, 40, 54]),
    T.ScaleJitter((72, 72), (0.3, 1)),
    T.ColorJitter(0.5, 0.5, 0.5, 0.2),
    T.RandomPhotometricDistort(),
    T.RandomHSV(),
    T.RandomGrayscale(0.5),
    T.GaussianBlur(15, (0.5, 4)),
    T.RandomSolarize(128),
    T.Cutout(32),
    T.RandomErasing(1),
    T.RandAugment(magnitude=15, interpolation="bilinear"),
    T.TrivialAugmentWide(interpolation="bilinear"),
    T.MixUp(alpha=4, num_classes=2),
    T.CutMix(alpha=4, num_classes=2),
]


def scene() -> tuple[PIL.Image.Image, PIL.Image.Image]:
    """A house, a tree and the sun, and their mask."""
    image, mask = PIL.Image.new("RGB", (WIDTH, HEIGHT), "#8ecae6"), PIL.Image.new("L", (WIDTH, HEIGHT))
    PIL.ImageDraw.Draw(image).rectangle([0, 72, WIDTH, HEIGHT], "#7cb342")
    for number, shape, where, colour in SHAPES:
        getattr(PIL.ImageDraw.Draw(image), shape)(where, colour)
        getattr(PIL.ImageDraw.Draw(mask), shape)(where, number)
    return image, mask


def results_of(step: T.Transform, image: PIL.Image.Image) -> list[torch.Tensor]:
    stripes = np.zeros((HEIGHT, WIDTH, 3), np.uint8) + np.uint8([90, 30, 140])
    stripes[np.arange(HEIGHT) // 12 % 2 == 0] = 255
    with ty.TableWriter(
        None, {"image": ty.Image(size=(HEIGHT, WIDTH)), "label": ty.Array("int64")}
    ) as writer:
        writer.put_batch({"image": [image, stripes], "label": [0, 1]})
    options = (
        {"batch_transforms": [step]}
        if isinstance(step, T.BatchTransform)
        else {"transforms": {"image": [step]}}
    )
    (batch,) = ty.Loader(writer.close(), 2 * DRAWS, seed=3, indices=[0, 1] * DRAWS, **options)
    return list(batch["image"][::2])


def draw_steps(image: PIL.Image.Image) -> None:
    cell_width, cell_height = DRAWS * (TILE + 2) + 14, TILE + 22
    sheet = PIL.Image.new("RGB", (COLUMNS * cell_width, -(-len(STEPS) // COLUMNS) * cell_height), "white")
    for number, step in enumerate(STEPS):
        left, top = number % COLUMNS * cell_width + 6, number // COLUMNS * cell_height + 2
        PIL.ImageDraw.Draw(sheet).text((left, top), step.name, "black", font_size=12)
        for draw, result in enumerate(results_of(step, image)):
            tile = PIL.Image.fromarray(result.permute(1, 2, 0).numpy())
            tile.thumbnail((TILE, TILE))
            sheet.paste(tile, (left + draw * (TILE + 2), top + 16))
    sheet.quantize(dither=PIL.Image.Dither.NONE).save(PICTURES / "transforms.png", optimize=True)


def draw_masks_and_boxes(image: PIL.Image.Image, mask: PIL.Image.Image) -> None:
    schema = {"image": ty.Image(), "mask": ty.Mask(), "boxes": ty.Boxes()}
    with tempfile.TemporaryDirectory() as folder:
        with ty.TableWriter(f"{folder}/table", schema) as writer:
            writer.put_batch([[image] * 8, [mask] * 8, [BOXES] * 8])
        out = f"--out={PICTURES / 'masks-and-boxes.png'}"
        main(["show", f"{folder}/table", "--augment", "--size=96", out], standalone_mode=False)


if __name__ == "__main__":
    draw_steps(scene()[0])
    draw_masks_and_boxes(*scene())
