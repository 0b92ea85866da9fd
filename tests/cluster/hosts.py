"""Hosts made of namespaces: each has its own network, processes and disk, and one cable, to the other.

The servers stay on the test's loopback. A host sees their ports on its own, through a relay in the test.
"""

import multiprocessing.connection
import os
import shlex
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

from tests.support import require

_ADDRESSES = "192.0.2.1", "192.0.2.2"  # Reserved for examples.
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]

# A host's first process. It hands the test listening sockets of its own network, and lives until killed.
_INIT = """
import socket, sys
channel, *ports = map(int, sys.argv[1:])
listeners = [socket.create_server(("127.0.0.1", port), backlog=256) for port in ports]
channel = socket.socket(fileno=channel)
socket.send_fds(channel, [b"up"], [listener.fileno() for listener in listeners])
channel.recv(1)
"""


def _pass_on(client, port):
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        for each in client, server:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for source in multiprocessing.connection.wait([client, server]):
                if not (data := source.recv(1 << 20)):
                    return
                (server if source is client else client).sendall(data)


def _relay(listener, port):
    with suppress(OSError), listener:
        while True:
            threading.Thread(target=_pass_on, args=(listener.accept()[0], port), daemon=True).start()


class Host:
    def __init__(self, address, folder, ports):
        """`folder` is its disk: a RAM file system there, which no other host can see."""
        self.address, self.folder, self._started = address, folder, []
        self._channel, theirs = socket.socketpair()
        setup = 'ip link set lo up && mount -t tmpfs none "$0" && exec "$@"'
        init = [sys.executable, "-c", _INIT, str(theirs.fileno()), *map(str, ports)]
        with theirs:
            self._outer = subprocess.Popen(
                [*_UNSHARE, "sh", "-c", setup, folder, *init], pass_fds=[theirs.fileno()]
            )
        up, descriptors, _, _ = socket.recv_fds(self._channel, 2, len(ports))
        assert up == b"up"
        self.pid = self._outer.pid
        self._listeners = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        for listener, port in zip(self._listeners, ports):
            threading.Thread(target=_relay, args=(listener, port), daemon=True).start()

    def start(self, *command, **options):
        kinds = {"net": "net", "mount": "mnt", "pid": "pid_for_children"}
        entering = [f"--{option}=/proc/{self.pid}/ns/{name}" for option, name in kinds.items()]
        environment = {
            **os.environ,
            "TMPDIR": self.folder,
            "HOME": self.folder,
            "GLOO_SOCKET_IFNAME": "cable",
        }
        command = ["nsenter", *entering, "env", "-C", self.folder, *command]
        self._started.append(subprocess.Popen(command, env=environment, **options))
        return self._started[-1]

    def run(self, line):
        assert self.start(*shlex.split(line)).wait() == 0, line

    def kill(self):
        """When the first process of a host dies, the kernel kills all its others with SIGKILL."""
        self._outer.kill()
        for process in self._outer, *self._started:
            process.wait()

    def remove(self):
        """Until now the listeners keep its network, and so the cable, in being."""
        self.kill()
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        self._channel.close()


@contextmanager
def two_hosts(folder, ports):
    trial = [*_UNSHARE, "ip", "link", "add", "type", "veth"]
    require(
        subprocess.run(trial, capture_output=True).returncode == 0, "the right to make namespaces and veth"
    )
    with ExitStack() as stack:
        # torch looks up the names of its peers, and should not ask a name server.
        lines = [
            f"{form}{address} host{n}" for n, address in enumerate(_ADDRESSES) for form in ("", "::ffff:")
        ]
        (names := folder / "names").write_text(
            "\n".join([*lines, f"127.0.0.1 localhost {socket.gethostname()}"])
        )
        (folder / "disk").mkdir()
        hosts = []
        for address in _ADDRESSES:
            hosts.append(Host(address, str(folder / "disk"), ports))
            stack.callback(hosts[-1].remove)
        ends = [["name", "cable", "netns", str(host.pid)] for host in hosts]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in hosts:
            host.run(f"ip address add {host.address}/30 dev cable")
            host.run("ip link set cable up")
            host.run(f"mount --bind {shlex.quote(str(names))} /etc/hosts")
        yield hosts
