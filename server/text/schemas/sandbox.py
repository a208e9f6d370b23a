"""Child processes for work whose time, memory and stack a request decides. One that overruns costs only itself."""

import atexit
import contextlib
import queue
import subprocess
import sys

import msgspec

from mlaserve.server.text.schemas.messages import Finding, Order, SandboxJob

_MAX_IDLE = 4
_SHORTEST_TIMER = 0.001  # one of zero would never fire
_WAIT_SECONDS = 0.05  # for a busy process: most jobs take a few milliseconds, and starting one takes 200

Process = subprocess.Popen[bytes]
_idle: queue.LifoQueue[Process] = queue.LifoQueue(_MAX_IDLE)


class CpuBudget:
    """CPU time that several jobs share."""

    def __init__(self, seconds: float) -> None:
        self._seconds_left = seconds

    def run(self, job: SandboxJob, cpu_seconds: float) -> Finding:
        """Raises `TimeoutError` if the budget runs out first."""
        finding = run(job, min(cpu_seconds, self._seconds_left))
        self._seconds_left -= finding.cpu_seconds
        if self._seconds_left < _SHORTEST_TIMER:
            raise TimeoutError
        return finding


def run(job: SandboxJob, cpu_seconds: float) -> Finding:
    """Blocks. The callers' thread pools bound how many processes there are."""
    order = msgspec.json.encode(Order(job, cpu_seconds)) + b"\n"
    process = _take()
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(order)
        process.stdin.flush()
    answer = process.stdout.readline()
    if not answer.endswith(b"\n"):
        if _close(process) > 0:  # not by a signal, so a fault of ours
            raise RuntimeError(f"the process for schemas ended with status {process.returncode}")
        return Finding("it takes too much time or memory; simplify it", too_complex=True, cpu_seconds=cpu_seconds)
    try:
        _idle.put_nowait(process)
    except queue.Full:
        _close(process)
    return msgspec.json.decode(answer, type=Finding)


def _take() -> Process:
    with contextlib.suppress(queue.Empty):
        while (process := _idle.get(timeout=_WAIT_SECONDS)).poll() is not None:
            _close(process)
        return process
    # -P: a folder in the working directory must not shadow anything. In a session of its own, Ctrl-C does not reach it.
    command = [sys.executable, "-P", "-m", "mlaserve.server.text.schemas.jobs"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _close(process: Process) -> int:
    """It ends at the end of its input, and so also when the server is killed."""
    with contextlib.suppress(BrokenPipeError), process:
        pass
    return process.wait()


@atexit.register
def _close_idle() -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            _close(_idle.get_nowait())
