import uuid
from dataclasses import dataclass

import pytest
import torch.distributed as dist

import tensoryard as ty
from tests.store.redis_server import redis_url  # noqa: F401
from tests.store.tcp_server import tcp_server


@dataclass
class Place:
    """Where a store is, in a form that other processes can be handed."""

    kind: str
    address: object
    prefix: str

    def connect(self, prefix="", timeout=60):
        target = self.address
        if self.kind == "TCPStore":
            target = dist.TCPStore("localhost", self.address)
        elif self.kind == "FileStore":
            target = dist.PrefixStore("job", dist.FileStore(self.address))
        return ty.connect(target, self.prefix + prefix, timeout)


@pytest.fixture(params=["folder", "redis", "TCPStore", "FileStore"])
def place(request, tmp_path):
    kind = request.param
    if kind == "TCPStore":
        server = tcp_server()
        address = server.port
    elif kind == "FileStore":
        address = str(tmp_path / "store")
        server = dist.FileStore(address)
    else:
        address = request.getfixturevalue("redis_url") if kind == "redis" else (tmp_path / "a b").as_uri()
    yield Place(kind, address, uuid.uuid4().hex)


@pytest.fixture
def store(place):
    return place.connect()
