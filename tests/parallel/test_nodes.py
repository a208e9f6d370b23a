"""Two "nodes" on the loopback interface."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import psutil
import pytest
from msgspec.structs import replace

from frontend.scripted import events, until
from mlaserve.models.errors import ConfigError
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.probe import answering_probes
from mlaserve.server.cli.parser import spell
from mlaserve.server.engine.headless import run_headless
from mlaserve.server.process.child import EngineDied
from parallel.workloads import assert_agrees
from support.engines import SMALL
from support.nodes import assert_all_end, cluster, equal_nodes, family, free_port
from support.server import serve
from support.stock import stock


def test_tensor_parallelism_spans_nodes_and_the_first_one_stops_the_other():
    folder, model = stock("hy_v3")
    nodes = equal_nodes(2)
    nodes[1] |= {"safetensors_load_strategy": "eager"}  # their disks may differ
    with cluster(folder, {"tensor_parallel_size": 2}, nodes, probes=True) as (engine, (other,)):
        with engine:
            assert_agrees(engine, folder, model)
            processes = [*family().values(), *family(other.process.pid).values()]
            links = [link for process in processes for link in process.net_connections()]
            assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert len(processes) == 3 and other.process.wait(10) == 0
        assert_all_end(processes)


def test_replicas_span_nodes_and_the_loss_of_one_ends_the_engine():
    folder, model = stock("deepseek_v3", draft=True)
    flags = {"data_parallel_size": 2, "enable_expert_parallel": True, "all2all_backend": "mori_high_throughput"}
    flags |= {"data_parallel_size_local": 1, "data_parallel_address": "127.0.0.1"}
    flags |= {"data_parallel_rpc_port": free_port(), "speculative_config": {"method": "deepseek_mtp"}}
    nodes = [{}, {"headless": True, "data_parallel_start_rank": 1}]
    with cluster(folder, flags, nodes, probes=True) as (engine, (other,)), engine:
        assert engine.engine.config.layout.all_to_all and "mori_high_throughput becomes all_to_all" in other.log
        assert_agrees(engine, folder, model)
        (worker,), killed = family(other.process.pid).values(), time.monotonic()
        other.process.kill()
        assert_all_end([worker])
        with pytest.raises(EngineDied, match=r"ranks \[1\] has been silent"):
            while time.monotonic() < killed + 10:
                engine.engine.receive(0.1)


def test_every_node_answers_probes_and_a_signal_to_all_processes_lets_a_stream_finish():
    """The third node has the first one's port, as where one launch line runs several times on a machine."""
    port = free_port()
    flags = SMALL | {"data_parallel_size": 3, "skip_tokenizer_init": True, "self_check": False}
    lines = [[stock("deepseek_v3")[0], *spell(flags | node)] for node in equal_nodes(3)]
    with serve(*lines[2], "--port", port, wait=False) as third, serve(*lines[1], wait=False) as second:
        third.wait_for_log("waiting for the first node")
        with serve(*lines[0], "--port", port) as first, ThreadPoolExecutor() as pool:
            second.url = second.wait_for_log(r"health probes at (\S+)\n")[1]
            until(lambda: second.get("/health").status_code == 200)
            assert "answers no health probe" in third.log

            body = {"prompt": [5], "max_tokens": 100, "ignore_eos": True, "stream": True}
            ranks = [family(node.process.pid)[f"rank={rank}"] for rank, node in enumerate([first, second, third])]
            stream = pool.submit(first.post, "/v1/completions", body)
            until(lambda: first.metric("num_requests_running") == 1)
            ranks[0].suspend()  # keeps the stream open, however fast the machine is
            for process in (second.process, third.process, *ranks):
                process.send_signal(signal.SIGTERM)
            until(lambda: first.get("/health").status_code == 503)
            first.process.terminate()
            assert second.get("/health").status_code == 503 and first.metric("num_requests_running") == 1
            ranks[0].resume()
            chunks = events(stream.result())
            assert len(chunks) == 100 and chunks[-1]["choices"][0]["finish_reason"] == "length"
            assert [node.process.wait(30) for node in (first, second, third)] == [0, 0, 0]


def test_a_probes_event_loop_ends_before_the_process_whatever_its_clients_do():
    config = HttpConfig(served_model_name=["model"], root="model", host="127.0.0.1", port=free_port())
    threads = set(threading.enumerate())
    with socket.socket() as stalled, httpx.Client(trust_env=False) as idle:
        with answering_probes(config, lambda: True):
            stalled.connect((config.host, config.port))
            stalled.sendall(b"POST /ping HTTP/1.1\r\nContent-Length: 9\r\n")
            assert idle.get(f"http://{config.host}:{config.port}/health").status_code == 200
            assert set(threading.enumerate()) - threads
        assert not set(threading.enumerate()) - threads


def test_nodes_that_differ_are_refused_on_both_sides():
    nodes = equal_nodes(2)
    nodes[1] |= {"max_model_len": 256, "hf_overrides": {"rms_norm_eps": 0.1}}
    with cluster(stock("hy_v3")[0], {"tensor_parallel_size": 2}, nodes, probes=True) as (engine, (other,)):
        with pytest.raises(ConfigError, match="max_model_len is 256 there and 512 on the first node") as refusal:
            engine.engine.wait_ready()
        assert "the digest of config.json" in str(refusal.value)
        assert other.process.wait(10) == 2 and str(refusal.value) in other.log


def test_the_first_node_names_why_another_could_not_get_its_weights():
    with cluster(stock("hy_v3")[0], {"tensor_parallel_size": 2}, equal_nodes(2)[:1]) as (engine, _):
        with (
            mock.patch("mlaserve.server.engine.headless.fetch_weights", side_effect=ConfigError("the disk is full")),
            pytest.raises(ConfigError, match="the disk is full"),
        ):
            run_headless(replace(engine.engine.config, first_rank=1))
        with pytest.raises(ConfigError, match=r"ranks \[1\] stopped: the disk is full"):
            engine.engine.wait_ready()


def test_a_node_of_another_version_is_refused():
    with cluster(stock("hy_v3")[0], {"tensor_parallel_size": 2}, equal_nodes(2)[:1]) as (engine, _):
        config = replace(engine.engine.config, first_rank=1)
        with (
            mock.patch("mlaserve.server.process.nodes.version", lambda name: "0.0.1"),
            pytest.raises(ConfigError) as refusal,
        ):
            run_headless(config)
        assert "the version of mlaserve is '0.0.1' there" in str(refusal.value)
