"""What can go wrong with each back end in particular."""

import errno
import os
import pickle
import shutil
import signal
import socket
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import tensoryard as ty
from tests.launch import run_alone
from tests.store.redis_server import redis_server
from tests.store.tcp_server import tcp_server
from tests.support import flip_bit, require


@pytest.mark.parametrize("target", ["", "localhost:6379", "http://u:secret@h", "file://dir", "redis:/h"])
def test_a_mistyped_url_is_not_taken_for_a_folder(target):
    with pytest.raises(ValueError, match="^a store's URL starts with"):
        ty.connect(target)


def test_a_url_in_a_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = Path("redis://:hunter2@127.0.0.1/0")
    for target in url, url.absolute():
        with pytest.raises(ValueError, match="pass it as a str") as caught:
            ty.connect(target)
        assert "hunter2" not in str(caught.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tail", "cause"),
    [("?ssl_ca_certs=", "rediss"), ("?ssl_ca_certs=ca", "rediss"), ("/abc", "number"), ("?typo=1", "typo")],
)
def test_a_redis_url_is_not_half_understood(redis_url, tail, cause):
    with pytest.raises(ValueError, match=cause):
        ty.connect(redis_url.removesuffix("/0") + tail)


def test_timeouts_may_be_timedeltas(tmp_path):
    store = ty.connect(tmp_path, timeout=timedelta(milliseconds=10))
    for timeout, seconds in (None, "0.01 s"), (timedelta(milliseconds=20), "0.02 s"):
        with pytest.raises(ty.StoreTimeout, match=seconds):
            store.get("k", timeout)
    with pytest.raises(ValueError, match="None.*math.inf"):
        ty.connect(tmp_path, timeout=None)


def test_a_key_that_redis_evicted_is_absent(redis_url):
    import redis

    store, server = ty.connect(redis_url, "evicted"), redis.Redis.from_url(redis_url)
    store.set("k", 1), store.add("n", 5)
    assert server.delete(*server.keys("tensoryard:evicted-*:keys.*")) == 2
    assert not store.check("k") and not store.delete("k")
    store.set("k", 2)
    assert (store.get("k"), store.add("n")) == (2, 1)
    assert server.delete(*server.keys("tensoryard:evicted-*:keys")) == 1  # The versions, but not the values.
    assert store.check("k") and store.add("n") == 2
    with pytest.raises(ty.KeyExistsError):
        store.set("k", 3)


def test_without_a_group_there_is_no_default_store():
    with pytest.raises(ValueError, match="init_process_group"):
        ty.connect()


def test_the_layout_of_a_folder_is_pinned(tmp_path):
    ty.connect(tmp_path, "job/17").set("lr", 1)
    (head,) = tmp_path.glob("job_17-53c36f6f9f967b9b/keys.fe148e9d0ac148002093c96e01c8839e/*")
    assert (head.parent.parent / "values" / head.name).read_bytes() == bytes.fromhex(
        "7479763184cfeb1144e34143010000000000000031"
    )


def test_a_damaged_value_is_an_error(tmp_path):
    store = ty.connect(tmp_path)
    store.set("k", b"some bytes")
    (value,) = tmp_path.glob("*/values/*")
    flip_bit(value, value.stat().st_size - 1)
    with pytest.raises(ty.CorruptError, match="key 'k'"):
        store.get("k")
    value.unlink()
    with pytest.raises(ty.CorruptError, match="missing"):
        store.get("k")
    assert store.delete("k")


def test_a_folder_stays_flat(tmp_path):
    store = ty.connect(tmp_path)

    def files_after(turns):
        for turn in range(turns):
            store.add("n", 1), store.barrier("b", 1), store.set(str(turn), 1), store.delete(str(turn))
        return len(list(tmp_path.rglob("*")))

    assert files_after(2) == files_after(50)


def test_a_rename_whose_reply_is_lost_counts_once(tmp_path, monkeypatch):
    rename = os.rename

    def repeated_rename(old, new):
        rename(old, new)
        raise FileNotFoundError(errno.ENOENT, "repeated")

    monkeypatch.setattr(os, "rename", repeated_rename)
    store = ty.connect(tmp_path)
    assert [store.add("n", 1), store.add("n", 1), store.get("n")] == [1, 2, 2]


def test_removing_the_folder_ends_a_wait(tmp_path):
    store = ty.connect(tmp_path / "store")
    waiting = ThreadPoolExecutor().submit(store.get, "k")
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(FileNotFoundError, match="store was removed"):
        waiting.result()


@pytest.mark.parametrize("place", ["folder", "redis"], indirect=True)
def test_a_copy_outlives_the_handle_that_it_came_from(place):
    store = place.connect()
    store.set("k", 1)
    copy = pickle.dumps(store)
    del store
    assert run_alone(get_from, copy) == 1


def get_from(pickled):
    return pickle.loads(pickled).get("k")


def test_a_store_keeps_the_server_that_it_was_given():
    assert ty.connect(tcp_server()).add("n", 1) == 1


def test_a_tcp_store_that_has_gone_is_an_error():
    server = tcp_server()
    store = ty.connect(dist.TCPStore("localhost", server.port))
    del server
    with pytest.raises(ConnectionError, match="TCPStore is gone"):
        store.get("k")


def test_a_frozen_or_dead_redis_is_an_error():
    with redis_server() as server:
        store = ty.connect(server.url, timeout=1000)
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ty.StoreTimeout, match="did not answer"):
            store.get("k", timeout=0.1)
        server.process.send_signal(signal.SIGCONT)
        store.set("alive", 1)
        threading.Timer(0.1, server.process.kill).start()
        with pytest.raises(ConnectionError, match=f"127.0.0.1:{server.port}"):
            store.get("k")


def test_a_connection_that_redis_closed_is_replaced(redis_url):
    import redis

    store = ty.connect(redis_url, "closed")
    store.add("n", 1)
    assert redis.Redis.from_url(redis_url).client_kill_filter(_type="normal")
    time.sleep(0.05)
    assert store.add("n", 1) == 2


@pytest.mark.parametrize("greeting", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", b"+OK\r\n" * 9])
def test_a_silent_or_foreign_listener_is_an_error(greeting):
    pytest.importorskip("redis")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        port = listener.getsockname()[1]
        connecting = threads.submit(ty.connect, f"redis://127.0.0.1:{port}", timeout=1)
        with listener.accept()[0] as client:
            client.sendall(greeting)
            with pytest.raises((ConnectionError, ty.StoreTimeout), match=f"127.0.0.1:{port}"):
                connecting.result()


def test_passwords_work_and_are_never_shown():
    with redis_server("--requirepass", "p@ss/word") as server:
        store = ty.connect(f"redis://:p%40ss%2Fword@127.0.0.1:{server.port}/1")
        assert store.add("n", 1) == 1 and "word" not in repr(store)
        for password in ["hunter2", "hunter2/x", "12#hunter2", "[hunter2"]:
            with pytest.raises((ConnectionError, ValueError)) as caught:
                ty.connect(f"redis://:{password}@127.0.0.1:{server.port}")
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_tls_checks_the_certificate(tmp_path):
    require(shutil.which("openssl"), "apt-get install openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    options = ["--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no"]
    with redis_server(*options, tls=True) as server:
        url = f"rediss://127.0.0.1:{server.port}"
        store = ty.connect(f"{url}?ssl_ca_certs={certificate}")
        assert [store.add("n", 1), store.add("n", 1)] == [1, 2]
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            ty.connect(url)
