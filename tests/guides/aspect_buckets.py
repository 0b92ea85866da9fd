from tests.samples import encoded, picture

PEERS = ["diffusers"]


def prepare(folder):
    (folder / "pictures").mkdir()
    for number, size in enumerate([(60, 100), (100, 60), (61, 100), (100, 61)]):
        (folder / "pictures" / f"{number}.jpg").write_bytes(encoded(picture(*size)))
    rows = "".join(f"{number}.jpg,picture number {number}\n" for number in range(4))
    (folder / "pictures" / "metadata.csv").write_text(f"file_name,text\n{rows}")


def check(folder, names):
    shapes = [tuple(batch["image"].shape) for batch in names["loader"]]
    assert sorted(shapes) == [(2, 3, 192, 320), (2, 3, 320, 192)] and names["counts"].max() == 2
    assert names["loss"].isfinite() and names["unet"].add_embedding.linear_1.weight.grad.any()
    time_ids = names["time_ids"]
    assert time_ids.shape == (2, 6) and (time_ids[:, :2].argmax(1) == time_ids[:, 4:].argmax(1)).all()
