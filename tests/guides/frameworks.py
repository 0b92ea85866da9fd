import numpy as np

import tensoryard as ty
from tests.samples import image_folder

PEERS = ["lightning", "accelerate", "transformers", "trl", "peft"]


def prepare(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(
        folder / "tokenizer"
    )
    chats = [
        {"tokens": [*range(n, n + 30)], "labels": [-100] * 20 + [*range(n + 20, n + 30)]} for n in range(16)
    ]
    ty.pack(chats, folder / "chats", dict.fromkeys(chats[0], ty.Array("int32", (None,))), workers=0)
    for name, count in {"train": 40, "val": 21}.items():
        files = image_folder(folder / "photos" / name, [f"{n % 3}/{n}.jpg" for n in range(count)])
        ty.pack(files, folder / name, workers=0)
    documents = [{"tokens": np.arange(n, n + 70, dtype=np.uint8)} for n in range(20)]
    ty.pack(documents, folder / "documents", {"tokens": ty.Array("uint8", (None,))}, workers=0)


def check(folder, names):
    assert 0 <= names["lightning"].callback_metrics["accuracy"] <= 1 and len(names["right"]) == 21
    assert names["train"].epoch == 2
    assert names["trainer"].state.global_step == 6
    assert names["tuner"].state.global_step == 2
