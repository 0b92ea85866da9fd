"""A file of tokens without an index: its header, and the signs that it is being misread."""

from __future__ import annotations

import struct

import numpy as np

from tensoryard.errors import CorruptError, SchemaError
from tensoryard.packing.sources._arrays import npy_layout
from tensoryard.storage import File

MOST_DOCUMENT_TOKENS = 1 << 27
_LLMC_HEADER = struct.Struct("<iii1012s")  # Magic, version, tokens, zeros.
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_OTHER_HEADERS = {
    b"PK\3\4": "a zip, as torch.save and numpy.savez write",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"\x1f\x8b\x08": "a gzip file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
    b"LITPKDS": "a packed dataset of LitGPT",
    b"MMIDIDX": "an index of Megatron's",
}
_TOKENS_AT_ONCE = 1 << 16
_LARGEST_VOCABULARY = 1 << 22


def check_dtype(stored: np.dtype, given: np.dtype | None, eos: int | None) -> None:
    if given is not None and given != stored:
        raise SchemaError(f"it says that its tokens are {stored}, not {given}; leave dtype out")
    if eos is not None and np.array(eos).astype(stored) != eos:
        raise SchemaError(f"eos={eos} does not fit the tokens' dtype, {stored}")


class TokenFile:
    def __init__(self, file: File, dtype: np.dtype | None, eos: int | None) -> None:
        self.file = file
        self._start, stored, count = _header(file) or (0, dtype, None)
        if stored is None or eos is None:
            raise SchemaError(
                "it has no .idx beside it; if it holds tokens, give their dtype and the token that ends a "
                "document, as in ty.sources.Tokens(path, dtype='uint16', eos=50256), or --dtype and --eos"
            )
        check_dtype(stored, dtype, eos)
        self.dtype, self.eos = stored, eos
        self.length, rest = divmod(file.size - self._start, stored.itemsize)
        if rest or count not in (None, self.length):
            wanted = f"whole {stored} tokens" if count is None else f"the {count} tokens of its header"
            raise CorruptError(f"it is cut or damaged: its {file.size} bytes are not {wanted}")
        if not self.length:
            raise CorruptError("the file has no tokens")

    @property
    def has_header(self) -> bool:
        return self._start > 0

    def read(self, start: int, stop: int) -> np.ndarray:
        width, stop = self.dtype.itemsize, min(stop, self.length)
        return self.file.read(self._start + start * width, (stop - start) * width).view(self.dtype)

    def next_eos(self, start: int) -> int:
        """Where the first eos from `start` on is, or else the file's end."""
        for at in range(start, self.length, _TOKENS_AT_ONCE):
            if at - start >= MOST_DOCUMENT_TOKENS:
                raise SchemaError(
                    f"no eos={self.eos} comes in the {MOST_DOCUMENT_TOKENS:,} tokens from {start} on, which "
                    "is the most that a document may have; check eos and dtype"
                )
            if len(found := np.flatnonzero(self.read(at, at + _TOKENS_AT_ONCE) == self.eos)):
                return at + int(found[0])
        return self.length

    def eos_leads(self) -> bool:
        """Whether the eos comes before each document. llm.c's shards may begin and end within one."""
        is_first, is_last = (self.read(at, at + 1)[0] == self.eos for at in (0, self.length - 1))
        if self._start == _LLMC_HEADER.size:
            return bool(is_first or not is_last)
        return bool(is_first and not is_last)


def _header(file: File) -> tuple[int, np.dtype, int] | None:
    """Its size, and the tokens' dtype and number."""
    start = file.read(0, min(file.size, _LLMC_HEADER.size)).tobytes()
    if start.startswith(b"\x93NUMPY"):
        with file.open(small_reads=True) as stream:
            layout = npy_layout(stream, file.size)
        if len(layout.shape) != 1 or layout.dtype.kind not in "iu":
            raise SchemaError(f"it is a .npy file of {layout.dtype} {layout.shape}, and not a run of tokens")
        return layout.start, layout.dtype, layout.shape[0]
    kind = next((kind for magic, kind in _OTHER_HEADERS.items() if start.startswith(magic)), None)
    if len(start) == _LLMC_HEADER.size:
        magic, version, count, zeros = _LLMC_HEADER.unpack(start)
        if (magic, version) in _LLMC_DTYPES:
            return _LLMC_HEADER.size, np.dtype(_LLMC_DTYPES[magic, version]), count
        if not any(zeros[256:]) and any(start) and 20_200_000 < magic < 21_000_000:
            kind = f"a file of llm.c of another kind ({magic}, version {version})"
    if start[8:10] == b'{"' and int.from_bytes(start[:8], "little") < file.size:
        kind = "a .safetensors file"
    if kind:
        raise SchemaError(
            f"it begins as {kind} does, and its header is no tokens; read it with its own library, and pass "
            "ty.pack an iterable of its documents"
        )
    return None


def check_tokens(tokens: TokenFile) -> None:
    """Refuse a dtype or an eos that the file's first tokens contradict."""
    if not tokens.has_header and (cause := _misread(tokens.read(0, _TOKENS_AT_ONCE))):
        raise SchemaError(f"read as {tokens.dtype}, {cause}; give the right one with dtype= or --dtype")
    if tokens.next_eos(0) == tokens.length:
        raise SchemaError(
            f"it has no eos={tokens.eos}; check eos and dtype. If it is one document, pack "
            "[{'tokens': numpy.fromfile(path, dtype)}]"
        )


def _misread(sample: np.ndarray) -> str | None:
    if sample.min() < 0:
        return "it has negative tokens, so its dtype is unsigned or wider"
    if sample.max() >= _LARGEST_VOCABULARY:
        return f"it has the token {sample.max()}, beyond any vocabulary, so its dtype is narrower"
    if len(sample) >= 8:
        lower, upper = int(sample[::2].max()), int(sample[1::2].max())
        if lower and (upper == 0 or (upper < 16 and lower >= 64 * upper)):
            return "every second token is about 0, so its dtype is wider"
    return None
