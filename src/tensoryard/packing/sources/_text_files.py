"""The lines of a file of text, compressed or not."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._shards import reading
from tensoryard.storage import File

MOST_LINE_CHARACTERS = 1 << 24
COMPRESSIONS = (".gz", ".zst")


def encoding_advice(encoding: str | None) -> str:
    return (
        f"it is not text in {encoding or 'UTF-8'}; name its encoding, as in encoding='cp1252' or 'utf-16' "
        "(--encoding)"
    )


def decoded(data: bytes, encoding: str | None) -> str:
    try:
        return data.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError:
        raise SchemaError(encoding_advice(encoding)) from None


def is_undecoded(text: str) -> bool:
    """Whether a `TextFile` met bytes in it that are not of its encoding."""
    try:
        return not text.isascii() and not text.encode()
    except UnicodeEncodeError:
        return True


@dataclass(frozen=True)
class TextFile:
    """Bytes that are not of the encoding are escaped, so that only their row is a bad input."""

    file: File
    encoding: str | None

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        name = self.file.name.lower()
        if self.file.size == 0:
            self.file.storage.size(self.file.name)  # Raises if it is missing.
            raise CorruptError("the file is empty")
        with self.file.open() as file:
            stream: Any = file
            if name.endswith(".gz"):
                stream = gzip.GzipFile(fileobj=file)
            elif name.endswith(".zst"):
                stream = _zstandard_reader(file)
            with reading("file of this kind and encoding"):
                yield io.TextIOWrapper(stream, self.encoding or "utf-8-sig", "surrogateescape", newline="")

    def lines(self) -> Iterator[str]:
        number, name = 0, self.file.name
        try:
            with self.opened() as text:
                while len(line := text.readline(MOST_LINE_CHARACTERS)) not in (0, MOST_LINE_CHARACTERS):
                    if number == 0 and "\0" in line:  # UTF-16 without its mark is valid UTF-8.
                        raise SchemaError(f"{name}: {encoding_advice(self.encoding)}")
                    number += 1
                    yield line.lstrip("\ufeff").rstrip("\x1a")  # Joined files have marks inside.
        except CorruptError as error:
            raise CorruptError(
                f"{name}, after line {number}: {error}" if number else f"{name}: {error}"
            ) from None
        if line:
            raise CorruptError(f"{name}, line {number + 1}: it is longer than 16 MiB")


def _zstandard_reader(stream: Any) -> Any:
    try:
        import pyarrow  # Unlike the package zstandard, it notices a file that is cut.
    except ImportError:
        raise ImportError(".zst files need pyarrow: pip install pyarrow") from None
    return io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, "r"), "zstd"))
