"""The real HTTP server in this process, in front of an engine that says what a test tells it to.

Random weights never write a tool call or trip the sentinel, and cannot be made to fail on cue.
"""

import contextlib
import json
import queue
import socket
import threading
import time

import openai

from mlaserve.models.families import parse_config
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.listener import claim_port
from mlaserve.server.api.server import HttpServer
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Abort, Output, ReplicaStats, Start, Submit, TokenLogprob, Update
from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.translator import Translator
from support.server import Server

MODEL = {"model_type": "granitemoe", "vocab_size": 331, "hidden_size": 8, "intermediate_size": 8, "rms_norm_eps": 1e-6}
MODEL |= {"num_attention_heads": 1, "num_hidden_layers": 1, "num_local_experts": 1, "num_experts_per_tok": 1}
MODEL |= {"max_position_embeddings": 2**20, "rope_theta": 1e4, "eos_token_id": 1}


def translator(folder, model=None, **flags):
    return Translator(TextConfig(**flags), folder, parse_config(MODEL | (model or {})))


class ScriptedEngine:
    def __init__(self, **flags):
        self.config = EngineConfig(model="scripted", **flags)
        self.script = []  # the tokens of every reply, which then waits for more unless it has ended
        self.step = 1  # tokens per output
        self.logprob = lambda token: TokenLogprob(-1.0, 1, [token], [-1.0])
        self.commands = []
        self.events = queue.Queue()

    @property
    def submits(self):
        return [command for command in self.commands if isinstance(command, Submit)]

    @property
    def aborted(self):
        return [id for command in self.commands if isinstance(command, Abort) for id in command.ids]

    def send(self, command):
        self.commands.append(command)
        if not isinstance(command, Submit):
            return
        sampling = command.sampling
        tokens = self.script[: sampling.max_tokens]
        scores = None if sampling.prompt_logprobs is None else list(map(self.logprob, command.prompt[1:]))
        for at in range(0, len(tokens), self.step):
            part, finish = tokens[at : at + self.step], None
            if at + self.step >= len(tokens):
                full = len(tokens) == sampling.max_tokens
                finish = "stop" if part[-1] in sampling.stop_token_ids else "length" if full else None
            logprobs = None if sampling.logprobs is None else list(map(self.logprob, part))
            self.emit(Output(command.id, part, finish, logprobs, None if at else Start(0, 0.0, scores)))

    def emit(self, *outputs, **stats):
        self.events.put(Update(list(outputs), [ReplicaStats(**stats)]))

    def receive(self, timeout):
        try:
            event = self.events.get(timeout=min(timeout, 0.02))
        except queue.Empty:
            return None
        if isinstance(event, Exception):
            raise event
        return event


class Scripted(Server):
    """`Server`'s HTTP helpers, an OpenAI client, and the engine."""

    def __init__(self, url, engine, text):
        self.url, self.engine, self.tokenizer = url, engine, text.tokenizer
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60)

    def say(self, text, end=(2,)):
        self.engine.script = [*self.tokenizer.encode(text), *end]

    @property
    def prompt(self):
        """The text of the latest prompt."""
        return self.tokenizer.decode(self.engine.submits[-1].prompt)


@contextlib.contextmanager
def scripted(folder, http=None, model=None, engine=None, ready=None, name="tiny", **flags):
    config = HttpConfig(served_model_name=[name], root="tiny", port=0, **(http or {}))
    engine, text, sockets = ScriptedEngine(**engine or {}), translator(folder, model, **flags), claim_port(config)
    if ready:
        text.fit(ready)
    url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
    server = HttpServer(config, engine, text)
    thread = threading.Thread(target=server.run_until_done, args=(sockets,), daemon=True)
    thread.start()
    until(lambda: server.started)
    try:
        yield Scripted(url, engine, text)
    finally:
        server.handle_exit(0, None)
        server.handle_exit(0, None)
        thread.join(30)


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def events(response):
    """The JSON events of a stream, whose framing must be exact."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(block.startswith("data: {") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def connect(server, body):
    """Send a completion request on a socket that the test reads, or does not."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    data = json.dumps(body).encode()
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
    return connection
