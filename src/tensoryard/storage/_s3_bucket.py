"""The way to one bucket: its keys, its region, and obstore's clients for them."""

from __future__ import annotations

import errno
import importlib.util
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tensoryard.storage._protocol import FileInfo

if TYPE_CHECKING:
    from obstore.store import RetryConfig, S3Store

# Until a server has answered, a failure is likely a wrong address, which should be reported in seconds.
FIRST_RETRIES: RetryConfig = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
# From then on, a job should outlive a restart of the server. The random pauses hardly grow at base 2.
RETRIES: RetryConfig = {
    "max_retries": 200,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 4},
}
SILENCE = timedelta(seconds=60)  # After which a request is made again.
_LONGEST_REQUEST = timedelta(minutes=10)  # The default of 30 s would fail a slow link that makes progress.


def has_botocore() -> bool:
    return importlib.util.find_spec("botocore") is not None


class _Clients(NamedTuple):
    config: dict[str, str]  # What they were given, beyond the variables that they read by themselves.
    first: S3Store
    patient: S3Store
    uploading: S3Store  # obstore counts the time of sending as silence, so this one has no limit on that.


class Bucket:
    """Keys in the environment are used as they are. Otherwise boto3's chain finds and refreshes them."""

    def __init__(self, name: str, settings: frozenset[tuple[str, str]]) -> None:
        """`settings` are the `AWS_*` variables."""
        self.name, self._settings, self.has_answered = name, dict(settings), False
        self._is_public = self._settings.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1", "yes", "on")
        self._config: dict[str, str] = {}
        self._credentials: Any = None
        self._clients: _Clients | None = None
        self.find_keys()

    def find_keys(self) -> None:
        """Go through boto3's chain, reading its files anew."""
        if self._is_public or self._settings.get("AWS_ACCESS_KEY_ID"):
            return
        if not has_botocore():  # obstore then asks for a web identity's or the machine's role by itself.
            if profile := self._settings.get("AWS_PROFILE"):
                raise ImportError(f"AWS_PROFILE is {profile!r}, and profiles need boto3: pip install boto3")
            return
        import botocore.session

        with _botocore_errors(PermissionError, errno.EACCES, "Cannot get S3 keys", self.name):
            session = botocore.session.Session()
            profile, credentials = session.get_scoped_config(), session.get_credentials()
        if credentials is None:
            cause = (
                "Found no S3 keys; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for a "
                "public bucket AWS_SKIP_SIGNATURE=true"
            )
            raise PermissionError(errno.EACCES, cause, f"s3://{self.name}")
        self._credentials = credentials
        for option, key in ("region", "region"), ("endpoint", "endpoint_url"):
            if key in profile and not self._setting(option):
                self._config[option] = profile[key]

    def find_region(self) -> None:
        """S3 names it in a header of any answer about the bucket, which obstore does not pass on."""
        endpoint = (
            self._setting("endpoint") or f"https://s3.{self._setting('region') or 'us-east-1'}.amazonaws.com"
        )
        request = urllib.request.Request(f"{endpoint.rstrip('/')}/{self.name}", method="HEAD")
        try:
            answer = urllib.request.urlopen(request, timeout=SILENCE.total_seconds())
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            if region := answer.headers.get("x-amz-bucket-region"):
                self._config["region"] = region

    def client(self, uploading: bool = False) -> S3Store:
        """One whose keys are good for some minutes more."""
        config = dict(self._config)
        if self._credentials is not None:
            with _botocore_errors(PermissionError, errno.EACCES, "Cannot refresh the S3 keys", self.name):
                keys = self._credentials.get_frozen_credentials()
            config |= {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
            config |= {"token": keys.token} if keys.token else {}
        if (clients := self._clients) is None or clients.config != config:
            clients = self._clients = self._connect(config)
        if uploading:
            return clients.uploading
        return clients.patient if self.has_answered else clients.first

    def list_by_botocore(self, prefix: str, after: str, delimiter: str) -> Iterator[FileInfo]:
        """Whole keys and, with a `delimiter`, sub-prefixes. Unlike obstore, botocore takes any key."""
        import botocore.config
        import botocore.session

        with _botocore_errors(OSError, errno.EIO, "S3 request failed", self.name):
            client = botocore.session.Session().create_client(
                "s3",
                region_name=self._setting("region") or "us-east-1",
                endpoint_url=self._setting("endpoint"),
                config=botocore.config.Config(signature_version=botocore.UNSIGNED)
                if self._is_public
                else None,
            )
            query = {"Bucket": self.name, "Prefix": prefix, "StartAfter": after, "Delimiter": delimiter}
            for page in client.get_paginator("list_objects_v2").paginate(
                **{k: v for k, v in query.items() if v}
            ):
                for folder in page.get("CommonPrefixes", ()):
                    yield FileInfo(folder["Prefix"], 0, 0)
                for about in page.get("Contents", ()):
                    yield FileInfo(about["Key"], about["Size"], about["ETag"])

    def _setting(self, option: str) -> str | None:
        """The region or the endpoint in use, if it is not the default."""
        variables = {
            "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
            "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        }
        return next(
            filter(None, [self._config.get(option), *map(self._settings.get, variables[option])]), None
        )

    def _connect(self, config: Any) -> _Clients:
        try:
            from obstore.store import S3Store
        except ImportError as error:
            raise ImportError("s3:// paths need obstore: pip install obstore") from error
        is_plain = (self._setting("endpoint") or "").lower().startswith("http://")

        def client(retries: RetryConfig, **more: Any) -> S3Store:
            options: Any = {"allow_http": is_plain, "timeout": _LONGEST_REQUEST, **more}
            return S3Store(self.name, config=config, client_options=options, retry_config=retries)

        first, patient = (client(retries, read_timeout=SILENCE) for retries in (FIRST_RETRIES, RETRIES))
        return _Clients(config, first, patient, client(RETRIES))


bucket_for = lru_cache(maxsize=16)(Bucket)  # Folders share connections.


@contextmanager
def _botocore_errors(kind: type[OSError], number: int, what: str, bucket: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise kind(number, f"{what}: {error}", f"s3://{bucket}") from None
