"""This node's child processes. The first one to end or to hang is the engine's failure."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

import msgspec

from mlaserve.server.config import EngineConfig
from mlaserve.server.engine.watchdog import Watchdog
from mlaserve.server.ipc.messages import Stop
from mlaserve.server.process.child import Launch
from mlaserve.server.process.logs import relay_as_json

_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must stay under about 100 bytes


class Processes:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        base = None if len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER else "/tmp"
        self.folder = tempfile.mkdtemp(prefix="mlaserve-", dir=base)
        self.failure: Stop | None = None
        self._children: dict[int | None, subprocess.Popen[bytes]] = {}
        self._watchers: list[threading.Thread] = []
        self._scheduler_watchdog: Watchdog | None = None
        self._lock = threading.Lock()
        self._closed = False

    def start(self, model_folder: Path, scheduler: bool) -> None:
        ranks: list[int | None] = [None] if scheduler else []
        for rank in [*ranks, *self.config.ranks]:
            launch = Launch(self.config, str(model_folder), self.folder, rank)
            self._watchers.append(threading.Thread(target=self._run, args=(launch,), daemon=True))
            self._watchers[-1].start()

    def wait_for_scheduler(self, seconds: float) -> None:
        if scheduler := self._children.get(None):
            with contextlib.suppress(subprocess.TimeoutExpired):
                scheduler.wait(seconds)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._children.values():
                if child.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)
        for watcher in self._watchers:
            watcher.join(30)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _run(self, launch: Launch) -> None:
        """Start a child and wait for its end. Linux kills a child when the thread that started it ends."""
        try:
            with self._lock:
                if self._closed:
                    return
                child = self._children[launch.rank] = _spawn(launch)
            with child:
                self._supervise(launch, child)
        except OSError as error:
            self._fail(Stop(f"{launch.name} could not be started: {error}"))

    def _supervise(self, launch: Launch, child: subprocess.Popen[bytes]) -> None:
        relay = threading.Thread(target=_relay, args=(launch.name, child.stderr), daemon=True)
        if child.stderr:
            relay.start()
        assert child.stdin
        child.stdin.write(msgspec.json.encode(launch) + b"\n")
        watchdog = Watchdog(launch, child)
        if launch.rank is None:
            self._scheduler_watchdog = watchdog
        stop = watchdog.watch()
        phases = self._scheduler_watchdog and self._scheduler_watchdog.phases
        if phases and not watchdog.last_words:
            stop = Stop(f"{stop.reason}, during the start: {phases}")
        self._fail(stop)
        child.wait()  # a hung one ends in `close`
        if child.stderr:
            relay.join(1)

    def _fail(self, stop: Stop) -> None:
        with self._lock:
            if not self._closed and self.failure is None:
                self.failure = stop


def _spawn(launch: Launch) -> subprocess.Popen[bytes]:
    module = "scheduler" if launch.rank is None else "worker"
    # -P: a `kernels` or `server` folder in the working directory must not shadow anything.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"mlaserve.server.{module}.main", launch.name.replace(" ", "=")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if launch.config.log_format == "json" else None,  # native libraries print plain text
        bufsize=0,
        start_new_session=True,
    )


def _relay(name: str, stderr: IO[bytes]) -> None:
    with open(os.dup(stderr.fileno()), encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with contextlib.suppress(OSError):  # with nobody to read the log, the child must still not block on it
                relay_as_json(name, line.rstrip("\n"))
