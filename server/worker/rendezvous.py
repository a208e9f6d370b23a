"""Connects a rank to the other ranks."""

import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from mlaserve.models.errors import ConfigError
from mlaserve.models.mesh import Mesh, connected_mesh, unconnected_mesh
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.sockets import master_ip
from mlaserve.server.ipc.wire import Agree


def connect(config: EngineConfig, rank: int, device: torch.device, agree: Agree) -> Mesh:
    """Every socket that this opens listens only on the interface that reaches the first node."""
    if config.world_size == 1:
        return unconnected_mesh(config.layout)
    address = master_ip(config)
    interface = _interface_towards(address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    listener = socket.create_server((address, 0), backlog=1024) if rank == 0 else None
    port = agree(listener.getsockname()[1] if listener else 2**16)
    # Slightly longer than the scheduler's, whose message says more.
    timeout = timedelta(seconds=max(config.distributed_timeout_seconds + 10, 60))
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(address, port, config.world_size, rank == 0, timeout, master_listen_fd=descriptor)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=rank,
        world_size=config.world_size,
        timeout=timeout,
    )
    return connected_mesh(config.layout, config.deterministic, timeout=timeout)


def own_address_towards(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # only asks the routing table; nothing is sent
        return probe.getsockname()[0]


def _interface_towards(address: str) -> str:
    own = own_address_towards(address)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    raise ConfigError(f"no network interface has the address {own}, from which this node reaches {address}")
