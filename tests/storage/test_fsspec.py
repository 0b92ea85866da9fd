"""Reading from URLs that fsspec knows, through its own file systems."""

import os
import pickle
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import tensoryard as ty
from tests.samples import numbers
from tests.storage.s3.proxy import running
from tests.table.test_writer import NUMBERS, column


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class FilesInRanges(Files):
    def do_GET(self):
        if "Range" not in self.headers or not os.path.isfile(path := self.translate_path(self.path)):
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(path, "rb") as file:
            data = file.read()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)


def serving(folder, handler):
    return running(ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)))


@pytest.fixture
def folder(tmp_path):
    numbers(5_000, tmp_path / "files" / "table")
    ty.save({"w": torch.arange(9)}, tmp_path / "files" / "state")
    save_file({"w": torch.arange(9)}, tmp_path / "files" / "model.safetensors")
    (tmp_path / "files" / "rows").mkdir()
    (tmp_path / "files" / "rows" / "a.jsonl").write_text('{"x": 1}\n{"x": 2}\n')
    return tmp_path / "files"


@pytest.fixture(params=["file", "memory", "http"])
def url(request, folder):
    if request.param == "file":
        yield f"file://{folder}"
    elif request.param == "memory":
        fsspec.filesystem("memory").put(str(folder), root := f"/{uuid.uuid4().hex}", recursive=True)
        yield f"memory:/{root}"
    else:
        pytest.importorskip("aiohttp")
        with serving(folder, FilesInRanges) as server:
            yield f"http://127.0.0.1:{server.server_address[1]}"


def test_tables_weights_and_sources_are_read(url):
    table = pickle.loads(pickle.dumps(ty.open(f"{url}/table")))
    assert column(table) == list(range(5_000))
    table.verify()
    for name in "state", "model.safetensors":
        assert ty.load(f"{url}/{name}")["w"].tolist() == list(range(9))
    for source in "rows", "rows/a.jsonl", "rows/*.jsonl":
        assert column(ty.pack(f"{url}/{source}", None, NUMBERS, workers=0)) == [1, 2]
    if url.startswith("memory"):  # Which only a fork can see.
        assert column(ty.pack(f"{url}/rows", None, NUMBERS, workers=1)) == [1, 2]
    with pytest.raises(FileNotFoundError, match="No table has been committed"):
        ty.open(f"{url}/absent")
    for write in lambda: ty.TableWriter(f"{url}/new", NUMBERS), lambda: ty.save({}, f"{url}/new"):
        with pytest.raises(OSError, match="can only be read"):
            write()


def test_what_cannot_be_read_is_named(folder):
    pytest.importorskip("aiohttp")
    with serving(folder, Files) as server, pytest.raises(OSError, match="ignores ranges"):
        column(ty.open(f"http://127.0.0.1:{server.server_address[1]}/table"))
    for url, cause in ("nowhere://a/b", "nowhere:// paths are not supported"), ("zip://a::b.zip", "chains"):
        with pytest.raises(ValueError, match=cause):
            ty.open(url)
