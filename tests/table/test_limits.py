"""Many fields, deep views, and exports that must stay small and safe."""

import io
import pickle

import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import pytest

import tensoryard as ty
from tests.samples import encoded, images, numbers, picture, table_of


def test_views_work_down_to_their_stated_depth():
    one, table = numbers(1), numbers(1)
    for _ in range(49):
        table = ty.concat([table.select(slice(None)), one.select([0])])
    assert pickle.loads(pickle.dumps(table))[0]["x"] == 0
    assert next(iter(ty.Loader(table, 50, "quasi_random")))["x"].tolist() == [0] * 50
    with pytest.raises(ValueError, match="at most 100 deep.*ty.pack"):
        for _ in range(2000):
            table = ty.concat([table.select(slice(None)), one])


def test_views_of_one_kind_do_not_pile_up():
    selected = chained = renamed = one = numbers(1)
    for _ in range(300):
        selected, chained = selected.select([0]), ty.concat([chained, one])
        renamed = renamed.rename({"x": "y"}).rename({"y": "x"})
    assert (selected[0]["x"], len(chained), renamed[0]["x"]) == (0, 301, 0)


def test_an_export_holds_few_long_records_at_a_time_though_short_ones_came_first(tmp_path):
    table = table_of({"x": ty.Bytes()}, {"x": [b"", bytes(4 << 20)]}).select([0] * 3000 + [1] * 20)
    ty.export(table, tmp_path / "t.parquet")
    file = pq.ParquetFile(tmp_path / "t.parquet")
    groups = [file.read_row_group(number) for number in range(file.num_row_groups)]
    assert sum(map(len, groups)) == len(table) and max(group.nbytes for group in groups) < 21 << 20


@pytest.mark.parametrize("name", ["../../up", "/etc/x", "a/../../b", "..\\up", "C:/x", "a\0b"])
def test_a_field_is_no_path_out_of_an_npz_file(tmp_path, name):
    with pytest.raises(ty.SchemaError, match="rename"):
        ty.export(numbers(2).rename({"x": name}), tmp_path / "t.npz")
    assert not list(tmp_path.iterdir())


def test_an_exported_image_shows_what_the_table_gives(tmp_path):
    like_a_jpeg = picture()
    like_a_jpeg.flat[:3], like_a_jpeg.flat[-2:] = (0xFF, 0xD8, 0xFF), (0xFF, 0xD9)
    table = images([like_a_jpeg, encoded(picture(), orientation=6)], exif=False)
    ty.export(table, tmp_path / "t.parquet")
    for record, file in zip(table, pq.read_table(tmp_path / "t.parquet")["image"].to_pylist(), strict=True):
        image = PIL.Image.open(io.BytesIO(file["bytes"]))
        assert image.format == "PNG" and np.array_equal(image, record["image"].permute(1, 2, 0))


def test_sizes_are_upright_and_follow_views():
    table = images([encoded(picture(10, 20), orientation=6), picture(5, 7)])
    both = ty.concat([table.select([1, 0]), images([picture(3, 4)], size=(3, 4), encode="raw")])
    assert both.sizes("image").tolist() == [[5, 7], [20, 10], [3, 4]]
    assert table.select([]).sizes("image").shape == (0, 2)
