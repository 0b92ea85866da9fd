"""Telling audio files by their start, and whether they are cut, which FFmpeg passes over in silence."""

from __future__ import annotations

import struct

from tensoryard.errors import DecodeError

_STREAMED_SIZE = 0x7FFF0000  # A program that writes a WAV to a pipe claims at least this.
_MP3_KILOBITS = {  # Of layer 3, by whether the frame is of MPEG-1.
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}


def container_of(data: bytes | memoryview) -> str | None:
    """FFmpeg's name for the format. It is never left to guess: some of its formats open other files."""
    tag_bytes = _tag_bytes(data)
    start = bytes(data[tag_bytes : tag_bytes + 12])
    if start[:4] in (b"RIFF", b"RF64") and start[8:] == b"WAVE":
        return "wav"
    if start[4:8] == b"ftyp":
        return "mp4"
    if start[:4] in (b"fLaC", b"OggS"):
        return "flac" if start[:4] == b"fLaC" else "ogg"
    return "mp3" if tag_bytes or _is_mp3_frame(start) else None


def is_surely_audio(data: bytes) -> bool:
    """An MP4 may be a film, and any bytes may start as an MP3's frame does."""
    container = container_of(data)
    return container in ("wav", "flac", "ogg") or data[4:11] == b"ftypM4A" or _tag_bytes(data) > 0


def _tag_bytes(data: bytes | memoryview) -> int:
    """The size of an ID3 tag at the start, which is written with seven bits in a byte."""
    if data[:3] != b"ID3" or len(data) < 10 or data[3] > 4:
        return 0
    return 10 + sum((byte & 127) << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0)))


def _is_mp3_frame(start: bytes) -> bool:
    return len(start) >= 4 and start[0] == 0xFF and start[1] & 0xE6 == 0xE2


def states_its_length(container: str, data: bytes) -> bool:
    """Whether FFmpeg's duration is the file's own word. For an MP3 without a header it is an estimate."""
    first_frame = data[_tag_bytes(data) :][:64]
    return container == "flac" or (container == "mp3" and any(w in first_frame for w in (b"Xing", b"Info")))


def check_not_cut(container: str, data: bytes) -> None:
    """For the formats whose pieces state their sizes."""
    end = {"wav": _end_of_wav, "ogg": _end_of_ogg, "mp4": _end_of_mp4}.get(container, len)(data)
    if end > len(data):
        raise DecodeError(f"the audio is cut: the file has {len(data):,} bytes, and needs {end:,} or more")


def check_last_mp3_frame(frame: bytes, rate: int) -> None:
    if _is_mp3_frame(frame):
        is_mpeg_1 = frame[1] & 0x18 == 0x18
        size = (144_000 if is_mpeg_1 else 72_000) * _MP3_KILOBITS[is_mpeg_1][frame[2] >> 4] // rate
        if len(frame) < size:
            raise DecodeError(f"the audio is cut: its last frame has {len(frame)} of {size} bytes")


def _end_of_wav(data: bytes) -> int:
    at = _tag_bytes(data) + 12
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data":
            return at + 8 + size if size < _STREAMED_SIZE else at
        at += 8 + size + size % 2
    return at


def _end_of_ogg(data: bytes) -> int:
    at = _tag_bytes(data)
    while at < len(data) and b"OggS".startswith(data[at : at + 4]):
        count = data[at + 26] if at + 26 < len(data) else 0
        at += 27 + count + sum(data[at + 27 : at + 27 + count])
    return at


def _end_of_mp4(data: bytes) -> int:
    at = _tag_bytes(data)
    while at + 16 <= len(data):
        size, name, large_size = struct.unpack_from(">I4sQ", data, at)
        size = large_size if size == 1 else size
        if (
            size < 8 or not name.isalnum()
        ):  # The box runs to the file's end, or this is a tag behind the last.
            break
        at += size
    return at
