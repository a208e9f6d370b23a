"""The transfer engines, behind one interface. Each is an extra, and is imported only when it is asked for."""

import contextlib
import os
import time
import uuid
from abc import ABC, abstractmethod
from ipaddress import IPv4Address
from typing import Any, NamedTuple

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import ConnectorSettings, KvTransferConfig

_POLL_SECONDS = 0.0005
_NIXL_NAP_MICROSECONDS = 100_000


class Region(NamedTuple):
    address: int
    nbytes: int


class Span(NamedTuple):
    local: int  # an address
    remote: int
    nbytes: int


class TransferError(Exception):
    pass


class TransferEngine(ABC):
    """It reads between the regions of host memory that it and its peers were made with."""

    contact: bytes  # all that a peer needs to reach it

    @abstractmethod
    def read(self, contact: bytes, spans: list[Span], deadline: float) -> None:
        """Blocks until all have come, or raises. Threads may call it at once, but not for one peer."""


class Nixl(TransferEngine):
    def __init__(self, ip: str, regions: list[Region], settings: ConnectorSettings) -> None:
        if IPv4Address(ip).is_loopback:  # UCX would listen on every interface
            os.environ.setdefault("UCX_TLS", "tcp")
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        from nixl import _bindings as nixl

        self._nixl = nixl
        config = nixl.nixlAgentConfig()
        config.useProgThread = True  # over TCP, it answers the peers' reads
        config.pthrDelay = _NIXL_NAP_MICROSECONDS  # unless there is work. The Python class has 0, and spins on a core
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(str(uuid.uuid4()), config)
        for backend in settings.backends:
            self._agent.createBackend(backend, {})
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(*region, 0, "") for region in regions]), [])
        self.contact = self._agent.getLocalMD()
        self._names: dict[bytes, str] = {}

    def read(self, contact: bytes, spans: list[Span], deadline: float) -> None:
        if contact not in self._names:
            self._names[contact] = self._agent.loadRemoteMD(contact)
        try:
            self._read(self._names[contact], spans, deadline)
        except Exception:  # the next read connects anew
            with contextlib.suppress(self._nixl.nixlNotFoundError):  # it drops a dead peer by itself
                self._agent.invalidateRemoteMD(self._names.pop(contact))
            raise

    def _read(self, name: str, spans: list[Span], deadline: float) -> None:
        nixl = self._nixl
        local = nixl.nixlXferDList(nixl.DRAM_SEG, [(span.local, span.nbytes, 0) for span in spans])
        remote = nixl.nixlXferDList(nixl.DRAM_SEG, [(span.remote, span.nbytes, 0) for span in spans])
        handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, name, "", [])
        try:
            status = self._agent.postXferReq(handle, "")
            while status == nixl.NIXL_IN_PROG and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                status = self._agent.getXferStatus(handle)
        finally:
            self._agent.releaseXferReq(handle)
        if status != nixl.NIXL_SUCCESS:
            raise TransferError("the read timed out" if status == nixl.NIXL_IN_PROG else f"NIXL reports {status}")


class Mooncake(TransferEngine):
    """It listens on every interface, whatever `ip` is. Its own time limit applies, and not the deadline."""

    def __init__(self, ip: str, regions: list[Region], settings: ConnectorSettings) -> None:
        if settings.mooncake_protocol == "tcp":
            os.environ["MC_FORCE_TCP"] = "1"  # or it takes any RDMA card that it finds
        os.environ.setdefault("MC_LOG_LEVEL", "WARNING")
        from mooncake import engine

        self._engine: Any = engine.TransferEngine()
        if self._engine.initialize(ip, "P2PHANDSHAKE", settings.mooncake_protocol, settings.device_name):
            raise TransferError(f"it cannot start with the protocol {settings.mooncake_protocol} at {ip}")
        for region in regions:
            if self._engine.register_memory(*region):
                raise TransferError(f"it cannot register {region.nbytes:,} bytes of host memory")
        self.contact = f"{ip}:{self._engine.get_rpc_port()}".encode()

    def read(self, contact: bytes, spans: list[Span], deadline: float) -> None:
        if status := self._engine.batch_transfer_sync_read(contact.decode(), *map(list, zip(*spans, strict=True))):
            raise TransferError(f"Mooncake reports {status}")


def open_engine(config: KvTransferConfig, ip: str, regions: list[Region]) -> TransferEngine:
    kind = Nixl if config.kv_connector == "NixlConnector" else Mooncake
    try:
        return kind(ip, regions, config.kv_connector_extra_config)
    except ImportError as error:
        raise ConfigError(f"{config.kv_connector} needs `pip install 'mlaserve[{config.extra}]'`: {error}") from error
    except Exception as error:  # NIXL's own have no common base
        raise ConfigError(f"{config.kv_connector} failed to start: {error}") from error
