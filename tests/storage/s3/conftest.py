from datetime import timedelta

import pytest

from tensoryard.storage import _bucket, _object_folder, _s3
from tests.storage.s3.proxy import Proxy, running
from tests.storage.s3.server import bucket, point_at, shared_port

__all__ = ["bucket"]


@pytest.fixture
def location(bucket):
    return bucket + "/a table"


@pytest.fixture
def proxy(bucket, monkeypatch):
    """A proxy through which all S3 requests go, and whose faults are retried without long pauses."""
    pauses = {"init_backoff": timedelta(milliseconds=1), "max_backoff": timedelta(milliseconds=5), "base": 2}
    monkeypatch.setitem(_bucket.FIRST_RETRIES, "backoff", pauses)
    monkeypatch.setitem(_bucket.RETRIES, "backoff", pauses)
    monkeypatch.setitem(_bucket.RETRIES, "max_retries", 20)
    monkeypatch.setattr(_object_folder, "PAUSES", (0, 0, 0))
    _s3.bucket_for.cache_clear()
    with running(Proxy(shared_port())) as proxy:
        point_at(proxy.port, monkeypatch)
        yield proxy
