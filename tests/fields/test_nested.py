"""Optional and ListOf."""

import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import tensoryard as ty
from tensoryard.fields import ListOf
from tensoryard.fields._field import spans_of
from tensoryard.format import Output
from tests.samples import chw, encoded, picture, same, table_of

PIXELS = [picture(6, 8, seed) for seed in range(3)]
# A field, and three values as they go in and as they come out.
LEAVES = {
    "number": (ty.Array("int16"), [0, -1, 7], [torch.tensor(n, dtype=torch.int16) for n in (0, -1, 7)]),
    "tokens": (
        ty.Array("int64", [None]),
        [[], [1], [2, 3]],
        [torch.tensor(t).long() for t in ([], [1], [2, 3])],
    ),
    "text": (ty.Text(), ["", "a", "жук"], ["", "a", "жук"]),
    "bytes": (ty.Bytes(), [b"", b"\0", b"ab"], [b"", b"\0", b"ab"]),
    "json": (ty.Json(), [{}, [1], "x"], [{}, [1], "x"]),
    "image": (ty.Image(), [encoded(PIXELS[0], "PNG"), *PIXELS[1:]], list(map(chw, PIXELS))),
    "plain pixels": (ty.Image((6, 8), "raw"), PIXELS, list(map(chw, PIXELS))),
}
NESTINGS = {
    "optional": (ty.Optional, lambda a, b, c: [None, a, b, None, c]),
    "list": (ty.ListOf, lambda a, b, c: [[], [a], [b, c, a], [], [c]]),
    "all": (
        lambda field: ty.Optional(ty.ListOf(ty.ListOf(ty.Optional(field)))),
        lambda a, b, c: [None, [], [[], [None, a]], [[b, c], [None]], [[a]]],
    ),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("leaf", LEAVES)
def test_values_come_back_by_every_way(tmp_path, leaf, nesting):
    (field, given, expected), (nest, arrange) = LEAVES[leaf], NESTINGS[nesting]
    schema, given, expected = {"x": nest(field)}, arrange(*given), arrange(*expected)
    with ty.TableWriter(tmp_path / "t", schema) as writer:
        writer.put({"x": given[0]})
        writer.flush()
        writer.put_batch({"x": given[1:]})
        assert same(writer.get(2)["x"], expected[2])
    table = ty.open(tmp_path / "t")
    assert table.schema == schema
    assert same([record["x"] for record in pickle.loads(pickle.dumps(table))], expected)
    for ids in ([4, 2, 0, 2], [0], []):
        assert same(table.take(ids)["x"], [expected[i] for i in ids])
    view = ty.concat([table.select([2]), table]).rename({"x": "y"})
    assert same([value for batch in ty.Loader(view, 4) for value in batch["y"]], [expected[2], *expected])
    assert same(ty.pack(table, tmp_path / "copy", workers=0).take(range(5))["x"], expected)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_an_export_has_nulls_and_lists(tmp_path, nesting):
    nest, arrange = NESTINGS[nesting]
    jpeg = encoded(picture())
    columns = {name: arrange(*LEAVES[name][1]) for name in ("number", "tokens", "text")}
    schema = {name: nest(LEAVES[name][0]) for name in columns} | {"image": nest(ty.Image())}
    ty.export(table_of(schema, columns | {"image": arrange(jpeg, jpeg, jpeg)}), tmp_path / "t.parquet")
    files = arrange(*[{"bytes": jpeg, "path": None}] * 3)
    assert pq.read_table(tmp_path / "t.parquet").to_pydict() == columns | {"image": files}


def test_lengths_and_sizes_count_none_as_nothing():
    schema = {
        "pair": ty.Optional(ty.Array("int8", 2)),
        "images": ty.Optional(ty.ListOf(ty.Image())),
        "image": ty.Optional(ty.Image((6, 8), "raw")),
    }
    table = table_of(schema, {"pair": [None, [1, 2]], "images": [PIXELS, None], "image": [None, PIXELS[0]]})
    assert table.lengths("pair").tolist() == [0, 2]
    assert table.lengths("images").tolist() == [3, 0]
    assert table.sizes("image").tolist() == [[0, 0], [6, 8]]
    with pytest.raises(ValueError, match="no size"):
        table.sizes("images")


def test_a_table_with_nulls_joins_one_without():
    plain = table_of({"x": ty.Image((6, 8), "raw")}, {"x": PIXELS[:1]})
    with_nulls = table_of({"x": ty.Optional(ty.Image())}, {"x": [None, PIXELS[1]]})
    expected = [chw(PIXELS[0]), None, chw(PIXELS[1])]
    assert same(ty.concat([plain, with_nulls]).take([0, 1, 2])["x"], expected)
    assert same([record["x"] for record in ty.concat([with_nulls, plain])], expected[1:] + expected[:1])


def test_image_options_reach_the_images_inside(tmp_path):
    table = table_of({"x": ty.ListOf(ty.Image())}, {"x": [[encoded(picture(20, 40)), PIXELS[0]]]})
    small = ty.pack(table, tmp_path / "t", {"x": table.schema["x"].with_options(max_side=10)}, workers=0)
    assert [tuple(image.shape) for image in small[0]["x"]] == [(3, 5, 10), (3, 6, 8)]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        (ty.Text(), None, "record 0, field 'x'.*ty.Optional"),
        (ty.ListOf(ty.Text()), ["a", None], "value 1.*ty.Optional"),
        (ty.ListOf(ty.Text()), "abc", "expected a list, got str"),
        (ty.ListOf(ty.Text()), ["a", 5], "value 1: expected str"),
        (ty.ListOf(ty.Image()), picture(), "expected a list"),  # Not a list of its rows.
    ],
)
def test_a_bad_value_is_named(field, value, cause):
    with pytest.raises(ty.SchemaError, match=cause):
        ty.TableWriter(None, {"x": field}).put({"x": value})


def test_what_cannot_be_nested_is_refused():
    for make, cause in [
        (lambda: ty.Optional(ty.Text), "takes a field"),
        (lambda: ty.ListOf(ty.Mask()), "no image"),
    ]:
        with pytest.raises(ty.SchemaError, match=cause):
            make()


@pytest.mark.parametrize("sizes", [[4, 9], [-4, 12], [2, 6], [2**62] * 4 + [8]])
def test_sizes_that_do_not_fit_their_bytes_are_damage(sizes):
    spans = spans_of([bytes(8), np.array(sizes).tobytes()])
    with pytest.raises(ty.CorruptError):
        ListOf(ty.Array("int32")).lazy_column(spans, np.zeros(1)).decode(Output())
