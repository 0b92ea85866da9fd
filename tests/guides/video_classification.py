import tensoryard as ty
from tests.videos import scenes, video_file

RANKS = 2


def prepare(folder):
    for number in range(8):
        (path := folder / "videos" / ("jump", "run")[number % 2] / f"{number}.mp4").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(video_file(scenes(10 * number + 5, seed=number)))
    ty.pack(folder / "videos", folder / "table", workers=1)


def check(folder, names):
    assert names["loss"].isfinite() and 0 <= names["right"] <= len(names["val"]) == 2
    assert names["batch"]["clips"].shape == (1, 3, 16, 3, 224, 224)
