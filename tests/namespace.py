"""S3 clients and Ray probe cloud metadata addresses, so they run only where nothing but loopback exists.

`tests/isolated COMMAND` makes such a place. Call `require_isolation()` before starting either.
"""

import fcntl
import socket
import struct

from tests.support import require

_SIOCGIFFLAGS, _IFF_UP = 0x8913, 1


def _is_up(interface):
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        answer = fcntl.ioctl(handle, _SIOCGIFFLAGS, struct.pack("16s24x", interface.encode()))
    return bool(struct.unpack_from("16xH", answer)[0] & _IFF_UP)


def is_isolated():
    # Some kernels give every namespace tunnel devices, which stay down.
    return [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"]


def require_isolation():
    """Skip the test, or fail it in CI, unless loopback is this process's whole network."""
    require(is_isolated(), "a network with nothing but loopback; run the tests as `tests/isolated pytest`")
