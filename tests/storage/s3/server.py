"""A real S3 server, SeaweedFS, on loopback. Import the `bucket` fixture, or start one with `s3_server`."""

import atexit
import hashlib
import hmac
import http.client
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest

from tests.namespace import require_isolation
from tests.support import require

BUCKET = "bucket"
OPEN_BUCKET = "open"  # It needs no keys.
KEY = "test"  # Both the access key and the secret.
_SERVICES = "s3", "master", "volume", "filer"
_IDENTITY = {
    "name": KEY,
    "credentials": [{"accessKey": KEY, "secretKey": KEY}],
    "actions": ["Admin", "Read", "Write", "List", "Tagging"],
}
_ANYONE = {
    "name": "anonymous",
    "actions": [f"{action}:{OPEN_BUCKET}" for action in ("Read", "Write", "List")],
}


def have_s3():
    return bool(shutil.which("weed") and importlib.util.find_spec("obstore"))


def client_environment(port):
    """Our environment, with dummy keys for a loopback port in place of any AWS or proxy setting."""
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith("AWS_") and not k.lower().endswith("_proxy")
    }
    endpoint = f"http://127.0.0.1:{port}"
    kept["AWS_CONFIG_FILE"] = os.devnull
    return {**kept, "AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": KEY}


def signed_request(port, method, path, body=b""):
    """The status of a request signed with AWS Signature Version 4; obstore cannot create a bucket."""
    now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body).hexdigest()
    headers = {"host": f"127.0.0.1:{port}", "x-amz-content-sha256": digest, "x-amz-date": now}
    signed, scope = ";".join(headers), f"{now[:8]}/us-east-1/s3/aws4_request"
    request = "\n".join([method, path, "", *(f"{k}:{v}" for k, v in headers.items()), "", signed, digest])
    text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request.encode()).hexdigest()])
    signature = b"AWS4" + KEY.encode()
    for step in [*scope.split("/"), text]:
        signature = hmac.digest(signature, step.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, SignedHeaders={signed}, Signature={signature.hex()}"
    )
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=90)
    try:
        connection.request(method, path, body, headers)
        return connection.getresponse().status
    finally:
        connection.close()


def _free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def s3_server():
    """Yield the port of a server that holds the empty bucket BUCKET."""
    require(have_s3(), "micromamba install -c conda-forge seaweedfs && pip install obstore")
    require_isolation()
    with tempfile.TemporaryDirectory() as folder:
        ports = [f"{name}.port{kind}" for name in _SERVICES for kind in ("", ".grpc")]
        options = dict(zip(ports, _free_ports(len(ports))))
        port = options["s3.port"]
        options |= {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{folder}/s3.sock",
            "filer.localSocket": f"{folder}/filer.sock",
            "master.peers": "none",  # A lone master need not wait for an election.
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 100,
        }
        Path(folder, "s3.json").write_text(json.dumps({"identities": [_IDENTITY, _ANYONE]}))
        log = Path(folder, "log")
        with log.open("w") as output:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
            # By default it makes seven volumes at once.
            environment = {**client_environment(port), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
            process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder, env=environment)
        try:
            deadline = time.monotonic() + 120
            # After its first write the server refuses more for some seconds, which no test should wait for.
            write = "PUT", "/first", b"x"
            for method, path, body in ("PUT", "", b""), write, write, ("DELETE", "/first", b""):
                while not _succeeds(port, method, f"/{BUCKET}{path}", body):
                    assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
                    time.sleep(0.1)
            yield port
        finally:
            process.kill()
            process.wait()
            for name in _SERVICES:  # No option moves these.
                Path(f"/tmp/seaweedfs-{name}-grpc-{options[name + '.port.grpc']}.sock").unlink(
                    missing_ok=True
                )


def _succeeds(*request):
    with suppress(ConnectionError):
        return signed_request(*request) < 300


# Held here: newer Pythons drop the exit hooks in a fork, which would delete the server's folder.
_running = ExitStack()


@cache
def shared_port():
    """The port of the one server that all tests of a run share, since starting one takes seconds."""
    atexit.register(_running.close)
    return _running.enter_context(s3_server())


def point_at(port, monkeypatch):
    environment = client_environment(port)
    for name in set(os.environ) - set(environment):
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def bucket(monkeypatch):
    """The URL of an empty prefix, with this process and its children set up to reach it."""
    point_at(shared_port(), monkeypatch)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"
