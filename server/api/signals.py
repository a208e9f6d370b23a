"""The signals that end a server, and what each asks for."""

import signal
from collections.abc import Callable
from types import FrameType


def on_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGINT, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, handler)


def drain_seconds(received: list[int], timeout: float) -> float:
    """The first signal starts a drain, and a second one cuts it short.

    SIGHUP is never that second one: a closing terminal may send two, and systemd may send one after SIGTERM.
    """
    return 0 if len(received) - received.count(signal.SIGHUP) > 1 else timeout
