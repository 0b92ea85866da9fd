import numpy as np
import pytest
import torch

from tensoryard.image import write_patches
from tensoryard.runtime import aligned
from tests.image.support import noise


@pytest.mark.parametrize("layout", [(3, 2, 2, True), (6, 1, 1, False), (2, 3, 1, False)])
def test_patches_are_a_transposition(kernels, rng, layout):
    patch, merge, frames, channels_first = layout
    pixels, table = [noise(rng, 12, 18), noise(rng, 6, 6)], rng.random((3, 256), np.float32)
    expected = []
    for image in pixels:
        blocks = table[range(3), image].reshape(len(image) // 6, merge, patch, -1, merge, patch, 3, 1)
        order = (0, 3, 1, 4, 6, 7, 2, 5) if channels_first else (0, 3, 1, 4, 2, 5, 6, 7)
        expected.append(blocks.repeat(frames, -1).transpose(order).reshape(-1, 3 * frames * patch**2))
    expected = np.vstack([expected[0], np.zeros_like(expected[0][:1]), expected[1]])
    out, firsts = np.zeros_like(expected), np.array([0, 12 * 18 // patch**2 + 1])
    images = [torch.from_numpy(image).permute(2, 0, 1) for image in pixels]
    write_patches([images[0], images[1].contiguous()], table, out, firsts, *layout)
    assert np.array_equal(out, expected)
    with pytest.raises(ValueError, match="do not fit the output"):
        write_patches(images, table, out, firsts + 1, *layout)
    with pytest.raises(ValueError, match="whole blocks"):
        write_patches([images[0][:, 1:]], table, out, firsts[:1], *layout)


def test_rows_on_cache_lines_are_the_same_as_others(kernels, rng):
    image, table = torch.from_numpy(noise(rng, 16, 24)).permute(2, 0, 1), rng.random((3, 256), np.float32)
    outs = [aligned(4 * 24 * 96 + 4)[at:][: 4 * 24 * 96].view(np.float32).reshape(24, 96) for at in (0, 4)]
    for out in outs:
        write_patches([image], table, out, np.array([0]), 4, 2, 2, channels_first=True)
    assert np.array_equal(*outs) and outs[0][0, 0] == table[0, image[0, 0, 0]]
