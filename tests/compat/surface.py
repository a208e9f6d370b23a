"""What a program can see of mlaserve, as plain data. The same code observes a release, in freeze.py, and the tests."""

import dataclasses
import functools
import importlib
import inspect
import json
import shlex
import shutil
import typing
from pathlib import Path

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

import mlaserve
from mlaserve.server import testmodel
from mlaserve.server.cli.parser import Parser
from mlaserve.server.cli.serve import http_config
from mlaserve.server.cli.settings import engine_config, text_config

# For each command that takes the engine's flags, the least that it needs beside a model.
ENGINE_COMMANDS = {"serve": "", "verify": "", "tune": "", "plan": "--gpu mi300x", "compile": "--arch gfx942"}
CLIENT_COMMANDS = ("chat", "bench")
# These switch on the optional routes.
SERVER_FLAGS = ["--device=cpu", "--served-model-name=tiny", "--enable-tokenizer-info-endpoint", "--no-self-check"]

_PROMPT = {"prompt": "Ann has", "max_tokens": 2, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
_CHAT = _PROMPT | {"prompt": None, "messages": [{"role": "user", "content": "Ann has 3 pens."}]}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_REQUESTS = {  # by method, path and a remark
    "POST /v1/completions": _PROMPT | {"logprobs": 0, "echo": True},
    "POST /v1/completions streamed": _PROMPT | _STREAM,
    "POST /v1/completions refused": _PROMPT | {"max_tokens": -1},
    "POST /v1/chat/completions": _CHAT | {"logprobs": True, "top_logprobs": 1},
    "POST /v1/chat/completions streamed": _CHAT | _STREAM,
    "POST /tokenize": {"prompt": "Ann has"},
    "POST /tokenize chat": {"messages": _CHAT["messages"]},
    "POST /detokenize": {"tokens": [5, 6]},
    "GET /v1/models": None,
    "GET /v1/models/tiny": None,
    "GET /v1/models/unknown": None,
    "GET /health": None,
    "GET /ping": None,
    "POST /ping": None,
    "GET /version": None,
    "GET /metrics": None,
    "GET /tokenizer_info": None,
    "POST /reset_prefix_cache": None,
    "POST /start_profile": None,
    "POST /stop_profile": None,
}


def lay_out_files(folder):
    """Those that the frozen command lines name."""
    (folder / "model").mkdir()
    shutil.copy(testmodel.FOLDER / "config.json", folder / "model")
    (folder / "flags.yaml").write_text("tensor-parallel-size: 2\nenforce_eager: true\nserved-model-name: [a, b]\n")


def lay_out_checkpoint(folder):
    """As much of one as compare_logprobs.py looks at, to tell whether saved results belong to it."""
    (folder / "config.json").write_text('{"vocab_size": 100}')
    (folder / "model.safetensors").write_bytes(bytes(range(250)) * 50)


@functools.cache
def parser_of(command):
    parser = Parser(command)
    importlib.import_module(f"mlaserve.server.cli.{command}").add_arguments(parser)
    return parser


def _plain(values):
    text = json.dumps(msgspec.to_builtins(values, enc_hook=str))
    return json.loads(text.replace(f"{Path.cwd()}/", ""))


def arguments(command, line):
    """What the command's `run` is given."""
    return _plain(vars(parser_of(command).read(shlex.split(line))))


def settings(command, line):
    """What the engine, the text layer and the HTTP server are given."""
    args = parser_of(command).read(shlex.split(f"{line} {ENGINE_COMMANDS[command]}"))
    engine = engine_config(args)
    return _plain(engine) | _plain(text_config(args)) | _plain(http_config(args, engine.model))


def _fields(value, path=""):
    """Each leaf's path and type, such as ".choices[].text str"."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}" if key.isidentifier() else f"{path}.*")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    else:
        yield f"{path} {type(value).__name__}"


def replies(url):
    """The status, media type and fields of the reply to each request."""
    found = {}
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        for name, body in _REQUESTS.items():
            method, path = name.split()[:2]
            response = client.request(method, path, json=body)
            kind = response.headers.get("content-type", "").partition(";")[0]
            documents = []
            if kind == "application/json":
                documents = [response.json()]
            elif kind == "text/event-stream":
                documents = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
            fields = {field for document in documents for field in _fields(document)}
            found[name] = {"status": response.status_code, "type": kind, "fields": sorted(fields)}
    return found


def request_fields(url):
    """For each route, the fields that its body may hold. The server would ignore one that it no longer knows."""
    description = httpx.get(f"{url}/openapi.json", timeout=120, trust_env=False).json()

    def names(schema):
        if "$ref" in schema:
            schema = description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield from schema.get("properties", ())
        for part in schema.get("allOf", []) + schema.get("anyOf", []):
            yield from names(part)

    found = {}
    for path, methods in description["paths"].items():
        for method, route in methods.items():
            schema = route["requestBody"]["content"]["application/json"]["schema"] if "requestBody" in route else {}
            found[f"{method.upper()} {path}"] = sorted(set(names(schema)))
    return found


def metrics(url):
    """Each series' type and label names. Some appear only after a request."""
    text = httpx.get(f"{url}/metrics", timeout=120, trust_env=False).text
    return {
        sample.name: [family.type, *sorted(sample.labels)]
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def signatures():
    """For each public function, its parameters in order: name, kind, and the default if there is one."""

    def describe(parameter):
        default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
        return [parameter.name, parameter.kind.name, *default]

    methods = ("__init__", "generate", "chat", "close", "__enter__", "__exit__")
    return {
        name: list(map(describe, inspect.signature(getattr(mlaserve.LLM, name)).parameters.values()))
        for name in methods
    }


def sampling_defaults():
    return {name: repr(value) for name, value in msgspec.structs.asdict(mlaserve.SamplingParams()).items()}


def result_attributes(method):
    """Such as "outputs.logprobs.rank". The results' classes are not public, but their attributes are."""

    def attributes(hint):
        if dataclasses.is_dataclass(hint):
            for name, inner in typing.get_type_hints(hint).items():
                yield name
                yield from (f"{name}.{attribute}" for attribute in attributes(inner))
        for inner in typing.get_args(hint):
            yield from attributes(inner)

    return sorted(attributes(typing.get_type_hints(getattr(mlaserve.LLM, method))["return"]))
