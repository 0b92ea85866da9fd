"""`compat.torch.DataLoader` beside torch's own, on folders of images."""

import itertools

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils import data

import tensoryard as ty
from tensoryard.compat.torch import DataLoader
from tensoryard.image import kernel_counts
from tests.samples import encoded, image_folder, picture, psnr, same

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("error:this DataLoader")]
torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm")
v1, ImageFolder = torchvision.transforms, torchvision.datasets.ImageFolder

EVALUATION = v1.Compose([v1.Resize(32), v1.CenterCrop(24), v1.ToTensor()])
TRAINING = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = image_folder(tmp_path_factory.mktemp("photos"), [f"{'abc'[n % 3]}/{n}.jpg" for n in range(9)])
    (root / "a/turned.jpg").write_bytes(encoded(picture(), orientation=6))
    (root / "b/grey.jpg").write_bytes(encoded(picture()[..., 0]))
    (root / "b/really a png.jpg").write_bytes(encoded(picture(70, 50), "PNG"))
    PIL.Image.fromarray(picture()).convert("CMYK").save(root / "c/cmyk.jpg")
    PIL.Image.fromarray(picture()).convert("P").save(root / "c/palette.bmp")
    (root / "c/deep.png").write_bytes(encoded(picture()[..., 0].astype(np.uint16) * 2, "PNG"))
    (root / "c/8.jpg").unlink()
    return root


def assert_like_torchs(dataset, **options):
    torch.manual_seed(0)
    ours = list(DataLoader(dataset, **options))
    torch.manual_seed(0)
    theirs = list(data.DataLoader(dataset, **options))
    assert len(ours) == len(theirs)
    for batch, expected in zip(ours, theirs):
        assert type(batch) is type(expected) and same(list(batch[1:]), list(expected[1:]))
        images = batch[0]
        assert (images.shape, images.dtype, images.stride()) == (
            expected[0].shape,
            torch.float,
            expected[0].stride(),
        )
        assert min(psnr(255 * a, 255 * b) for a, b in zip(images, expected[0])) > 38


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 5, "shuffle": True, "drop_last": True, "num_workers": 2},
        {"batch_size": 3, "sampler": data.DistributedSampler(range(14), 2, 1)},
        {"batch_sampler": data.BatchSampler([3, 3, 13, 0, 1], 2, False)},
        {"batch_size": 4, "collate_fn": lambda samples: (*data.default_collate(samples), len(samples))},
    ],
    ids=range(5),
)
def test_it_gives_torchs_batches(folder, options):
    assert_like_torchs(ImageFolder(folder, EVALUATION), **options)


def test_subsets_concatenations_targets_and_timms_dataset(folder):
    whole = ImageFolder(folder, EVALUATION)
    assert_like_torchs(data.ConcatDataset([data.Subset(whole, [13, 2]), whole]), batch_size=3, shuffle=True)
    assert_like_torchs(data.random_split(whole, [0.5, 0.5])[1], batch_size=3)
    assert_like_torchs(ImageFolder(folder, EVALUATION, lambda label: torch.eye(3)[label]), batch_size=4)
    assert_like_torchs(timm.data.ImageDataset(str(folder), transform=EVALUATION), batch_size=4)


def test_plain_jpegs_never_reach_pillow(tmp_path):
    before = kernel_counts()["Pillow decode"]
    assert len(list(DataLoader(ImageFolder(image_folder(tmp_path, ["a/1.jpg"]), TRAINING)))) == 1
    assert kernel_counts()["Pillow decode"] == before


def test_a_resume_gives_the_same_crops_and_each_epoch_has_others(folder, monkeypatch):
    monkeypatch.setattr("tensoryard.compat.torch._folders._SAMPLES_AT_A_TIME", 6)

    def loader():
        return DataLoader(ImageFolder(folder, TRAINING), 2, sampler=data.DistributedSampler(range(14), 1, 0))

    whole = loader()
    first, second = list(whole), list(whole)
    assert not any(same(a[0], b[0]) for a, b in zip(first, second))
    for steps in (1, 3, 5):
        old, new = loader(), loader()
        list(itertools.islice(old, steps))
        new.load_state_dict(old.state_dict())
        assert same(list(new), first[steps:]) and same(list(new), second)


def test_a_new_transform_counts_from_the_next_epoch(folder):
    loader = DataLoader(ImageFolder(folder, TRAINING), 14)
    assert next(iter(loader))[0].shape[-1] == 16
    loader.dataset.transform = EVALUATION
    assert next(iter(loader))[0].shape[-1] == 24


class WithPaths(ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.samples[index][0]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda root: WithPaths(root, EVALUATION), "a WithPaths is not"),
        (lambda root: ImageFolder(root, v1.Compose([EVALUATION, torch.abs])), "no native equal: abs"),
        (lambda root: ImageFolder(root, EVALUATION, loader=lambda _: PIL.Image.new("L", (40, 40))), "loader"),
    ],
)
def test_a_folder_that_misses_the_native_path_says_why(folder, make, reason):
    with pytest.warns(UserWarning, match=reason):
        ours = list(DataLoader(make(folder), 4))
    assert all(same(a[:2], b[:2]) for a, b in zip(ours, data.DataLoader(make(folder), 4), strict=True))


@pytest.mark.parametrize(
    "content", [b"no image", encoded(np.asarray(picture(200, 200)))[:2000]], ids=["text", "cut"]
)
def test_a_bad_file_is_named(tmp_path, content):
    image_folder(tmp_path, ["a/1.jpg"])
    (tmp_path / "a/bad.jpg").write_bytes(content)
    with pytest.raises(ty.DecodeError, match="a/bad.jpg: "):
        list(DataLoader(ImageFolder(tmp_path, EVALUATION), 2))


class Following(data.Sampler):
    """Gives whatever the training loop last asked for."""

    wanted = 0

    def __iter__(self):
        return (self.wanted for _ in range(6))


@pytest.mark.parametrize(("workers", "expected"), [(0, [0, 0, 2, 2, 2, 2]), (1, [0, 0, 0, 0, 2, 2])])
def test_a_sampler_of_ones_own_is_not_read_far_ahead(folder, workers, expected):
    seen, sampler = [], Following()
    for _, labels in DataLoader(ImageFolder(folder, EVALUATION), 2, sampler=sampler, num_workers=workers):
        seen += labels.tolist()
        sampler.wanted = 13
    assert seen == expected


def test_what_the_native_path_would_pass_over_is_named(folder):
    dataset = ImageFolder(folder, EVALUATION)
    with pytest.warns(UserWarning, match="worker_init_fn needs torch's workers"):
        next(iter(DataLoader(dataset, num_workers=1, worker_init_fn=int)))
    with pytest.raises(RuntimeError, match="replaced in mid-epoch"):
        for _ in DataLoader(dataset, 2):
            dataset.transform = TRAINING
