import pickle

import numpy as np
import pytest
import torch

import tensoryard as ty

EPISODES = [4, 4, 4, 9, 2, 2]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("steps")
    schema = {"x": ty.Array("float32", (2,)), "episode_index": ty.Array("int64"), "name": ty.Text()}
    schema |= {"frame_index": ty.Array("int64"), "image": ty.Image(), "raw": ty.Image((4, 6), "raw")}
    images = [np.full((4, 6, 3), 10 * number, np.uint8) for number in range(6)]
    with ty.TableWriter(path, schema) as writer:
        columns = {"x": np.arange(12).reshape(6, 2), "episode_index": EPISODES, "name": list("aaabcc")}
        writer.put_batch(columns | {"frame_index": [0, 1, 2, 0, 0, 1], "image": images, "raw": images})
    return ty.open(path)


@pytest.mark.parametrize("episode", ["episode_index", "name"])
def test_windows_keep_to_their_episode(table, episode):
    rows = ty.windows(table, dict.fromkeys(["x", "image", "raw", "episode_index"], (-1, 0, 2)), episode)
    numbers = torch.tensor([[0, 0, 2], [0, 1, 2], [1, 2, 2], [3, 3, 3], [4, 4, 5], [4, 5, 5]])
    (batch,) = ty.Loader(rows, 6)
    for columns in batch, pickle.loads(pickle.dumps(rows)).take(range(6)):
        assert torch.equal(columns["x"], table.take(range(6))["x"][numbers])
        assert torch.equal(
            columns["x_is_pad"], numbers != torch.arange(6)[:, None] + torch.tensor([-1, 0, 2])
        )
        assert torch.equal(torch.stack(list(columns["image"]))[:, :, 0, 0, 0], 10 * numbers.byte())
        assert torch.equal(columns["raw"][:, :, 2, 3, 5], 10 * numbers.byte())
    assert rows[4]["x"].tolist() == [[8, 9], [8, 9], [10, 11]] and rows[4]["name"] == "c"
    assert rows[4]["image"].shape == (3, 3, 4, 6) and rows.sizes("image").tolist() == [[4, 6]] * 6


def test_windows_are_tables(table, tmp_path):
    rows = ty.windows(table, {"x": [1, 0], "image": [0, 1]})
    both = ty.concat([rows.select([5, 0]), ty.windows(table, {"x": [0, 0], "image": [0, 0]})]).rename(
        {"x": "y"}
    )
    stored = ty.pack(both, tmp_path, workers=1)
    for each in both, stored:
        (batch,) = ty.Loader(each, 8, "quasi_random")
        at = batch.ids.argsort()[:3]
        assert batch["y"][at, :, 0].tolist() == [[10, 10], [2, 0], [0, 0]]
        assert batch["image"][at[1]][:, 0, 0, 0].tolist() == [0, 10]
    assert ty.windows(table, {"x": [1]}, episode=None)[2]["x"].tolist() == [[6, 7]]
    state = ty.Loader(rows, 2).state_dict()
    with pytest.raises(ty.MismatchError):
        ty.Loader(ty.windows(table, {"x": [2, 0], "image": [0, 1]}), 2).load_state_dict(state)


@pytest.mark.parametrize("episode", ["episode_index", "name"])
def test_whole_episodes_may_be_selected_first(table, episode):
    for ids in [4, 5, 0, 1, 2], [3], range(6):
        first = ty.windows(table.select(ids).rename({"x": "y"}), {"y": [-1, 1]}, episode)
        later = ty.windows(table, {"x": [-1, 1]}, episode)
        assert torch.equal(first.take(range(len(ids)))["y"], later.take(ids)["x"])
    with pytest.raises(ValueError, match="parts of episodes"):
        ty.windows(table.select([2, 0]), {"x": [1]}, None)


def test_records_that_are_no_neighbours_are_refused(table, tmp_path):
    selections = table.select([1, 2]), table.drop(["frame_index"]).select([0, 2]).rename({"name": "other"})
    stored = ty.pack(table.select([0, 2]), tmp_path, workers=1)
    for view in *selections, stored, ty.concat([table, table]):
        with pytest.raises(ValueError, match="windows of each whole table first"):
            ty.windows(view, {"x": [0, 1]})


@pytest.mark.parametrize(
    ("offsets", "episode", "words"),
    [
        ({"x": [0.1]}, "name", "not seconds"),
        ({"x": 5}, "name", "list of whole numbers"),
        ({"x": range(10**12)}, "name", "4,096"),
        ({"x": []}, "name", "from 1"),
        ({"name": [0]}, "name", "arrays of one shape"),
        ({"y": [0]}, "name", "no field 'y'"),
        ({"x": [0]}, "run", "episode="),
        ({"x": [0]}, "x", "one number or text"),
    ],
)
def test_bad_arguments(table, offsets, episode, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ty.windows(table, offsets, episode)
