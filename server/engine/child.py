"""The inside of a scheduler or worker process: how it starts, and how it never outlives its parent."""

import ctypes
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

import msgspec

from mlaserve.models.errors import ConfigError
from mlaserve.server.config import EngineConfig
from mlaserve.server.logs import start_logging
from mlaserve.server.messages import Stop

_PR_SET_PDEATHSIG = 1


class Launch(msgspec.Struct):
    """The one line that a child reads from its standard input."""

    config: EngineConfig
    model_folder: str
    private_folder: str  # for this node's sockets
    rank: int | None  # None: the scheduler

    @property
    def name(self) -> str:
        return "scheduler" if self.rank is None else f"rank {self.rank}"


class EngineDied(RuntimeError):
    """The engine has failed and serves nothing more."""


def run_child(job: Callable[[Launch], None]) -> NoReturn:
    """Run `job`, and tell the parent through standard output why it failed, if it does."""
    report = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform == "linux":  # works even when this process is stopped or stuck in native code
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Service managers signal every process at once; the parent must get to drain its requests first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    speaks = launch.rank in (None, launch.config.first_rank)
    start_logging(launch.name, logging.INFO if speaks else logging.WARNING)
    try:
        job(launch)
        os._exit(0)
    except ConfigError as error:
        stop = Stop(str(error), bad_input=True)
    except EngineDied as error:
        stop = Stop(str(error))
    except BaseException as error:
        traceback.print_exc()
        stop = Stop(f"{launch.name} failed: {type(error).__name__}: {error}")
    report.write(msgspec.json.encode(stop))
    report.flush()
    os._exit(1)  # a normal exit could hang in a collective's destructor


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)
