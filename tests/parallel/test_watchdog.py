"""Processes that are stopped or stuck, as seen from outside."""

import time

import httpx
import pytest

from frontend.scripted import until
from mlaserve.server.cli.parser import spell
from mlaserve.server.engine import watchdog
from mlaserve.server.process.child import EngineDied
from support.engines import SMALL, ProcessEngine
from support.nodes import assert_all_end, family, free_port
from support.server import serve
from support.stock import stock

FLAGS = spell(SMALL | {"skip_tokenizer_init": True, "self_check": False, "distributed_timeout_seconds": 3})


def test_a_stopped_scheduler_fails_requests_and_health_and_ends_the_server():
    with serve(stock("hy_v3")[0], *FLAGS) as server, httpx.Client(base_url=server.url, trust_env=False) as probe:
        processes = family(server.process.pid)
        processes["scheduler"].suspend()
        stopped = time.monotonic()
        reply = probe.post("/v1/completions", json={"prompt": [5]}, timeout=60)
        assert 3 <= time.monotonic() - stopped < 13
        assert reply.status_code == 500 and "scheduler was stopped by a signal" in reply.json()["error"]["message"]
        assert probe.get("/health").status_code == 503
        assert server.process.wait(10) == 1
        assert_all_end(processes.values())


def test_a_scheduler_that_is_stopped_during_the_start_ends_it():
    with serve(stock("hy_v3")[0], *FLAGS, wait=False) as server:
        until(lambda: family(server.process.pid).get("scheduler")).suspend()
        assert server.process.wait(60) == 1 and "scheduler was stopped by a signal" in server.log


def test_a_rank_that_is_stopped_during_the_start_is_named_with_its_phase():
    nodes = {"tensor_parallel_size": 2, "local_ranks": 1, "master_port": free_port()}  # the other never comes
    with ProcessEngine(stock("hy_v3")[0], distributed_timeout_seconds=1, **nodes).engine as engine:
        until(lambda: getattr(engine._processes._scheduler_watchdog, "phases", None))
        family()["rank=0"].suspend()
        expected = r'rank 0 was stopped .* during the start: rank 0 is .*; rank 1 is in the phase "waiting for its node'
        with pytest.raises(EngineDied, match=expected):
            engine.wait_ready(60)


def test_an_idle_scheduler_is_left_alone_until_its_heartbeat_stops(monkeypatch):
    monkeypatch.setattr(watchdog.Watchdog, "_is_stopped", lambda _: False)  # a stopped one stands in for a stuck one
    with ProcessEngine(stock("hy_v3")[0], distributed_timeout_seconds=1, self_check=False) as engine:
        assert engine.engine.receive(watchdog.SILENCE_SECONDS + 1) is None
        family()["scheduler"].suspend()
        with pytest.raises(EngineDied, match="scheduler is hung: it has not answered within 6 s"):
            engine.engine.receive(60)
