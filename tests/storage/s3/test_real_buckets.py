"""What real buckets do beyond the basics: profiles, expiring keys, regions, slow links, odd keys."""

import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.storage import Range, _bucket, _object_folder, _s3, open_storage
from tests.checkpoint.support import leftovers
from tests.format.support import lose_newest_manifest
from tests.storage.s3.proxy import Answer, Proxy, refusal, running
from tests.storage.s3.server import BUCKET, KEY, shared_port
from tests.storage.s3.test_faults import once_for_each
from tests.support import require


@pytest.fixture
def aws_folder(proxy, tmp_path, monkeypatch):
    """Keys come from the files `config` and `credentials` in it, and from nowhere else."""
    require(_s3.has_botocore(), "pip install boto3")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_PROFILE", "job")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path


def signed_with(headers):
    """The access key and the region of a request."""
    return re.search(
        r"Credential=(\w+)/\d+/([\w-]+)/", headers.get("Authorization", "Credential=no/0/no/")
    ).groups()


def expire_all_but_the_servers_key(proxy):
    proxy.check = lambda headers: None if signed_with(headers)[0] == KEY else refusal(400, "ExpiredToken")


def keys_file(key):
    return f"[job]\naws_access_key_id = {key}\naws_secret_access_key = {KEY}\n"


def round_trip(storage):
    storage.write("file", [b"data"], 4)
    return storage.read("file") == b"data"


@pytest.mark.parametrize("keys_in", ["profile", "environment"])
@pytest.mark.parametrize(
    "setting", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"]
)
def test_a_profile_gives_region_and_endpoint(location, proxy, aws_folder, monkeypatch, keys_in, setting):
    if keys_in == "profile":
        (aws_folder / "credentials").write_text(keys_file(KEY))
    else:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEY)
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    (aws_folder / "config").write_text(f"[profile job]\nregion = eu-north-1\n{setting.format(endpoint)}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    storage, signatures = open_storage(location), set()
    assert (
        storage._connected().client().config["endpoint"] == endpoint
    )  # Before a request could go elsewhere.
    proxy.check = lambda headers: signatures.add(signed_with(headers))
    assert round_trip(storage) and signatures == {(KEY, "eu-north-1")}
    monkeypatch.setattr(_s3, "has_botocore", lambda: False)
    with pytest.raises(ImportError, match="names an endpoint.*pip install boto3"):
        _s3.S3Bucket(BUCKET, frozenset([("AWS_CONFIG_FILE", str(aws_folder / "config"))]))


def test_a_server_with_its_own_certificate_is_trusted_through_aws_ca_bundle(bucket, tmp_path, monkeypatch):
    require(shutil.which("openssl"), "apt-get install openssl")
    for name in "other", "own":
        request = f"req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name} "
        request += "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false "
        request += f"-keyout {name}.key -out {name}.pem"
        subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "bundle").write_text("".join((tmp_path / f"{n}.pem").read_text() for n in ("other", "own")))
    server, context = Proxy(shared_port()), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "own.pem", tmp_path / "own.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    monkeypatch.setitem(_bucket.FIRST_RETRIES, "max_retries", 0)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.port}")
    with running(server):
        with pytest.raises(OSError, match="request failed"):
            open_storage(bucket).names()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "bundle"))
        assert round_trip(open_storage(bucket))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "absent"))
        with pytest.raises(ValueError, match="AWS_CA_BUNDLE"):
            ty.open(bucket)


def ignore_conditions(headers):
    return Answer(200, headers=[("ETag", '"x"')]) if "If-None-Match" in headers else None


def refuse_conditions(headers):
    return refusal(501, "NotImplemented") if "If-None-Match" in headers else None


@pytest.mark.parametrize("check, cause", [(ignore_conditions, "ignores"), (refuse_conditions, "refuses")])
def test_a_server_without_conditional_puts_is_refused_at_the_start(location, proxy, check, cause):
    proxy.check = check
    for begin in (
        lambda: ty.TableWriter(location, {"x": ty.Text()}),
        lambda: ty.pack([{"x": 1}], location, workers=0),
        lambda: ty.save({"x": 1}, location),
    ):
        with pytest.raises(OSError, match=f"conditional puts.*this server {cause}"):
            begin()
    assert all(".tmp" in seen.path for seen in proxy.seen if seen.method == "PUT")
    assert open_storage(location).names() == []


def test_a_bucket_is_probed_once_and_needs_no_bulk_deletes(location, proxy):
    proxy.fault = lambda method, path: refusal(501, "NotImplemented") if "delete" in path else None
    for value in range(2):
        ty.save({"x": np.full(9, value)}, location)
    assert ty.load(location)["x"].all() and leftovers(location) == []
    assert sum(".tmp" in seen.path for seen in proxy.seen) == 3


def test_opening_lists_few_pages_however_many_parts_there_are(location, proxy, monkeypatch):
    monkeypatch.setattr(_object_folder, "_PAGE_KEYS", 3)
    monkeypatch.setattr("tensoryard.table._part_writer.PART_BYTES", 1)
    with ty.TableWriter(location, {"x": ty.Text()}) as writer:
        writer.put_batch([["a"] * 20])
        writer.flush()
        writer.put(["b"])
    proxy.seen.clear()
    assert len(ty.open(location)) == 21 and sum("list-type" in seen.path for seen in proxy.seen) == 3
    lose_newest_manifest(location)
    with pytest.raises(ty.CorruptError, match="lacks a manifest"):
        ty.open(location)


