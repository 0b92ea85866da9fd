"""Training recipes. `T` makes their steps: tensoryard.transforms, or torchvision.transforms.v2."""

import tensoryard as ty
from benchmarks.peers import WORKERS

BATCH = 64
STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIMCLR_JITTER, SIMCLR_KERNEL = (0.8, 0.8, 0.8, 0.2), 23


def crop_and_flip(T):
    return [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]


def simclr(T):
    return [
        *crop_and_flip(T),
        T.RandomApply([T.ColorJitter(*SIMCLR_JITTER)], p=0.8),
        T.RandomGrayscale(0.2),
        T.RandomApply([T.GaussianBlur(SIMCLR_KERNEL, (0.1, 2))], p=0.5),
    ]


def dino(T, bicubic):
    """The steps and the number of each kind of view."""

    def view(size, scale, blurred):
        return [
            T.RandomResizedCrop(size, scale, interpolation=bicubic),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(9, (0.1, 2))], p=blurred),
        ]

    return {
        "first": (view(224, (0.4, 1), 1), 1),
        "second": ([*view(224, (0.4, 1), 0.1), T.RandomSolarize(128, p=0.2)], 1),
        "local": (view(96, (0.05, 0.4), 0.5), 8),
    }


def segmentation(T, **fill):
    return [T.RandomResize(160, 640), T.RandomHorizontalFlip(), T.RandomCrop(320, pad_if_needed=True, **fill)]


def mixing(T):
    return T.RandomChoice([T.MixUp(alpha=0.8, num_classes=1000), T.CutMix(alpha=1.0, num_classes=1000)])


def loader(table, transforms, fields=("image", "label"), **options):
    return ty.Loader(table, BATCH, "random", fields=fields, transforms=transforms, workers=WORKERS, **options)


def views_loader(table, views):
    """`views` maps a column to its steps and their count."""
    T = ty.transforms
    columns = {
        name: T.Views("image", [*steps, T.Normalize(*STATISTICS)], count=count)
        for name, (steps, count) in views.items()
    }
    return loader(table, columns)
