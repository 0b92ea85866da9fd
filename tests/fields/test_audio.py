"""Sounds: every format in and out, bad files, and the sources that bring them."""

import gc
import io
import json
import os
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tests.samples import encoded, picture, same, table_of
from tests.sounds import KINDS, audio_file, tone, voice
from tests.support import sample_data


def sounds(values, path=None, **options):
    return table_of({"audio": ty.Audio(**options)}, {"audio": values}, path)


def stereo_file(kind, rate=48000, **options):
    """The mean of its channels is half of a tone of 440 Hz and half of one of 1,000."""
    return audio_file(np.stack([tone(440, 1, rate), tone(1000, 1, rate)]), kind, rate, **options)


@pytest.mark.parametrize("encode", [None, "pcm"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_comes_out_mono_at_the_fields_rate(tmp_path, kind, encode):
    sounds([data := stereo_file(kind)], tmp_path / "t", rate=16000, encode=encode)
    table = ty.open(tmp_path / "t")
    samples, expected = table[0]["audio"], (tone(440, 1) + tone(1000, 1)) / 2
    assert samples.dtype == torch.float32 and table.lengths("audio").tolist() == [len(samples)]
    is_exact = kind in ("wav", "flac")
    assert 16000 <= len(samples) <= (16000 if is_exact else 16400)  # A lossy codec may fill its last frame.
    assert np.std(samples[1000:15000].numpy() - expected[1000:15000]) < (1e-4 if is_exact else 0.02)
    assert same(table.take([0])["audio"], [samples])
    assert (table.take([0], decode=False)["audio"] == [data]) == (encode is None)


@pytest.mark.parametrize(
    ("kind", "subtype", "channels"),
    [
        ("WAV", "PCM_U8", 1),
        ("WAV", "PCM_16", 6),
        ("WAV", "PCM_24", 2),
        ("WAV", "PCM_32", 1),
        ("WAV", "FLOAT", 10),
        ("WAV", "DOUBLE", 1),
        ("WAV", "ULAW", 1),
        ("RF64", "PCM_16", 2),
        ("FLAC", "PCM_24", 8),
        ("OGG", "VORBIS", 8),
    ],
)
def test_samples_are_those_of_soundfile(kind, subtype, channels):
    given = np.stack([voice(5000, seed) for seed in range(channels)], 1)
    soundfile.write(file := io.BytesIO(), given, 22050, subtype, format=kind)
    expected = soundfile.read(io.BytesIO(file.getvalue()), always_2d=True)[0].mean(1)
    for encode in (None, "pcm"):
        np.testing.assert_allclose(sounds([file.getvalue()], encode=encode)[0]["audio"], expected, atol=5e-6)


def test_real_speech_is_that_of_soundfile():
    for path in sorted(sample_data("speech").glob("*0002.*")):
        np.testing.assert_allclose(sounds([path])[0]["audio"], soundfile.read(path)[0], atol=1e-5)


def test_pcm_changes_no_sample_and_takes_16_bits_where_it_can(tmp_path):
    exact, fine = voice(4000), tone()
    values = [audio_file(exact, "flac"), (exact * 2**15).astype(np.int16), np.stack([exact] * 2, 1), fine]
    table = sounds(values, rate=16000, encode="pcm")
    assert same(table.take(range(4))["audio"], [*map(torch.from_numpy, [exact, exact, exact, fine])])
    files = table.take([0, 3], decode=False)["audio"]
    assert [soundfile.info(io.BytesIO(file)).subtype for file in files] == ["PCM_16", "FLOAT"]
    slower = sounds([{"array": tone(rate=8000), "sampling_rate": 8000}], rate=16000)[0]["audio"]
    np.testing.assert_allclose(slower[100:-100], fine[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in KINDS), ("mp3", {"write_xing": "0"}), ("m4a", {"movflags": "empty_moov"})],
)
def test_a_cut_file_is_refused_by_name(tmp_path, kind, options):
    data = stereo_file(kind, **options)
    assert len(sounds([data])[0]["audio"]) >= 48000
    for share in (0, 0.003, 0.31, 0.53, 0.93):
        (tmp_path / "bad").write_bytes(data[: int(share * len(data))])
        with pytest.raises(ty.DecodeError, match="field 'audio'.*bad"):
            sounds([tmp_path / "bad"])


def test_a_flipped_bit_in_a_flac_is_refused():
    data = bytearray(audio_file(voice(20000), "flac"))
    data[-3000] ^= 4
    with pytest.raises(ty.DecodeError):
        sounds([data])


def test_files_as_other_programs_save_them_give_the_same_samples():
    wav, flac, mp3 = (audio_file(voice(9000), kind) for kind in ("wav", "flac", "mp3"))
    at = wav.index(b"data") + 4
    from_a_pipe = wav[:at] + struct.pack("<I", 2**32 - 1) + wav[at + 4 :]
    id3, old_tag = b"ID3\3\0\0\0\0\0\x10" + bytes(16), b"TAG" + bytes(125)
    for clean, other in [(wav, from_a_pipe), (wav, wav + b"junk"), (flac, id3 + flac), (mp3, mp3 + old_tag)]:
        assert same(*sounds([clean, other]).take([0, 1])["audio"])


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        (b"<html>404</html>", ty.DecodeError, "no WAV, FLAC"),
        (b"ffconcat version 1.0\nfile other.wav\n", ty.DecodeError, "no WAV, FLAC"),
        (encoded(picture()), ty.DecodeError, "no WAV, FLAC"),
        (tone(), ty.SchemaError, r"ty.Audio\(rate=\)"),
        ({"array": [0.1, np.nan], "sampling_rate": 8000}, ty.SchemaError, "not finite"),
        ({"array": np.ones(9, np.int32), "sampling_rate": 8000}, ty.SchemaError, "floats or int16"),
        ({"array": [], "sampling_rate": 8000}, ty.SchemaError, "from 1 to"),
        ({"array": [0.1], "sampling_rate": 16}, ty.SchemaError, "from 1,000"),
    ],
    ids=range(8),
)
def test_a_wrong_value_is_refused(value, error, cause):
    with pytest.raises(error, match=cause):
        sounds([value])


