import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_hexdigest

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.table import reader_of
from tests.samples import numbers, same, table_of
from tests.text.support import documents, everything, lognormal, pieces

PAD, EOS = -1, -2
METHODS = ["cut", "best_fit"]
TOKENS = ty.Array("int32", (None,))
some_lengths = st.lists(st.integers(0, 12) | st.sampled_from([0, 0, 16, 150]), max_size=60)


def check_tokens(table, length, method, eos):
    rows = everything(ty.sequences(table, length, method=method, eos=eos, pad=PAD))
    found = pieces(rows, PAD)
    whole = [each.tolist() + ([] if eos is None else [eos]) for each in everything(table)["tokens"]]
    if method == "cut":
        stream = [token for document in whole for token in document]
        assert rows["input_ids"].flatten().tolist() == stream + [PAD] * (-len(stream) % length)
        starts = set(np.cumsum([0, *map(len, whole)]).tolist()) | set(range(0, len(stream), length))
        sizes = [len(piece) for row in found for piece in row]
        assert np.cumsum([0, *sizes]).tolist() == sorted(starts)
    else:
        cut = [document[at : at + length] for document in whole for at in range(0, len(document), length)]
        assert sorted(piece for row in found for piece in row) == sorted(cut)
        assert all(found)
    ignored = (rows["position_ids"] == 0) | (rows["input_ids"] == PAD)
    assert same(rows["labels"], rows["input_ids"].masked_fill(ignored, -100))


@given(some_lengths, st.integers(1, 20), st.sampled_from(METHODS), st.sampled_from([None, EOS]))
def test_every_token_comes_exactly_once(lengths, length, method, eos):
    with mock.patch("tensoryard.table._part_writer.PART_BYTES", 300):
        check_tokens(documents(lengths), length, method, eos)


