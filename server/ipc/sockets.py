"""Where the engine's processes find each other."""

import socket
from typing import cast

import zmq

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig


def open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    """A socket that never drops a message and never blocks its sender."""
    opened = context.socket(kind)
    opened.set_hwm(0)
    opened.linger = 1000
    return opened


def readable(opened: zmq.Socket) -> bool:
    """Cheaper than `poll(0)`, which builds a poller each time."""
    return bool(cast(int, opened.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


def front_address(private_folder: str, name: str) -> str:
    return f"ipc://{private_folder}/{name}"


def ranks_address(config: EngineConfig, private_folder: str) -> str:
    """The scheduler's socket, as seen from this node."""
    return front_address(private_folder, "ranks") if config.first_rank == 0 else master_address(config)


def master_address(config: EngineConfig) -> str:
    return f"tcp://{master_ip(config)}:{config.master_port}"


def master_ip(config: EngineConfig) -> str:
    """An engine on one node stays on the loopback interface, whatever `master_addr` says."""
    if not config.spans_nodes:
        return "127.0.0.1"
    try:
        address = socket.gethostbyname(config.master_addr)
    except OSError as error:
        raise ConfigError(f"--master-addr {config.master_addr} has no IPv4 address: {error}") from error
    if address == "0.0.0.0":
        raise ConfigError("--master-addr must be the address at which other nodes reach the first one, not 0.0.0.0")
    return address
