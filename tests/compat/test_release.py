"""A program written against the released commit keeps working, and what it stored still opens. See freeze.py."""

import json
from pathlib import Path

import compare_logprobs
import compare_vllm
import msgspec
import pytest

from compat import surface
from mlaserve.server import testmodel
from mlaserve.server.bench.results import BenchReport
from mlaserve.server.checks.report import Report
from support.server import serve

RELEASE = Path(__file__).parent / "bf02475"


def frozen(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def known_part(today, released):
    """`today` without the keys that were added since, at any depth."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {key: known_part(value, released[key]) for key, value in today.items() if key in released}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(known_part, today, released))
    return today


def assert_kept(today, released, remark=""):
    assert known_part(today, released) == released, remark


@pytest.fixture
def files(tmp_path, monkeypatch):
    surface.lay_out_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("MLASERVE_HOST", "MLASERVE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("command", surface.ENGINE_COMMANDS)
def test_the_shared_flags_and_their_defaults_mean_the_same(command, files):
    flags = frozen("flags")["shared"]
    for line, changes in flags["lines"].items():
        assert_kept(surface.settings(command, f"{flags['start']} {line}"), flags["base"] | changes, line)


@pytest.mark.parametrize("command", [*surface.ENGINE_COMMANDS, *surface.CLIENT_COMMANDS])
def test_each_commands_own_flags_mean_the_same(command, files):
    flags = frozen("flags")[command]
    for line, changes in ({"": {}} | flags["lines"]).items():
        assert_kept(surface.arguments(command, f"{flags['start']} {line}"), flags["base"] | changes, line)


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    with serve(testmodel.FOLDER, *surface.SERVER_FLAGS, "--profile-dir", tmp_path_factory.mktemp("traces")) as server:
        return {
            "replies": surface.replies(server.url),
            "requests": surface.request_fields(server.url),
            "metrics": surface.metrics(server.url),
        }


@pytest.mark.parametrize("name", frozen("replies"))
def test_a_reply_has_its_status_and_its_fields(name, observed):
    today = observed["replies"][name]
    released = frozen("replies")[name]
    assert (today["status"], today["type"]) == (released["status"], released["type"])
    assert set(today["fields"]) >= set(released["fields"])


def test_every_route_still_knows_its_requests_fields(observed):
    for route, fields in frozen("requests").items():
        assert set(observed["requests"][route]) >= set(fields), route


def test_metrics_keep_their_names_types_and_labels(observed):
    assert_kept(observed["metrics"], frozen("metrics"))


@pytest.mark.parametrize("method", frozen("python")["signatures"])
def test_every_call_of_a_method_still_fits(method):
    today = surface.signatures()[method]
    released = frozen("python")["signatures"][method]
    positional = [parameter for parameter in released if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    assert today[: len(positional)] == positional
    assert [parameter for parameter in today if parameter in released] == released
    for name, kind, *default in (parameter for parameter in today if parameter not in released):
        assert default or kind.startswith("VAR_"), f"{name} is new and has no default"


def test_sampling_parameters_keep_their_names_and_defaults():
    assert_kept(surface.sampling_defaults(), frozen("python")["sampling"])


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_results_keep_their_attributes(method):
    assert set(surface.result_attributes(method)) >= set(frozen("python")["results"])


@pytest.mark.parametrize(
    ("name", "kind"), [("verify", Report), ("bench", BenchReport), ("comparison", compare_vllm.Comparison)]
)
def test_a_report_opens_and_would_be_written_with_the_same_fields(name, kind):
    report = msgspec.json.decode((RELEASE / f"{name}.json").read_bytes(), type=kind)
    assert report.version == 1
    assert_kept(msgspec.to_builtins(report), frozen(name))


def test_a_stored_comparison_is_shown_again(tmp_path, capsys):
    assert compare_vllm.main(["--report", str(RELEASE / "comparison.json"), "--output", str(tmp_path)]) == 0
    (run,) = frozen("comparison")["runs"]
    assert f"| KV tokens | {run['kv_tokens']:,} |" in capsys.readouterr().out
    assert (tmp_path / "comparison.png").exists()


def test_stored_logprobs_give_the_same_table_and_still_belong_to_their_checkpoint(tmp_path):
    folder = RELEASE / "logprobs"
    question = frozen("logprobs/float32")["question"]
    assert compare_logprobs.table(folder, question) == (folder / "distances.md").read_text()
    surface.lay_out_checkpoint(tmp_path)
    fingerprint = compare_logprobs.fingerprint(tmp_path, compare_logprobs.make_prompts(tmp_path, 2, 6))
    assert fingerprint == (folder / "question.txt").read_text().strip()
