"""Made-up documents, and sequences taken apart again."""

import numpy as np
import torch

import tensoryard as ty
from tensoryard.fields import Ragged
from tests.samples import table_of


def lognormal(count, mean=100, sigma=0.8, seed=0):
    lengths = np.random.default_rng(seed).lognormal(np.log(mean) - sigma**2 / 2, sigma, count)
    return lengths.astype(np.int64) + 1


def documents(lengths, path=None, dtype="int32", first=1):
    """A table whose tokens count up from `first` through all documents, so each says where it belongs."""
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    tokens = (first + np.arange(offsets[-1])).astype(dtype)
    return table_of({"tokens": ty.Array(dtype, (None,))}, [Ragged(tokens, offsets)], path)


def everything(table):
    return table.take(range(len(table)))


def pieces(rows, pad):
    """Each sequence as a list of its documents or pieces of one, told apart by their positions."""
    found = []
    for tokens, positions in zip(rows["input_ids"], rows["position_ids"]):
        split = torch.tensor_split(tokens, (positions == 0).nonzero().flatten()[1:])
        assert positions.tolist() == [position for piece in split for position in range(len(piece))]
        found.append([piece.tolist() for piece in split if piece[0] != pad])
    return found


def chats(sizes, path=None):
    """For each (prompt, reply) a document whose tokens count up, with both a mask and labels."""
    offsets = np.cumsum([0, *map(sum, sizes)])
    tokens = np.arange(1, offsets[-1] + 1, dtype=np.int32)
    reply = np.array([flag for size in sizes for flag in [False] * size[0] + [True] * size[1]], bool)
    columns = {"tokens": tokens, "reply": reply, "labels": np.where(reply, tokens, -100).astype(np.int64)}
    schema = {name: ty.Array(str(column.dtype), (None,)) for name, column in columns.items()}
    return table_of(schema, [Ragged(column, offsets) for column in columns.values()], path)


def old_sequences(**options):
    """Those whose states are in fixtures/states-1.json."""
    table = chats([(1 + n * n % 23, 1 + n % 7) for n in range(3000)])
    return {
        f"{method}, mask {mask}": ty.sequences(table, 24, method=method, eos=0, mask=mask, **options)
        for method in ("cut", "best_fit")
        for mask in (None, "reply")
    }
