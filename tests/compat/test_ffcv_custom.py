"""What ffcv_custom.py cannot compare with FFCV: threads, chance, errors and the stored form."""

import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch

import tensoryard as ty
from tests.compat import ffcv_custom
from tests.compat import ffcv_program as program
from tests.samples import numbers, picture

pytestmark = pytest.mark.filterwarnings("ignore:custom operations are not compiled")
f = program.imported(program.ADAPTER)
own, kinds = ffcv_custom.operations(f), ffcv_custom.fields(f)


class Running(f.Operation):
    def __init__(self, code):
        self.code = code

    def generate_code(self):
        return self.code


def values(loader, output=0):
    return [value for batch in loader for value in batch[output].flatten().tolist()]


def loader_with(*operations, count=40, **options):
    return f.Loader(numbers(count), 4, pipelines={"x": list(operations)}, **options)


def test_one_warning_names_the_operations_and_they_run_on_the_workers():
    threads = set()

    def note_thread(batch, scratch):
        threads.add(threading.current_thread())
        return batch

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        loader = loader_with(own.NoisyLabels(), Running(note_thread), num_workers=2)
        assert values(loader) == values(loader.filter("x", lambda x: True))
    (warning,) = said
    assert "not compiled" in str(warning.message) and "NoisyLabels, Running" in str(warning.message)
    assert warning.filename == __file__
    assert threads and threading.current_thread() not in threads


def test_seeding_in_an_operation_disturbs_no_other_thread():
    def by_id(batch, scratch, ids):
        for row, sample in enumerate(ids.tolist()):
            np.random.seed(sample)
            random.seed(sample)
            time.sleep(0.001)  # Another worker seeds meanwhile.
            scratch[row] = np.random.randint(1000) + random.randrange(1000)
        return scratch

    by_id.with_indices = True
    loader = loader_with(Running(by_id), num_workers=4)
    before = np.random.get_state()[1].tolist(), random.getstate()
    expected = [np.random.RandomState(n).randint(1000) + random.Random(n).randrange(1000) for n in range(40)]
    assert values(loader) == expected
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before


def test_the_loaders_seed_decides_an_operations_draws():
    draw = np.random.rand
    noise = Running(lambda batch, _: draw(len(batch)))
    loader = loader_with(noise, seed=1, num_workers=1)
    first, second = values(loader), values(loader)
    assert first == values(loader_with(noise, seed=1, num_workers=3))
    assert len({*first, *second, *values(loader_with(noise, seed=2))}) == 120


def test_scratch_memory_may_be_kept():
    kept = list(loader_with(Running(lambda batch, scratch: np.negative(batch, out=scratch))))
    assert values(kept) == [-n for n in range(40)]


@pytest.mark.parametrize("recompile", [False, True])
def test_code_is_generated_anew_only_with_recompile(recompile):
    class Add(f.Operation):
        amount = 0

        def generate_code(self):
            amount = self.amount
            return lambda batch, _: batch + amount

    loader = loader_with(add := Add(), count=4, recompile=recompile)
    assert values(loader) == [0, 1, 2, 3]
    add.amount, code = 10, loader.code
    assert values(loader)[0] == 10 * recompile
    assert (loader.code != code) == recompile


class Noise(torch.nn.Module):
    def forward(self, batch, scratch=None):
        return torch.rand(len(batch))


@pytest.mark.parametrize("noise", [Running(Noise()), f.ModuleWrapper(Noise())])
def test_a_branch_gets_a_copy_of_what_the_users_code_gave(noise):
    double = Running(lambda batch, _: batch.mul_(2))
    pipelines = {"x": [f.ToTensor(), noise, double], "branch": f.PipelineSpec(noise)}
    for doubled, branch in f.Loader(numbers(8), 4, pipelines=pipelines):
        assert torch.equal(doubled, 2 * branch)


