"""From `set` in one process to a blocked `get` waking in another."""

import random
import statistics
import time

import torch.distributed as dist

import tensoryard as ty
from benchmarks.harness import Figure
from tests.launch import run_ranks
from tests.store.redis_server import have_redis, redis_server

ROUNDS = 150
IDLE_SECONDS = 2


def contenders(scratch, redis_url):
    """{name: (set, blocking get)}"""
    file_store, folder = dist.FileStore(f"{scratch}/file-store"), ty.connect(f"{scratch}/folder")
    found = {"FileStore": (file_store.set, file_store.get), "folder": (folder.set, folder.get)}
    if redis_url:
        import redis

        client, store = redis.Redis.from_url(redis_url), ty.connect(redis_url)
        found |= {"BLPOP": (client.rpush, client.blpop), "Redis": (store.set, store.get)}
    return found


def measure(rank, scratch, redis_url):
    """Rank 0 returns when it began each `set`, rank 1 when it woke, and what share of a core a wait took."""
    stores = contenders(scratch, redis_url)
    moments, busy = {name: [] for name in stores}, {}
    for turn in range(ROUNDS):
        for name, (put, get) in stores.items():
            dist.barrier()
            if rank == 0:
                time.sleep(random.uniform(0.005, 0.015))  # Out of step with any polling.
                moments[name].append(time.monotonic())
                put(f"key {turn}", b"127.0.0.1:29500")
            else:
                get(f"key {turn}")
                moments[name].append(time.monotonic())
    for name in stores.keys() & {"folder", "Redis"} if rank else []:
        start = time.process_time()
        try:
            stores[name][1]("never", IDLE_SECONDS)
        except ty.StoreTimeout:
            busy[name] = (time.process_time() - start) / IDLE_SECONDS
    return moments, busy


def figures(scratch, redis_url):
    (began, _), (woke, busy) = run_ranks(measure, 2, str(scratch), redis_url)
    wake = {name: statistics.median(b - a for a, b in zip(began[name], woke[name])) for name in began}
    for name, peer, target in [("folder", "FileStore", 0.33), ("Redis", "BLPOP", 2)]:
        if name in wake:
            yield Figure(f"wake: {peer}", wake[peer] * 1000, "ms")
            yield Figure(f"wake: tensoryard, {name}", wake[name] * 1000, "ms")
            yield Figure(f"wake: {name} / {peer}", wake[name] / wake[peer], "x", at_most=target)
            yield Figure(f"CPU of a blocked get: {name}", busy[name] * 100, "% of core", at_most=10)


def run(scratch):
    if have_redis():
        with redis_server() as server:
            yield from figures(scratch, server.url)
    else:
        print("  Redis is left out: apt-get install redis-server && pip install redis")
        yield from figures(scratch, None)
