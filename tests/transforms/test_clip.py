import numpy as np
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.videos import distance, plain_decode, scenes, video_file

TICKS = np.cumsum(np.arange(20) % 3 * 2 + 1)
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    files = [
        video_file(scenes(40)),
        video_file(scenes(5, seed=1)),
        video_file(scenes(20, 32, 48), ticks=TICKS),
    ]
    files.append(video_file(scenes(40, seed=2), container="matroska"))
    path = tmp_path_factory.mktemp("videos")
    with ty.TableWriter(path, {"video": ty.Video(), "label": ty.Array("int64")}) as writer:
        writer.put_batch({"video": files, "label": [0, 1, 2, 3]})
    return ty.open(path)


def load(table, steps, **options):
    entries = steps if isinstance(steps, dict) else {"video": steps}
    (batch,) = ty.Loader(table, len(table), transforms=entries, **{"processes": 0} | options)
    return batch


def numbers_of(table, record, clip, count=1):
    whole = table[record]["video"].float().flatten(1)
    clips = load(table.select([record] * count), [clip])["video"]
    return [torch.cdist(each.float().flatten(1), whole).argmin(1).tolist() for each in clips]


@pytest.mark.parametrize(
    ("record", "clip", "numbers"),
    [
        (0, T.Clip(4, stride=4, start=3), [3, 7, 11, 15]),
        (0, T.Clip(4, stride=4, start="center"), [13, 17, 21, 25]),
        (0, T.Clip(4, start="center"), [5, 15, 25, 35]),
        (0, T.Clip(4, start=20), [20, 25, 30, 35]),
        (0, T.Clip(4, fps=4, start=1), [1, 8, 16, 23]),
        (3, T.Clip(4, fps=10, start=1), [1, 4, 7, 10]),
        (1, T.Clip(4, stride=3), [0, 3, 4, 4]),
        (1, T.Clip(2, stride=1, start=9), [4, 4]),
        (2, T.Clip(5, fps=10, start=0), [0, 1, 1, 3, 4]),
    ],
)
def test_which_frames_are_taken(table, record, clip, numbers):
    assert numbers_of(table, record, clip) == [numbers]


def test_a_dropped_frame_does_not_shift_the_others_in_matroska(tmp_path):
    data = video_file(scenes(20), container="matroska", ticks=[*range(18), 19, 20])
    with ty.TableWriter(tmp_path, {"video": ty.Video()}) as writer:
        writer.put({"video": data})
    table = ty.open(tmp_path)
    assert numbers_of(table, 0, T.Clip(21, fps=30)) == [[*range(18), 17, 18, 19]]
    assert numbers_of(table, 0, T.Clip(5, fps=15, start=2)) == [[2, 4, 6, 8, 10]]


def test_a_random_start_is_any_at_which_the_clip_fits(table):
    assert {tuple(each) for each in numbers_of(table, 1, T.Clip(2, 2), 40)} == {(0, 2), (1, 3), (2, 4)}
    assert {each[0] for each in numbers_of(table, 2, T.Clip(2, fps=0.6), 40)} == {0, 1}


STEPS = [
    T.RandomResizedCrop(24),
    T.RandomHorizontalFlip(),
    T.RandAugment(),
    T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.GaussianBlur(3)]),
    T.RandomRotation(20),
    T.Normalize(MEAN, STD),
    T.RandomErasing(0.7),
]


@pytest.mark.parametrize("later", [[], [T.RandomCrop(16)]])
def test_image_steps_do_to_every_frame_what_they_do_to_an_image(table, tmp_path, later):
    clip = T.Clip(3, 2, start=0)
    loader = ty.Loader(table, 4, transforms={"video": [clip, *STEPS, *later]}, processes=0)
    (batch,) = loader
    side = 16 if later else 24
    assert batch["video"].shape == (4, 3, 3, side, side)
    for at, number in enumerate([0, 2, 4]):
        with ty.TableWriter(tmp_path / str(at), {"video": ty.Image()}) as writer:
            writer.put_batch({"video": [record["video"][number] for record in table]})
        # The flip never happens, and gives the steps the places, and so the draws, that they have above.
        images = load(ty.open(tmp_path / str(at)), [T.RandomHorizontalFlip(0), *STEPS, *later])["video"]
        assert torch.allclose(batch["video"][:, at], images, atol=1e-5)


def test_views_padding_and_half_floats(table):
    views = T.Views(
        "video", [T.Clip(2, 3), T.Resize((8, 12)), T.Normalize(MEAN, STD, torch.bfloat16)], count=3
    )
    entries = {"clips": views, "video": [T.Clip(2, fps=30, start=0), T.Pad(mask="mask")]}
    batch = load(table, entries, processes=1)
    assert torch.equal(batch["clips"], load(table, entries)["clips"])
    assert batch["clips"].shape == (4, 3, 2, 3, 8, 12) and batch["clips"].dtype == torch.bfloat16
    assert not torch.equal(batch["clips"][0, 0], batch["clips"][0, 1])
    assert batch["video"].shape == (4, 2, 3, 48, 64) and batch["mask"][2].sum() == 32 * 48
    assert torch.equal(batch["video"][2, :, :, :32, :48], table[2]["video"][[0, 0]])
    assert torch.equal(load(table, {}, processes=1)["video"][1], table[1]["video"])


