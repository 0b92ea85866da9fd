import json
import pydoc_data.topics

PEERS = ["transformers"]


def prepare(folder):
    paragraphs = pydoc_data.topics.topics["types"].split("\n\n")
    for number, name in enumerate(["web", "code", "maths"]):
        lines = [json.dumps({"text": text}) for text in paragraphs[number:90:3]]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    chats = [
        json.dumps({"prompt": f"Count to {n}.", "reply": " ".join(map(str, range(n)))}) for n in range(1, 21)
    ]
    (folder / "chats.jsonl").write_text("\n".join(chats))


def check(folder, names):
    cursors = {name: cursor for name, _, cursor in names["loader"].state_dict()["sources"]}
    assert cursors == {"web": 7 + 1, "code": 3 + 1, "maths": 2}
    flat, targets = names["flat"], names["targets"]
    predicted = targets != -100
    assert predicted.any() and (targets == flat["input_ids"].roll(-1, 1))[predicted].all()
    assert names["logits"].shape[:2] == names["padded"]["attention_mask"].shape
