"""A usual ImageNet script, in which only the import of DataLoader is tensoryard's.

torchrun --standalone --nproc-per-node 2 examples/imagenet.py imagenet    # It holds train/ and val/.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after the group is made, it would keep gloo's threads past the exit.
from torch.utils.data import DistributedSampler, Subset
from torchvision import datasets, models, transforms

from tensoryard.compat.torch import DataLoader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--arch", default="resnet18")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=64, help="of each rank")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--workers", type=int, default=4)
    args = parser.parse_args()

    dist.init_process_group()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    to_input = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augment = [transforms.RandomResizedCrop(args.size), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(args.size * 8 // 7), transforms.CenterCrop(args.size)]
    train = datasets.ImageFolder(os.path.join(args.data, "train"), transforms.Compose(augment + to_input))
    val = datasets.ImageFolder(os.path.join(args.data, "val"), transforms.Compose(centre + to_input))

    options = {
        "batch_size": args.batch_size,
        "num_workers": args.workers,
        "pin_memory": device.type == "cuda",
    }
    sampler = DistributedSampler(train)
    train_loader = DataLoader(train, sampler=sampler, drop_last=True, **options)
    val_loader = DataLoader(Subset(val, range(dist.get_rank(), len(val), dist.get_world_size())), **options)

    network = models.get_model(args.arch, num_classes=len(train.classes)).to(device)
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        counts = torch.zeros(3, dtype=torch.int64, device=device)  # Trained, evaluated and right.
        model.train()
        for images, labels in train_loader:
            loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            counts[0] += len(labels)
        schedule.step()

        model.eval()
        with torch.no_grad():
            for images, labels in val_loader:
                counts[1] += len(labels)
                counts[2] += (network(images.to(device)).argmax(1) == labels.to(device)).sum()
        dist.all_reduce(counts)
        if dist.get_rank() == 0:
            print(
                "epoch {}: trained on {} images; of {} others, {} are right".format(epoch, *counts.tolist())
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
