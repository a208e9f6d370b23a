"""What a draining server answers, and whom it waits for."""

import contextlib
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from frontend.scripted import Scripted, ScriptedEngine, connect, events, translator, until
from mlaserve.server.api import connection
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.listener import claim_port, url_of
from mlaserve.server.api.server import HttpServer
from mlaserve.server.api.signals import on_stop_signals
from mlaserve.server.ipc.messages import Output

STREAM = {"prompt": [5], "max_tokens": 2, "stream": True}


@pytest.fixture
def server(tiny):
    """With `life`, the `HttpServer`, and `status`, which gets its exit status."""
    config = HttpConfig(served_model_name=["tiny"], root="tiny", port=0, shutdown_timeout=float("inf"))
    engine = ScriptedEngine()
    text = translator(tiny[0])
    sockets = claim_port(config)
    server = Scripted(url_of(sockets, config), engine, text)
    server.life = HttpServer(config, engine, text)
    server.status = []
    threading.Thread(target=lambda: server.status.append(server.life.run_until_done(sockets)), daemon=True).start()
    until(lambda: server.life.started)
    yield server
    for _ in range(2):
        server.life.handle_exit(signal.SIGTERM, None)
    until(lambda: server.status)


@contextlib.contextmanager
def open_stream(server):
    """On leaving, its last token is sent, and the client must get all of it."""
    server.engine.script = [7]
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.post, "/v1/completions", STREAM)
        (submit,) = until(lambda: server.engine.submits)
        try:
            yield
        finally:
            server.engine.emit(Output(submit.id, [8], "length"))
        assert [chunk["choices"][0]["finish_reason"] for chunk in events(stream.result())] == [None, "length"]


@pytest.mark.parametrize("signals", [["SIGTERM"], ["SIGHUP", "SIGHUP"], ["SIGTERM", "SIGHUP"]])
def test_a_drain_finishes_streams_keeps_metrics_and_turns_the_rest_away(server, signals, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.3)  # a stream that waits for the engine has not stalled
    with open_stream(server):
        for name in signals:
            server.life.handle_exit(signal.Signals[name], None)
        time.sleep(0.8)
        assert "vllm:num_requests_running" in server.get("/metrics").text
        assert server.get("/health").status_code == 503
        refused = server.post("/v1/completions", STREAM)
        assert (refused.status_code, refused.headers["connection"]) == (503, "close")
        assert refused.json()["error"]["message"] == "the server is shutting down"
    assert until(lambda: server.status) == [0]
    with pytest.raises(httpx.ConnectError):
        server.get("/health")


@pytest.mark.parametrize(("signalled", "status"), [(True, 0), (False, 1)])
def test_another_nodes_signal_drains_and_this_ones_is_then_not_a_second(server, signalled, status):
    with open_stream(server):
        server.life.handle_leave("another node was told to stop")
        if signalled:
            server.life.handle_exit(signal.SIGTERM, None)
        time.sleep(0.5)
        assert server.get("/health").status_code == 503
    assert until(lambda: server.status) == [status]


def test_clients_that_neither_read_nor_write_do_not_hold_up_the_exit(server, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.5)
    server.engine.script = [7] * 30_000  # about 8 MB of events: more than the sockets hold
    address = ("127.0.0.1", httpx.URL(server.url).port)
    with (
        connect(server, STREAM | {"max_tokens": 10**5}),
        socket.create_connection(address) as half_a_body,
        socket.create_connection(address) as half_a_head,
        socket.create_connection(address),
    ):
        half_a_body.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
        half_a_head.sendall(b"POST /v1/comp")
        until(lambda: sum(one.stalled for one in server.life._connections()) == 2)
        server.life.handle_exit(signal.SIGTERM, None)
        assert until(lambda: server.status, timeout=4) == [0]


@pytest.mark.parametrize("inherited", [signal.SIG_DFL, signal.SIG_IGN])
def test_sighup_is_handled_unless_it_was_ignored(inherited):
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)}
    received = []
    try:
        signal.signal(signal.SIGHUP, inherited)
        on_stop_signals(lambda number, _: received.append(number))
        signal.raise_signal(signal.SIGHUP)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert received == ([signal.SIGHUP] if inherited == signal.SIG_DFL else [])
