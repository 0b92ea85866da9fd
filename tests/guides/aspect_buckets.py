from tests.samples import encoded, picture


def prepare(folder):
    (folder / "pictures").mkdir()
    for number, size in enumerate([(60, 90), (90, 60), (61, 90), (90, 61)]):
        (folder / "pictures" / f"{number}.jpg").write_bytes(encoded(picture(*size)))
    rows = "".join(f"{number}.jpg,picture number {number}\n" for number in range(4))
    (folder / "pictures" / "metadata.csv").write_text(f"file_name,text\n{rows}")


def check(folder, names):
    shapes = [tuple(batch["image"].shape) for batch in names["loader"]]
    assert sorted(shapes) == [(2, 3, 832, 1216), (2, 3, 1216, 832)] and names["counts"].max() == 2
    time_ids = names["time_ids"]
    assert time_ids.shape == (2, 6) and (time_ids[:, :2].argmax(1) == time_ids[:, 4:].argmax(1)).all()
