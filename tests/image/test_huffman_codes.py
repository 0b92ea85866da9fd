"""Huffman codes that no common encoder writes: six different ones, of any shape and up to 256 words."""

import struct

import numpy as np
import pytest

from tensoryard.image import kernel_counts, scan_jpeg
from tests.image.support import Crop, Source, by_kernels, padded

SIDE = 128
END_OF_BLOCK, SIXTEEN_ZEROS = 0x00, 0xF0


def random_code(rng, symbols):
    """The bits of each symbol, from the shortest word to the longest."""
    lengths = [1, 1]
    while len(lengths) <= len(symbols):  # The word of all ones stays unused.
        at = int(rng.choice([rng.integers(len(lengths)), len(lengths) - 1]))
        if lengths[at] < 16:
            lengths += [lengths.pop(at) + 1] * 2
    code, word, before = {}, 0, 0
    for symbol, length in zip(rng.permutation(symbols).tolist(), sorted(lengths)):
        word <<= length - before
        code[symbol], word, before = f"{word:0{length}b}", word + 1, length
    return code


def random_block(rng, dc, ac, sign):
    """With DC differences that cancel, and values so small that no inverse DCT overflows."""
    bits, passed = dc[3] + ("101" if sign else "010"), 1
    for run, size, value in rng.integers((18, 6, 32), size=(rng.integers(30), 3)).tolist():
        symbol = SIXTEEN_ZEROS if size == 0 else (run if run < 16 and value < 8 else 0) << 4 | size
        if passed + (symbol >> 4) < 64:
            bits, passed = bits + ac[symbol] + f"{value:05b}"[:size], passed + (symbol >> 4) + 1
    return bits + (ac[END_OF_BLOCK] if passed < 64 else "")


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def jpeg_of(codes, blocks):
    """Of 4:4:4, with a DC and an AC code for each component."""
    data = b"\xff\xd8" + segment(0xDB, bytes([0] + [1] * 64))
    data += segment(0xC0, struct.pack(">BHHB", 8, SIDE, SIDE, 3) + bytes([1, 17, 0, 2, 17, 0, 3, 17, 0]))
    for component, pair in enumerate(codes):
        for is_ac, code in enumerate(pair):
            counts = np.bincount([len(word) for word in code.values()], minlength=17)[1:]
            data += segment(0xC4, bytes([is_ac << 4 | component, *counts, *code]))
    bits = "".join(blocks)
    bits += "1" * (-len(bits) % 8)
    scan = int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
    return padded(data + segment(0xDA, bytes([3, 1, 0, 2, 17, 3, 34, 0, 63, 0])) + scan + b"\xff\xd9")


def random_scan(rng):
    codes = [(random_code(rng, range(16)), random_code(rng, range(256))) for _ in range(3)]
    mcus = range((SIDE // 8) ** 2)
    return codes, [random_block(rng, dc, ac, mcu % 2) for mcu in mcus for dc, ac in codes]


def test_any_codes_give_pillows_pixels(lanes, rng):
    for _ in range(5):
        source, before = Source.jpeg(jpeg_of(*random_scan(rng))), kernel_counts()
        for each in source, source.without_index():
            assert np.array_equal(by_kernels(each, Crop.whole((SIDE, SIDE))), source.image)
        ran = kernel_counts() - before
        assert ran["seek-index decode"] == ran["decode without a stored index"] == 1


@pytest.mark.parametrize("fault", ["a size of 12", "a run past the block"])
def test_a_scan_that_libjpeg_only_tolerates_gets_no_index(kernels, rng, fault):
    codes, blocks = random_scan(rng)
    dc, ac = codes[0]
    symbols = {
        "a size of 12": ac[0x0C] + "1" * 12 + ac[END_OF_BLOCK],
        "a run past the block": ac[SIXTEEN_ZEROS] * 3 + ac[0xF1] + "1",
    }
    assert scan_jpeg(jpeg_of(codes, blocks))
    for mcu in (0, 100, 255):
        faulty = [*blocks[: 3 * mcu], dc[0] + symbols[fault], *blocks[3 * mcu + 1 :]]
        assert scan_jpeg(jpeg_of(codes, faulty)) == b""
