"""From a real S3 server on loopback: the workload "images", with and without 30 ms added to every request,
and how much a rank downloads for its share of packed sequences."""

import multiprocessing
import os
from contextlib import contextmanager
from itertools import product

import tensoryard as ty
from benchmarks.harness import Figure, median_seconds
from benchmarks.peers import WORKERS, drain
from benchmarks.photos import photo_folder
from tests.namespace import is_isolated
from tests.storage.s3.proxy import Proxy, running
from tests.storage.s3.server import BUCKET, client_environment, have_s3, s3_server
from tests.text.support import documents, lognormal

COUNT, BATCH, DELAY = 4000, 128, 0.03
URL = f"s3://{BUCKET}/images"


def serve(upstream_port, delay, connection):
    proxy = Proxy(upstream_port)
    proxy.delay = delay
    connection.send(proxy.port)
    proxy.serve_forever()


@contextmanager
def proxy_process(upstream_port, delay):
    """In a process of its own, so that it does not take the loader's GIL."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe()
    process = context.Process(target=serve, args=(upstream_port, delay, sender))
    process.start()
    try:
        yield receiver.recv()
    finally:
        process.kill()


def point_at(port):
    environment = client_environment(port)
    os.environ.clear()
    os.environ.update(environment)


def epoch_through(port):
    """The table is opened anew each time, so that nothing is cached."""

    def epoch():
        point_at(port)
        transforms = {"image": [ty.RandomResizedCrop(224), ty.RandomHorizontalFlip()]}
        options = {"fields": ["image", "label"], "transforms": transforms, "workers": WORKERS}
        drain(ty.Loader(URL, BATCH, "quasi_random", **options))()

    return epoch


def sequences(port):
    url, lengths = f"s3://{BUCKET}/documents", lognormal(1_000_000)
    stored_bytes = 2 * lengths.sum() + 8 * len(lengths)  # Tokens and offsets.
    with running(Proxy(port)) as proxy:
        point_at(proxy.port)
        documents(lengths, url, "uint16")
        for method, ranks in product(("cut", "best_fit"), (8, 32)):
            proxy.seen.clear()
            rows = ty.sequences(ty.open(url), 2048, method=method, eos=0)
            drain(ty.Loader(rows, 4, "quasi_random", rank=1, world_size=ranks, workers=WORKERS))()
            ratio = proxy.downloaded() / (stored_bytes / ranks)
            yield Figure(f"{method} on {ranks} ranks: a rank's download to its share", ratio, "x", at_most=2)


def run(scratch):
    if not (have_s3() and is_isolated()):
        print("  needs SeaweedFS and obstore; run it as `tests/isolated python -m benchmarks s3`", flush=True)
        return
    with s3_server() as port, proxy_process(port, 0) as quick, proxy_process(port, DELAY) as slow:
        point_at(port)
        ty.pack(photo_folder(scratch, COUNT), URL, workers=WORKERS)
        ports = {"straight from the server": port, "through the proxy": quick, "with the delay": slow}
        seconds = median_seconds({name: epoch_through(each) for name, each in ports.items()}, rounds=3)
        yield from sequences(port)
    yield from (Figure(name, COUNT / time, "images/s") for name, time in seconds.items())
    kept = seconds["through the proxy"] / seconds["with the delay"]
    yield Figure("with the delay to without", kept, "x", at_least=0.7)
