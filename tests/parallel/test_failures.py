"""Dead and hung ranks, orphans, and the cost of waiting."""

import json
import signal
import time

import httpx
import psutil
import pytest

from mlaserve.server.cli.parser import spell
from mlaserve.server.engine.watchdog import Watchdog
from mlaserve.server.process.child import EngineDied
from support.engines import SMALL, ProcessEngine
from support.nodes import assert_all_end, family
from support.server import serve
from support.stock import stock

FLAGS = spell(SMALL | {"skip_tokenizer_init": True, "self_check": False, "max_model_len": 2560})


def test_an_idle_server_sleeps_and_a_rank_killed_mid_stream_ends_it():
    with serve(stock("hy_v3")[0], "--data-parallel-size", 2, *FLAGS) as server:
        processes = {"api": psutil.Process(server.process.pid)} | family(server.process.pid)
        assert set(processes) == {"api", "scheduler", "rank=0", "rank=1"}
        server.complete([5, 6], max_tokens=2)
        torchy = {name for name, process in processes.items() if "libtorch" in str(process.memory_maps())}
        assert torchy == {"rank=0", "rank=1"}

        def seconds():
            return sum(sum(process.cpu_times()[:2]) for process in processes.values())

        before = seconds()
        time.sleep(3)
        assert seconds() - before < 0.15

        body = {"prompt": [5, 6], "max_tokens": 2500, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=30, trust_env=False) as response:
            lines = response.iter_lines()
            next(lines)
            processes["rank=1"].kill()  # of the idle replica
            killed = time.monotonic()
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert "error" in events[-1] and time.monotonic() < killed + 10
        try:
            assert server.get("/health").status_code >= 500
        except httpx.TransportError:
            assert server.process.wait(10)
        assert server.process.wait(10) == 1 and "rank 1 was killed by SIGKILL" in server.log
        assert_all_end(processes.values())


def test_a_hung_collective_ends_the_engine_after_the_time_out(monkeypatch):
    monkeypatch.setattr(Watchdog, "_is_stopped", lambda _: False)  # so that a stopped rank stands in for a stuck one
    flags = {"tensor_parallel_size": 2, "distributed_timeout_seconds": 4, "self_check": False}
    with ProcessEngine(stock("hy_v3")[0], **flags) as engine:
        processes = family()
        processes["rank=1"].suspend()
        started = time.monotonic()
        with pytest.raises(EngineDied, match=r"a step has not finished within 4 s \(--distributed-timeout-seconds\)"):
            engine.generate([[5, 6]])
        assert 4 <= time.monotonic() - started < 14
    assert_all_end(processes.values())


@pytest.fixture
def nothing_ignored():
    """Under `nohup` or in a shell's background, a child would inherit ignored signals. It inherits no handler."""
    ignored = [number for number in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_no_process_outlives_a_server_that_ends_while_starting(sent, nothing_ignored):
    with serve(stock("hy_v3")[0], "--tensor-parallel-size", 2, *FLAGS, wait=False) as server:
        while len(processes := family(server.process.pid)) < 3:
            assert server.process.poll() is None, server.log
            time.sleep(0.02)
        server.process.send_signal(sent)
        server.process.wait(20)
        assert_all_end(processes.values(), seconds=30)
