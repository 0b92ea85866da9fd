from datetime import timedelta

import pytest

from tensoryard.storage import _s3, _s3_bucket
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
    monkeypatch.setitem(_s3_bucket.FIRST_RETRIES, "backoff", pauses)
    monkeypatch.setitem(_s3_bucket.RETRIES, "backoff", pauses)
    monkeypatch.setitem(_s3_bucket.RETRIES, "max_retries", 20)
    monkeypatch.setattr(_s3, "PAUSES", (0, 0, 0))
    _s3_bucket.bucket_for.cache_clear()
    with running(Proxy(shared_port())) as proxy:
        point_at(proxy.port, monkeypatch)
        yield proxy
