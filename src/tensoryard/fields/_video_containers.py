"""Telling video files apart, and finding the cuts and the damage that FFmpeg's demuxers pass over."""

from __future__ import annotations

from tensoryard.errors import DecodeError

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_EBML, _SEGMENT, _CLUSTER = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_PIPED = 2**32 - 1  # The size of what an AVI's writer could not go back to.


def container_of(data: bytes) -> str | None:
    """FFmpeg's name for the format. It is never left to guess: some of its formats open other files."""
    if data[4:8] in _FIRST_BOXES:
        return "mp4"
    if data[:4] == b"RIFF" and data[8:12] == b"AVI ":
        return "avi"
    return "matroska" if data[:4] == _EBML else None


def check_whole(container: str, data: bytes) -> None:
    end = {"mp4": _end_of_mp4, "avi": _end_of_avi, "matroska": _end_of_matroska}[container](data)
    if end > len(data):
        raise DecodeError(f"the video is cut: the file has {len(data):,} bytes, and needs {end:,} or more")


def _end_of_mp4(data: bytes) -> int:
    """Each fragment is a moof, and then an mdat."""
    at, last, has_fragments = 0, b"", False
    while at + 8 <= len(data) and (name := data[at + 4 : at + 8]).isalnum():
        size = int.from_bytes(data[at : at + 4], "big")
        size = int.from_bytes(data[at + 8 : at + 16].ljust(8, b"\xff"), "big") if size == 1 else size
        if size < 8:  # The box runs to the file's end.
            return len(data)
        at, last, has_fragments = at + size, name, has_fragments or name == b"moof"
    is_within_a_header = has_fragments and 0 < len(data) - at < 8
    return at + 8 if last == b"moof" or is_within_a_header else at


def _end_of_avi(data: bytes) -> int:
    at, end = 0, 0
    while at < end or data[at : at + 4] == b"RIFF":
        name, size = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], "little")
        if name == b"RIFF":
            end = len(data) if size == _PIPED else at + 8 + size
            if end > len(data):
                break
        elif name != b"LIST" and not (name.isascii() and name.decode().isprintable() and at + size <= end):
            raise _damaged(at)
        at += 12 if name in (b"RIFF", b"LIST") else 8 + size + size % 2
    return end


def _end_of_matroska(data: bytes) -> int:
    """Walks over the elements of the segment and of its clusters, whose sizes a recorder may not know."""
    at, end = 0, len(data)
    while at < end <= len(data):
        name = _number_at(data, at)
        size_bytes = _number_at(data, at + len(name))
        unknown = 2 ** (7 * len(size_bytes)) - 1
        size = int.from_bytes(size_bytes, "big") & unknown
        if len(name) > 4 or len(size_bytes) > 8 or (size == unknown and name not in (_SEGMENT, _CLUSTER)):
            raise _damaged(at)
        at += len(name) + len(size_bytes)
        if name == _SEGMENT and size != unknown:
            end = at + size
        elif name not in (_SEGMENT, _CLUSTER):
            at += size
    return max(at, end)


def _number_at(data: bytes, at: int) -> bytes:
    """The first set bit says how many bytes it takes."""
    return data[at : at + 9 - int.from_bytes(data[at : at + 1], "big").bit_length()]


def _damaged(at: int) -> DecodeError:
    return DecodeError(f"the video is cut or damaged at byte {at:,}")
