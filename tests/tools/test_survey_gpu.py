"""The one command for a borrowed GPU. Here its steps are only parsed, each by the program that would run it."""

import argparse
import json
import sys
import zipfile

import compare_vllm
import pytest
import survey_gpu
from survey_gpu import Machine, Step

from mlaserve.server.cli.main import parse


def test_every_step_is_a_command_line_that_its_program_takes(tmp_path):
    args = argparse.Namespace(models=["r1-slice"], minutes=1, scratch=tmp_path, tiny=False)
    parsed = []
    for name, command in survey_gpu.steps(args, 8, tmp_path):
        words = list(map(str, command))
        if name.startswith("make"):
            (tmp_path / words[-1] / "config.json").write_text("{}")
        elif name.startswith("bench"):
            parsed.append(compare_vllm.parse_arguments(words[2:]).mlaserve_flags)
        elif "mlaserve" in words:
            parsed.append(parse(words[words.index("mlaserve") + 1 :])[1].tuning_file)
    tuning = str(tmp_path / "tuning.json")
    assert parsed == [None, None, None, None, [], tuning, tuning, ["--tuning-file", tuning]]
    assert not list(tmp_path.iterdir())


def test_a_failed_step_is_recorded_and_the_next_one_runs(tmp_path, monkeypatch):
    def steps(args, gpus, results):
        yield Step("first", [sys.executable, "-c", "import sys; sys.exit('no memory')"])
        yield Step("second", [sys.executable, "-c", f"open('{results}/report.json', 'w').write('[]')"])

    monkeypatch.setattr(survey_gpu, "steps", steps)
    monkeypatch.setattr(survey_gpu, "describe_machine", lambda: Machine("2.10", "3.6", "7.2", ["MI300X"]))
    assert survey_gpu.main(["--output", str(tmp_path / "out.zip"), "--scratch", str(tmp_path)]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out.zip"]
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        survey = json.loads(archive.read("survey.json"))
        assert [(outcome["step"], outcome["status"]) for outcome in survey["outcomes"]] == [("first", 1), ("second", 0)]
        assert (archive.read("first.log"), archive.read("report.json")) == (b"no memory\n", b"[]")


def test_without_a_gpu_it_stops_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit):
        survey_gpu.main(["--output", str(tmp_path / "out.zip"), "--scratch", str(tmp_path)])
    assert "no GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())
