"""Documents with labels or a mask: only replies are trained on, and none loses its prompt."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensoryard as ty
from tests.samples import table_of
from tests.text.support import chats, documents, everything, old_sequences

PAD, EOS = -1, 9999
TOKENS = ty.Array("int32", (None,))
some_chats = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 6)), max_size=25)
FORMS = {
    "labels": lambda table: (table.drop(["reply"]), {}),
    "mask": lambda table: (table.drop(["labels"]), {"mask": "reply"}),
    "both": lambda table: (table, {"mask": "reply"}),
}


def labelled_pieces(table):
    """Each document or piece of one in the sequences, as its tokens and its labels."""
    rows, found = everything(table), []
    for tokens, labels, positions in zip(rows["input_ids"], rows["labels"], rows["position_ids"]):
        starts = (positions == 0).nonzero().flatten()[1:]
        pieces = zip(tokens.tensor_split(starts), labels.tensor_split(starts))
        found += [(tokens.tolist(), labels.tolist()) for tokens, labels in pieces if tokens[0] != PAD]
    return sorted(found)


@settings(max_examples=60)
@given(some_chats, st.integers(1, 20), st.sampled_from(list(FORMS)), st.sampled_from([None, EOS]))
def test_chats_are_whole_or_as_too_long_says(sizes, length, form, eos):
    table, end = chats(sizes), [] if eos is None else [eos]
    whole = [(chat["tokens"].tolist() + end, chat["labels"].tolist() + end) for chat in table]
    table, options = FORMS[form](table)

    def packed(too_long):
        return labelled_pieces(ty.sequences(table, length, eos=eos, pad=PAD, too_long=too_long, **options))

    def piece(chat, start=0):
        return chat[0][start : start + length], [-100, *chat[1][start + 1 : start + length]]

    fitting = [piece(chat) for chat in whole if len(chat[0]) <= length]
    starts = [piece(chat) for chat in whole if len(chat[0]) > length]
    assert packed("drop") == sorted(fitting)
    assert packed("truncate") == sorted(fitting + [start for start in starts if max(start[1]) > 0])
    assert packed("cut") == sorted(piece(c, at) for c in whole for at in range(0, len(c[0]), length))
    if starts:
        with pytest.raises(
            ValueError, match=f"^{len(starts)} of {len(whole)} documents are longer.*too_long"
        ):
            packed(None)
    else:
        assert packed(None) == sorted(fitting)


def test_plain_documents_may_be_truncated_or_dropped():
    table = documents([3, 6, 2])
    for too_long, rows in ("truncate", [[4, 5, 6, 7, 8], [1, 2, 3, 10, 11]]), ("drop", [[1, 2, 3, 10, 11]]):
        assert everything(ty.sequences(table, 5, too_long=too_long))["input_ids"].tolist() == rows


def test_a_state_tells_truncated_documents_from_cut_ones():
    cut, truncated = (ty.sequences(chats([(1, 5), (1, 1)]), 4, too_long=way) for way in ("cut", "truncate"))
    assert len(cut) == len(truncated)
    with pytest.raises(ty.MismatchError, match="records"):
        ty.Loader(truncated, 1).load_state_dict(ty.Loader(cut, 1).state_dict())


def test_labels_may_differ_from_the_tokens_and_the_eos_follows_the_last():
    table = table_of({"tokens": TOKENS, "labels": TOKENS}, [[[1, 2], [3, 4, 5]], [[7, 8], [7, 6, -100]]])
    assert ty.sequences(table, 7, eos=9)[0]["labels"].tolist() == [-100, 8, 9, -100, 6, -100, -100]


@pytest.mark.parametrize("order", ["sequential", "quasi_random"])
def test_labels_come_through_views_and_reading_ahead(order, tmp_path):
    one, other = chats([(2, 3)] * 9, tmp_path), chats([(4, 1)] * 5)
    views = [ty.sequences(table, 5) for table in (one, other, one.drop(["labels"]))]
    expected = torch.cat([everything(view)["labels"] for view in views])
    assert (expected != -100).sum() == 9 * 3 + 5 * 1 + 9 * 4
    for batch in ty.Loader(ty.concat(views), 4, order):
        assert torch.equal(batch["labels"], expected[batch.ids])


def test_labels_as_a_mask_are_refused():
    table = chats([(2, 2)])
    with pytest.raises(ValueError, match="negative.*name that field 'labels'"):
        ty.sequences(table, 8, mask="labels")
    late = table_of({"tokens": TOKENS, "mask": TOKENS}, [[[1, 2]] * 99, [[1, 2]] * 98 + [[-100, 2]]])
    with pytest.raises(ValueError, match="negative"):
        list(ty.Loader(ty.sequences(late, 8, mask="mask"), 4))


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask", "loss_mask"])
def test_a_mask_of_a_usual_name_must_be_named_or_dropped(name):
    table = table_of({"tokens": TOKENS, name: TOKENS}, [[[1, 2, 3]], [[0, 0, 1]]])
    with pytest.raises(ValueError, match=f"mask='{name}'"):
        ty.sequences(table, 3)
    assert ty.sequences(table, 3, mask=name)[0]["labels"].tolist() == [-100, -100, 3]
    assert ty.sequences(table.drop([name]), 3)[0]["labels"].tolist() == [-100, 2, 3]


def test_other_things_called_labels():
    def rows(field, value):
        return ty.sequences(table_of({"tokens": TOKENS, "labels": field}, [[[1, 2, 3]], [value]]), 3)

    assert rows(ty.Array("int64"), 5)[0]["labels"].tolist() == [-100, 2, 3]
    with pytest.raises(ty.MismatchError, match=r"3 tokens, and its labels 1 entries.*drop\(\['labels'\]\)"):
        rows(TOKENS, [5])
    with pytest.raises(ValueError, match=r"labels must be a flat array.*drop\(\['labels'\]\)"):
        rows(ty.Json(), [-100, 2, 3])


def views_of_sequences():
    rows = ty.sequences(documents([5] * 8), 4)
    return [rows, rows.select([3, 1, 2, 0]), ty.concat([rows, rows]), ty.pack(rows, None, workers=0)]


def test_sequences_cannot_be_split():
    views = views_of_sequences()
    for view in *views, views[0].drop(["position_ids"]), views[1].rename({"input_ids": "input"}):
        with pytest.raises(ValueError, match="split the documents"):
            view.split([0.5, 0.5])


def test_batches_of_sequences_turn_the_cache_off():
    views = views_of_sequences()
    for data in *views, ty.mix({"only": (views[0], 1)}):
        assert next(iter(ty.Loader(data, 2)))["use_cache"] is False
    assert "use_cache" not in next(iter(ty.Loader(views[0], 2, fields=["input_ids", "labels"])))


def test_states_of_release_0_1_resume_exactly():
    """The file holds what that release served after each state, where it ignored a field `labels`."""
    stored = json.loads((Path(__file__).parent / "fixtures" / "states-1.json").read_text())
    for name, rows in old_sequences(too_long="cut").items():
        for order in "random", "quasi_random":
            loader = ty.Loader(rows, 4, order)
            loader.load_state_dict(stored[f"{name}, {order}"]["state"])
            served = [batch["input_ids"][:, 0].tolist() for batch in itertools.islice(loader, 5)]
            assert served == stored[f"{name}, {order}"]["first_tokens"], (name, order)
