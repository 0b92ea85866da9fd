import numpy as np

import tensoryard as ty
from tests.samples import image_folder

PEERS = ["lightning", "accelerate", "transformers"]


def prepare(folder):
    for name, count in {"train": 40, "val": 21}.items():
        files = image_folder(folder / "photos" / name, [f"{n % 3}/{n}.jpg" for n in range(count)])
        ty.pack(files, folder / name, workers=0)
    documents = [{"tokens": np.arange(n, n + 70, dtype=np.uint8)} for n in range(20)]
    ty.pack(documents, folder / "documents", {"tokens": ty.Array("uint8", (None,))}, workers=0)


def check(folder, names):
    assert names["lightning"].callback_metrics["seen"] == 21 == len(names["right"])
    assert names["train"].epoch == 2
    assert names["trainer"].state.global_step == 6
