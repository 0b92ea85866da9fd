import numpy as np
import PIL.Image
import pytest

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import chw, images, picture, same, table_of
from tests.transforms.scenes import scenes
from tests.transforms.support import load
from tests.transforms.test_annotations import check_sample, samples_of

SIZES = [(40, 90), (90, 41), (50, 52), (45, 100), (61, 60), (100, 45), (30, 31)]


def test_the_buckets_are_kohyas_and_the_nearest_ratio_wins():
    step = T.ResizeToBucket(512**2)
    tall = [(1024, 256), (960, 256), (896, 256), (832, 256), (768, 320), (704, 320), (640, 384), (576, 448)]
    assert step.shapes.tolist() == [*map(list, tall), [512, 512], *(list(each[::-1]) for each in tall[::-1])]
    sizes = np.random.default_rng(0).integers(1, 3000, (1000, 2))
    distances = abs(sizes[:, 1:] / sizes[:, :1] - step.shapes[:, 1] / step.shapes[:, 0])
    assert (step.groups_of(sizes) == distances.argmin(1)).all()


@pytest.mark.parametrize("random_crop", [False, True])
@pytest.mark.parametrize("order", ["sequential", "random"])
def test_each_batch_is_one_bucket_and_the_reported_crop_is_pillows(order, random_crop):
    pictures = [picture(*size) for size in SIZES]
    step = T.ResizeToBucket(buckets=[(32, 32), (24, 48), (48, 24)], random_crop=random_crop, report="corner")
    loader = ty.Loader(images(pictures), 2, order, transforms={"image": [step], "size": T.SizeOf("image")})
    seen = []
    for batch in loader:
        height, width = batch["image"].shape[2:]
        for number, image, (top, left), size in zip(
            batch.ids, batch["image"], batch["corner"], batch["size"].tolist()
        ):
            assert tuple(size) == SIZES[number] and width / height == 2.0 ** round(np.log2(size[1] / size[0]))
            factor = max(height / size[0], width / size[1])
            covering = round(size[1] * factor), round(size[0] * factor)
            whole = chw(PIL.Image.fromarray(pictures[number]).resize(covering, PIL.Image.Resampling.BILINEAR))
            assert (image.int() - whole[:, top : top + height, left : left + width]).abs().max() <= 1
            assert random_crop or (left, top) == ((covering[0] - width) // 2, (covering[1] - height) // 2)
        seen += batch.ids[batch.valid].tolist()
    assert sorted(seen) == list(range(len(SIZES)))


def test_annotations_follow_into_the_bucket():
    steps = [T.RandomHorizontalFlip(), T.ResizeToBucket(80**2, 8, random_crop=True)]
    for batch in ty.Loader(scenes(), 2, transforms={"image": steps}):
        assert batch["mask"].shape == batch["image"][:, 0].shape
        for sample in samples_of(batch):
            check_sample(sample, upright=True)


def test_one_image_can_be_resized_to_its_bucket():
    step = T.ResizeToBucket(32**2, 8)
    assert same(step(chw(picture())), load(images([picture()]), [step])["image"][0].contiguous())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ResizeToBucket()", "either area"),
        ("ResizeToBucket(1024)", "area is in pixels"),
        ("ResizeToBucket(buckets=[(8, 8), (16, 16)])", "no two"),
        ("ResizeToBucket(buckets=[(8, 8)], max_side=9)", "go with area"),
        ("RandomApply([ResizeToBucket(512**2)])", "every sample"),
    ],
)
def test_buckets_that_make_no_sense_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        eval(call, dict(vars(T)))


def test_a_batch_is_grouped_by_one_image_of_each_record():
    schema = {"a": ty.Image(), "b": ty.Image(), "c": ty.Optional(ty.Image())}
    table, step = table_of(schema, [[picture()]] * 3), T.ResizeToBucket(32**2, 8)
    for transforms in {"a": step, "b": step}, {"c": step}:
        with pytest.raises(ValueError, match="one image in each record.*GeometryOf"):
            load(table, transforms)