def test_clips_are_mixed_as_wholes(table):
    steps = [T.Clip(3, 1), T.Resize((16, 16)), T.Normalize(MEAN, STD)]
    plain = load(table, steps)["video"]
    batch = load(table, steps, batch_transforms=[T.MixUp(num_classes=4, image="video")])
    own = batch["label"][0, 0]
    assert torch.allclose(batch["video"][0], own * plain[0] + (1 - own) * plain[1], atol=1e-5)
    batch = load(table, steps, batch_transforms=[T.CutMix(num_classes=4, image="video")])
    swapped = (batch["video"][0] != plain[0]).any(1)
    assert (swapped == swapped[0]).all() and swapped.float().mean() == pytest.approx(batch["label"][0, 1])


def test_results_are_the_same_on_any_ranks_and_in_processes(table):
    entries = {"video": [T.Clip(3, 2), *STEPS]}
    whole = load(table, entries, order="random", processes=None, workers=1)
    by_id = dict(zip(whole.ids.tolist(), whole["video"]))
    for rank in range(2):
        (batch,) = ty.Loader(table, 2, "random", transforms=entries, rank=rank, world_size=2, processes=0)
        assert all(torch.equal(clip, by_id[i]) for i, clip in zip(batch.ids.tolist(), batch["video"]))


@pytest.mark.parametrize("size", [[], [T.Resize((96, 96))]])
def test_large_batches_from_a_process_outlive_the_next_ones(table, size):
    """The process renders them into memory that it shares with the loader, and uses that again."""
    entries = {"video": [T.Clip(8, 2), *size], "small": T.Views("video", [T.Clip(1), T.CenterCrop(8)])}
    here, there = (
        list(ty.Loader(table.select([2, 0, 1, 3] * 3), 2, transforms=entries, processes=count))
        for count in (0, 1)
    )
    for one, other in zip(here, there, strict=True):
        assert all(torch.equal(*pair) for name in entries for pair in zip(one[name], other[name]))


def test_optional_videos_and_concatenated_tables(table, tmp_path):
    data = video_file(scenes(6))
    with ty.TableWriter(tmp_path, {"video": ty.Optional(ty.Video())}) as writer:
        writer.put_batch({"video": [None, data]})
    nothing, clip = load(ty.open(tmp_path), [T.Clip(2, 4, start=1), T.CenterCrop((48, 64))])["video"]
    assert nothing is None and distance(clip, plain_decode(data)[[1, 5]]) <= 3
    both = ty.concat([table.select([1]), table]).select([0, 3, 2])
    clips = load(both, [T.Clip(1, 1, start=2)])["video"]
    assert all(torch.equal(clip[0], table[i]["video"][2]) for clip, i in zip(clips, [1, 2, 1]))


@pytest.mark.parametrize("processes", [0, 1])
def test_nested_videos_give_the_clips_of_their_values(tmp_path, processes):
    files = [video_file(scenes(12, seed=seed)) for seed in range(3)]
    plain = [plain_decode(data) for data in files]
    maybe = ty.Optional(ty.Video())
    schema = {"one": maybe, "some": ty.ListOf(maybe), "groups": ty.Optional(ty.ListOf(ty.ListOf(ty.Video())))}
    with ty.TableWriter(tmp_path, schema) as writer:
        writer.put({"one": None, "some": [], "groups": None})
        writer.put({"one": None, "some": [None], "groups": [[]]})
        writer.put({"one": files[0], "some": [files[1], None, files[2]], "groups": [files[:2], [files[2]]]})
    table = ty.open(tmp_path)
    entries = {name: [T.Clip(2, 3)] for name in schema} | {"views": T.Views("some", [T.Clip(2, 3)], count=2)}
    empty, full = ty.Loader(table, 2, transforms=entries, processes=processes)
    assert (empty["one"], empty["some"], empty["groups"]) == ([None, None], [[], [None]], [None, [[]]])
    (one,), (some,), (groups,), (views,) = (full[name] for name in entries)
    assert some[1] is None and views[1] is None
    clips = [one, some[0], some[2], *groups[0], *groups[1], *views[0], *views[2]]
    for clip, number in zip(clips, [0, 1, 2, 0, 1, 2, 1, 1, 2, 2], strict=True):
        assert min(distance(clip, plain[number][[first, first + 3]]) for first in range(9)) <= 3
    whole = load(table, {}, processes=processes)
    assert distance(whole["groups"][2][1][0], plain[2]) <= 3 and distance(table[2]["some"][0], plain[1]) <= 3
    assert table.take([0, 1], decode=False)["some"] == [[], [None]]
    assert table.take([2], decode=False)["groups"] == [[files[:2], [files[2]]]]
    ty.export(tmp_path, tmp_path / "all.parquet")


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"video": [T.Resize(8)]}, "put T.Clip"),
        ({"video": [T.Clip(2), T.Clip(2)]}, "first step"),
        ({"video": [T.RandomApply([T.Clip(2)])]}, "Clip"),
        ({"label": [T.Clip(2)]}, "takes a ty.Video"),
        ({"video": [T.Clip(2), T.Normalize([124] * 3, [58] * 3)]}, "in levels"),
    ],
)
def test_misplaced_steps_are_refused(table, entries, words):
    with pytest.raises(ValueError, match=words):
        ty.Loader(table, 2, transforms=entries)


@pytest.mark.parametrize(
    "options", [{"stride": 0}, {"stride": 2, "fps": 2}, {"fps": 0}, {"start": "end"}, {"start": -1}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match="stride|fps|start"):
        T.Clip(4, **options)
