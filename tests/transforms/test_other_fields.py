"""Steps on `Optional` and `ListOf` columns, on native pixels, and on very many columns."""

import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import images, picture, same, table_of
from tests.transforms.support import lines_for_each_sample, lines_run, load

CROP = T.RandomResizedCrop(8, report="box")
PICTURES = [picture(20 + row, 30, row) for row in range(3)]


def test_steps_pass_over_none_and_draw_as_if_there_were_none():
    table = table_of({"image": ty.Optional(ty.Image())}, [[PICTURES[0], None, PICTURES[2]]])
    transforms = {"image": [CROP, T.PixelsOnly(abs), T.Normalize(0, 1)], "size": T.SizeOf("image")}
    batch, whole = load(table, transforms), load(images(PICTURES), transforms)
    for name in ("image", "box", "size"):
        assert same(batch[name], [whole[name][0], None, whole[name][2]])
    assert dict(load(table.select([1]), transforms)) == {"image": [None], "box": [None], "size": [None]}


def test_each_value_of_a_list_has_its_own_draws_in_any_batch():
    lists = [[PICTURES[0]] * 3, [], None, [PICTURES[0], None]]
    table = table_of({"image": ty.Optional(ty.ListOf(ty.Optional(ty.Image())))}, [lists])
    batch = load(table, [CROP])
    assert batch["image"][1:3] == [[], None] and batch["image"][3][1] is None
    boxes = [*batch["box"][0], batch["box"][3][0]]
    assert len({tuple(box.tolist()) for box in boxes}) == 4 and batch["image"][0][2].shape == (3, 8, 8)
    one_by_one = [each["image"][0] for each in ty.Loader(table, 1, transforms={"image": [CROP]})]
    assert same(one_by_one, batch["image"])
    views = load(table, {"views": T.Views("image", [T.RandomCrop(8)], count=2)})["views"]
    assert views[0][1].shape == (2, 3, 8, 8) and views[2] is None


def test_lists_follow_lists_value_by_value():
    frames, schema = [PICTURES[:2], PICTURES[2:]], dict.fromkeys("ab", ty.ListOf(ty.Image()))
    transforms = {"a": [T.RandomCrop(8)], "b": [T.GeometryOf("a")]}
    batch = load(table_of(schema, [frames, frames]), transforms)
    assert same(batch["a"], batch["b"])
    with pytest.raises(ValueError, match="record 0 has 1 of 'b' and 2 of 'a'"):
        load(table_of(schema, [frames, frames[::-1]]), transforms)


def test_python_steps_and_pad_see_only_the_values():
    schema = {"words": ty.ListOf(ty.Text()), "tokens": ty.Optional(ty.Array("int64", (None,)))}
    table = table_of(schema, [[["a", "b"], [], ["c"]], [[1], None, [2, 3]]])
    batch = load(table, {"words": [str.upper], "tokens": [T.Pad(mask="real")]})
    assert batch["words"] == [["A", "B"], [], ["C"]]
    assert (
        same(batch["tokens"], [torch.tensor([1, 0]), None, torch.tensor([2, 3])]) and batch["real"][1] is None
    )


@pytest.mark.parametrize(
    ("dtype", "most"), [("uint8", 255), ("uint16", 65535), ("int16", 32767), ("float32", 1)]
)
def test_native_pixels_take_every_geometric_step_and_normalize(dtype, most):
    bands = [np.concatenate([pixels, pixels[..., :2]], 2) * (most / 255) for pixels in PICTURES]
    native = images(
        [torch.from_numpy(each.astype(dtype)).permute(2, 0, 1) for each in bands], pixels="native"
    )
    steps = [
        T.Mosaic(24, fill=0),
        T.RandomZoomOut(),
        T.RandomHorizontalFlip(),
        T.RandomAffine(20, interpolation="bilinear"),
        T.RandomPerspective(),
        T.RandomResizedCrop(16),
        T.Letterbox(20, fill=0),
        T.Normalize(0.5, 0.25),
    ]
    ours, rgb = load(native, steps)["image"], load(images(PICTURES), steps)["image"]
    assert ours.shape == (3, 5, 20, 20) and ours.dtype == torch.float32
    assert (ours[:, :3] - rgb).abs().max() < 0.1 and same(ours[:, :2], ours[:, 3:])
    assert lines_for_each_sample(native, steps, 10) < 0.5


def test_statistics_in_the_wrong_unit_for_sixteen_bits_are_refused():
    pixels = [torch.full((1, 4, 4), 65535, dtype=torch.uint16)]
    native, array = (
        images(pixels, pixels="native"),
        table_of({"image": ty.Array("uint16", (1, 4, 4))}, [pixels]),
    )
    fractions, levels = T.Normalize(0.5, 0.5), T.Normalize(32767.5, 32767.5)
    assert (load(native, [fractions])["image"][0] == 1).all() and (load(array, [levels])["image"] == 1).all()
    with pytest.raises(ValueError, match="divide mean and std by 65535"):
        load(native, [levels])
    with pytest.raises(ValueError, match="multiply mean and std by 65535"):
        load(array, [fractions])


def test_the_work_grows_no_faster_than_the_number_of_fields():
    def work(count):
        names = [f"field{number}" for number in range(count)]
        table = table_of(dict.fromkeys(names, ty.Array("int64", (None,))), [[[1]]] * count)
        return lines_run(lambda: load(table, {name: [T.Pad(mask=f"{name}_mask")] for name in names}))

    _, few, many = map(work, (1, 50, 200))  # The first fills caches.
    assert many < 4.2 * few
