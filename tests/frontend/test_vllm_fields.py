"""What docs/vllm.md says of requests is what happens."""

import re
from pathlib import Path

import pytest

from frontend.agent_server import agent_server

PAGE = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
ASK = [{"role": "user", "content": "Hi"}]
BODIES = {"completions": {"prompt": "Hi"}, "chat/completions": {"messages": ASK}, "responses": {"input": ASK}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = {"http": {"enable_tokenizer_info_endpoint": True}}
    with agent_server(tmp_path_factory.mktemp("fields"), **options) as server:
        server.say("Yes.")
        yield server


def named_in_row(start):
    return re.findall("`(.*?)`", next(line for line in PAGE.splitlines() if line.startswith(f"| {start}")))


def test_the_listed_routes_exist_and_the_others_do_not(server):
    for route in [*named_in_row("[Routes]"), *named_in_row("Further routes")]:
        path = route.replace("NAME", "tiny").replace("count_tokens", "/v1/messages/count_tokens")
        assert server.get(path).status_code in (200, 405) or server.post(path, {}).status_code == 400, route
    for route in named_in_row("Routes |"):
        assert server.post(route.replace("*", "/v1/messages"), {}).status_code == 404, route


def test_unsupported_sampling_fields_are_refused_by_name(server):
    for name in named_in_row("Sampling fields"):
        response = server.post("/v1/chat/completions", {"messages": ASK, name: 2})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("route", "fields", "status"),
    [
        ("completions", {"truncation_side": "right"}, 400),
        ("completions", {"truncation_side": "left"}, 200),
        ("completions", {"thinking_token_budget": 0}, 400),
        ("completions", {"thinking_token_budget": -1}, 200),
        ("completions", {"temperature": 3, "top_p": 0, "stream_options": {"include_usage": True}}, 200),
        ("chat/completions", {"echo": True}, 400),
        ("chat/completions", {"structured_outputs": {"structural_tag": "{}"}}, 400),
        ("chat/completions", {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}, 400),
        ("responses", {"include_reasoning": False}, 400),
        ("responses", {"previous_input_messages": ASK}, 400),
    ],
)
def test_fields_that_would_change_a_reply_are_not_ignored(server, route, fields, status):
    response = server.post(f"/v1/{route}", BODIES[route] | fields)
    assert response.status_code == status, response.text
    assert status == 200 or next(iter(fields)) in response.text
