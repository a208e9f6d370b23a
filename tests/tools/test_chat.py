"""`mlaserve chat` against a scripted server."""

import argparse
import io

from mlaserve.server.cli import chat
from support.mock_openai import DONE, mock_server


def run_chat(url, *flags):
    parser = argparse.ArgumentParser()
    chat.add_arguments(parser)
    return chat.run(parser.parse_args(["--url", url, *flags]))


def echo(body):
    said = body["messages"][-1]["content"]
    if said == "refuse":
        return "the prompt is too long"
    if said == "break":
        return [{"error": {"message": "the engine died"}}]
    deltas = [{"role": "assistant"}, {"reasoning": "[b]hm", "reasoning_content": "[b]hm"}, {"reasoning_content": "m"}]
    deltas += [{"content": "You said "}, {"content": said}]
    finish = {"delta": {}, "finish_reason": "length" if "max_tokens" in body else "stop"}
    return [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [finish]}, DONE]


def test_the_history_keeps_answers_but_neither_reasoning_nor_failed_turns(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\nrefuse\nbreak\ntwo\n/clear\nthree\n/exit\nfour\n"))
    with mock_server(echo) as server:
        assert run_chat(server.url, "--system-prompt=Be brief") == 1
    out, err = capsys.readouterr()
    assert out == "You said one\nYou said two\nYou said three\n"
    assert err.count("Thinking: [b]hmm\n") == 3
    assert "the prompt is too long" in err
    assert "the engine died" in err
    histories = [[message["content"] for message in body["messages"]] for body in server.bodies]
    assert histories[-2:] == [["Be brief", "one", "You said one", "two"], ["Be brief", "three"]]
    assert "temperature" not in server.bodies[0]


def test_one_message_with_sampling_values(capsys):
    with mock_server(echo, key="secret") as server:
        assert run_chat(server.url, "named", "-q", "hi", "--max-tokens=5", "--temperature=0", "--api-key=secret") == 0
        assert "cut off at the token limit" in capsys.readouterr().err
        assert run_chat(server.url, "-q", "hi", "--api-key=wrong") == 1
        assert "--api-key" in capsys.readouterr().err
    (body,) = server.bodies
    assert (body["model"], body["max_tokens"], body["temperature"]) == ("named", 5, 0)
