from tests.sounds import audio_file, voice

PEERS = ["transformers"]


def prepare(folder):
    (folder / "clips").mkdir()
    (folder / "clips/short.mp3").write_bytes(audio_file(voice(44100), "mp3", 44100))
    (folder / "clips/long.flac").write_bytes(audio_file(voice(31 * 8000), "flac", 8000))
    (folder / "clips/metadata.csv").write_text(
        "file_name,text\nshort.mp3,Hello there.\nlong.flac,Too long.\n"
    )


def check(folder, names):
    batch = names["batch"]
    assert batch["input_features"].shape == (1, 80, 3000) and names["loss"].isfinite()
    text = names["processor"].tokenizer.decode(batch["labels"][0])
    assert text == "<|en|><|transcribe|><|notimestamps|>Hello there.<|endoftext|>"
    assert names["features"].shape == (1, 80, 100) and names["frames"].tolist() == [100]
