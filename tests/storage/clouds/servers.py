"""Stand-ins for gs:// and az:// on loopback. obstore's own clients speak to them."""

import re
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.namespace import require_isolation
from tests.storage.s3.proxy import Proxy, running
from tests.storage.s3.server import OPEN_BUCKET, shared_port, signed_request


def _in_the_words_of_s3(headers):
    if headers["x-goog-if-generation-match"] == "0":
        headers["If-None-Match"] = "*"
    if source := headers["x-goog-copy-source"]:
        headers["x-amz-copy-source"] = source
    del headers["Authorization"]


@contextmanager
def gcs_stand_in(monkeypatch):
    """obstore speaks GCS's XML API, which is S3's but for two headers and the signature."""
    assert signed_request(shared_port(), "PUT", f"/{OPEN_BUCKET}") < 300
    with running(Proxy(shared_port())) as proxy:
        proxy.check = _in_the_words_of_s3
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "dummy")
        yield f"gs://{OPEN_BUCKET}"


class _Blobs(BaseHTTPRequestHandler):
    """Those calls of Azure's Blob service that obstore makes, for one container. It checks no signature."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self):
        url, self.blobs = urlsplit(self.path), self.server.blobs
        self.query, (container, _, self.name) = (
            dict(parse_qsl(url.query)),
            unquote(url.path[1:]).partition("/"),
        )
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if container != "container":
            status, data, headers = _refusal(404, "ContainerNotFound")
        else:
            status, data, headers = getattr(self, self.query.get("comp", self.command.lower()))()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(data),
            "ETag": "x",
            "Last-Modified": _DATE,
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = answer

    def get(self):
        if (data := self.blobs.get(self.name)) is None:
            return _refusal(404, "BlobNotFound")
        if "Range" not in self.headers:
            return 200, data, {}
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if not (some := data[first : last + 1]):
            return _refusal(416, "InvalidRange")
        return 206, some, {"Content-Range": f"bytes {first}-{first + len(some) - 1}/{len(data)}"}

    head = get

    def put(self):
        if self.headers["If-None-Match"] and self.name in self.blobs:
            return _refusal(409, "BlobAlreadyExists")
        source = self.headers["x-ms-copy-source"]
        if (data := self.blobs.get(_name_in(source)) if source else self.body) is None:
            return _refusal(404, "CannotVerifyCopySource")
        self.blobs[self.name] = data
        return 201, b"", {}

    def block(self):
        self.server.blocks[self.name, self.query["blockid"]] = self.body
        return 201, b"", {}

    def blocklist(self):
        ids = re.findall("<Uncommitted>(.*?)<", self.body.decode())
        self.blobs[self.name] = b"".join(self.server.blocks.pop((self.name, block)) for block in ids)
        return 201, b"", {}

    def batch(self):
        (path,) = re.findall(r"DELETE (\S+)", self.body.decode())
        status = "404 Not Found" if self.blobs.pop(_name_in(path), None) is None else "202 Accepted"
        text = f"--b\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status}\r\n\r\n\r\n--b--"
        return 202, text.encode(), {"Content-Type": "multipart/mixed; boundary=b"}

    def list(self):
        prefix, entries = self.query.get("prefix", ""), {}
        for name, data in sorted(self.blobs.items()):
            if not name.startswith(prefix) or name < self.query.get("startFrom", ""):
                continue
            folder, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and "delimiter" in self.query:
                entries[folder + "/"] = f"<BlobPrefix><Name>{escape(prefix + folder)}/</Name></BlobPrefix>"
            else:
                entries[name] = _BLOB.format(name=escape(name), date=_DATE, size=len(data))
        text = f"<EnumerationResults><Blobs>{''.join(entries.values())}</Blobs></EnumerationResults>"
        return 200, text.encode(), {}


_DATE = formatdate(0, usegmt=True)
_BLOB = (
    "<Blob><Name>{name}</Name><Properties><Last-Modified>{date}</Last-Modified><Etag>x</Etag>"
    "<Content-Length>{size}</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"
)


def _name_in(url):
    return unquote(urlsplit(url).path).removeprefix("/container/")


def _refusal(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), {}


@contextmanager
def azure_stand_in(monkeypatch):
    require_isolation()
    with running(ThreadingHTTPServer(("127.0.0.1", 0), _Blobs)) as server:
        server.blobs, server.blocks = {}, {}
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{server.server_address[1]}")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk=")
        yield "az://container"
