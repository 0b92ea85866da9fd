"""The lines of a file of text, compressed or not."""

from __future__ import annotations

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensoryard.errors import CorruptError
from tensoryard.packing.sources._remarks import doubt
from tensoryard.packing.sources._shards import reading
from tensoryard.storage import File

MOST_LINE_CHARACTERS = 1 << 24
COMPRESSIONS = (".gz", ".zst")
_BYTES_TO_SAMPLE = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class TextFile:
    def __init__(self, file: File) -> None:
        self._file = file
        if file.size == 0:
            file.storage.size(file.name)  # Raises if it is missing.
            raise CorruptError(f"{file.name} is empty")
        self._encoding = self._encoding_of(_BYTES_TO_SAMPLE)

    def check_whole_encoding(self) -> None:
        """In a list of paths, the first accent may come late."""
        if self._encoding == "utf-8" and self._file.size > _BYTES_TO_SAMPLE:
            self._encoding = self._encoding_of(self._file.size)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        name = self._file.name.lower()
        with self._file.open() as stream:
            if name.endswith(".gz"):
                yield gzip.GzipFile(fileobj=stream)
            elif name.endswith(".zst"):
                yield _zstandard_reader(stream)
            else:
                yield stream

    def _encoding_of(self, most_bytes: int) -> str:
        decoder, valid, invalid, size = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0, 0
        with self._opened() as stream:
            while size < most_bytes and (data := self._read(stream, is_first=size == 0)):
                if size == 0 and (wide := self._wide_encoding(data[:4096])):
                    return wide
                text, size = decoder.decode(data), size + len(data)
                invalid += text.count("\ufffd")
                valid += len(text) - len(text.encode("ascii", "ignore")) - text.count("\ufffd")
        if invalid <= valid:
            return "utf-8"
        doubt(f"{self._file.name} is not UTF-8, and is read as Windows-1252")
        return "cp1252"

    def _read(self, stream: Any, is_first: bool) -> bytes:
        try:
            with reading("compressed file"):
                return stream.read(4096 if is_first else 1 << 16)
        except CorruptError:
            return b""  # Reading the lines reports it, with the place.

    def _wide_encoding(self, start: bytes) -> str | None:
        if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None):
            return marked
        for name, high_bytes in ("utf-16-le", start[1::2]), ("utf-16-be", start[::2]):
            if high_bytes.count(0) > len(high_bytes) * 3 // 4:
                return name
        if b"\0" in start:
            raise CorruptError(f"{self._file.name} is not text: byte {start.index(0)} is zero")
        return None

    def lines(self) -> Iterator[str]:
        number, name = 0, self._file.name
        try:
            with self._opened() as stream, reading("file of this kind"):
                text = io.TextIOWrapper(stream, self._encoding, "surrogateescape", newline="")
                while len(line := text.readline(MOST_LINE_CHARACTERS)) not in (0, MOST_LINE_CHARACTERS):
                    number += 1
                    yield line.lstrip("\ufeff").rstrip("\x1a")  # Joined files have marks inside.
        except CorruptError as error:
            raise CorruptError(f"{name}, after line {number}: {error}") from None
        if line:
            raise CorruptError(f"{name}, line {number + 1}: it is longer than 16 MiB")


def _zstandard_reader(stream: Any) -> Any:
    try:
        import pyarrow  # Unlike the package zstandard, it notices a file that is cut.
    except ImportError:
        raise ImportError(".zst files need pyarrow: pip install pyarrow") from None
    return io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, "r"), "zstd"))