def test_keys_are_refreshed_before_they_expire(location, proxy, aws_folder):
    def issue(key, minutes):
        end = datetime.now(timezone.utc) + timedelta(minutes=minutes)
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": KEY, "Expiration": end.isoformat()}
        (aws_folder / "issued").write_text(json.dumps(keys))

    command = shlex.join(["cat", str(aws_folder / "issued")])
    (aws_folder / "config").write_text(f"[profile job]\ncredential_process = {command}\n")
    storage, used = open_storage(location), []
    proxy.check = lambda headers: used.append(signed_with(headers)[0]) or 404
    for key, minutes in ("first", 1), ("second", 600), ("third", 600):
        issue(key, minutes)
        with pytest.raises(FileNotFoundError):
            storage.read("file")
    assert used == ["first", "second", "second"]


@pytest.mark.parametrize("use", [round_trip, lambda storage: storage.size("file") == 4])
def test_expired_keys_are_named_and_read_again(location, proxy, aws_folder, use):
    (aws_folder / "credentials").write_text(keys_file(KEY))
    assert round_trip(open_storage(location))
    _s3.bucket_for.cache_clear()
    (aws_folder / "credentials").write_text(keys_file("old"))
    expire_all_but_the_servers_key(proxy)
    storage = open_storage(location)
    with pytest.raises(PermissionError, match="have expired.*log in again"):
        storage.read("file")
    (aws_folder / "credentials").write_text(keys_file(KEY))
    assert use(storage)


def test_new_keys_in_the_environment_reach_an_open_folder(location, proxy, monkeypatch):
    expire_all_but_the_servers_key(proxy)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "old")
    storage = open_storage(location)
    with pytest.raises(PermissionError, match="have expired"):
        storage.names()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    assert round_trip(storage)


def test_a_profile_that_cannot_be_used_is_named(location, proxy, aws_folder, monkeypatch):
    with pytest.raises(PermissionError, match=r"profile \(job\) could not be found"):
        ty.open(location)
    monkeypatch.setattr(_s3, "has_botocore", lambda: False)
    with pytest.raises(ImportError, match="AWS_PROFILE is 'job'.*pip install boto3"):
        ty.open(location)
    assert not proxy.seen


@pytest.mark.parametrize("size", [10, 9 << 20])
def test_a_request_timeout_is_retried(location, proxy, size):
    data, storage = np.random.default_rng(0).bytes(size), open_storage(location)
    faults = [refusal(400, "RequestTimeout")]
    proxy.fault = lambda method, path: faults.pop() if method == "PUT" and faults else None
    storage.write("file", iter([data[:5], data[5:]]), size)
    proxy.fault, found = once_for_each(refusal(400, "RequestTimeout")), bytearray(10)
    storage.read_ranges([Range("file", 0, memoryview(found))])
    assert not faults and found == data[:10] and storage.read("file") == data


@pytest.mark.parametrize("code", ["RequestTimeout", "ExpiredToken", "PermanentRedirect"])
def test_an_upload_too_large_to_keep_begins_again(location, proxy, monkeypatch, code):
    monkeypatch.setattr(_object_folder, "_MOST_BYTES_KEPT", 0)
    record, faults = np.random.default_rng(0).bytes(9 << 20), [refusal(400, code)]
    proxy.fault = lambda method, path: faults.pop() if "partNumber=2" in path and faults else None
    with ty.TableWriter(location, {"x": ty.Bytes()}) as writer:
        writer.put([record])
    assert not faults and ty.open(location)[0]["x"] == record


def test_a_slow_upload_is_not_cut(location, proxy, monkeypatch):
    monkeypatch.setattr(_bucket, "SILENCE", timedelta(seconds=0.1))
    proxy.upload_delay, puts = 0.05, []
    proxy.fault = lambda method, path: puts.append(method)
    open_storage(location).write("file", [bytes(512 << 10)], 512 << 10)
    assert puts == ["PUT"]


@pytest.mark.parametrize(
    "answer", [refusal(301, "PermanentRedirect"), refusal(400, "AuthorizationHeaderMalformed")]
)
def test_a_redirect_to_the_buckets_region_is_followed(location, proxy, answer):
    def serve_only(region, named):
        redirect = answer._replace(headers=[("x-amz-bucket-region", region)] if named else [])
        proxy.check = lambda headers: None if signed_with(headers)[1] == region else redirect

    serve_only("eu-west-2", named=False)
    with pytest.raises(OSError, match="another region; set AWS_REGION"):
        open_storage(location).names()
    serve_only("eu-west-2", named=True)
    assert round_trip(open_storage(location))


def test_a_key_with_two_slashes_is_named(bucket, proxy):
    prefix = bucket.rpartition("/")[2]
    contents = "".join(
        f"<Contents><Key>{prefix}/{key}</Key><Size>1</Size><ETag>x</ETag>"
        "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
        for key in ("a.jpg", "b//c.jpg", "d/e.jpg")
    )
    listing = f"<ListBucketResult><IsTruncated>false</IsTruncated>{contents}</ListBucketResult>"
    proxy.fault = lambda method, path: Answer(200, listing.encode())
    with pytest.raises(OSError, match="b//c.jpg.*rename it"):
        list(open_storage(bucket).walk())


def test_a_denied_delete_is_a_permission_error(bucket, proxy):
    proxy.fault = lambda method, path: refusal(403, "AccessDenied")
    with pytest.raises(PermissionError, match="refused to delete.*rights"):
        open_storage(bucket).delete("file")
