"""Runs a program in a network namespace of its own, where it can reach nothing but one socket of the test's."""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


@contextlib.contextmanager
def offline(command, port, **options):
    """Gives the process, and a socket that listens on `port` of its loopback."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        line = [*UNSHARE, sys.executable, "-I", __file__, str(theirs.fileno()), str(port), *map(str, command)]
        process = subprocess.Popen(line, pass_fds=[theirs.fileno()], start_new_session=True, **options)
        try:
            theirs.close()
            _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
            assert descriptors, "the namespace could not be set up"
            with socket.socket(fileno=descriptors[0]) as listener:
                yield process, listener
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _inside(channel, port, *command):
    with socket.socket(fileno=int(channel)) as parent, socket.socket() as listener:
        fcntl.ioctl(listener, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
        listener.bind(("127.0.0.1", int(port)))
        listener.listen()
        socket.send_fds(parent, [b"!"], [listener.fileno()])
    os.execv(command[0], command)


if __name__ == "__main__":
    _inside(*sys.argv[1:])