def cropping(crop, base=f.ResizedCropRGBImageDecoder, *arguments, **options):
    class Cropping(base):
        def __init__(self):
            super().__init__((2, 3), *arguments)
            self.scale, self.ratio, self.crop = 2, 3, crop

        @property
        def get_crop_generator(self):
            return self.crop

    table = ty.pack([{"image": picture(6, 9)}] * 16, None, {"image": ty.Image()}, workers=0)
    ((images,),) = f.Loader(table, 16, pipelines={"image": [Cropping()]}, **options)
    return images


@pytest.mark.parametrize(
    "base",
    [
        (f.ResizedCropRGBImageDecoder,),
        (f.RandomResizedCropRGBImageDecoder,),
        (f.CenterCropRGBImageDecoder, 1),
    ],
)
def test_a_subclass_of_a_cropping_decoder_chooses_its_crops(base):
    images = cropping(
        lambda height, width, down, across: (height - down, width - across, down, across), *base
    )
    assert (images == picture(6, 9)[-2:, -3:]).all()


def test_the_loaders_seed_decides_a_subclasses_crops():
    def anywhere(height, width, down, across):
        return np.random.randint(height - down), random.randrange(width - across), down, across

    first, again, other = (cropping(anywhere, seed=s, num_workers=n) for s, n in [(1, 1), (1, 3), (2, 1)])
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert len(np.unique(first, axis=0)) > 1


@pytest.mark.parametrize("box", [(5, 0, 2, 3), (0, -1, 2, 3), (0, 0, 0, 3)])
def test_a_crop_that_is_not_within_its_image_is_refused(box):
    with pytest.raises(ValueError, match="get_crop_generator"):
        cropping(lambda *_: box)


def test_a_subclass_of_a_built_in_operation_runs_its_own_code():
    class UpsideDown(f.RandomHorizontalFlip):
        def generate_code(self):
            return lambda images, _: images[:, ::-1]

    table = ty.pack([{"image": picture(4, 6)}], None, {"image": ty.Image()}, workers=0)
    ((images,),) = f.Loader(table, 1, pipelines={"image": [UpsideDown(), f.ToTensor()]})
    assert np.array_equal(images[0], picture(4, 6)[::-1])


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
        (lambda *_: None, TypeError, "Running returned None"),
    ],
)
def test_a_faulty_operation_reaches_the_caller(code, error, message):
    with pytest.raises(error, match=message):
        values(loader_with(Running(code)))


def written(path, field, samples):
    f.DatasetWriter(path, {"x": field}, num_workers=1).from_indexed_dataset([(each,) for each in samples])
    return path


def test_a_custom_field_needs_its_class(tmp_path):
    written(tmp_path, kinds.Name(3), ["a", "bc"])
    assert ty.open(tmp_path).schema == {"x": ty.Array("uint8", (3,))}
    with pytest.raises(ValueError, match=r"custom_fields=\{'x'"):
        f.Loader(tmp_path, 1)
    assert f.Reader(tmp_path, {"x": kinds.Name}).handlers["x"].shape == (3,)


def test_a_field_from_scratch_may_use_a_built_in_decoder(tmp_path):
    class Text(f.Field):
        metadata_type = f.BytesField().metadata_type

        def encode(self, destination, text, malloc):
            destination["ptr"], buffer = malloc(len(text))
            destination["size"], buffer[:] = len(text), list(text.encode())

        def get_decoder_class(self):
            return f.BytesDecoder

    class Wrong(Text):
        metadata_type = np.dtype("<u8")

    ((rows,),) = f.Loader(written(tmp_path, Text(), ["a", "bc"]), 2, custom_fields={"x": Text})
    assert rows.numpy().tobytes() == b"a\0bc"
    with pytest.raises(TypeError, match="BytesDecoder cannot read entries of uint64"):
        f.DatasetWriter(tmp_path, {"x": Wrong()})


