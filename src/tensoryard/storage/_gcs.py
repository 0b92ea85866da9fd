"""Google Cloud Storage. obstore finds the keys by itself."""

from __future__ import annotations

import errno
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tensoryard.storage._bucket import Bucket, obstore_stores, settings_of
from tensoryard.storage._object_folder import ObjectFolder
from tensoryard.storage._obstore_errors import Complaint, Failure, usual_failure

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

_KEYS = "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`"


class GcsFolder(ObjectFolder):
    scheme = "gs"

    def _find_bucket(self, name: str) -> Bucket:
        return _bucket_for(name, settings_of("GOOGLE_"))


class GcsBucket(Bucket):
    def connect(self, config: Any, options: Any, retries: RetryConfig) -> ObjectStore:
        options = options | {"allow_http": self.settings.get("GOOGLE_BASE_URL", "").startswith("http://")}
        return obstore_stores("gs").GCSStore(self.name, client_options=options, retry_config=retries)

    def failure_of(self, complaint: Complaint, where: str) -> Failure:
        if complaint.code == "NoSuchBucket":
            return Failure(FileNotFoundError(errno.ENOENT, f"There is no bucket {self.name!r}", where))
        return usual_failure(complaint, where, "GCS", _KEYS, "GOOGLE_BASE_URL")


_bucket_for = lru_cache(maxsize=16)(GcsBucket)
