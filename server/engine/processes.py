"""This node's child processes. The first one to end, however it does, is the engine's failure."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import msgspec

from mlaserve.server.config import EngineConfig
from mlaserve.server.engine.child import Launch
from mlaserve.server.messages import Stop

_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must stay under about 100 bytes


class Processes:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        base = None if len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER else "/tmp"
        self.folder = tempfile.mkdtemp(prefix="mlaserve-", dir=base)
        self.failure: Stop | None = None
        self._children: dict[int | None, subprocess.Popen[bytes]] = {}
        self._watchers: list[threading.Thread] = []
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
        module = "scheduler" if launch.rank is None else "worker"
        try:
            with self._lock:
                if self._closed:
                    return
                # -P: a `kernels` or `server` folder in the working directory must not shadow anything.
                child = self._children[launch.rank] = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"mlaserve.server.{module}.main", launch.name.replace(" ", "=")],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    start_new_session=True,
                )
            with child:
                assert child.stdin and child.stdout
                child.stdin.write(msgspec.json.encode(launch) + b"\n")
                stop = _last_words(launch.name, child.stdout.read(), child.wait())
        except OSError as error:
            stop = Stop(f"{launch.name} could not be started: {error}")
        with self._lock:
            if not self._closed and self.failure is None:
                self.failure = stop


def _last_words(name: str, report: bytes, status: int) -> Stop:
    if report:  # anything printed before the child took over its output comes first
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(report.splitlines()[-1], type=Stop)
    if status >= 0:
        return Stop(f"{name} exited with status {status}")
    killer = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = {"SIGKILL": " (out of host memory?)", "SIGBUS": " (in a container, raise --shm-size)"}
    return Stop(f"{name} was killed by {killer}{hint.get(killer, '')}")
