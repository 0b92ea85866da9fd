import json

import torch

from tests.samples import encoded, picture

PEERS = ["torchvision", "transformers"]
IMAGES = [["a.png"], [], ["b.png", "a.png"], []]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}\n{% endfor %}"
)


def chat(images):
    question = [{"type": "image"}] * len(images) + [{"type": "text", "text": "What is this?"}]
    answer = [{"type": "text", "text": f"{len(images)} pictures."}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def prepare(folder):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    (folder / "a.png").write_bytes(encoded(picture(60, 90), "PNG"))
    (folder / "b.png").write_bytes(encoded(picture(110, 60), "PNG"))
    lines = [json.dumps({"images": images, "messages": chat(images)}) for images in IMAGES]
    (folder / "chats.jsonl").write_text("\n".join(lines))

    tokenizer = transformers.Qwen2Tokenizer(
        {each: n for n, each in enumerate(sorted(ByteLevel.alphabet()))}, []
    )
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_tokens(special, special_tokens=True)
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    text = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 1},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(special))),
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder / "qwen2-vl")
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, tokenizer, videos, TEMPLATE).save_pretrained(folder / "qwen2-vl")


def check(folder, names):
    processor, model = names["processor"], names["model"].eval()
    assert names["loss"].isfinite()
    for batch in names["loader"]:
        files = [IMAGES[number] for number in batch.ids]
        texts = processor.apply_chat_template(list(map(chat, files)), tokenize=False)
        paths = [str(folder / name) for each in files for name in each] or None
        expected = processor(images=paths, text=texts, padding=True, return_tensors="pt")
        assert all(torch.equal(batch[key], expected[key]) for key in expected if key != "pixel_values")
        assert torch.allclose(model(**batch).logits, model(**expected).logits, atol=1e-2)
