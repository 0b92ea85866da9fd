import tensoryard as ty
from tests.guides.evaluation_and_inference import labelled_images

RANKS = 2


def prepare(folder):
    labelled_images(64, folder / "train")


def check(folder, names):
    assert names["step"] == 2 and names["weights"].sum() == 10
    assert ty.load(folder / "checkpoints" / "step-00000002")["loader"]["epoch"] == 2
