"""Frames for the benchmarks of video."""

import numpy as np
import PIL.Image


def footage(photo, width, height, frames):
    """A camera that wanders over a photo, at 30 frames a second."""
    image = PIL.Image.open(photo).convert("RGB").resize((width * 600 // 340, height * 450 // 256))
    for time in np.arange(frames) / 30:
        left, top = width * 70 / 340 * (1 + np.sin(time)), height * 50 / 256 * (1 + np.cos(1.3 * time))
        zoom = 1.15 + 0.15 * np.sin(2 * time)
        box = left, top, left + width * zoom, top + height * zoom
        yield np.asarray(image.resize((width, height), box=box))
