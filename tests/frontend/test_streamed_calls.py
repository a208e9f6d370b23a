"""In each of the three APIs, a call streams its name and then its arguments, and the pieces join to the whole."""

import json
import random

import httpx
import pytest

from frontend.agent_server import agent_server, markup
from frontend.families import CALLS, FAMILIES, TOOLS, WEATHER
from frontend.scripted import scripted
from mlaserve.server.ipc.messages import Output
from support.tokenizers import END_OF_TURN, write_tokenizer

ASK = [{"role": "user", "content": "Rain?"}]
FUNCTIONS = [tool["function"] for tool in TOOLS]
BODIES = {
    "chat/completions": {"messages": ASK, "tools": TOOLS},
    "messages": {
        "messages": ASK,
        "tools": [{"name": f["name"], "input_schema": f.get("parameters")} for f in FUNCTIONS],
    },
    "responses": {"input": ASK, "tools": [{"type": "function"} | function for function in FUNCTIONS]},
}


def pieces(lines):
    """Of any API's stream: each call's name and each piece of its arguments, as ("name" or "arguments", text)."""
    for line in lines:
        match json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else None:
            case {"choices": [{"delta": {"tool_calls": calls}}]}:
                yield from (item for call in calls for item in call["function"].items() if item[1])
            case {"content_block": {"name": name}} | {"type": "response.output_item.added", "item": {"name": name}}:
                yield "name", name
            case {"delta": {"partial_json": text}} | {"type": "response.function_call_arguments.delta", "delta": text}:
                yield "arguments", text


def joined(pieces):
    calls = []
    for kind, text in pieces:
        if kind == "name":
            calls.append([text, ""])
        else:
            calls[-1][1] += text
    return [(name, json.loads(arguments)) for name, arguments in calls]


def whole(body):
    if "choices" in body:
        functions = [call["function"] for call in body["choices"][0]["message"]["tool_calls"]]
    else:
        functions = [item for item in body.get("content") or body["output"] if "name" in item]
    return [(one["name"], one["input"] if "input" in one else json.loads(one["arguments"])) for one in functions]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("calls")) as server:
        yield server


@pytest.fixture(scope="module")
def client():
    with httpx.Client(timeout=60, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_call_is_sent_while_the_model_is_still_writing_it(family, client, tmp_path):
    write_tokenizer(tmp_path, family.markers, family.template)
    written, rest = family.markup.split("5")  # in the middle of the first argument's value
    with scripted(tmp_path) as server:
        for route, body in BODIES.items():
            server.say(written, end=())
            with client.stream("POST", f"{server.url}/v1/{route}", json=body | {"stream": True}) as response:
                stream = pieces(response.iter_lines())
                seen = [next(stream)]
                assert seen == [("name", WEATHER["name"])]
                while not seen[-1][1].endswith("7"):
                    seen.append(next(stream))
                tokens = [*server.tokenizer.encode(f"5{rest}"), END_OF_TURN]
                server.engine.emit(Output(server.engine.submits[-1].id, tokens, "stop"))
                assert joined([*seen, *stream]) == CALLS


@pytest.mark.parametrize("route", BODIES)
def test_the_pieces_join_to_the_unstreamed_calls(server, client, route):
    rng = random.Random(0)
    for _ in range(20):
        texts = ["".join(rng.choices('a "\\\n}é🙂<', k=rng.randrange(9))) for _ in range(rng.randint(1, 3))]
        calls = [("weather", {"city": text, "days": 10**20}) for text in texts]
        server.say(rng.choice(["", "So.", "<think>Hm</think>"]) + markup(*calls) + rng.choice(["", "Done."]))
        server.engine.step = rng.choice([1, 2, 7, 1000])
        url = f"{server.url}/v1/{route}"
        streamed = client.post(url, json=BODIES[route] | {"stream": True}).text.split("\n")
        assert joined(pieces(streamed)) == whole(client.post(url, json=BODIES[route]).json()) == calls


def test_a_call_that_is_cut_off_is_marked_and_can_be_sent_back(server):
    server.engine.step = 1
    said = markup(("now", '{"text": "mind"}'))
    server.say(said)
    limit = {"max_tokens": len(server.tokenizer.encode(said[: said.index('nd"')]))}
    unfinished = '{"text": "mi'

    reply = server.post("/v1/messages", BODIES["messages"] | limit).json()
    (block,) = reply["content"]
    assert (reply["stop_reason"], block["input"]) == ("max_tokens", {"INVALID_JSON": unfinished})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": block["id"]}]}
    server.post("/v1/messages", {"messages": [*ASK, {"role": "assistant", "content": [block]}, result]})
    assert unfinished in server.prompt

    (item,) = server.post("/v1/responses", BODIES["responses"] | limit).json()["output"]
    assert (item["status"], item["arguments"]) == ("incomplete", unfinished)
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": ""}
    server.post("/v1/responses", {"input": [*ASK, item, result]})
    assert unfinished in server.prompt
