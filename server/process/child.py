"""The inside of a scheduler or worker process: how it starts, reports, and never outlives its parent."""

import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import msgspec

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Stop
from mlaserve.server.process.logs import start_json_logging, start_logging

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_parent_pipe = 1  # standard output, until `run_child` moves it out of the libraries' way


class Launch(msgspec.Struct):
    """The one line that a child reads from its standard input."""

    config: EngineConfig
    model_folder: str
    private_folder: str  # for this node's sockets
    rank: int | None  # None: the scheduler

    @property
    def name(self) -> str:
        return "scheduler" if self.rank is None else f"rank {self.rank}"


class Heartbeat(msgspec.Struct, tag=True):
    """From the scheduler's loop to its parent, every second."""

    phases: str | None  # what each rank is doing, during the start; None after it


class EngineDied(RuntimeError):
    """The engine has failed and serves nothing more."""


def tell_parent(message: Heartbeat | Stop) -> None:
    os.write(_parent_pipe, b"\n" + msgspec.json.encode(message) + b"\n")  # an import may have printed half a line


def run_child(job: Callable[[Launch], None]) -> NoReturn:
    """Run `job`, and tell the parent why it failed, if it does."""
    global _parent_pipe
    _parent_pipe = os.dup(1)
    os.dup2(2, 1)
    if sys.platform == "linux":  # works even when this process is stopped or stuck in native code
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Service managers signal every process at once; the parent must get to drain its requests first.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    level = logging.INFO if launch.rank in (None, launch.config.first_rank) else logging.WARNING
    if launch.config.log_format == "json":
        start_json_logging(launch.name, level)
    else:
        start_logging(launch.name, level)
    try:
        job(launch)
        os._exit(0)
    except ConfigError as error:
        stop = Stop(str(error), bad_input=True)
    except EngineDied as error:
        stop = Stop(str(error))
    except BaseException as error:
        stop = Stop(f"{launch.name} failed: {type(error).__name__}: {error}")
        logger.exception("%s failed", launch.name)
    tell_parent(stop)
    os._exit(1)  # a normal exit could hang in a collective's destructor


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)
