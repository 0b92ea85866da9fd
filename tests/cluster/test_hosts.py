import sys
import time
from pathlib import Path

import numpy as np

import tensoryard as ty
from tests.cluster.hosts import two_hosts
from tests.samples import table_of
from tests.storage.s3.server import bucket, shared_port
from tests.store.redis_server import redis_server

__all__ = ["bucket"]

SIZE = 501


def torchrun(host, hosts, ranks, *arguments):
    options = {
        "nnodes": len(hosts),
        "node-rank": hosts.index(host),
        "nproc-per-node": ranks,
        "master-addr": hosts[0].address,
        "master-port": 29500 + len(hosts),
        "local-addr": host.address,
    }
    command = [sys.executable, "-m", "torch.distributed.run", *(f"--{k}={v}" for k, v in options.items())]
    return host.start(*command, Path(__file__).with_name("job.py"), *arguments)


def test_a_job_loses_a_host_and_ends_on_the_other_with_each_sample_once(bucket, tmp_path, small_parts):
    table_of(
        {"row": ty.Array("int64", (32,))}, [np.arange(SIZE).repeat(32).reshape(SIZE, -1)], f"{bucket}/table"
    )
    with redis_server() as redis, two_hosts(tmp_path, [shared_port(), redis.port]) as hosts:
        doomed, survivor = hosts
        doomed.run("touch file")
        survivor.run("test ! -e file")
        store = ty.connect(redis.url)
        launchers = [torchrun(host, hosts, 1, bucket, redis.url, "27") for host in hosts]
        while not store.check(["rank 0 has stopped", "rank 1 has stopped"]):
            assert [launcher.poll() for launcher in launchers] == [None, None]
            time.sleep(0.1)
        doomed.kill()
        assert launchers[1].wait() != 0
        assert torchrun(survivor, [survivor], 1, bucket, redis.url).wait() == 0
        assert [store.get(f"rank {place} began at") for place in ("0 of 2", "1 of 2", "0 of 1")] == [
            None,
            None,
            20,
        ]
        assert store.get("served").tolist() == [[1] * SIZE] * 2
