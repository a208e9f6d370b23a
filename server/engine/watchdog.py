"""Watches one child process from outside, since one that is stopped or stuck cannot say so."""

import contextlib
import os
import selectors
import signal
import subprocess

import msgspec
import psutil

from mlaserve.server.ipc.messages import Stop
from mlaserve.server.process.child import Heartbeat, Launch
from mlaserve.server.process.nodes import SILENCE_SECONDS, start_timeout

_TICK_SECONDS = 0.5
_KILL_HINTS = {"SIGKILL": " (out of host memory?)", "SIGBUS": " (in a container, raise --shm-size)"}


class Watchdog:
    """Time is counted in ticks, not read from a clock, so a pause of the whole machine or container is no hang."""

    def __init__(self, launch: Launch, child: subprocess.Popen[bytes]) -> None:
        self.phases: str | None = None  # from the latest heartbeat
        self.last_words: Stop | None = None
        self._launch = launch
        self._child = child
        self._silence_limit = start_timeout(launch.config) if launch.rank is None else float("inf")
        self._silent_seconds = 0.0
        self._stopped_seconds = 0.0

    def watch(self) -> Stop:
        """Returns once the child has ended, or counts as hung."""
        assert self._child.stdout
        unfinished = b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._child.stdout, selectors.EVENT_READ)
            while True:
                if not selector.select(_TICK_SECONDS):
                    if hang := self._tick():
                        return Stop(f"{self._launch.name} {hang} (--distributed-timeout-seconds)")
                elif data := os.read(self._child.stdout.fileno(), 2**16):
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    for line in lines:
                        self._hear(line)
                else:
                    return self.last_words or self._explain(self._child.wait())

    def _hear(self, line: bytes) -> None:
        try:
            message = msgspec.json.decode(line, type=Heartbeat | Stop)
        except msgspec.DecodeError:  # printed before the child took over its output
            return
        if isinstance(message, Stop):
            self.last_words = message
            return
        self.phases = message.phases
        self._silent_seconds = 0
        if message.phases is None:
            self._silence_limit = max(self._launch.config.distributed_timeout_seconds, SILENCE_SECONDS)

    def _tick(self) -> str | None:
        timeout = self._launch.config.distributed_timeout_seconds
        if self._stopped_seconds >= timeout and self._is_stopped():
            return f"was stopped by a signal, and has not resumed within {timeout:g} s"
        self._stopped_seconds = self._stopped_seconds + _TICK_SECONDS if self._is_stopped() else 0
        self._silent_seconds += _TICK_SECONDS
        if self._silent_seconds > self._silence_limit:
            return f"is hung: it has not answered within {self._silence_limit:g} s"
        return None

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self._child.pid).status() == psutil.STATUS_STOPPED
        return False

    def _explain(self, status: int) -> Stop:
        if status >= 0:
            return Stop(f"{self._launch.name} exited with status {status}")
        killer = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return Stop(f"{self._launch.name} was killed by {killer}{_KILL_HINTS.get(killer, '')}")
