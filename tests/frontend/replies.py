"""What a client of any of the three chat APIs sees of a scripted reply."""

import json

import httpx

from frontend.test_streamed_calls import BODIES, joined, pieces

CLIENT = httpx.Client(timeout=60, trust_env=False)
NO_CALLS = {"chat/completions": "none", "messages": {"type": "none"}, "responses": "none"}
IMAGE = "data:image/png;base64,AAAA"
IMAGE_PARTS = {
    "chat/completions": {"type": "image_url", "image_url": {"url": IMAGE}},
    "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    "responses": {"type": "input_image", "image_url": IMAGE},
}


def post(server, route, **fields):
    return CLIENT.post(f"{server.url}/v1/{route}", json=BODIES[route] | fields)


def texts(lines):
    """A stream's reasoning and its content."""
    reasoning = content = ""
    for line in lines:
        match json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else None:
            case {"choices": [{"delta": delta}]}:
                reasoning += delta.get("reasoning_content") or ""
                content += delta.get("content") or ""
            case {"delta": {"thinking": text}} | {"type": "response.reasoning_text.delta", "delta": text}:
                reasoning += text
            case {"delta": {"text": text}} | {"type": "response.output_text.delta", "delta": text}:
                content += text
    return reasoning, content


def streamed(server, route, **fields):
    """Reasoning, content and calls."""
    response = post(server, route, stream=True, **fields)
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    return *texts(lines), joined(pieces(lines))


def assert_an_image_is_refused(server, route):
    messages = [{"role": "user", "content": [IMAGE_PARTS[route]]}]
    response = post(server, route, **{"input" if route == "responses" else "messages": messages})
    assert response.status_code == 400 and "text" in response.text and "image" in response.text