@settings(max_examples=25)
@given(some_lengths, some_lengths, st.sampled_from(METHODS), st.randoms(use_true_random=False))
def test_documents_may_be_any_view(first, second, method, random):
    one = documents(first).rename({"tokens": "ids"}).with_columns(numbers(len(first)))
    other = documents(second, first=10_000)
    chosen = other.select(random.sample(range(len(other)), len(other) // 2))
    table = ty.concat([one.drop("x").rename({"ids": "tokens"}), chosen, other, documents(first), other])
    check_tokens(table, 7, method, EOS)
    check_tokens(table.select(slice(None, None, -2)), 7, method, None)


@pytest.mark.parametrize("method", METHODS)
def test_many_documents_across_parts_and_chunks(method, tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr("tensoryard.text._documents._MOST_MARKS", 64)  # As for billions of documents.
    monkeypatch.setattr("tensoryard.text._packing._DOCUMENTS_AT_A_TIME", 4500)
    check_tokens(documents(lognormal(6000, mean=6), tmp_path), 64, method, EOS)


def test_rows_of_one_length_are_documents_too():
    table = table_of({"ids": ty.Array("uint16", (3,))}, [[[1, 2, 3], [4, 5, 65535]]])
    assert everything(ty.sequences(table, 4, "ids"))["input_ids"].tolist() == [[1, 2, 3, 4], [5, 65535, 0, 0]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["bool", "int64"])
def test_a_mask_sets_labels_and_the_eos_follows_the_last_token(method, dtype):
    schema = {"tokens": TOKENS, "reply": ty.Array(dtype, (None,))}
    table = table_of(schema, [[[1, 2, 3], [4, 5, 6]], [[0, 0, 1], [1, 1, 0]]])
    record = ty.sequences(table, 9, method=method, eos=9, mask="reply")[0]
    assert record["input_ids"].tolist() == [1, 2, 3, 9, 4, 5, 6, 9, 0]
    assert record["labels"].tolist() == [-100, -100, 3, 9, -100, 5, -100, -100, -100]
    halves = ty.sequences(table, 2, method=method, eos=9, mask="reply", too_long="cut")
    assert everything(halves)["labels"][:, 1].tolist() == [-100, 9, 5, -100]


def test_a_mask_of_another_length_is_refused():
    schema = {"tokens": TOKENS, "reply": TOKENS}
    with pytest.raises(ty.MismatchError, match="document 1 has 2 tokens, and its mask 3.*'reply'"):
        ty.sequences(table_of(schema, [[[1], [1, 2]], [[1], [1, 1, 1]]]), 4, mask="reply")
    same_total = ty.sequences(table_of(schema, [[[1], [1, 2]], [[1, 1], [1]]]), 4, mask="reply")
    with pytest.raises(ty.MismatchError, match="document 0 has 1 tokens, and its mask 2"):
        same_total[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length must be an integer from 1"),
        ({"length": 2.5}, "length must be"),
        ({"method": "first_fit"}, "'cut', 'best_fit'"),
        ({"too_long": "split"}, "'cut', 'truncate', 'drop'"),
        ({"too_long": "truncate", "method": "cut"}, "needs method='best_fit'"),
        ({"eos": "</s>"}, "eos must be an integer"),
        ({"pad": None}, "pad must be an integer"),
        ({"field": "words"}, "no field 'words'"),
        ({"field": "text"}, "'text' is Text.*tokenise"),
        ({"field": "score"}, "flat array of integers.*'score'"),
        ({"mask": "score"}, "the mask must be.*'score'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    schema = {"tokens": TOKENS, "text": ty.Text(), "score": ty.Array("float32", (None,))}
    with pytest.raises(ValueError, match=message):
        ty.sequences(table_of(schema, [[[1]], ["a"], [[1]]]), **{"length": 4, **options})


@pytest.mark.parametrize(("mean", "length"), [(100, 512), (100, 4096), (700, 2048), (3000, 2048)])
def test_best_fit_takes_at_most_half_a_percent_more_sequences(mean, length):
    table = documents(lognormal(3000 * length // mean // 2, mean, sigma=1), dtype="uint8")
    assert len(ty.sequences(table, length, method="best_fit")) <= 1.005 * len(ty.sequences(table, length))


@pytest.mark.parametrize("method", METHODS)
def test_sequences_are_a_table_like_any_other(method):
    views = [
        ty.sequences(documents(lognormal(n, 5, seed=n), first=1000 * n), 8, method=method) for n in (9, 40)
    ]
    views.append(ty.sequences(documents([30], dtype="uint16"), 8, method=method, eos=7))
    table = pickle.loads(pickle.dumps(ty.concat(views)))
    expected = [record for view in views for record in view]
    assert same(list(table), expected)
    assert same(everything(table), torch.utils.data.default_collate(expected))
    assert same(list(ty.pack(table.select([3, 1]), None, workers=0)), [expected[3], expected[1]])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("order", ["random", "quasi_random"])
def test_global_batches_are_the_same_on_any_world_size(method, order, tmp_path):
    documents(lognormal(600, 10), tmp_path)

    def global_batches(ranks):
        rows = ty.sequences(ty.open(tmp_path), 16, method=method)
        loaders = [
            ty.Loader(rows, 6 // ranks, order, drop_last=True, rank=r, world_size=ranks) for r in range(ranks)
        ]
        for batches in zip(*loaders):
            batch = {name: torch.cat([each[name] for each in batches]) for name in rows.schema}
            assert ranks > 1 or same(batch, rows.take(batches[0].ids))
            yield batch

    assert same(list(global_batches(1)), list(global_batches(3)))


def test_a_state_belongs_to_one_packing():
    table = documents([5] * 8)
    state = ty.Loader(ty.sequences(table, 5), 1).state_dict()
    for other in ty.sequences(table, 5, method="best_fit"), ty.sequences(documents([5] * 8, first=2), 5):
        with pytest.raises(ty.MismatchError, match="records"):
            ty.Loader(other, 1).load_state_dict(state)


def test_version_1_of_the_packing():
    """Saved states depend on these. A change needs a new PACKING_VERSION, beside this one."""
    small = ty.sequences(documents([3, 9, 2, 0, 4, 1]), 6, method="best_fit", pad=PAD)
    assert pieces(everything(small), PAD) == [
        [[4, 5, 6, 7, 8, 9]],
        [[13, 14], [15, 16, 17, 18]],
        [[1, 2, 3], [10, 11, 12]],
        [[19]],
    ]
    lengths = np.arange(20_000) ** 2 * 7919 % 1009 // (1 + np.arange(20_000) % 29)
    table, found = documents(lengths), {}
    for method, length in ("cut", 256), ("best_fit", 256), ("best_fit", 8192):
        rows = ty.sequences(table, length, method=method, eos=0)
        tokens = rows.take(range(len(rows)), ["input_ids"])["input_ids"].numpy()
        digest = reader_of(rows).summary().digest
        found[method, length] = len(rows), xxh3_64_hexdigest(tokens.data), f"{digest:016x}"
    assert found == {
        ("cut", 256): (5446, "6c4ca020fbd16574", "39859bed42faaf66"),
        ("best_fit", 256): (5456, "d3e00ebd5774074f", "8630746768bc094f"),
        ("best_fit", 8192): (171, "c7f4532bd98529b4", "5414c103b33a3477"),
    }
    reader = reader_of(rows)  # These two set the runs of a quasi-random order.
    assert (reader.least_run, reader.summary().content_bytes) == (144, 5655708)


def test_flatten_gives_one_row_and_its_offsets():
    rows = ty.sequences(documents([2, 3, 1]), 4)
    (batch,) = ty.Loader(rows, 2, batch_transforms=[T.Flatten()])
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 0, 0]]
    assert batch["labels"].tolist() == [[-100, 2, -100, 4, -100, -100, -100, -100]]
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 0, 0, 0, 1]]
    for side in "qk":
        assert same(batch[f"cu_seq_lens_{side}"], torch.tensor([0, 2, 4, 5, 6, 8], dtype=torch.int32))
        assert same(batch[f"max_length_{side}"], 2)
    assert same(batch["seq_idx"], torch.tensor([[0, 0, 1, 1, 2, 3, 4, 4]], dtype=torch.int32))
    with pytest.raises(ValueError, match="position_ids"):
        next(iter(ty.Loader(numbers(2), 2, batch_transforms=[T.Flatten()])))
    with pytest.raises(ValueError, match="batch_transforms"):
        ty.Loader(rows, 2, transforms={"labels": [T.Flatten()]})
