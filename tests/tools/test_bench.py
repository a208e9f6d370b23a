"""`mlaserve bench` against a scripted server."""

import argparse
import itertools
import json
import socket
import subprocess
import sys
import threading

import pytest

from mlaserve.server.bench.display import caveats
from mlaserve.server.bench.results import TimedReply, Workload, summarize
from mlaserve.server.cli import bench
from support.mock_openai import DONE, completion, mock_server


def run_bench(url, *flags):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args(["--url", url, "--input-len=40", "--output-len=20", *map(str, flags)]))


def test_a_sweep_sends_distinct_prompts_and_reports_the_servers_counts(tmp_path, capsys):
    report, plot = tmp_path / "report.json", tmp_path / "plot.png"
    flags = ["--concurrency=1,4,4", "--requests=3,8,8", "--vocab-size=50", "--temperature=0.7", "--top-p=0.9"]
    with mock_server(key="secret") as server:
        assert run_bench(f"{server.url}/v1", *flags, "--api-key=secret", "--json", report, "--plot", plot) == 0
    assert len(server.bodies) == 19 + 9  # one warm-up request for each client
    assert len({tuple(body["prompt"][:16]) for body in server.bodies}) == len(server.bodies)
    assert max(max(body["prompt"]) for body in server.bodies) == 49
    sent = {(body["model"], body["temperature"], body["top_p"], body["ignore_eos"]) for body in server.bodies}
    assert sent == {("mock", 0.7, 0.9, True)}
    found = json.loads(report.read_text())
    assert found["version"] == 1
    counts = [(level["completed"], level["input_tokens"], level["output_tokens"]) for level in found["levels"]]
    assert counts == [(3, 120, 60), (8, 320, 160), (8, 320, 160)]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "per output token" in capsys.readouterr().out


def test_prompts_repeat_only_under_the_same_seed():
    prompts = []
    for flags in (["--seed=1"], ["--seed=1"], [], []):
        with mock_server() as server:
            run_bench(server.url, "--concurrency=1", "--requests=1", *flags)
        prompts.append(tuple(server.bodies[-1]["prompt"]))
    assert prompts[0] == prompts[1]
    assert len(set(prompts)) == 3


def test_all_clients_are_in_flight_at_once():
    everyone = threading.Barrier(130, timeout=60)  # more than aiohttp's default limit of connections

    def script(body):
        everyone.wait()
        return completion(body)

    with mock_server(script) as server:
        assert run_bench(server.url, "--concurrency=130", "--requests=130", "--output-len=1") == 0


def test_figures_follow_from_the_times_of_whole_replies():
    replies = [
        TimedReply(sent=10, chunks=[11, 12, 15], ended=15, input_tokens=7, output_tokens=5),  # 5 tokens in 3 chunks
        TimedReply(sent=12, chunks=[15, 16, 17, 18, 27], ended=28, input_tokens=7, output_tokens=5),
        TimedReply(sent=13, chunks=[29], ended=30, error="broke"),
    ]
    level = summarize(Workload(concurrency=3, requests=3, input_len=7, output_len=5, vocab_size=9), replies, 5)
    assert (level.completed, level.errors, level.duration_s, level.client_cpu_share) == (2, {"broke": 1}, 20, 0.25)
    assert (level.input_tokens_per_s, level.output_tokens_per_s) == (0.7, 0.5)
    assert (level.ttft_ms.p50, level.ttft_ms.p90, level.tpot_ms.mean, level.e2e_ms.mean) == (2000, 2800, 2000, 10500)
    assert (level.itl_ms.p50, level.itl_ms.p90) == (1000, 6000)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda body: completion(body, tokens=7), "the reply had 7 tokens, not 20"),
        (lambda body: completion(body | {"prompt": [1]}), "counted 1 prompt tokens, not 40"),
        (lambda body: completion(body)[:-1], "without [DONE]"),
        (lambda body: [*completion(body)[:-2], DONE], "no usage"),
        (lambda body: [{"error": {"message": "out of memory"}}], "error in the stream: out of memory"),
        (lambda body: ["text"], "does not answer in OpenAI's form"),
        (lambda body: "too long", "HTTP 400 from /v1/completions: too long"),
    ],
)
def test_one_bad_reply_is_named_and_fails_the_run(tmp_path, capsys, fault, message):
    turn = itertools.count()
    with mock_server(lambda body: fault(body) if next(turn) == 2 else completion(body)) as server:
        assert run_bench(server.url, "--concurrency=1", "--requests=4", "--json", tmp_path / "report.json") == 1
    assert message in capsys.readouterr().err
    (level,) = json.loads((tmp_path / "report.json").read_text())["levels"]
    assert (level["completed"], level["output_tokens"]) == (3, 60)


def test_many_kinds_of_failure_take_few_lines():
    causes = [f"cut after {length}" for length in range(50)] + ["refused"] * 10
    load = Workload(concurrency=2, requests=60, input_len=4, output_len=50, vocab_size=9)
    notes = caveats(summarize(load, [TimedReply(0.0, ended=1.0, error=cause) for cause in causes], cpu_seconds=0.0))
    assert len(notes) == 4 and notes[0].endswith("10 of 60 requests failed: refused") and "48 more failed" in notes[3]


def test_unusable_servers_and_flags_are_explained(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert run_bench(url) == 1
        assert "is the server running?" in capsys.readouterr().err
        closed.listen()
        assert run_bench(url, "--timeout=0.05") == 1
        assert "was silent for 0.05 s" in capsys.readouterr().err
    with mock_server(lambda body: "no such token", key="secret") as server:
        for flags, status, message in [
            (["--api-key=wrong"], 1, "HTTP 401"),
            (["--api-key=secret"], 1, "the warm-up failed: HTTP 400 from /v1/completions: no such token"),
            (["--concurrency=8", "--requests=4"], 2, "4 requests cannot occupy 8 clients"),
            (["--requests=300,400"], 2, "one for each of the 3 levels"),
        ]:
            assert run_bench(server.url, *flags) == status
            assert message in capsys.readouterr().err
        with pytest.raises(SystemExit):
            run_bench(server.url, "--concurrency=1,0")
        assert "'0' is not an integer of at least 1" in capsys.readouterr().err


def test_the_clients_import_no_torch():
    code = "import sys, mlaserve.server.cli.bench, mlaserve.server.cli.chat; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"
