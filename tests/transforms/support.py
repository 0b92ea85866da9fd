import tensoryard as ty


def load(table, transforms, copies=1, **options):
    """One batch that holds the table `copies` times. Bare steps are for the field "image"."""
    indices = list(range(len(table))) * copies
    transforms = transforms if isinstance(transforms, dict) else {"image": transforms}
    return next(
        iter(ty.Loader(table, len(indices), indices=indices, transforms=transforms, workers=0, **options))
    )
