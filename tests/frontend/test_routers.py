"""What cache-aware routers rely on: KV events, rendered prompts and a choice of replica. Then vllm-router itself."""

import contextlib
import random
import re
import socket
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgspec
import pytest
import zmq

from frontend.scripted import until
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config
from support.server import COMMAND, serve

PAGE = 16
SMALL = ["--device", "cpu", "--dtype", "float32", "--no-self-check", "--block-size", PAGE, "--served-model-name", "m"]
END_OF_REPLAY = b"\xff" * 8


def events_flag(**settings):
    return "--kv-events-config", msgspec.json.encode({"enable_kv_cache_events": True} | settings).decode()


def tokens(seed, count):
    return random.Random(seed).choices(range(20, 280), k=count)


class Mirror:
    """A replica's prefix cache as a router would know it, from replays alone."""

    def __init__(self, context, endpoint, replica):
        self.socket = context.socket(zmq.DEALER)
        self.socket.rcvtimeo = 30_000
        self.socket.connect(endpoint)
        self.replica = replica
        self.counter = 0
        self.prefixes = {}  # by hash: all tokens up to that page's end

    def update(self):
        self.socket.send_multipart([b"", self.counter.to_bytes(8)])
        while (frames := self.socket.recv_multipart())[2] != END_OF_REPLAY:
            assert frames[1:3] == [b"kv@pod@m", self.counter.to_bytes(8)]
            self.counter += 1
            _, events, replica = msgspec.msgpack.decode(frames[3])
            assert replica == self.replica
            for event in events:
                self.apply(event)
        return set(self.prefixes.values())

    def apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.prefixes.clear()
        elif event["type"] == "BlockRemoved":
            for block in event["block_hashes"]:
                self.prefixes.pop(block, None)
        else:
            assert (event["block_size"], event["medium"]) == (PAGE, "GPU")
            assert len(event["token_ids"]) == PAGE * len(event["block_hashes"])
            before = () if event["parent_block_hash"] is None else self.prefixes[event["parent_block_hash"]]
            for pages, block in enumerate(event["block_hashes"], 1):
                self.prefixes[block] = (*before, *event["token_ids"][: pages * PAGE])


@pytest.fixture(scope="module")
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


@pytest.fixture(scope="module")
def replicas(tiny, context, tmp_path_factory):
    """A server of two replicas with 12 pages each, their mirrors, and the first one's subscriber."""
    folder = tmp_path_factory.mktemp("kv")
    flag = events_flag(endpoint=f"ipc://{folder}/events", replay_endpoint=f"ipc://{folder}/replay", topic="kv@pod@m")
    subscriber = context.socket(zmq.SUB)
    subscriber.subscribe("kv@")
    subscriber.rcvtimeo = 30_000
    subscriber.connect(f"ipc://{folder}/events")
    with serve(tiny[0], *SMALL, "-dp", 2, "--num-gpu-blocks-override", 12, "--max-model-len", 128, *flag) as server:
        mirrors = [Mirror(context, f"ipc://{folder}/replay{end}", index) for index, end in enumerate(["", "_dp1"])]
        yield server, mirrors, subscriber


def cached_tokens(server, prompt, replica, **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    response = server.post("/v1/completions", body, headers={"X-data-parallel-rank": str(replica)})
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_events_foretell_every_hit_through_evictions_and_resets(replicas):
    server, mirrors, _ = replicas
    draw = random.Random(0)
    hits = []
    for step in range(60):
        if step == 40:
            server.post("/reset_prefix_cache")
            until(lambda: not any(mirror.update() for mirror in mirrors))
        replica = draw.randrange(2)
        prompt = tokens(draw.randrange(3), 40) + tokens(draw.randrange(3, 6), draw.randint(1, 50))
        known = mirrors[replica].update()
        foretold = max(end for end in range(0, len(prompt), PAGE) if not end or tuple(prompt[:end]) in known)
        hits.append(cached_tokens(server, prompt, replica))
        assert hits[-1] == foretold, step
    assert len(set(hits)) >= 4


def test_a_subscriber_gets_the_events_but_none_of_a_salted_prompt(replicas):
    server, _, subscriber = replicas
    private, public = tokens(10, 40), tokens(11, 40)
    cached_tokens(server, private, 0, cache_salt="mine")
    cached_tokens(server, public, 0)
    announced = []
    while public[:32] not in announced:
        _, _, batch = subscriber.recv_multipart()
        announced += [event.get("token_ids") for event in msgspec.msgpack.decode(batch)[1]]
    assert private[:32] not in announced


def test_a_malformed_replay_request_harms_nothing(replicas):
    server, (mirror, _), _ = replicas
    mirror.socket.send_multipart([b"what?"])
    server.wait_for_log("a request to replay KV events must be")
    mirror.update()


@pytest.mark.parametrize("rank", ["2", "-1", "one", ""])
def test_a_replica_that_does_not_exist_is_refused(replicas, rank):
    response = replicas[0].post("/v1/completions", {"prompt": [5]}, headers={"X-data-parallel-rank": rank})
    assert response.status_code == 400 and "from 0 to 1" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"endpoint": "5557"}, "endpoint"), ({"topics": "kv"}, "topics"), ({"endpoint": "ipc:///no/such"}, "/no/such")],
)
def test_bad_settings_stop_the_start(tiny, settings, message):
    line = [*COMMAND, "serve", tiny[0], *SMALL, "--port", 0, *events_flag(**settings)]
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    assert result.returncode == 2 and "--kv-events-config" in result.stderr and message in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ("--kv-events-config", '{"topic": "kv"}'),
        (*events_flag(), "--no-enable-prefix-caching"),
        events_flag(max_queue_size=5),
    ],
)
def test_settings_without_effect_are_named(tiny, flags, caplog):
    engine_config(parse(["serve", str(tiny[0]), *flags])[1])
    assert re.search("--kv-events-config.* has no effect", caplog.text)


