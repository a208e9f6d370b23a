"""How the server process starts and ends."""

import json
import shutil
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from frontend.scripted import events, until
from mlaserve.models.errors import ConfigError
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.listener import claim_port, listen
from support.server import serve

CPU = ["--device", "cpu", "--dtype", "float32"]
LONG = {"prompt": [5], "max_tokens": 2500, "ignore_eos": True}


def failure(*arguments):
    with serve(*arguments, wait=False) as server:
        assert server.process.wait(120) != 0 and "Traceback" not in server.log
        return server.log.partition("mlaserve: error: ")[2]


def test_a_taken_port_fails_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in failure(tmp_path, "--port", taken.getsockname()[1])


def test_a_loading_server_holds_its_port_and_accepts_nothing():
    (loading,) = claim_port(HttpConfig(served_model_name=[], root="", port=0))
    with loading:
        with pytest.raises(ConfigError, match="already in use"):
            claim_port(HttpConfig(served_model_name=[], root="", port=loading.getsockname()[1]))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(loading.getsockname())


def test_a_restart_passes_its_predecessors_closed_connections():
    (first,) = claim_port(HttpConfig(served_model_name=[], root="", port=0))
    listen([first], 1)
    address = first.getsockname()
    with first, socket.create_connection(address):
        first.accept()[0].close()  # the side that closes first keeps the port for a minute
    (second,) = claim_port(HttpConfig(served_model_name=[], root="", port=address[1]))
    with second:
        with pytest.raises(ConfigError, match="already in use"):
            claim_port(HttpConfig(served_model_name=[], root="", port=address[1]))
        listen([second], 1)
        socket.create_connection(address).close()


def test_bad_input_is_one_message(tiny, tmp_path):
    assert "cannot use the TLS files" in failure(tmp_path, "--ssl-certfile", tmp_path / "none.pem")
    shutil.copy(tiny[0] / "config.json", tmp_path)
    assert "--skip-tokenizer-init" in failure(tmp_path, *CPU, "--load-format", "dummy")
    assert "safetensors" in failure(tmp_path, *CPU, "--skip-tokenizer-init")


def test_a_dead_worker_fails_requests_and_health_and_ends_the_server(tiny):
    with serve(tiny[0], *CPU) as server, ThreadPoolExecutor() as pool:
        whole, stream = (pool.submit(server.post, "/v1/completions", LONG | {"stream": on}) for on in (False, True))
        until(lambda: server.metric("num_requests_running") == 2)
        children = psutil.Process(server.process.pid).children()
        with httpx.Client(base_url=server.url, trust_env=False) as probe:
            next(child for child in children if "rank=0" in child.cmdline()).kill()
            until(lambda: probe.get("/health").status_code == 503, timeout=10)
        assert whole.result().status_code == 500
        assert "rank 0" in events(stream.result())[-1]["error"]["message"]
        assert server.process.wait(10) == 1 and not any(child.is_running() for child in children)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_profiling_and_the_drain_on_sigterm(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate, "--profile-dir", tmp_path / "traces"]
    with serve("--model", tiny[0], *CPU, *flags, command=()) as server, ThreadPoolExecutor() as pool:
        trust = ssl.create_default_context(cafile=certificate)
        assert httpx.get(f"{server.url}/version", verify=trust, trust_env=False).json()["version"]

        assert server.post("/start_profile").status_code == 200
        server.complete([5], max_tokens=2)
        assert server.post("/stop_profile").status_code == 200
        server.complete([5], max_tokens=1)  # runs once the trace is written
        assert [path for path in (tmp_path / "traces").iterdir() if path.stat().st_size > 1000]

        stream = pool.submit(server.post, "/v1/completions", LONG | {"max_tokens": 300, "stream": True})
        until(lambda: server.metric("num_requests_running") == 1)
        server.process.send_signal(signal.SIGTERM)
        chunks = events(stream.result())
        assert len(chunks) == 300 and chunks[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(30) == 0 and "Finishing 1 open" in server.log


def test_the_drain_has_a_limit(tiny, tmp_path):
    shutil.copy(tiny[0] / "config.json", tmp_path)
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--shutdown-timeout", 0]
    with serve(tmp_path, *CPU, *flags) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.post, "/v1/completions", LONG)
        until(lambda: server.metric("num_requests_running") == 1)
        server.process.terminate()
        assert json.loads(whole.result().text)["error"]["code"] == 503 and server.process.wait(30) == 0
