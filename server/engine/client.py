"""A front end's handle on the engine."""

import importlib.util
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

import msgspec
import zmq

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig
from mlaserve.server.engine.dtypes import check_kv_dtype
from mlaserve.server.engine.preflight import fetch_weights, read_model
from mlaserve.server.engine.processes import Processes
from mlaserve.server.ipc.messages import Command, Event, Ready, Stop, Update
from mlaserve.server.ipc.sockets import front_address, open_socket
from mlaserve.server.ipc.wire import Leave
from mlaserve.server.process.child import EngineDied

_POLL_SECONDS = 0.2  # how long a dead child can go unnoticed


def _check_transfer_engine(config: EngineConfig) -> None:
    """The ranks would find out only after loading the weights."""
    if (transfer := config.kv_transfer_config) and not importlib.util.find_spec(transfer.extra):
        raise ConfigError(f"{transfer.kv_connector} needs `pip install 'mlaserve[{transfer.extra}]'`")


class Engine:
    """Starts the processes and returns at once, so that the caller can load its tokenizer meanwhile.

    `send` may be called from any thread. `wait_ready` and `receive` belong to one thread at a time,
    which must have left them before `close`.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        # Called by `receive`, with the reason, when another node asks for a drain. Without it, that is a failure.
        self.on_leave: Callable[[str], None] | None = None
        folder, self.model = read_model(config)
        check_kv_dtype(config, self.model)
        _check_transfer_engine(config)
        self.folder = fetch_weights(config, folder, self.model)
        self._processes = Processes(config)
        self._context = zmq.Context()
        self._commands = open_socket(self._context, zmq.PUSH)
        self._commands.connect(front_address(self._processes.folder, "commands"))
        self._events = open_socket(self._context, zmq.PULL)
        self._events.bind(front_address(self._processes.folder, "events"))
        self._decoder = msgspec.msgpack.Decoder(Event | Leave)
        self._lock = threading.Lock()
        self._closed = False
        self._processes.start(self.folder, scheduler=True)

    def wait_ready(self, timeout: float | None = None) -> Ready | None:
        """Raises `ConfigError` if the flags or the checkpoint cannot be served, and `EngineDied` on a crash."""
        event = self._next(timeout)
        assert not isinstance(event, Update)
        return event

    def send(self, command: Command) -> None:
        """Never blocks. After a failure the command goes nowhere, and `receive` raises."""
        data = msgspec.msgpack.encode(command)
        with self._lock:
            if self._closed:
                raise EngineDied("the engine is closed")
            self._commands.send(data)

    def receive(self, timeout: float | None = None) -> Update | None:
        """The next update, or None after `timeout` seconds. Raises `EngineDied`."""
        event = self._next(timeout)
        assert not isinstance(event, Ready)
        return event

    def close(self) -> None:
        if self._closed:
            return
        if self.config.spans_nodes:  # the scheduler passes the word to the other nodes
            self.send(self._processes.failure or Stop())
            self._processes.wait_for_scheduler(2)
        with self._lock:
            self._closed = True
        self._processes.close()
        self._context.destroy(linger=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _next(self, timeout: float | None) -> Event | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            if self._closed:
                raise EngineDied("the engine is closed")
            left = max(deadline - time.monotonic(), 0.0)
            if self._events.poll(int(min(left, _POLL_SECONDS) * 1000)):
                event = self._decoder.decode(self._events.recv())
                if not isinstance(event, Leave):
                    return event
                reason = f"the node of ranks {event.ranks} was told to stop"
                if not self.on_leave:
                    raise EngineDied(reason)
                self.on_leave(reason)
            if stop := self._processes.failure:
                raise (ConfigError if stop.bad_input else EngineDied)(stop.reason)
            if left <= _POLL_SECONDS:
                return None
