"""One engine over several "nodes" of this machine, each started from its command line."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from unittest import mock

import msgspec
import psutil

from mlaserve.server.cli.main import parse
from mlaserve.server.cli.parser import spell
from mlaserve.server.cli.settings import engine_config
from support.engines import SMALL, ProcessEngine

_BARE_NODE = """
import sys
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.engine.headless import run_headless
run_headless(engine_config(parse(sys.argv[1:])[1]))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def equal_nodes(count):
    port = free_port()
    return [
        {"nnodes": count, "node_rank": node, "master_addr": "127.0.0.1", "master_port": port} for node in range(count)
    ]


def _as_host(node):
    """NCCL takes ranks with different host ids for different machines, and so lets them share a GPU."""
    return {"NCCL_HOSTID": f"node-{node}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@contextlib.contextmanager
def _bare_node(*words, wait, env):
    """It logs to this process's output."""
    with subprocess.Popen([sys.executable, "-P", "-c", _BARE_NODE, *words], env=os.environ | env) as process:
        try:
            yield process
        finally:
            process.kill()  # its ranks never outlive it


@contextlib.contextmanager
def cluster(folder, flags, nodes, probes=False):
    """Each of `nodes` adds its own flags. Gives the first node's engine, not yet entered, and the others' processes.

    Without health `probes`, no node needs an HTTP library.
    """
    start = _bare_node
    if probes:
        from support.server import serve as start
    first, *others = ([str(folder), *spell(SMALL | flags | node)] for node in nodes)
    with contextlib.ExitStack() as stack:
        followers = [
            stack.enter_context(start(*words, wait=False, env=_as_host(node))) for node, words in enumerate(others, 1)
        ]
        stack.enter_context(mock.patch.dict(os.environ, _as_host(0)))
        fields = msgspec.structs.asdict(engine_config(parse(first)[1]))
        engine = ProcessEngine(fields.pop("model"), **fields)
        stack.callback(engine.engine.close)
        try:
            yield engine, followers
        except BaseException:
            for node, follower in enumerate(followers if probes else (), 1):
                print(f"--- node {node}\n{follower.log[-3000:]}")
            raise


def family(pid=None):
    """The engine's processes below `pid`, by what their command lines end in: "scheduler", "rank=0" and so on."""
    found = {}
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if (words := child.cmdline()) and words[-2].startswith("mlaserve.server."):
                found[words[-1]] = child
    return found


def assert_all_end(processes, seconds=10):
    """A zombie has ended; in a container, nobody may ever collect it."""

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while alive := [process for process in processes if runs(process)]:
        assert time.monotonic() < deadline, f"still running: {alive}"
        time.sleep(0.05)
