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


_REFUSALS = ("PermissionDeniedError", "UnauthenticatedError")
# obstore does not retry a put or a delete whose connection breaks, nor a body that ends too soon.
_PASSING = re.compile(r"response body|connection reset|connection aborted|broken pipe", re.IGNORECASE)


def is_of_obstore(error: Exception) -> bool:
    """Others come from the caller's chunks. A missing object is a built-in error without a number."""
    return "obstore" in type(error).__module__ or (type(error) is FileNotFoundError and error.errno is None)


class Complaint(NamedTuple):
    kind: str  # The name of the error's type.
    text: str
    status: str | None  # Of HTTP.
    code: str | None  # The server's own word, or else the status.
    is_passing: bool

    @staticmethod
    def of(error: Exception) -> Complaint:
        text = " ".join(str(error).partition("\n\nDebug source:")[0].split())
        status = match[1] if (match := re.search(r"status code: (\d{3})", text)) else None
        code = match[1] if (match := re.search(r"(?:<Code>|\(code: )(\w+)", text)) else status
        return Complaint(type(error).__name__, text, status, code, bool(_PASSING.search(str(error))))


def usual_failure(complaint: Complaint, where: str, cloud: str, keys: str, address: str) -> Failure:
    """What is alike on all clouds. `keys` and `address` name the settings for the user to check."""
    kind, text, status, code, is_passing = complaint
    if status in ("401", "403") or code == "AccessDenied" or kind in _REFUSALS:
        action = "to delete" if "performing DELETE" in text else "access"
        cause = f"{cloud} refused {action} ({code}); check {keys}, and their rights"
        return Failure(PermissionError(errno.EACCES, cause, where))
    if kind == "FileNotFoundError":
        return Failure(FileNotFoundError(errno.ENOENT, "No such file", where))
    if status == "409":
        cause = f"{cloud} reports a conflict with another request ({code})"
        return Failure(OSError(errno.EBUSY, cause, where), Remedy.PAUSE)
    if kind == "AlreadyExistsError":
        return Failure(FileExistsError(errno.EEXIST, "File exists", where))
    if status == "416":
        return Failure(EOFError(where))
    if kind == "InvalidPathError":
        return Failure(OSError(errno.EINVAL, f"A key here cannot be read ({text}); rename it", where))
    hint = "" if status or code else f"; check the network, {address} and {keys}"
    failed = OSError(errno.EIO, f"{cloud} request failed ({text}){hint}", where)
    return Failure(failed, Remedy.PAUSE if is_passing else None)
