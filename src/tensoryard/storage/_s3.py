"""S3 and its equals: AWS's settings, keys, regions and error codes."""

from __future__ import annotations

import errno
import importlib.util
import os
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensoryard.storage._bucket import SILENCE, Bucket, Settings, obstore_stores, settings_of
from tensoryard.storage._object_folder import ObjectFolder
from tensoryard.storage._obstore_errors import Complaint, Failure, Remedy, usual_failure

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class S3Folder(ObjectFolder):
    scheme = "s3"

    def _find_bucket(self, name: str) -> Bucket:
        return bucket_for(name, settings_of("AWS_"))


def has_botocore() -> bool:
    return importlib.util.find_spec("botocore") is not None


class S3Bucket(Bucket):
    """Settings are found as boto3 finds them. Keys in the environment are used as they are."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._is_public = self.settings.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1", "yes", "on")
        self._needs_keys = not (self._is_public or self.settings.get("AWS_ACCESS_KEY_ID"))
        self._config = {"disable_bulk_delete": "true"}  # Some servers have none, and we delete one by one.
        self._ca_bundle = self.settings.get("AWS_CA_BUNDLE")
        self._credentials: Any = None
        self._read_profile()
        self._find_keys()

    def _read_profile(self) -> None:
        """Its region, endpoint and certificates count wherever the keys come from."""
        file = Path(os.path.expanduser(self.settings.get("AWS_CONFIG_FILE", "~/.aws/config")))
        if not (os.path.isfile(file) or self._needs_keys):  # Spare the import, which takes 0.2 s.
            return
        if not has_botocore():
            if (
                os.path.isfile(file)
                and b"endpoint_url" in file.read_bytes()
                and not self._setting("endpoint")
            ):
                raise ImportError(f"{file} names an endpoint, and profiles need boto3: pip install boto3")
            return
        import botocore.session
        from botocore.configprovider import ConfiguredEndpointProvider

        with _botocore_errors(PermissionError, errno.EACCES, "Cannot read the AWS profile", self.name):
            session = botocore.session.Session()
            profile = session.get_scoped_config()
            found = {"region": profile.get("region")}
            if not session.get_config_variable("ignore_configured_endpoint_urls"):
                found["endpoint"] = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
        self._config |= {name: value for name, value in found.items() if value and not self._setting(name)}
        self._ca_bundle = self._ca_bundle or profile.get("ca_bundle")

    def _find_keys(self) -> None:
        """Go through boto3's chain, reading its files anew."""
        if not self._needs_keys:
            return
        if not has_botocore():  # obstore then asks for a web identity's or the machine's role by itself.
            if profile := self.settings.get("AWS_PROFILE"):
                raise ImportError(f"AWS_PROFILE is {profile!r}, and profiles need boto3: pip install boto3")
            return
        import botocore.session

        with _botocore_errors(PermissionError, errno.EACCES, "Cannot get S3 keys", self.name):
            credentials = botocore.session.Session().get_credentials()
        if credentials is None:
            cause = (
                "Found no S3 keys; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for a "
                "public bucket AWS_SKIP_SIGNATURE=true"
            )
            raise PermissionError(errno.EACCES, cause, f"s3://{self.name}")
        self._credentials = credentials

    def _find_region(self) -> None:
        """S3 names it in a header of any answer about the bucket, which obstore does not pass on."""
        endpoint = (
            self._setting("endpoint") or f"https://s3.{self._setting('region') or 'us-east-1'}.amazonaws.com"
        )
        request = urllib.request.Request(f"{endpoint.rstrip('/')}/{self.name}", method="HEAD")
        trust = ssl.create_default_context(cafile=self._ca_bundle) if self._ca_bundle else None
        try:
            answer = urllib.request.urlopen(request, timeout=SILENCE.total_seconds(), context=trust)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            if region := answer.headers.get("x-amz-bucket-region"):
                self._config["region"] = region

    def apply(self, remedy: Remedy) -> None:
        if remedy is Remedy.RENEW_KEYS:
            self._find_keys()
        elif remedy is Remedy.FIND_REGION:
            self._find_region()

    def config(self) -> dict[str, str]:
        config = dict(self._config)
        if self._credentials is not None:
            with _botocore_errors(PermissionError, errno.EACCES, "Cannot refresh the S3 keys", self.name):
                keys = self._credentials.get_frozen_credentials()
            config |= {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
            config |= {"token": keys.token} if keys.token else {}
        return config

    def connect(self, config: Any, options: Any, retries: RetryConfig) -> ObjectStore:
        options = options | {"allow_http": (self._setting("endpoint") or "").lower().startswith("http://")}
        if self._ca_bundle:
            try:
                options["root_certificate"] = Path(self._ca_bundle).read_bytes()
            except OSError as error:  # Not a FileNotFoundError, which would speak of the object.
                raise ValueError(f"cannot read AWS_CA_BUNDLE, or the profile's ca_bundle: {error}") from None
        return obstore_stores("s3").S3Store(
            self.name, config=config, client_options=options, retry_config=retries
        )

    def failure_of(self, complaint: Complaint, where: str) -> Failure:
        code = complaint.code
        if code == "NoSuchBucket":
            cause = f"There is no bucket {self.name!r}; check its name and AWS_ENDPOINT_URL"
            return Failure(FileNotFoundError(errno.ENOENT, cause, where))
        if code in _EXPIRED:
            cause = (
                f"The S3 keys have expired ({code}); log in again, and use AWS_PROFILE or a role, whose keys "
                "are refreshed if boto3 is installed, in place of AWS_SESSION_TOKEN"
            )
            return Failure(PermissionError(errno.EACCES, cause, where), Remedy.RENEW_KEYS)
        if code in _WRONG_REGION or "redirect without LOCATION" in complaint.text:
            cause = f"The bucket {self.name!r} is in another region; set AWS_REGION to it"
            return Failure(OSError(errno.EIO, cause, where), Remedy.FIND_REGION)
        if code == "NoSuchUpload":  # The upload is gone, which is no missing file.
            return Failure(OSError(errno.EIO, f"S3 request failed ({complaint.text})", where))
        failure = usual_failure(complaint, where, "S3", _KEYS, "AWS_ENDPOINT_URL, AWS_REGION")
        # The answer to a HEAD has no body, so it cannot say that the keys have expired.
        remedies = {"400": Remedy.RENEW_KEYS, "RequestTimeout": Remedy.PAUSE}
        return failure._replace(remedy=remedies.get(code or "", failure.remedy))

    def _setting(self, option: str) -> str | None:
        """The region or the endpoint in use, if it is not the default."""
        variables = {
            "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
            "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        }
        return next(
            filter(None, [self._config.get(option), *map(self.settings.get, variables[option])]), None
        )


bucket_for = lru_cache(maxsize=16)(S3Bucket)  # Folders share connections.


@contextmanager
def _botocore_errors(kind: type[OSError], number: int, what: str, bucket: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise kind(number, f"{what}: {error}", f"s3://{bucket}") from None
