"""A real Redis on a free loopback port. Import the `redis_url` fixture, or start one with `redis_server`."""

import importlib.util
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import require


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def have_redis():
    return bool(shutil.which("redis-server") and importlib.util.find_spec("redis"))


@contextmanager
def redis_server(*options, tls=False):
    """Yield an object with the server's `process`, `port` and `url`."""
    require(have_redis(), "apt-get install redis-server && pip install redis")
    with tempfile.TemporaryDirectory() as folder:
        port, log = free_port(), Path(folder, "log")
        ports = ["--port", 0, "--tls-port", port] if tls else ["--port", port]
        command = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", folder, *ports, *options]
        with log.open("w") as output:
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 60
            while "Ready to accept connections" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.01)
            yield SimpleNamespace(process=process, port=port, url=f"redis://127.0.0.1:{port}/0")
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def redis_url():
    with redis_server() as server:
        yield server.url
