"""The part of ffcv_program.py with operations and fields of its own. Numba can compile all of them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch


def operations(f):
    class Corner(f.Operation):
        """Scratch memory of another shape, and a loop that FFCV runs in parallel."""

        def declare_state_and_memory(self, previous_state):
            height, width, channels = previous_state.shape
            shape = height // 2, width // 4, channels
            return replace(previous_state, shape=shape), f.AllocationQuery(shape, previous_state.dtype)

        def generate_code(self):
            loop = f.Compiler.get_iterator()

            def corner(images, scratch):
                for row in loop(images.shape[0]):
                    scratch[row] = images[row, : scratch.shape[1], -scratch.shape[2] :]
                return scratch

            corner.is_parallel = True
            return corner

    class NoisyLabels(f.Operation):
        """Seeds the generator with each sample's id, and draws in a helper."""

        def declare_state_and_memory(self, previous_state):
            return previous_state, None

        def generate_code(self):
            draw = f.Compiler.compile(lambda: int(np.random.rand() * 1000))

            def noisy(labels, _, ids):
                for row in range(len(labels)):
                    np.random.seed(ids[row])
                    labels[row] = draw()
                return labels

            noisy.with_indices = True
            return noisy

    class SumAndSquare(f.Operation):
        def declare_state_and_memory(self, previous_state):
            queries = [f.AllocationQuery((size,), np.dtype("float32")) for size in (1, 2)]
            return replace(previous_state, shape=(2,), dtype=np.dtype("float32")), queries

        def generate_code(self):
            def code(labels, scratch):
                half, result = scratch
                half[:] = labels / 2
                result[:, :1], result[:, 1:] = half + labels, half * half
                return result

            return code

    class Halve(f.Operation):
        """On tensors."""

        def declare_state_and_memory(self, previous_state):
            query = f.AllocationQuery(previous_state.shape, torch.float32, previous_state.device)
            return replace(previous_state, dtype=torch.float32), query

        def generate_code(self):
            return lambda images, scratch: torch.div(images, 2, out=scratch)

    class AddShared(f.Operation):
        def declare_state_and_memory(self, previous_state):
            return previous_state, None

        def declare_shared_memory(self, previous_state):
            return f.AllocationQuery((1,), np.dtype("int64"))

        def generate_code_for_shared_state(self):
            def fill(shared):
                shared[:] = 40

            return fill

        def generate_code(self):
            return lambda labels, _, shared: labels + shared

    class LastByte(f.Operation):
        """A decoder of one's own for a built-in field."""

        def declare_state_and_memory(self, previous_state):
            dtype = np.dtype("int64")
            return replace(previous_state, shape=(2,), dtype=dtype), f.AllocationQuery((2,), dtype)

        def generate_code(self):
            read = self.memory_read

            def decode(ids, scratch, metadata, state):
                for row in range(len(ids)):
                    entry = metadata[ids[row]]
                    scratch[row, 0], scratch[row, 1] = read(entry["ptr"], state)[-1], entry["size"]
                return scratch

            return decode

    return SimpleNamespace(**{name: kind for name, kind in locals().items() if isinstance(kind, type)})


def fields(f):
    class Name(f.NDArrayField):
        def __init__(self, length):
            super().__init__(np.dtype("uint8"), (length,))

        def encode(self, destination, text, malloc):
            padded = text.encode().ljust(self.shape[0], b".")
            super().encode(destination, np.frombuffer(padded, np.uint8), malloc)

    class Negative(f.RGBImageField):
        def encode(self, destination, image, malloc):
            super().encode(destination, 255 - image, malloc)

    class SparseDecoder(f.Operation):
        def declare_state_and_memory(self, previous_state):
            shape, dtype = (int(self.metadata["count"].max()) + self.field.spare,), np.dtype("float32")
            return replace(previous_state, shape=shape, dtype=dtype), f.AllocationQuery(shape, dtype)

        def generate_code(self):
            read = self.memory_read

            def decode(ids, scratch, metadata, state):
                scratch[:] = 0
                for row in range(len(ids)):
                    entry = metadata[ids[row]]
                    places, values = read(entry["places"], state), read(entry["values"], state)
                    scratch[row][places] = values.view(np.float32)
                return scratch

            return decode

    class Sparse(f.Field):
        """From scratch: an argument, two allocations for each value, and a decoder."""

        metadata_type = np.dtype([("places", "<u8"), ("values", "<u8"), ("count", "<u8")])

        def __init__(self, spare):
            self.spare = spare

        def to_binary(self):
            binary = np.zeros(1, f.ARG_TYPE)[0]
            binary[0][0] = self.spare
            return binary

        @staticmethod
        def from_binary(binary):
            return Sparse(int(binary[0]))

        def encode(self, destination, vector, malloc):
            places = np.flatnonzero(vector)
            for name, data in {"places": places.astype(np.uint8), "values": vector[places]}.items():
                destination[name], buffer = malloc(data.nbytes)
                buffer[:] = data.view(np.uint8)
            destination["count"] = len(vector)

        def get_decoder_class(self):
            return SparseDecoder

    return SimpleNamespace(Name=Name, Negative=Negative, Sparse=Sparse)


def datasets(f, pixels, count):
    own = fields(f)
    return {
        "derived": (
            {"name": own.Name(8), "image": own.Negative(), "label": f.IntField()},
            [("x" * n, pixels(n), n) for n in range(count)],
        ),
        "sparse": (
            {"vector": own.Sparse(2), "label": f.IntField()},
            [(np.arange(n + 2, dtype=np.float32) % 3 / 4, n) for n in range(count)],
        ),
    }


def cases(f, loader, with_sparse):
    """`loader(dataset, image, label, more, **options)` is ffcv_program's."""
    own, kinds = operations(f), fields(f)
    image = [f.SimpleRGBImageDecoder(), own.Corner(), f.RandomHorizontalFlip(1.0), f.ToTensor()]
    label = [f.IntDecoder(), own.NoisyLabels(), f.ToTensor()]
    yield "custom operations, exact", loader("small", image, label, indices=[6, 0, 0, 3, 5])
    image = [f.SimpleRGBImageDecoder(), f.ToTensor(), f.ToTorchImage(), own.Halve()]
    yield "custom operations on tensors and arrays, exact", loader("small", image, [own.SumAndSquare()])
    add = own.AddShared()
    more = {"image": None, "again": f.PipelineSpec("label", f.IntDecoder(), [own.NoisyLabels(), add])}
    yield "shared state, exact", loader("small", label=[f.IntDecoder(), add], more=more)
    more = dict.fromkeys(["float", "array", "tensor", "json"])
    yield (
        "custom decoder, exact",
        loader("others", more={**more, "bytes": f.PipelineSpec("bytes", own.LastByte())}),
    )
    derived = {"name": kinds.Name, "image": kinds.Negative}
    yield "derived fields, exact", loader("derived", custom_fields=derived)
    if with_sparse:
        yield "field from scratch, exact", loader("sparse", custom_fields={"vector": kinds.Sparse})
