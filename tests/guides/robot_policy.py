import tensoryard as ty
from tests.videos import robot_dataset

RANKS = 2


def prepare(folder):
    for seed, name in enumerate(["pick", "stack"]):
        robot_dataset(folder / name, seed=seed)
        ty.pack(ty.sources.LeRobot(folder / name), folder / "tables" / name, workers=1)


def check(folder, names):
    assert names["loss"].isfinite() and names["batch"][names["camera"]].shape[1:] == (2, 3, 96, 96)
    assert (len(names["train"]), len(names["val"])) == (11, 7)
