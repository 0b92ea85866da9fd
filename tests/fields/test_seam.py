"""A new kind of media is one class: it needs no change in sources, steps, the loader or exports."""

import io
import subprocess
import sys
import tarfile
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import tensoryard as ty
from tensoryard import fields
from tensoryard.fields import FileField, Strip, _schema
from tensoryard.fields._arrow import arrow_files
from tensoryard.format import INT64, UINT8, dtype_of


@dataclass(frozen=True)
class Sound(FileField):
    endings, feature = frozenset([".snd"]), "Sound"
    decoded_shape, decoded_dtype = (None,), dtype_of("int16")

    def strips(self, name):
        return [Strip(name, UINT8, None), Strip(f"__ty/samples/{name}", INT64, ())]

    def to_cells(self, value):
        data = value if isinstance(value, bytes) else Path(value).read_bytes()
        return data, len(self.from_cells([data])).to_bytes(8, "little")

    def from_cells(self, cells):
        with wave.open(io.BytesIO(cells[0])) as file:
            return torch.frombuffer(bytearray(file.readframes(-1)), dtype=torch.int16)

    def lengths(self, outline):
        return outline.rows(1)

    def describe(self, value):
        return f"{len(value)} samples"

    def to_arrow(self, column):
        return arrow_files(column.spans[0].copies())


def wav(length):
    with wave.open(file := io.BytesIO(), "w") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(np.ones(length, np.int16).tobytes())
    return file.getvalue()


def use_it(folder):
    # What a name in _KINDS does. Packing reads the endings as it is imported, so this needs a new process.
    _schema._KINDS += (Sound,)
    _schema._TYPES["sound"] = _schema._BY_ENDING[".snd"] = Sound
    _schema._FILE_KINDS.append(Sound)
    fields.FILE_ENDINGS += (".snd",)
    import pyarrow.parquet as pq
    from click.testing import CliRunner

    from tensoryard.cli import main

    lengths = [2, 90, 3, 91]
    with tarfile.open(folder / "shard.tar", "w") as tar:
        for number, length in enumerate(lengths):
            (folder / f"{number}.snd").write_bytes(wav(length))
            tar.add(folder / f"{number}.snd", f"{number}.snd")
    assert "90 samples" in CliRunner().invoke(main, ["pack", str(folder / "shard.tar"), "--dry-run"]).output
    table = ty.pack(folder / "shard.tar", folder / "table", workers=0)
    ((name, field),) = table.schema.items()
    assert field == Sound() and table.lengths(name).tolist() == lengths
    loader = ty.Loader(table, 2, "random", bucket_by=name, transforms={name: [ty.Pad()]})
    assert sorted(tuple(batch[name].shape) for batch in loader) == [(2, 3), (2, 91)]
    ty.export(table, folder / "out.parquet")
    assert [file["bytes"] for file in pq.read_table(folder / "out.parquet")[name].to_pylist()] == [
        *map(wav, lengths)
    ]


def test_a_field_for_sound_works_everywhere(tmp_path):
    subprocess.run([sys.executable, "-m", __name__, tmp_path], check=True, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    use_it(Path(sys.argv[1]))
