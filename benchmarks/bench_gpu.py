"""What needs a real GPU: rows beside a pinned copy, the loader beside a DataLoader, and checkpoints."""

import shutil
import statistics

import torch
import torch.distributed.checkpoint as dcp

import tensoryard as ty
from benchmarks.bench_rows import ROWS, TABLE_ROWS, fresh_indices, seconds_per_call
from benchmarks.harness import Figure, median_seconds, timed
from benchmarks.photos import photo_folder
from tensoryard.runtime import usable_cores

NEEDS_PEERS = True
PHOTOS, BATCH = 12_288, 128
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def moving_rows(width):
    rows = ty.HostRows((TABLE_ROWS, width), device="cuda")
    table, values = rows.state_dict()["rows"], torch.ones(ROWS, width, device="cuda")
    indices, name = fresh_indices(), f"{4 * width}-byte rows"
    contenders = {
        "read": lambda: ty.async_read(table, values, next(indices)).wait(),
        "plain read": lambda: values.copy_(table[:ROWS], non_blocking=True),
        "indexing": lambda: table[next(indices)].cuda().shape,
        "write": lambda: ty.async_write(values, table, index=next(indices)).wait(),
        "plain write": lambda: table[:ROWS].copy_(values, non_blocking=True),
    }
    seconds = seconds_per_call(
        {key: lambda work=work: (work(), torch.cuda.synchronize()) for key, work in contenders.items()}
    )
    for verb in "read", "write":
        yield Figure(f"GPU {verb}, {name}", values.nbytes / seconds[verb] / 1e9, "GB/s")
        ratio = seconds[f"plain {verb}"] / seconds[verb]
        yield Figure(f"GPU {verb}, {name}, to a plain pinned copy", ratio, "x", 0.8 if width >= 128 else None)
    yield Figure(f"GPU read, {name}, to table[index].cuda()", seconds["indexing"] / seconds["read"], "x")


def loading_photos(scratch):
    from torchvision import datasets, transforms

    folder, cores = photo_folder(scratch, PHOTOS), usable_cores()
    steps = [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip(), ty.Normalize(MEAN, STD)]
    table = ty.pack(folder, scratch / "photos.ty")
    ours = ty.Loader(table, BATCH, "random", transforms={"image": steps}, workers=cores, device="cuda")
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset = datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))
    peer = torch.utils.data.DataLoader(
        dataset, BATCH, shuffle=True, num_workers=cores, pin_memory=True, persistent_workers=True
    )
    seconds = median_seconds(
        {
            "ours": lambda: sum(batch["image"].mean() for batch in ours).item(),
            "peer": lambda: sum(images.cuda(non_blocking=True).mean() for images, _ in peer).item(),
        },
        rounds=3,
    )
    yield Figure(f"float32 crops on the GPU, {cores} workers", PHOTOS / seconds["ours"], "images/s")
    yield Figure("the same, to a DataLoader with as many", seconds["peer"] / seconds["ours"], "x")


def saving(scratch):
    state = {f"layer {number}": torch.rand(1024, 1024, device="cuda") for number in range(384)}
    pinned = [torch.empty(1024, 1024, pin_memory=True) for _ in state]

    def copy():
        for target, source in zip(pinned, state.values()):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    def stall():
        saves = []
        seconds = timed(lambda: saves.append(ty.save_async(state, scratch / "ours")))
        saves[0].wait()
        return seconds

    stall()
    ours = statistics.median(stall() for _ in range(3))
    yield Figure("stall of a repeated save_async of 1.6 GB", ours * 1000, "ms")
    yield Figure(
        "the same, to copying the state into pinned memory", ours / median_seconds({0: copy})[0], "x"
    )

    def save_by_dcp():
        shutil.rmtree(scratch / "peer", ignore_errors=True)
        dcp.save(state, checkpoint_id=scratch / "peer", no_dist=True)

    seconds = median_seconds(
        {
            "save": lambda: ty.save(state, scratch / "ours"),
            "DCP save": save_by_dcp,
            "load": lambda: ty.load(scratch / "ours", into=state),
            "DCP load": lambda: dcp.load(state, checkpoint_id=scratch / "peer", no_dist=True),
        },
        rounds=2,
    )
    for verb in "save", "load":
        yield Figure(f"{verb} of 1.6 GB on the GPU, to DCP", seconds[f"DCP {verb}"] / seconds[verb], "x")


def run(scratch):
    if not torch.cuda.is_available():
        print("  skipped: needs a CUDA device")
        return
    yield from loading_photos(scratch)
    for width in 16, 128, 1024:
        yield from moving_rows(width)
    yield from saving(scratch)