def test_reading_leaves_no_thread_that_a_forked_child_would_wait_for():
    table = sounds([stereo_file(kind) for kind in KINDS], rate=16000)
    gc.disable()
    try:
        before = set(os.listdir("/proc/self/task"))
        assert len(list(table)) == len(KINDS)
        assert set(os.listdir("/proc/self/task")) <= before
    finally:
        gc.enable()


def test_rates_are_not_mixed_in_a_batch(tmp_path):
    table = sounds([audio_file(tone(rate=rate), rate=rate) for rate in (8000, 16000)])
    assert table.lengths("audio").tolist() == [4000, 8000]
    for transforms in (None, {"audio": [ty.Pad()]}):
        with pytest.raises(ValueError, match=r"record 0 has 8000.*ty.Audio\(rate="):
            list(ty.Loader(table, 2, transforms=transforms, processes=0))
    repacked = ty.pack(table, tmp_path / "t", {"audio": ty.Audio(16000)}, workers=0)
    for alike in (repacked, ty.concat([table, sounds([], rate=16000, encode="pcm")])):
        (batch,) = ty.Loader(alike, 2, transforms={"audio": [ty.Pad()]})
        torch.testing.assert_close(*batch["audio"][:, 100:-100], atol=1e-3, rtol=0)


def test_files_are_decoded_in_processes_and_pcm_on_threads(monkeypatch):
    monkeypatch.setattr(
        type(ty.Audio().lazy_column([], [])), "decode", lambda self, _: [os.getpid()] * len(self)
    )
    for encode in (None, "pcm"):
        (batch,) = ty.Loader(sounds([audio_file(tone())], encode=encode), 1, workers=1)
        assert (batch["audio"] == [os.getpid()]) == (encode == "pcm")


FILES = {
    f"{name}.{kind}": (voice(length), kind) for name, length, kind in [("a", 900, "wav"), ("b", 700, "flac")]
}


def write_folder(root):
    (root / "clips").mkdir()
    for name, (samples, kind) in FILES.items():
        (root / "clips" / name).write_bytes(audio_file(samples, kind))
    return root / "clips"


def write_folder_with_metadata(root):
    (write_folder(root) / "metadata.csv").write_text("file_name,text\na.wav,one\nb.flac,two\n")
    return root / "clips"


def write_list(root):
    write_folder(root)
    lines = [
        json.dumps({"audio": f"clips/{name}", "text": text}) for name, text in zip(FILES, ("one", "two"))
    ]
    (root / "list.jsonl").write_text("\n".join(lines))
    return root / "list.jsonl"


def write_tar(root):
    with tarfile.open(root / "shard.tar", "w") as tar:
        for path in sorted(write_folder(root).iterdir()):
            tar.add(path, path.name)
    return root / "shard.tar"


def write_parquet(root):
    files = [{"bytes": audio_file(*FILES[name]), "path": name} for name in FILES]
    features = {"info": {"features": {"audio": {"_type": "Audio"}}}}
    pq.write_table(
        pa.table({"audio": files}, metadata={"huggingface": json.dumps(features)}), root / "a.parquet"
    )
    return root / "a.parquet"


def write_export(root):
    ty.export(sounds([samples for samples, _ in FILES.values()], rate=16000), root / "a.parquet")
    return root / "a.parquet"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "write", [write_folder, write_folder_with_metadata, write_list, write_tar, write_parquet, write_export]
)
def test_sources_infer_audio(tmp_path, write):
    table = ty.pack(write(tmp_path), tmp_path / "t", workers=0)
    name, field = next(iter(table.schema.items()))
    assert field == ty.Audio() and name == ("wav" if write is write_tar else "audio")
    assert same(table.take([0, 1])[name], [torch.from_numpy(samples) for samples, _ in FILES.values()])
    if write in (write_folder_with_metadata, write_list):
        assert table.take([0, 1])["text"] == ["one", "two"]


def test_the_command_shows_sounds_and_sets_their_rate(tmp_path):
    folder = str(write_folder(tmp_path))
    assert "900 samples" in CliRunner().invoke(main, ["pack", folder, "--dry-run"]).output
    result = CliRunner().invoke(main, ["pack", folder, str(tmp_path / "t"), "--rate=8000", "--encode=pcm"])
    assert result.exit_code == 0, result.output
    table = ty.open(tmp_path / "t")
    assert table.schema["audio"] == ty.Audio(8000, "pcm") and table.lengths("audio").tolist() == [450, 350]
