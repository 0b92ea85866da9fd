"""Made-up sounds, and files of them."""

import io

import av
import numpy as np
import soundfile

# The container and the codec of each ending.
KINDS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "ogg": ("ogg", "vorbis"),
    "m4a": ("ipod", "aac"),
}


def tone(hertz=440, seconds=0.5, rate=16000):
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def voice(samples, seed=0):
    """Harmonics that swell and fade over a little noise, in steps of 16 bits."""
    rng, time = np.random.default_rng(seed), np.arange(samples) / 16000
    phase = 2 * np.pi * (rng.uniform(90, 220) * time + 3 * np.sin(5 * time))
    sound = sum(np.sin(n * phase) / n**2 for n in range(1, 12)) * np.sin(7 * time + 1) ** 4
    return (np.rint(9000 * sound + rng.normal(0, 8, samples)).astype(np.int16) / 2**15).astype(np.float32)


def audio_file(samples, kind="wav", rate=16000, codec_options=None, **options):
    """From floats of (samples,) or (channels, samples)."""
    channels = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
    if kind == "ogg":  # PyAV has only FFmpeg's experimental Vorbis encoder.
        soundfile.write(data := io.BytesIO(), channels.T, rate, format="OGG")
        return data.getvalue()
    layout = {1: "mono", 2: "stereo"}[len(channels)]
    container, codec = KINDS[kind]
    with av.open(data := io.BytesIO(), "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate, codec_options, layout=layout)
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()
