"""What a failure of obstore means. Most have one type, and differ only in their message."""

from __future__ import annotations

import errno
import re
from enum import Enum, auto
from typing import NamedTuple


class Remedy(Enum):
    """What may help before another try. obstore has already retried errors of the server and the network."""

    PAUSE = auto()
    RENEW_KEYS = auto()
    FIND_REGION = auto()


class Failure(NamedTuple):
    error: Exception
    remedy: Remedy | None = None


class UnreadableKey(OSError):
    """A listing has met a key that obstore takes for no path, and is lost as a whole."""


_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_REFUSALS = ("PermissionDeniedError", "UnauthenticatedError")
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


def is_of_obstore(error: Exception) -> bool:
    """Others come from the caller's chunks. A missing object is a built-in error without a number."""
    return "obstore" in type(error).__module__ or (type(error) is FileNotFoundError and error.errno is None)


def failure_of(error: Exception, bucket: str, where: str) -> Failure:
    text = " ".join(str(error).partition("\n\nDebug source:")[0].split())
    status = match[1] if (match := re.search(r"status code: (\d{3})", text)) else None
    code = match[1] if (match := re.search(r"(?:<Code>|\(code: )(\w+)", text)) else status
    kind = type(error).__name__
    if code == "NoSuchBucket":
        cause = f"There is no bucket {bucket!r}; check its name and AWS_ENDPOINT_URL"
        return Failure(FileNotFoundError(errno.ENOENT, cause, where))
    if code in _EXPIRED:
        cause = (
            f"The S3 keys have expired ({code}); log in again, and use AWS_PROFILE or a role, whose keys are "
            "refreshed if boto3 is installed, in place of AWS_SESSION_TOKEN"
        )
        return Failure(PermissionError(errno.EACCES, cause, where), Remedy.RENEW_KEYS)
    if code in _WRONG_REGION or "redirect without LOCATION" in text:
        cause = f"The bucket {bucket!r} is in another region; set AWS_REGION to it"
        return Failure(OSError(errno.EIO, cause, where), Remedy.FIND_REGION)
    if status in ("401", "403") or code == "AccessDenied" or kind in _REFUSALS:
        action = "to delete" if "DeleteObjects" in text or "?delete" in text else "access"
        cause = f"S3 refused {action} ({code}); check {_KEYS}, and their rights"
        return Failure(PermissionError(errno.EACCES, cause, where))
    if isinstance(error, FileNotFoundError) and code != "NoSuchUpload":
        return Failure(FileNotFoundError(errno.ENOENT, "No such file", where))
    if status == "409":
        cause = f"S3 reports a conflict with another request ({code})"
        return Failure(OSError(errno.EBUSY, cause, where), Remedy.PAUSE)
    if kind == "AlreadyExistsError":
        return Failure(FileExistsError(errno.EEXIST, "File exists", where))
    if status == "416":
        return Failure(EOFError(where))
    if kind == "InvalidPathError":
        cause = f"A key here cannot be read ({text}); rename it, or pip install boto3 to have it passed over"
        return Failure(UnreadableKey(errno.EINVAL, cause, where))
    hint = "" if status or code else f"; check the network, AWS_ENDPOINT_URL, AWS_REGION and {_KEYS}"
    failed = OSError(errno.EIO, f"S3 request failed ({text}){hint}", where)
    if code == "400":  # The answer to a HEAD has no body, so it cannot say that the keys have expired.
        return Failure(failed, Remedy.RENEW_KEYS)
    return Failure(failed, Remedy.PAUSE if code == "RequestTimeout" or "response body" in text else None)