@pytest.mark.parametrize(
    ("base", "arguments", "value"),
    [
        (f.IntField, (), 7),
        (f.FloatField, (), 0.1),
        (f.BytesField, (), np.arange(3, dtype=np.uint8)),
        (f.JSONField, (), {"é": [1]}),
        (f.TorchTensorField, (torch.int16, (2,)), torch.tensor([1, -2], dtype=torch.int16)),
        (f.RGBImageField, ("jpg",), picture(8, 9)),
    ],
)
def test_the_built_in_encode_stores_what_the_writer_would(tmp_path, base, arguments, value):
    class Derived(base):
        def encode(self, destination, field, malloc):
            super().encode(destination, field, malloc)

    plain = f.Loader(written(tmp_path / "a", base(*arguments), [value]), 1)
    derived = f.Loader(written(tmp_path / "b", Derived(*arguments), [value]), 1, custom_fields={"x": Derived})
    torch.testing.assert_close(list(derived), list(plain), rtol=0, atol=0)


def test_the_stored_form_of_a_field_from_scratch_stays_readable():
    record = {
        "x": bytes([1]) + np.float32(0.5).tobytes(),
        "x:allocations": [[70, 1], [90, 4]],
        "x:entry": np.array([70, 90, 2], "<u8").view(np.uint8),
    }
    schema = {
        "x": ty.Bytes(),
        "x:allocations": ty.Array("int64", (None, 2)),
        "x:entry": ty.Array("uint8", (24,)),
    }
    table = ty.pack([record], None, schema, workers=0)
    table.metadata["ffcv_custom_fields"] = {"x": "01"}
    loader = f.Loader(table, 1, custom_fields={"x": kinds.Sparse})
    assert values(loader) == [0, 0.5, 0]
    assert loader.reader.alloc_table.tolist() == [(0, 70, 1), (0, 90, 4)]
    with pytest.raises(ValueError, match="entries of 24 bytes"):
        assert f.Reader(table, {"x": f.BytesField}).metadata


@pytest.mark.parametrize("mode", ["raw", "jpg"])
def test_the_image_decoders_code_runs_outside_a_loader_and_in_a_subclass(tmp_path, mode):
    class Inverting(f.SimpleRGBImageDecoder):
        def generate_code(self):
            decode = super().generate_code()
            return lambda *arguments: 255 - decode(*arguments)

    path, images = (
        tmp_path / "images.beton",
        np.random.default_rng(0).integers(256, size=(5, 16, 24, 3), dtype=np.uint8),
    )
    writer = f.DatasetWriter(path, {"label": f.IntField(), "image": f.RGBImageField(mode)}, num_workers=1)
    writer.from_indexed_dataset(list(enumerate(images)))
    ((_, natively),) = f.Loader(path, 5)
    assert mode == "jpg" or np.array_equal(natively, images)

    reader, decoder = f.Reader(path), f.RGBImageField().get_decoder_class()()
    manager, entries = f.OSCacheManager(reader), reader.metadata["f1"]
    decoder.accept_globals(entries, manager.compile_reader())
    decode, memory = f.Compiler.compile(decoder.generate_code()), manager.schedule_epoch([]).state
    assert np.array_equal(decode(np.array([3, 1]), np.zeros_like(images), entries, memory), natively[[3, 1]])

    ((_, inverted),) = f.Loader(path, 5, pipelines={"image": [Inverting()]})
    assert np.array_equal(inverted, 255 - natively.numpy())


def test_an_operation_without_code_is_refused_not_skipped():
    class Misspelt(f.Operation):
        def generate(self):
            return lambda batch, scratch: batch + 1

    with pytest.raises(TypeError, match="Misspelt must define generate_code"):
        loader_with(Misspelt())


def test_a_declaration_without_its_memory_names_the_operation():
    class Forgetful(Running):
        def declare_state_and_memory(self, previous_state):
            return previous_state

    with pytest.raises(TypeError, match="Forgetful.declare_state_and_memory must return"):
        values(loader_with(Forgetful(lambda batch, scratch: batch)))