def test_rendering_gives_the_tokens_that_generating_uses(live):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "n": 2, "return_token_ids": True}
    rendered = live.post("/v1/chat/completions/render", chat).json()
    assert rendered["token_ids"] == live.post("/v1/chat/completions", chat).json()["prompt_token_ids"]
    prompts = {"prompt": ["Hello", "Hello there"], "max_tokens": 1, "return_token_ids": True}
    used = [choice["prompt_token_ids"] for choice in live.post("/v1/completions", prompts).json()["choices"]]
    assert [prompt["token_ids"] for prompt in live.post("/v1/completions/render", prompts).json()] == used
    assert live.post("/v1/chat/completions/render", {"messages": []}).status_code == 400


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def router(*flags):
    def healthy():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    line = [Path(sys.executable).with_name("vllm-router"), "--host", "127.0.0.1", "--port", port, *flags]
    line += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "warning"]
    with subprocess.Popen(list(map(str, line)), env={}, stdout=subprocess.DEVNULL) as process:
        try:
            until(healthy)
            yield url
        finally:
            process.kill()


def converse(url, seed, together=True):
    """The cached tokens of nine conversations of five turns. They begin together, and if `together` go on so."""

    def turn(history):
        history.append({"role": "user", "content": texts.pop()})
        body = {"model": "m", "messages": history, "max_tokens": 2}
        response = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=120)
        assert response.status_code == 200, response.text
        history.append({"role": "assistant", "content": "Go on."})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    draw = random.Random(seed)
    texts = ["".join(draw.choices(string.ascii_lowercase, k=70)) for _ in range(45)]
    histories = [[] for _ in range(9)]
    with ThreadPoolExecutor(len(histories)) as pool:
        rounds = [pool.map] + 4 * [pool.map if together else map]
        return sum(sum(each(turn, draw.sample(histories, len(histories)))) for each in rounds)


def test_behind_vllm_router_three_servers_hit_as_often_as_one(tiny):
    """`kv_aware` gives up hits to even out a load, so its turns come one at a time."""
    endpoints = [f"tcp://127.0.0.1:{free_port()}" for _ in range(3)]
    with contextlib.ExitStack() as stack:
        flags = [events_flag(endpoint=each, bind=True) for each in endpoints]
        servers = [stack.enter_context(serve(tiny[0], *SMALL, *flag)) for flag in flags]
        workers = ["--worker-urls", *(server.url for server in servers)]
        sources = [f"--kv-event-source={server.url}={each}" for server, each in zip(servers, endpoints, strict=True)]
        alone = converse(servers[0].url, seed=0)
        by_events = ["--kv-event-block-size", PAGE, "--kv-event-model", "m", *sources]
        shares = {}
        for seed, (policy, more) in enumerate({"cache_aware": [], "kv_aware": by_events, "random": []}.items(), 1):
            before = [server.metric("request_success_total") for server in servers]
            with router(*workers, "--policy", policy, *more) as url:
                shares[policy] = converse(url, seed, together=policy != "kv_aware") / alone
            served = [server.metric("request_success_total") - n for server, n in zip(servers, before, strict=True)]
            print(f"{policy}: {shares[policy]:.0%} of one server's hits; requests {served}")
            assert policy != "kv_aware" or all(served)
    assert min(shares["cache_aware"], shares["kv_aware"]) >= 0.9 > shares["random"]
