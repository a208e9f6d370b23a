"""The comparison script, with a mock in each engine's place."""

import json
import os
import signal
from pathlib import Path

import compare_vllm
import psutil
import pytest

from mlaserve.server.bench import load

ENGINE = """
import os, pathlib, sys
from support.mock_openai import MockServer

cache = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
print("pid", os.getpid(), "cached", cache.exists(), "deep_gemm", os.environ.get("VLLM_USE_DEEP_GEMM"))
cache.touch()
if "--crash" in sys.argv:
    sys.exit("out of memory")
print("KV cache: 3,000 tokens" if "serve" in sys.argv else "GPU KV cache size: 2,000 tokens")
MockServer(port=int(sys.argv[-1])).serve_forever()
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    (tmp_path / "engine.py").write_text(ENGINE)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "vllm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])]))
    monkeypatch.setattr(compare_vllm, "ENGINES", {"mlaserve": ["engine", "serve"], "vllm": ["engine"]})
    common = [f"--output={tmp_path}", "--tiny", "--models=r1-slice", f"--checkpoint={tmp_path}"]
    return lambda *flags: compare_vllm.main([*common, *flags])


def test_both_engines_are_measured_and_stopped(compare, tmp_path, capsys):
    assert compare() == 0
    table = capsys.readouterr().out
    assert "| KV tokens | 3,000 | 2,000 | 1.50× |" in table
    assert table.count("Time to first token") == 4
    assert table.count("lost to temperature") == 3
    ours, theirs = json.loads((tmp_path / "comparison.json").read_text())["runs"]
    assert (list(ours["levels"]), list(ours["launch_s"])) == (
        [*compare_vllm.GREEDY, *compare_vllm.SAMPLED],
        ["empty", "warm"],
    )
    assert (list(theirs["levels"]), list(theirs["launch_s"])) == (list(compare_vllm.GREEDY), ["empty"])
    logs = "".join(path.read_text() for path in sorted(tmp_path.glob("*.log")))
    launches = [line.split()[1::2] for line in logs.splitlines() if line.startswith("pid")]
    assert [launch[1:] for launch in launches] == [["False", "None"], ["True", "None"], ["False", "0"]]
    assert not any(psutil.pid_exists(int(launch[0])) for launch in launches)
    assert (tmp_path / "comparison.png").exists()

    ours["launch_s"]["empty"], theirs["launch_s"]["empty"] = 20, 50
    for name, run in (("ours", ours), ("theirs", theirs)):
        (tmp_path / name).write_text(json.dumps({"runs": [run]}))
    assert compare("--report", str(tmp_path / "ours"), str(tmp_path / "theirs")) == 0
    assert "empty caches, s | 20.0 | 50.0 | 2.50× |" in capsys.readouterr().out


def test_an_engine_that_fails_is_reported_and_the_other_still_runs(compare, capsys):
    assert compare("--mlaserve-flags=--crash", "--workloads=prefill") == 1
    out, err = capsys.readouterr()
    assert "out of memory" in err
    assert "exited with status 1" in out
    assert "| KV tokens | – | 2,000 | – |" in out


def test_prefix_hits_are_a_caveat_except_in_conversations(compare, capsys, monkeypatch):
    measure = compare_vllm.run_workload

    async def hitting(*arguments):
        return compare_vllm.replace(await measure(*arguments), cached_tokens=64)

    monkeypatch.setattr(compare_vllm, "run_workload", hitting)
    assert compare("--engines=vllm", "--workloads", "agents", "prefill") == 0
    assert capsys.readouterr().out.count("use another seed") == 1


def test_only_vllm_gets_the_cache_that_its_v4_needs_whatever_both_are_given(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(compare_vllm, "_run_engine", lambda *_: None)
    assert compare("--models=v4-slice", "--serve-flags=--block-size 64") == 0
    ours, theirs = (run["flags"] for run in json.loads((tmp_path / "comparison.json").read_text())["runs"])
    assert ours[-2:] == ["--block-size", "64"]
    assert theirs == [*ours, "--kv-cache-dtype", "fp8", "--block-size", "256"]


@pytest.mark.parametrize(("compiling", "attempts", "status"), [(0, 1, 0), (2, 3, 0), (9, 3, 1)])
def test_a_workload_during_which_a_kernel_compiled_is_repeated(
    compare, tmp_path, monkeypatch, compiling, attempts, status
):
    measure, seen = compare_vllm.run_workload, []

    def compiles(url, name, tiny, attempt):
        seen.append(attempt)
        if attempt < compiling:
            (tmp_path / "caches" / "r1-slice-tiny" / "vllm" / f"{attempt}.{'so' if attempt else 'cubin'}").touch()
        return measure(url, name, tiny, attempt)

    monkeypatch.setattr(compare_vllm, "run_workload", compiles)
    assert compare("--engines=vllm", "--workloads=prefill", f"--caches={tmp_path / 'caches'}") == status
    assert seen == list(range(attempts))


def test_sigterm_amid_a_stream_stops_the_server_and_saves_no_partial_workload(compare, tmp_path, monkeypatch):
    decode, signals = load._decode_chunk, [signal.SIGTERM]

    def interrupted(data):
        if signals:
            signal.raise_signal(signals.pop())
        return decode(data)

    monkeypatch.setattr(load, "_decode_chunk", interrupted)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    compare_vllm.stop_on_sigterm()
    try:
        with pytest.raises(KeyboardInterrupt):
            compare()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert [run["levels"] for run in json.loads((tmp_path / "comparison.json").read_text())["runs"]] == [{}]
    pid = (tmp_path / "r1-slice-tiny-mlaserve.log").read_text().splitlines()[1].split()[1]
    assert not psutil.pid_exists(int(pid))
