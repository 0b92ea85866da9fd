"""An HTTP proxy before the S3 server, which records requests and can delay or spoil them."""

import http.client
import os
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Seen(NamedTuple):
    method: str
    path: str
    reply_bytes: int


class Answer(NamedTuple):
    """A fault: the proxy answers by itself."""

    status: int
    body: bytes = b""
    headers: tuple = ()


def refusal(status, code):
    return Answer(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=120)

    def handle(self):
        with suppress(ConnectionError):  # A client was killed.
            super().handle()
        self.upstream.close()

    def relay(self):
        proxy = self.server
        body = self.read_body(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            fault = proxy.fault(self.command, self.path) or proxy.check(self.headers)
            proxy.waiting += 1
            proxy.most_waiting = max(proxy.most_waiting, proxy.waiting)
        time.sleep(proxy.delay)
        with proxy.lock:
            proxy.waiting -= 1
        if isinstance(fault, int):
            fault = Answer(fault)
        if isinstance(fault, Answer):
            data = b"" if self.command == "HEAD" else fault.body
            return self.reply(fault.status, [("Content-Length", len(data)), *fault.headers], data)
        if fault not in ("drop", "reset"):
            self.upstream.request(self.command, self.path, body, dict(self.headers))
            answer = self.upstream.getresponse()
            data = answer.read()
            proxy.seen.append(Seen(self.command, self.path, len(data)))
            headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
            if answer.getheader("Content-Length") is None:
                headers.append(("Content-Length", len(data)))
            if fault == "flip":
                data = bytes([data[0] ^ 1]) + data[1:]
            if fault not in ("lose reply", "reset reply"):
                self.reply(answer.status, headers, data[: len(data) // 2] if fault == "short" else data)
        if fault in ("drop", "short", "lose reply"):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
        elif fault in ("reset", "reset reply"):
            self.close_connection = True
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def read_body(self, size):
        pieces = []
        for start in range(0, size, 64 << 10):
            pieces.append(self.rfile.read(min(size - start, 64 << 10)))
            time.sleep(self.server.upload_delay)
        return b"".join(pieces)

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status, an Answer, "drop", "short", "flip" or "lose reply".

    "reset" and "reset reply" are "drop" and "lose reply" by a TCP reset, in place of an orderly close.

    So does `check(headers)`. `upload_delay` is the seconds that each 64 kB of a request take.
    """

    request_queue_size = 256

    def __init__(self, upstream_port, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.upstream_port, self.port = upstream_port, self.server_address[1]
        self.fault, self.delay = lambda method, path: None, 0
        self.check, self.upload_delay = lambda headers: None, 0
        self.seen, self.waiting, self.most_waiting = [], 0, 0
        self.lock = threading.Lock()

    def server_bind(self):
        self.socket.bind(self.server_address)  # Without the base class's look-up of the host's name.
        self.server_address = self.socket.getsockname()

    def downloaded(self):
        return sum(request.reply_bytes for request in self.seen if request.method == "GET")


@contextmanager
def running(proxy):
    threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
    with proxy:
        try:
            yield proxy
        finally:
            proxy.shutdown()
