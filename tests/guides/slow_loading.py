from tests.samples import encoded, images, picture


def prepare(folder):
    images([encoded(picture(48, 64, seed)) for seed in range(32)], folder / "photos")


def check(folder, names):
    stats = names["loader"].stats()
    assert stats["samples"] == 32
    assert [step["name"] for step in stats["steps"] if not step["native"]] == ["add_noise_to_batch"]
