"""A scripted server for agents: its template shows all that a conversation holds, and its model follows a plan."""

import contextlib
import json

from frontend.families import KIMI
from frontend.scripted import scripted
from mlaserve.server.ipc.messages import Submit
from support.tokenizers import END_OF_TURN, write_tokenizer

CALLS_BEGIN, CALL_BEGIN, ARGUMENTS_BEGIN, CALL_END, CALLS_END = KIMI
TEMPLATE = """\
{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif -%}
{%- for message in messages -%}
  <|{{ message.role }}|>
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
  {{- message.content -}}
  {%- if message.tool_calls -%}
    <|tool_calls_section_begin|>
    {%- for call in message.tool_calls -%}
      <|tool_call_begin|>functions.{{ call.function.name }}:0<|tool_call_argument_begin|>
      {{- call.function.arguments }}<|tool_call_end|>
    {%- endfor -%}
    <|tool_calls_section_end|>
  {%- endif -%}
  <|end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
  <|assistant|>
  {%- if thinking is defined and not thinking %}</think>{% endif -%}
{%- endif -%}
"""


def markup(*calls):
    """Of calls that are each a name and its arguments."""
    texts = [(name, arguments if isinstance(arguments, str) else json.dumps(arguments)) for name, arguments in calls]
    inside = "".join(f"{CALL_BEGIN}functions.{name}:0{ARGUMENTS_BEGIN}{text}{CALL_END}" for name, text in texts)
    return CALLS_BEGIN + inside + CALLS_END


@contextlib.contextmanager
def agent_server(folder, **options):
    write_tokenizer(folder, KIMI, TEMPLATE)
    with scripted(folder, **{"reasoning_parser": "kimi_k2", "tool_call_parser": "kimi_k2"} | options) as server:
        yield server


@contextlib.contextmanager
def model(server, reply_to):
    """Meanwhile, the model says `reply_to(prompt)`."""
    send = server.engine.send

    def send_after_scripting(command):
        if isinstance(command, Submit):
            server.say(reply_to(server.tokenizer.decode(command.prompt)), end=[END_OF_TURN])
        send(command)

    server.engine.send = send_after_scripting
    try:
        yield
    finally:
        del server.engine.send


def named_events(response):
    """The events of a Messages or Responses stream, whose framing must be exact."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
