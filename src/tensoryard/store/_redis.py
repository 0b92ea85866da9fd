"""Redis as a back end.

A key is a stream of one entry, because a blocking read of a stream wakes every waiter with the value itself.
"""

from __future__ import annotations

import math
import os
import re
import time
from typing import Any
from urllib.parse import parse_qs, urlsplit

import redis

from tensoryard.errors import StoreTimeout
from tensoryard.store._backend import Entry, Key

_GRACE_SECONDS = 1.0  # For a reply that is due: Redis itself ends blocking reads only on a 100 ms tick.
_LONGEST_SOCKET_TIMEOUT = 1e6

# KEYS: the stream, and the hash of versions of its space. ARGV: old version, new version, data.
# Redis may evict either key. The stream is what counts; the hash saves loading the value.
_FIND_VERSION = b"""
local version = redis.call('EXISTS', KEYS[1]) == 1 and
  (redis.call('HGET', KEYS[2], KEYS[1]) or redis.call('XRANGE', KEYS[1], '-', '+')[1][2][1])
"""
_VERSION = _FIND_VERSION + b"return version"
_SWAP = (
    _FIND_VERSION
    + b"""
if (version or '') ~= ARGV[1] then return 0 end
if ARGV[3] == '' then
  redis.call('DEL', KEYS[1])
  redis.call('HDEL', KEYS[2], KEYS[1])
else
  redis.call('XADD', KEYS[1], 'MAXLEN', 1, '*', ARGV[2], ARGV[3])
  redis.call('HSET', KEYS[2], KEYS[1], ARGV[2])
end
return 1
"""
)


def _options_of(url: str) -> dict[str, Any]:
    options, parts = _parse(url), urlsplit(url)
    if not re.fullmatch(r"/?[0-9]*/?", parts.path):  # redis-py would use database 0.
        raise ValueError("a Redis URL's path is a database's number, as in /0; for a name, pass prefix=")
    names = parse_qs(parts.query, keep_blank_values=True)
    if parts.scheme == "redis" and any(name.startswith("ssl") for name in names):
        raise ValueError("the Redis URL has ssl options, but redis:// does not use TLS; write rediss://")
    return options


def _parse(url: str) -> dict[str, Any]:
    try:
        parts = urlsplit(url)
        if parts.hostname and url.count("@") == parts.netloc.count("@"):
            return dict(redis.connection.parse_url(url))
    except ValueError:
        pass  # Its text may quote the password.
    raise ValueError(
        "the Redis URL is malformed; write redis://[[user]:password@]host[:port][/db], "
        "with any of @ / ? # % in the password percent-encoded"
    )


class RedisBackend:
    """It never repeats a command after a failure, since a repeated swap could add twice."""

    def __init__(self, url: str, namespace: str, timeout: float) -> None:
        self._arguments = url, namespace, timeout
        self._timeout = min(max(timeout, _GRACE_SECONDS), _LONGEST_SOCKET_TIMEOUT)
        self._prefix = f"tensoryard:{namespace}:"
        timeouts = {"socket_timeout": self._timeout, "socket_connect_timeout": self._timeout}
        options: dict[str, Any] = {**timeouts, **_options_of(url)}
        self._connection_class = options.pop("connection_class", redis.Connection)
        self._options = options | {"protocol": 2, "decode_responses": False}
        self.where = f"Redis at {options['host']}:{options.get('port', 6379)}"
        self._idle: dict[int, list[Any]] = {}  # By process, so that a forked child makes its own.
        try:
            self._connection_class(**self._options)  # It does not connect yet.
        except TypeError as error:
            raise ValueError(f"the Redis URL has an option that redis-py does not take ({error})") from None
        if self._call("PING") != b"PONG":
            raise ConnectionError(f"{self.where} does not answer as Redis does; check the host and port")

    def __reduce__(self) -> tuple[Any, ...]:
        return RedisBackend, self._arguments

    def within(self, timeout: float) -> RedisBackend:
        limited = object.__new__(RedisBackend)  # A copy would connect anew, as unpickling does.
        vars(limited).update(vars(self), _timeout=min(self._timeout, timeout + 2 * _GRACE_SECONDS))
        return limited

    def version(self, key: Key) -> bytes | None:
        return self._call("EVAL", _VERSION, 2, f"{self._prefix}{key}", self._prefix + key.space)

    def read(self, key: Key, timeout: float = 0) -> Entry | None:
        stream = ("STREAMS", f"{self._prefix}{key}", 0)
        if timeout == 0:
            return _entry(self._call("XREAD", *stream))
        deadline = time.monotonic() + timeout
        while timeout > 0:
            # In slices, so that a server that has fallen silent is noticed during a long wait.
            block = min(timeout, self._timeout)
            reply = self._call(
                "XREAD", "BLOCK", math.ceil(block * 1000), *stream, within=block + _GRACE_SECONDS
            )
            if reply:
                return _entry(reply)
            timeout = deadline - time.monotonic()
        return None

    def swap(self, key: Key, version: bytes | None, data: bytes | None) -> bool:
        keys = f"{self._prefix}{key}", self._prefix + key.space
        return self._call("EVAL", _SWAP, 2, *keys, version or b"", os.urandom(12), data or b"") == 1

    def forget(self, key: Key) -> None:
        self.swap(key, self.version(key), None)

    def count(self, space: str) -> int:
        return self._call("HLEN", self._prefix + space)

    def _call(self, *command: Any, within: float | None = None) -> Any:
        within = within or self._timeout
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connection_class(**self._options)
        else:
            _drop_if_closed(connection)
        try:
            connection.send_command(*command)
            if not connection.can_read(within):
                raise redis.TimeoutError
            reply = connection.read_response()
        except BaseException as error:
            connection.disconnect()
            if not isinstance(error, Exception):
                raise
            failure = self._failure(error, within)
        else:
            idle.append(connection)
            return reply
        raise failure  # Out here it has no context, which could quote the password.

    def _failure(self, error: Exception, within: float) -> Exception:
        if isinstance(error, redis.TimeoutError):
            return StoreTimeout(
                f"{self.where} did not answer within the timeout of {within:g} s; check that it runs there"
            )
        cause = f"{type(error).__name__}: {error}"
        if password := self._options.get("password"):
            cause = cause.replace(str(password), "***")
        if isinstance(error, redis.ResponseError):
            return OSError(f"{self.where} refused a command ({cause})")
        return ConnectionError(f"cannot use {self.where} ({cause}); check the server and the URL")


def _drop_if_closed(connection: Any) -> None:
    """Servers and proxies close idle connections. A dropped one connects anew when it is used."""
    try:
        if not connection.can_read(0):
            return
    except (redis.RedisError, OSError):
        pass
    connection.disconnect()


def _entry(reply: Any) -> Entry | None:
    if not reply:
        return None
    ((_stream, entries),) = reply
    return Entry(*entries[-1][1])
