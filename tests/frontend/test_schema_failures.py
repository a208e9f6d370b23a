"""How each API reports the check of a finished reply against its schema, which may take long."""

from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from frontend.agent_server import agent_server, named_events
from frontend.scripted import events, until
from mlaserve.server.text.choice import Choice

ASK = [{"role": "user", "content": "Two numbers?"}]
SCHEMA = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}  # which no grammar can enforce
CHAT_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
FORMAT = {"format": {"type": "json_schema", "schema": SCHEMA}}
BODIES = {
    "completions": {"prompt": "Two numbers?"} | CHAT_FORMAT,
    "chat/completions": {"messages": ASK} | CHAT_FORMAT,
    "messages": {"messages": ASK, "output_config": FORMAT},
    "responses": {"input": ASK, "text": FORMAT},
}
FAILED = {"messages": "schema_enforcement_failed", "responses": "failed"}
PASSED = {"messages": "end_turn", "responses": "completed"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("failures")) as server:
        yield server


def ending(server, route, stream):
    """How the reply is said to end, and the problem that it names."""
    response = server.post(f"/v1/{route}", BODIES[route] | {"stream": stream})
    if route == "messages":
        last = named_events(response)[-2]["delta"] if stream else response.json()
        return last["stop_reason"], last.get("schema_error")
    if route == "responses":
        last = named_events(response)[-1]["response"] if stream else response.json()
        return last["status"], last["error"] and last["error"]["message"]
    choice = (events(response)[-1] if stream else response.json())["choices"][0]
    return choice["finish_reason"], choice.get("schema_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_reply_that_fails_its_schema_says_so(server, route, stream):
    server.say("[1, 2]")
    assert ending(server, route, stream) == (PASSED.get(route, "stop"), None)
    server.say("[1, 1]")
    reason, problem = ending(server, route, stream)
    assert reason == FAILED.get(route, "error") and "unique" in problem


@pytest.mark.parametrize("stream", [False, True])
def test_other_requests_go_on_while_a_reply_is_checked(server, stream, monkeypatch):
    verdicts = []

    def check_slowly(choice):
        if choice.sampling.constraint:
            choice.verdict = Future()
            verdicts.append(choice.verdict)

    monkeypatch.setattr(Choice, "_validate", check_slowly)
    server.say("[1, 1]")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ending, server, "chat/completions", stream)
        (verdict,) = until(lambda: verdicts)
        try:
            other = server.client.with_options(timeout=20).completions.create(model="tiny", prompt="a")
            assert other.choices[0].text == "[1, 1]" and not waiting.done()
        finally:
            verdict.set_result("late")
        assert waiting.result() == ("error", "late")
