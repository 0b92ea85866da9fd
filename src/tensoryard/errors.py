"""The exceptions that tensoryard raises where Python has no usual one."""


class Error(Exception):
    """The base of tensoryard's own exceptions."""


class SchemaError(Error, ValueError):
    """A value cannot be stored."""


class CorruptError(Error):
    """Stored bytes are missing, cut or changed."""


class DecodeError(Error):
    """An image is empty, cut or unreadable."""


class MismatchError(Error, ValueError):
    """Two things that must agree do not, such as a saved state and what it is loaded into."""


class KeyExistsError(Error):
    """A store key already holds another value."""


class StoreTimeout(Error, TimeoutError):
    """A wait on the store ran out of time."""


class PeerError(Error):
    """Another rank failed."""
