"""The prefill/decode split between real servers, behind vllm-router, with real transfer engines."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import httpx
import msgspec
import psutil
import pytest
import torch
import zmq

from frontend.scripted import until
from frontend.test_routers import PAGE, SMALL, free_port, router, tokens
from mlaserve.models.errors import ConfigError
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config
from support import v4
from support.checkpoints import MODELS
from support.server import serve
from support.stock import stock

CONNECTOR = os.environ.get("KV_CONNECTOR", "NixlConnector")  # Mooncake's test sets it, inside its own network
PREFILL_LEG = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None, "remote_block_ids": None}
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 4}
TWO_TOKENS = GREEDY | {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
COUNTERS = ("transfers", "transfer_failures", "leases_expired")
LEASE = 5


def transfer_flag(role, **settings):
    extra = {"kv_lease_duration": LEASE, "mooncake_protocol": "tcp"}
    config = {"kv_connector": CONNECTOR, "kv_role": role, "kv_connector_extra_config": extra} | settings
    return "--kv-transfer-config", json.dumps(config)


@contextlib.contextmanager
def servers(folder, *lines):
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(serve(folder, *SMALL, *line, wait=False)) for line in lines]
        for server in started:
            server.url = server.wait_for_log(r"Serving .* at (\S+)\n")[1]
        yield started


def split_router(prefills, decodes):
    flags = [f"--prefill={server.url}" for server in prefills] + [f"--decode={server.url}" for server in decodes]
    return router("--vllm-pd-disaggregation", "--policy", "round_robin", *flags)


def post(url, path, body):
    with httpx.Client(trust_env=False, verify=False, timeout=120) as client:
        return client.post(url + path, json=body)


def holds_nothing(server):
    gauges = ("kv_leases", "host_cache_pinned", "kv_cache_usage_perc", "num_requests_waiting", "num_requests_running")
    return not any(map(server.metric, gauges))


def lease(prefill, prompt):
    return prefill.complete(prompt, kv_transfer_params=PREFILL_LEG)["kv_transfer_params"]


def decode_leg(decode, prompt, params):
    return decode.post("/v1/completions", GREEDY | {"prompt": prompt, "kv_transfer_params": params})


@pytest.fixture(scope="module")
def split(tiny):
    """A prefill server of two ranks, a decode server of one, and the router's address."""
    small = "--max-model-len", 256, "--num-gpu-blocks-override", 24, "--kv-offloading-size", 0.01
    lines = ("-tp", 2, *small, *transfer_flag("kv_producer")), transfer_flag("kv_consumer")
    with servers(tiny[0], *lines) as (prefill, decode), split_router([prefill], [decode]) as url:
        yield prefill, decode, url


def outcome(response):
    """All that was generated, streamed or not, without ids, times and counts."""

    def generated(value):
        if isinstance(value, dict):
            skipped = ("id", "created", "created_at", "completed_at", "usage")
            return {key: generated(each) for key, each in value.items() if key not in skipped}
        if isinstance(value, list):
            return list(map(generated, value))
        return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value

    assert response.status_code == 200, response.text
    events = [line[5:] for line in response.text.splitlines() if line.startswith("data: {")]
    return generated(list(map(json.loads, events or [response.text])))


TALK = [{"role": "user", "content": "Which of these is the odd one out? " * 3}]


@pytest.mark.parametrize(
    ("path", "fields", "pulls"),
    [
        ("/v1/completions", {"prompt": tokens(1, 100), "logprobs": 2}, 1),
        ("/v1/completions", {"prompt": [tokens(2, 40), tokens(3, 70)], "n": 2, "temperature": 1, "seed": 5}, 2),
        ("/v1/completions", {"prompt": tokens(4, PAGE)}, 0),
        ("/v1/completions", {"prompt": tokens(5, 50), "echo": True, "logprobs": 1}, 0),
        ("/v1/chat/completions", {"messages": TALK, "stream": True, "logprobs": True}, 1),
        ("/v1/chat/completions", {"messages": TALK, "structured_outputs": {"regex": "[a-f]+"}, "cache_salt": "s"}, 1),
        ("/v1/messages", {"messages": TALK}, 1),
        ("/v1/responses", {"input": TALK, "max_output_tokens": 4}, 1),
    ],
    ids=["completion", "choices", "short", "echo", "stream", "grammar", "messages", "responses"],
)
def test_replies_through_the_router_equal_one_servers(split, path, fields, pulls):
    prefill, decode, url = split
    alone = decode.post(path, GREEDY | fields)
    decode.post("/reset_prefix_cache")
    before = decode.metric("kv_transfers_total")
    assert outcome(post(url, path, GREEDY | fields)) == outcome(alone)
    assert decode.metric("kv_transfers_total") == before + pulls
    until(lambda: holds_nothing(prefill) and holds_nothing(decode))
    decode.post("/reset_prefix_cache")


