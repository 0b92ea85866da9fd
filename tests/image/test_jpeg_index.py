"""The seek index: its bytes as docs/reference/jpeg.md gives them, its size, and what a wrong one does."""

import contextlib
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tensoryard.image import kernel_counts, scan_jpeg
from tests.image.support import (
    Crop,
    Refused,
    Source,
    by_kernels,
    by_pillow,
    noise,
    padded,
    random_jpeg,
)
from tests.samples import encoded, picture

FIXTURE = Path(__file__).parent / "seek_index_v1"


def read_index(index):
    version, stride = struct.unpack_from("<HH", index)
    assert version == 1
    return stride, [
        (entry % 2**31, [((entry >> shift) + 1024) % 2048 - 1024 for shift in (31, 42, 53)])
        for (entry,) in struct.iter_unpack("<Q", index[4:])
    ]


def read_segments(data):
    """The MCU count, the restart interval, each block's (component, DC code, AC code), and the scan."""
    codes, interval, at = {}, 0, 2
    while True:
        marker, length = struct.unpack_from(">xBH", data, at)
        body, at = data[at + 4 : at + 2 + length], at + 2 + length
        if marker == 0xC0:
            height, width, count, across, down = *struct.unpack_from(">xHHB", body), *divmod(body[7], 16)
        elif marker == 0xDD:
            interval = int.from_bytes(body, "big")
        elif marker == 0xC4:
            symbols, word, codes[body[0]] = iter(body[17:]), 0, {}
            for bits, words in enumerate(body[1:17], 1):
                codes[body[0]] |= {f"{word + i:0{bits}b}": next(symbols) for i in range(words)}
                word = 2 * (word + words)
        elif marker == 0xDA:
            components = [0] * (across * down) + [1, 2][: count - 1]
            blocks = [(c, codes[body[2 + 2 * c] >> 4], codes[16 + body[2 + 2 * c] % 16]) for c in components]
            return -(-width // (8 * across)) * -(-height // (8 * down)), interval, blocks, data[at:]


def walk(data):
    """The (position, predictors) before each MCU and after the last, read one bit at a time."""
    mcus, interval, blocks, scan = read_segments(data)
    position, predictors = 0, [0, 0, 0]

    def bit():
        nonlocal position
        byte, offset = scan[position // 8], position % 8
        position += 9 if (byte, offset) == (0xFF, 7) else 1
        return str(byte >> (7 - offset) & 1)

    def symbol(code):
        word = bit()
        while word not in code:
            word += bit()
        bits = "".join(bit() for _ in range(code[word] % 16))
        return code[word], int(bits or "0", 2) - (2 ** len(bits) - 1) * bits.startswith("0")

    for mcu in range(mcus):
        if interval and mcu and mcu % interval == 0:
            while position % 8:
                bit()
            position, predictors = position + 16, [0, 0, 0]
        yield position, predictors.copy()
        for component, dc, ac in blocks:
            predictors[component] += symbol(dc)[1]
            k = 1
            while k < 64 and (run_and_size := symbol(ac)[0]):
                k += run_and_size // 16 + 1
    yield position, predictors


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:2", "4:2:0", "grey"])
def test_the_bytes_are_as_specified(kernels, sampling):
    rng = np.random.default_rng(1)
    for _ in range(8):
        data = padded(random_jpeg(rng, sampling))
        stride, points = read_index(scan_jpeg(data))
        *starts, end = walk(data)
        assert points == [*starts[::stride], end]


def test_a_stored_index_is_still_written_and_read():
    source = Source.jpeg(FIXTURE.with_suffix(".jpg").read_bytes())
    assert source.index == FIXTURE.with_suffix(".bin").read_bytes()
    crop = Crop((70, 20, 25, 20), (25, 20), (0, 0, 25, 20))
    assert np.array_equal(by_kernels(source, crop), by_pillow(source, crop))


def test_the_stride_grows_to_keep_the_index_within_4_percent():
    strides = set()
    for shape in [(8, 8), (32, 32), (64, 64), (400, 30), (300, 400), (600, 2000)]:
        for quality in (3, 30, 75, 100):
            source = Source.jpeg(encoded(picture(*shape), quality=quality))
            assert len(source.index) <= 0.04 * len(source.data)
            strides.add(read_index(source.index)[0] if source.index else None)
            crop = Crop.random(np.random.default_rng(quality), shape[::-1], scaled=False)
            assert np.array_equal(by_kernels(source, crop), by_pillow(source, crop))
    assert {None, 4} < strides and max(strides - {None}) > 20


@pytest.fixture(scope="module")
def source():
    return Source.jpeg(encoded(noise(np.random.default_rng(0), 100, 200), quality=90))


def test_only_the_crops_part_of_the_scan_is_read(lanes, source):
    wiped = replace(source, data=source.data[:1000] + b"\xff" * 8000 + source.data[9000:])
    crop = Crop((50, 80, 20, 20), (20, 20), (0, 0, 20, 20))
    assert np.array_equal(by_kernels(wiped, crop), by_pillow(source, crop))
    with pytest.raises(Refused):
        by_kernels(wiped.without_index(), crop)


def test_an_index_of_a_later_version_is_passed_over(source):
    crop, before = Crop.whole((200, 100)), kernel_counts()
    later = replace(source, index=b"\2\0" + bytes(50))
    assert np.array_equal(by_kernels(later, crop), by_pillow(source, crop))
    assert (kernel_counts() - before)["seek-index decode"] == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda index: index[:-8],
        lambda index: index[:4],
        lambda index: index + bytes(8),
        lambda index: b"\1\0\0\0" + index[4:],
        lambda index: b"\1\0\xff\xff" + index[4:20],
        lambda index: index[:4] + bytes(len(index) - 4),
        lambda index: index[:4] + b"\xff" * (len(index) - 4),
        lambda index: index[:4] + np.frombuffer(index[4:], "u8")[::-1].tobytes(),
        lambda index: scan_jpeg(padded(encoded(picture(100, 200)))),
    ],
)
def test_a_wrong_index_is_refused(lanes, source, spoil):
    with pytest.raises(Refused, match="index does not belong"):
        by_kernels(replace(source, index=spoil(source.index)), Crop.whole((200, 100)))


def test_random_damage_never_disturbs_the_next_image(lanes, source):
    """fuzz/run does much more of this, under sanitizers."""
    rng, whole = np.random.default_rng(0), Crop.whole((200, 100))
    expected = by_pillow(source, whole)
    for _ in range(600):
        part = rng.choice(["data", "index"])
        spoilt = np.frombuffer(getattr(source, part), np.uint8).copy()
        spoilt[rng.integers(min(len(spoilt), rng.choice([700, 10**6])), size=3)] = rng.integers(256, size=3)
        with contextlib.suppress(Refused):
            by_kernels(replace(source, **{part: spoilt.tobytes()}), Crop.random(rng, (200, 100), scaled=True))
        assert np.array_equal(by_kernels(source, whole), expected)
