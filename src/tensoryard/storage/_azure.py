"""Azure Blob Storage, whose buckets are called containers. obstore finds the keys by itself."""

from __future__ import annotations

import errno
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tensoryard.storage._bucket import Bucket, obstore_stores, settings_of
from tensoryard.storage._object_folder import ObjectFolder
from tensoryard.storage._obstore_errors import Complaint, Failure, usual_failure

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

_KEYS = "AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or the machine's identity"


class AzureFolder(ObjectFolder):
    scheme = "az"

    def _find_bucket(self, name: str) -> Bucket:
        return _bucket_for(name, settings_of("AZURE_"))


class AzureBucket(Bucket):
    def connect(self, config: Any, options: Any, retries: RetryConfig) -> ObjectStore:
        if not {"AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_USE_EMULATOR"} & set(self.settings):
            raise ValueError(f"az://{self.name} names only a container; set AZURE_STORAGE_ACCOUNT_NAME")
        endpoint = self.settings.get("AZURE_STORAGE_ENDPOINT") or self.settings.get("AZURE_ENDPOINT", "")
        options = options | {"allow_http": endpoint.startswith("http://")}
        return obstore_stores("az").AzureStore(self.name, client_options=options, retry_config=retries)

    def failure_of(self, complaint: Complaint, where: str) -> Failure:
        if complaint.code == "ContainerNotFound":
            cause = f"There is no container {self.name!r}; check its name and AZURE_STORAGE_ACCOUNT_NAME"
            return Failure(FileNotFoundError(errno.ENOENT, cause, where))
        if complaint.code == "BlobAlreadyExists":  # Its status is that of a passing conflict elsewhere.
            return Failure(FileExistsError(errno.EEXIST, "File exists", where))
        return usual_failure(complaint, where, "Azure", _KEYS, "AZURE_STORAGE_ACCOUNT_NAME")


_bucket_for = lru_cache(maxsize=16)(AzureBucket)