def test_a_pull_shows_in_cached_tokens_and_the_metrics(split, tiny):
    prefill, decode, _ = split
    names = ("external_prefix_cache_hits_total", "kv_transfer_bytes_total", "kv_transfer_failures_total")
    before = list(map(decode.metric, names))
    reply = decode_leg(decode, tokens(6, 70), lease(prefill, tokens(6, 70))).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    config = tiny[1].config
    nbytes = 64 * config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim) * 4  # once, of two ranks
    assert [decode.metric(name) - old for name, old in zip(names, before, strict=True)] == [64, nbytes, 0]


def test_a_plain_request_hits_host_memory_until_a_reset(split):
    server = split[0]

    def cached(seed):
        return server.complete(tokens(seed, 200), max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    before = server.metric("external_prefix_cache_hits_total")
    assert list(map(cached, [20, 21, 22, 20])) == [0, 0, 0, 192]
    assert server.metric("external_prefix_cache_hits_total") == before + 192
    server.post("/reset_prefix_cache")
    until(lambda: not server.metric("host_cache_usage_perc"))
    assert cached(21) == 0


def test_a_ticket_opens_only_its_own_prompt_once_and_runs_out(split):
    prefill, decode, _ = split
    params = lease(prefill, tokens(7, 40))
    guess = params | {"remote_ticket": params["remote_ticket"][::-1]}
    for prompt, given, reason in (
        (tokens(7, 40), guess, "holds nothing for this ticket"),
        (tokens(8, 40), params, "for another prompt"),
        (tokens(7, 40), params, "run out or was used"),
    ):
        response = decode_leg(decode, prompt, given)
        assert response.status_code == 500 and reason in response.json()["error"]["message"]
    assert len(params["remote_ticket"]) >= 32 and params["remote_ticket"] not in prefill.log + decode.log
    expired = prefill.metric("kv_leases_expired_total")
    lease(prefill, tokens(9, 40))
    assert (prefill.metric("kv_leases"), prefill.metric("host_cache_pinned")) == (1, 2)
    until(lambda: prefill.metric("kv_leases_expired_total") == expired + 1)
    assert holds_nothing(prefill)


@pytest.mark.parametrize("host", ["localhost", "0.0.0.0", "127.0.0.1:1;127.0.0.1", "127.1", "2130706433", "::1"])
def test_a_host_that_is_not_plainly_a_peer_is_refused_without_a_connection(split, host):
    """Each would lead to this test's own socket."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        params = lease(split[0], [5]) | {"remote_host": host, "remote_port": listener.getsockname()[1]}
        response = decode_leg(split[1], tokens(10, 40), params)
        assert response.status_code == 403 and "--kv-transfer-peers" in response.text
        listener.settimeout(0.05)
        with pytest.raises(TimeoutError):
            listener.accept()


def test_a_leg_that_a_server_cannot_serve_is_refused(split, live):
    prefill, decode, _ = split
    params = lease(prefill, [5])
    for server, fields, reason in (
        (live, {"kv_transfer_params": PREFILL_LEG}, "without --kv-transfer-config"),
        (decode, {"kv_transfer_params": PREFILL_LEG}, "cannot be a prefill server"),
        (prefill, {"kv_transfer_params": params}, "cannot be a decode server"),
        (prefill, {"kv_transfer_params": PREFILL_LEG, "stream": True}, "cannot be streamed"),
        (prefill, {"kv_transfer_params": {"do_remote_decode": False}}, "must set one of"),
        (decode, {"kv_transfer_params": params | {"mlaserve_version": None}}, "vLLM's cannot be paired"),
        (decode, {"kv_transfer_params": params | {"remote_port": 70000}}, "remote_port"),
        (decode, {"kv_transfer_params": "yes"}, "kv_transfer_params"),
    ):
        response = server.post("/v1/completions", {"prompt": [5]} | fields)
        assert response.status_code == 400 and reason in response.text, response.text


def test_malformed_messages_harm_no_prefill_server(split):
    prefill, decode, _ = split
    params = lease(prefill, tokens(11, 40))
    with zmq.Context() as context, context.socket(zmq.DEALER) as asker:
        asker.rcvtimeo = 30_000
        asker.connect(f"tcp://127.0.0.1:{params['remote_port']}")
        for frames, reason in (([b"?"], "version"), ([b"2", b""], "version"), ([b"1", b"\x91\xc1"], "malformed")):
            asker.send_multipart(frames)
            assert reason in msgspec.msgpack.decode(asker.recv_multipart()[1])["reason"]
    assert decode_leg(decode, tokens(11, 40), params).status_code == 200


def processes(server):
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children(recursive=True)]


@pytest.mark.skipif(CONNECTOR != "NixlConnector", reason="Mooncake listens on every interface")
def test_by_default_nothing_listens_beyond_loopback(split):
    sockets = [each for server in split[:2] for process in processes(server) for each in process.net_connections()]
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(listening) >= 5 and set(listening) <= {"127.0.0.1", "::1"}


def under_load(url, count, reference, midway):
    """Sends `count` requests, eight at a time. Returns how many were answered, and how many got an error."""
    heads = [tokens(seed, 40) for seed in range(100, 110)]
    prompts = [random.Random(index).choice(heads) + tokens(1000 + index, 30) for index in range(count)]
    done = threading.Semaphore(0)

    def ask(prompt):
        response = post(url, "/v1/completions", TWO_TOKENS | {"prompt": prompt})
        done.release()
        if response.is_success:
            return response.json()["choices"][0]["token_ids"]
        assert response.status_code >= 500 and response.text
        return None

    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(ask, prompts)
        for _ in range(count // 2):
            assert done.acquire(timeout=120)
        midway()
        answered = [(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True) if reply]
    for prompt, reply in answered:
        assert reply == reference(prompt)
    print(f"{len(answered)} right replies and {count - len(answered)} errors")
    return len(answered), count - len(answered)


def greedy_reference(model):
    def reference(prompt):
        known = list(prompt)
        for _ in range(2):
            with torch.no_grad():
                known.append(int(model(torch.tensor([known])).logits[0, -1].argmax()))
        return known[-2:]

    return reference


def send_signal(server, number):
    for process in processes(server):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_a_prefill_server_that_is_killed_costs_only_errors(split, tiny):
    """The last to use `split`."""
    prefill, decode, url = split
    params = lease(prefill, tokens(12, 40))
    answered, failed = under_load(url, 40, greedy_reference(tiny[1]), lambda: send_signal(prefill, signal.SIGKILL))
    assert answered >= 20 and failed
    assert "could not be pulled" in decode_leg(decode, tokens(12, 40), params).text
    until(lambda: holds_nothing(decode))


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "policy"), [(0, "fail"), (0, "recompute"), (2, "fail")])
def test_either_side_killed_during_1000_requests(tiny, victim, policy):
    """Of two prefill and two decode servers."""
    lines = 2 * [transfer_flag("kv_producer")] + 2 * [transfer_flag("kv_consumer", kv_load_failure_policy=policy)]
    with servers(tiny[0], *lines) as fleet, split_router(fleet[:2], fleet[2:]) as url:
        killed = fleet.pop(victim)
        answered, _ = under_load(url, 1000, greedy_reference(tiny[1]), lambda: send_signal(killed, signal.SIGKILL))
        assert answered >= 700
        until(lambda: all(map(holds_nothing, fleet)))
        print({name: sum(each.metric(f"kv_{name}_total") for each in fleet) for name in COUNTERS})


@pytest.mark.slow
def test_ranks_that_freeze_or_die_in_a_read_a_restart_and_a_drain(tiny):
    port = free_port()
    producer = transfer_flag("kv_producer", kv_port=port)
    consumer = transfer_flag("kv_consumer", kv_load_failure_policy="recompute")
    reference = greedy_reference(tiny[1])

    def pulled(prompt, params):
        body = decode.complete(prompt, **TWO_TOKENS, kv_transfer_params=params)
        assert body["choices"][0]["token_ids"] == reference(prompt)
        return body["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with servers(tiny[0], producer, consumer) as (prefill, decode):
        assert pulled(tokens(1, 40), lease(prefill, tokens(1, 40)))
        rank = next(each for each in processes(prefill) if "rank=0" in each.cmdline())
        ours = next(each for each in processes(decode) if "rank=0" in each.cmdline())
        for seed, harm, cure in ((2, rank.suspend, rank.resume), (4, rank.kill, None)):
            params = lease(prefill, tokens(seed, 40))
            ours.suspend()  # so that the grant is made, and the read comes later
            with ThreadPoolExecutor(1) as pool:
                outcome = pool.submit(pulled, tokens(seed, 40), params)
                threading.Event().wait(1)
                harm()
                ours.resume()
                assert not outcome.result()
            until(lambda: holds_nothing(decode), 90)
            if cure:
                cure()
                assert pulled(tokens(seed + 1, 40), lease(prefill, tokens(seed + 1, 40)))
        prefill.process.wait(30)
        with servers(tiny[0], producer) as (again,):
            params = lease(again, tokens(6, 40))
            again.process.terminate()
            threading.Event().wait(1)
            assert pulled(tokens(6, 40), params) and again.process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS, *v4.MODELS])
def test_every_family_through_the_router_equals_one_server(name):
    lines = [("--skip-tokenizer-init", *transfer_flag(role)) for role in ("kv_producer", "kv_consumer")]
    body = GREEDY | {"prompt": [tokens(1, 100), tokens(2, 33)], "logprobs": 2, "max_tokens": 8}
    folder = stock(name)[0] if name in MODELS else v4.tiny(name).folder
    with servers(folder, *lines) as (prefill, decode), split_router([prefill], [decode]) as url:
        split = post(url, "/v1/completions", body)
        assert decode.metric("external_prefix_cache_hits_total") == 96 + 32
        decode.post("/reset_prefix_cache")
        assert outcome(split) == outcome(decode.post("/v1/completions", body))


@pytest.mark.slow
def test_a_server_of_two_nodes_on_either_side(tiny):
    nodes = "-tp", 2, "--nnodes", 2, "--master-port", free_port(), *transfer_flag("kv_both")
    with (
        serve(tiny[0], *SMALL, *nodes, "--node-rank", 1, wait=False),
        servers(tiny[0], nodes, ("-dp", 2, *transfer_flag("kv_both"))) as pair,
    ):
        for seed, (prefill, decode) in enumerate([pair, pair[::-1]]):
            prompt = tokens(seed, 70)
            body = decode.complete(prompt, **TWO_TOKENS, kv_transfer_params=lease(prefill, prompt))
            assert body["choices"][0]["token_ids"] == greedy_reference(tiny[1])(prompt)
            assert decode.metric("external_prefix_cache_hits_total") == 64


def in_own_network(*tests, **variables):
    """Runs these tests where the only interface is a loopback of their own, with two more addresses."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs iproute2, and a network namespace")
    addresses = "".join(f" && ip address add 10.9.0.{last}/32 dev lo" for last in (1, 2))
    line = ["unshare", "-rn", "sh", "-c", f'ip link set lo up{addresses} && exec "$@"', "sh", sys.executable, "-P"]
    line += ["-m", "pytest", "-q", "-m", "", __file__, "-k", " or ".join(tests)]
    result = subprocess.run(line, env=os.environ | variables | {"OWN_NETWORK": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-8000:]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mooncake"), reason="needs the extra `mooncake`, and libibverbs")
def test_mooncake_in_a_network_of_its_own():
    tests = ("replies_through", "a_pull_shows", "costs_only_errors", "ranks_that_freeze")
    in_own_network(*tests, KV_CONNECTOR="MooncakeConnector")


@pytest.mark.slow
def test_listed_peers_in_a_network_of_their_own():
    in_own_network("only_listed_addresses")


@pytest.mark.skipif(not os.environ.get("OWN_NETWORK"), reason="the test before it runs it")
def test_only_listed_addresses_are_reached_and_answered(tiny):
    """A connection to one of this machine's addresses comes from that same address."""
    lines = [
        (*transfer_flag(role, kv_ip=ip), "--kv-transfer-peers", peers)
        for role, ip, peers in (
            ("kv_producer", "10.9.0.1", "10.9.0.0/24"),
            ("kv_producer", "10.9.0.2", "10.9.0.1"),
            ("kv_consumer", "10.9.0.1", "10.9.0.0/30"),
        )
    ]
    with servers(tiny[0], *lines) as (welcoming, wary, decode):
        assert decode_leg(decode, tokens(1, 40), params := lease(welcoming, tokens(1, 40))).status_code == 200
        assert decode.metric("kv_transfers_total") == 1
        assert decode_leg(decode, tokens(2, 40), params | {"remote_host": "10.9.0.4"}).status_code == 403
        assert "does not list 10.9.0.2" in decode_leg(decode, tokens(3, 40), lease(wary, tokens(3, 40))).text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (transfer_flag("kv_sender"), "kv_sender"),
        (transfer_flag("kv_both", kv_connector="LMCacheConnectorV1"), "only NixlConnector and MooncakeConnector"),
        (transfer_flag("kv_both", kv_ip="0.0.0.0"), "kv_ip must be"),
        (transfer_flag("kv_both", kv_ip="10.9.0.1"), "needs both --kv-transfer-peers"),
        (transfer_flag("kv_both", kv_connector_extra_config={"lease": 5}), "lease"),
        ((*transfer_flag("kv_both", kv_ip="10.9.0.1"), "--kv-transfer-peers", "decode"), "addresses and networks"),
        (("--kv-transfer-peers", "10.9.0.0/24"), "needs both"),
    ],
)
def test_bad_settings_are_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        engine_config(parse(["serve", "m", *flags])[1])


def test_vllms_keys_without_effect_are_named(caplog):
    flag = transfer_flag("kv_both", kv_buffer_device="cuda", kv_connector_extra_config={"num_threads": 8})
    assert engine_config(parse(["serve", "m", *flag])[1]).kv_transfer_config.lease_seconds == 30
    assert "no effect here: kv_buffer_device, num_threads" in caplog.text
