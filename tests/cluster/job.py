"""One rank of a job that counts how often it is served each sample: job.py BUCKET_URL REDIS_URL [STOP_AT]"""

import sys
import time

import torch
import torch.distributed as dist

import tensoryard as ty

EPOCHS, GLOBAL_BATCH, SAVE_EVERY = 2, 12, 10


def main(bucket, redis_url, stop_at=None):
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    store, table = ty.connect(redis_url, timeout=120), ty.open(f"{bucket}/table")
    loader = ty.Loader(table, GLOBAL_BATCH // ranks, "quasi_random", workers=1)
    state = {"loader": loader, "served": torch.zeros(EPOCHS, len(table), dtype=torch.int64), "step": 0}
    checkpoints = ty.Checkpoints(f"{bucket}/checkpoints", keep=2)
    store.set(f"rank {rank} of {ranks} began at", checkpoints.restore(state))
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            numbers = batch["row"][batch.valid, -1]
            counts = torch.bincount(numbers, minlength=len(table))
            dist.all_reduce(counts)
            state["served"][epoch] += counts
            state["step"] += 1
            if state["step"] % SAVE_EVERY == 0:
                checkpoints.save(state["step"], state)
            if str(state["step"]) == stop_at:
                checkpoints.wait()
                store.set(f"rank {rank} has stopped", True)
                while True:  # Until its host, or a peer's, is killed.
                    dist.barrier()
                    time.sleep(0.05)
    checkpoints.wait()
    store.set("served", state["served"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
