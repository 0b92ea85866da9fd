"""A TCPStore on loopback alone. Reach it as "localhost": torch asks DNS for the name of a bare address."""

import socket

import torch.distributed as dist


def tcp_server():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "localhost", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
