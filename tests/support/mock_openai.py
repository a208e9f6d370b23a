"""An OpenAI-compatible server on the loopback whose replies a test scripts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "[DONE]"


def completion(body, tokens=None):
    """The events of a well-formed streamed completion."""
    tokens = body["max_tokens"] if tokens is None else tokens
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": tokens}
    return [*[{"choices": [{"text": "x"}], "usage": None}] * tokens, {"choices": [], "usage": usage}, DONE]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.authorized():
            self.answer(200, {"data": [{"id": "mock"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.authorized():
            return
        self.server.bodies.append(body)
        events = self.server.script(body)
        if isinstance(events, str):
            return self.answer(400, {"error": {"message": events}})
        self.send_response(200)
        self.end_headers()
        for event in events:
            line = f"data: {event if event == DONE else json.dumps(event)}\n\n".encode()
            self.wfile.write(line[:9])  # a client must cope with an event in pieces
            self.wfile.write(line[9:])

    def authorized(self):
        allowed = self.server.key is None or self.headers["Authorization"] == f"Bearer {self.server.key}"
        if not allowed:
            self.answer(401, {"error": "Unauthorized"})
        return allowed

    def answer(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    """`script(body)` gives the events to stream, or a string to refuse the request with."""

    request_queue_size = 512

    def __init__(self, script=completion, key=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.script, self.key, self.bodies = script, key, []
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextmanager
def mock_server(script=completion, key=None):
    with MockServer(script, key) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
