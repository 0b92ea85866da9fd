import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.image import kernel_counts
from tests.samples import encoded, picture, psnr, same, table_of
from tests.transforms.support import load


@pytest.fixture(scope="module")
def table():
    photos = [encoded(picture(40 + i, 70 - i, seed=i)) for i in range(16)]
    return table_of({"image": ty.Image(), "label": ty.Array("int64")}, [photos, list(range(16))])


def test_all_views_of_a_sample_share_one_decode_and_have_their_own_draws(table):
    crop, before = [T.RandomResizedCrop(16)], kernel_counts()
    views = {
        "a": T.Views("image", crop, count=3),
        "b": T.Views("image", crop),
        "c": T.Views("image", crop, 1),
    }
    batch = load(table, views)
    assert sum(count for kernel, count in (kernel_counts() - before).items() if "decode" in kernel) == 16
    shapes = {name: tuple(column.shape[:-3]) for name, column in batch.items()}
    assert list(shapes.items()) == [("label", ()), ("a", (16, 3)), ("b", (16,)), ("c", (16, 1))]
    assert len(torch.cat([batch["a"].flatten(0, 1), batch["b"], batch["c"][:, 0]]).unique(dim=0)) == 16 * 5


def test_each_view_shows_its_own_sample_and_box(table):
    views = T.Views("image", [T.RandomResizedCrop(16, report="box")], count=2)
    batch = load(table, {"views": views, "image": []})
    for whole, crops, boxes in zip(batch["image"], batch["views"], batch["box"].tolist()):
        for crop, (left, top, width, height) in zip(crops, boxes):
            assert psnr(crop, T.Resize((16, 16))(whole[:, top : top + height, left : left + width])) > 38


def test_views_of_any_size_of_other_fields_and_with_python_steps(table):
    views = {
        "whole": T.Views("image", [], count=2),
        "dark": T.Views("image", [T.CenterCrop(8), lambda image: image // 2], count=2),
        "twice": T.Views("label", [], count=2),
    }
    batch = load(table, views, fields=[])
    assert list(batch) == list(views) and same(batch["whole"][3], [table[3]["image"]] * 2)
    assert same(batch["dark"][:, 1], load(table, [T.CenterCrop(8)])["image"] // 2)
    assert batch["twice"].tolist() == [[i, i] for i in range(16)]


def test_a_whole_recipe_is_the_same_on_any_number_of_ranks_and_workers(table):
    steps = [
        T.RandomChoice([T.RandomResizedCrop(16, interpolation=["bilinear", "bicubic"]), T.CenterCrop(16)]),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1), T.GaussianBlur(5)], 0.8),
        T.RandAugment(),
        T.Normalize(0.5, 0.25),
        T.RandomErasing(value="random"),
    ]
    options = {
        "transforms": {"image": steps, "small": T.Views("image", [T.RandomResizedCrop(8), *steps[1:]], 3)},
        "batch_transforms": [T.RandomChoice([T.MixUp(num_classes=16), T.CutMix(num_classes=16)])],
    }

    def epoch(world_size, workers):
        loaders = [
            ty.Loader(
                table, 8 // world_size, "random", workers=workers, rank=r, world_size=world_size, **options
            )
            for r in range(world_size)
        ]
        assert all(step["native"] for step in loaders[0].stats()["steps"])
        batches = [batch for step in zip(*loaders) for batch in step]
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    assert same(epoch(1, workers=0), epoch(4, workers=2))


def test_bad_views_are_refused(table):
    with pytest.raises(ValueError, match="count must be"):
        T.Views("image", [], count=0)
    with pytest.raises(ValueError, match="'photo', but the fields are"):
        load(table, {"a": T.Views("photo", [])})
    with pytest.raises(ValueError, match="name of another column"):
        load(table, {"a": T.Views("image", [T.RandomResizedCrop(8, report="label")])})


def test_processes_give_the_batches_of_threads(table):
    steps = [T.RandomResizedCrop(8), T.RandomApply([lambda image: 255 - image]), T.Normalize(0, 1)]
    options = {
        "transforms": {"image": T.Views("image", steps, count=2)},
        "batch_transforms": [T.MixUp(num_classes=16)],
    }
    assert same(*(list(map(dict, ty.Loader(table, 8, processes=n, **options))) for n in (0, 1)))
