"""torchvision's pipelines for images with annotations, as they are written."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard.compat.torchvision import convert
from tests.samples import chw, picture, table_of
from tests.transforms.support import load

pytestmark = pytest.mark.peers
torchvision = pytest.importorskip("torchvision")
v2, tv_tensors = pytest.importorskip("torchvision.transforms.v2"), torchvision.tv_tensors

PIXELS = picture(60, 80)
BOXES = np.array([[5, 8, 25, 30], [40, 20, 30, 35]], np.float32)  # xywh
MASKS = np.zeros((2, 60, 80), bool)
MASKS[0, 8:38, 5:30] = MASKS[1, 20:55, 40:70] = True
GREY = (123.0, 117.0, 104.0)


class FixedSizeCrop(torch.nn.Module):
    """Has the name, module and attributes of the one in torchvision's reference scripts."""

    __module__ = "transforms"

    def __init__(self, size, fill):
        super().__init__()
        (self.crop_height, self.crop_width), self.fill, self.padding_mode = size, fill, "constant"


class DetectionPresetTrain:
    def __init__(self, steps):
        ending = [
            v2.ToImage(),
            v2.ToDtype(torch.float, scale=True),
            v2.ConvertBoundingBoxFormat(tv_tensors.BoundingBoxFormat.XYXY),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ]
        self.transforms = v2.Compose([*steps, *ending])

    def __call__(self, image, target):
        return self.transforms(image, target)


PRESETS = {
    "hflip": [v2.RandomHorizontalFlip()],
    "lsj": [v2.ScaleJitter((96, 96), (0.5, 2)), FixedSizeCrop((96, 96), GREY), v2.RandomHorizontalFlip()],
    "multiscale": [v2.RandomShortestSize((48, 64, 80), 100), v2.RandomHorizontalFlip()],
    "ssd": [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill=defaultdict(lambda: GREY, {tv_tensors.Mask: 0})),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
    ],
    "ssdlite": [v2.RandomIoUCrop(), v2.RandomHorizontalFlip()],
}


def detections(copies=1):
    schema = {
        "image": ty.Image(),
        "boxes": ty.Boxes("xywh", labels="labels"),
        "labels": ty.Array("int64", (None,)),
        "masks": ty.InstanceMasks(),
    }
    return table_of(schema, [[value] * copies for value in (PIXELS, BOXES, np.array([1, 2]), MASKS)])


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_runs_natively_and_each_box_is_on_its_mask(name):
    preset = DetectionPresetTrain(PRESETS[name])
    loader = ty.Loader(detections(60), 60, transforms={"image": convert(preset)})
    (batch,) = loader
    assert all(step["native"] for step in loader.stats()["steps"])
    for image, boxes, labels, masks in zip(*(batch[key] for key in ("image", "boxes", "labels", "masks"))):
        assert image.dtype == torch.float32 and 0.2 < image.max() <= 1
        assert len(boxes) == len(labels) == len(masks) and masks.shape[1:] == image.shape[1:]
        assert torch.allclose(torchvision.ops.masks_to_boxes(masks), boxes, atol=2)
    assert sum(map(len, batch["boxes"])) > 60


def test_a_preset_gives_torchvisions_values():
    preset = DetectionPresetTrain([v2.RandomHorizontalFlip(1), v2.CenterCrop((40, 16)), v2.Pad(3, 9)])
    boxes = tv_tensors.BoundingBoxes(BOXES, format="xywh", canvas_size=(60, 80))
    image, target = preset(chw(PIXELS), {"boxes": boxes, "labels": torch.tensor([1, 2])})
    batch = load(detections(), preset)
    assert torch.allclose(batch["image"][0], image) and batch["labels"][0].tolist() == [2]
    assert torch.equal(batch["boxes"][0], target["boxes"]) and target["labels"].tolist() == [2]


def segmentation():
    return table_of({"image": ty.Image(), "mask": ty.Mask()}, [[PIXELS], [MASKS[1].astype(np.uint8)]])


def test_a_fill_and_a_dtype_for_masks_reach_the_mask():
    fill = {tv_tensors.Image: (1, 2, 3), tv_tensors.Mask: 255}
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    pipeline = v2.Compose(
        [
            v2.ToImage(),
            v2.Pad(5, fill),
            v2.RandomRotation((90, 90), fill=fill),
            v2.ToDtype(dtypes, scale=True),
        ]
    )
    image, mask = pipeline(chw(PIXELS), tv_tensors.Mask(MASKS[1].astype(np.uint8)))
    batch = load(segmentation(), pipeline)
    assert torch.allclose(batch["image"][0], image)
    assert batch["mask"][0].dtype == torch.int64 and torch.equal(batch["mask"][0], mask)


def test_two_fills_for_one_mask_are_refused():
    steps = [v2.Pad(1, {tv_tensors.Mask: number, "others": 0}) for number in (7, 255)]
    with pytest.raises(ValueError, match="a mask has one fill"):
        load(segmentation(), steps)


@pytest.mark.filterwarnings("ignore:convert leaves")
def test_beside_a_mask_a_python_step_is_taken_only_if_it_is_known_to_move_nothing():
    batch = load(segmentation(), [v2.JPEG(90), v2.RandomHorizontalFlip(1)])
    assert np.array_equal(batch["mask"][0], MASKS[1, :, ::-1])
    for step in (v2.ElasticTransform(), v2.Lambda(torch.fliplr), v2.AugMix()):
        with pytest.raises(ValueError, match="PixelsOnly"):
            load(segmentation(), [step])
