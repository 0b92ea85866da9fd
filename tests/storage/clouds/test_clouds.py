"""gs:// and az:// keep what S3's tests ask of a bucket."""

import os
import uuid
from functools import partial

import numpy as np
import pytest

import tensoryard as ty
from tensoryard.storage import _object_folder, open_storage
from tests.checkpoint import test_retention
from tests.checkpoint.save import test_incremental
from tests.format import test_markers
from tests.storage import test_conformance
from tests.storage.clouds.servers import azure_stand_in, gcs_stand_in
from tests.storage.s3 import test_storage
from tests.table import test_resume


@pytest.fixture(scope="module", params=[azure_stand_in, gcs_stand_in])
def root(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        with request.param(monkeypatch) as url:
            yield url


@pytest.fixture
def url(root):
    return f"{root}/{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    "check",
    [
        partial(test_storage.test_files_are_written_listed_read_and_deleted, folder="a b/é%20#?*+&/"),
        test_storage.test_a_write_whose_chunks_fail_leaves_no_file,
        test_conformance.test_stat_and_walk_agree,
        test_conformance.test_a_walk_goes_into_sub_folders_and_passes_hidden_ones,
        test_conformance.test_a_copy_outlives_its_original,
        test_resume.test_a_job_that_another_has_resumed_cannot_flush,
        partial(test_markers.test_a_table_without_its_newest_manifest, write=test_markers.by_flushes),
        partial(test_retention.test_going_back_sets_every_later_step_aside, step=30),
        test_incremental.test_equal_bytes_under_another_key_or_dtype,
    ],
    ids=lambda check: getattr(check, "func", check).__name__,
)
def test_like_a_bucket_of_s3(url, check):
    check(url)


def test_a_large_record_is_uploaded_in_pieces_and_listings_come_in_pages(url, monkeypatch):
    monkeypatch.setattr(_object_folder, "_PAGE_KEYS", 2)
    records = [np.random.default_rng(0).bytes(size) for size in (9 << 20, 1, 2)]
    with ty.TableWriter(url, {"x": ty.Bytes()}) as writer:
        for record in records:
            writer.put([record])
            writer.flush()
    assert ty.open(url).take(range(3))["x"] == records


def test_what_azure_lacks_is_named():
    with pytest.MonkeyPatch.context() as monkeypatch, azure_stand_in(monkeypatch):
        with pytest.raises(FileNotFoundError, match="no container 'absent'"):
            ty.open("az://absent/table")
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
        with pytest.raises(ValueError, match="set AZURE_STORAGE_ACCOUNT_NAME"):
            open_storage("az://container").names()
