"""The JSON log, and the settings at the head of a log."""

import json
import logging
import signal
import subprocess
import sys
from importlib.metadata import version

from mlaserve.server.api.config import HttpConfig
from mlaserve.server.cli.summary import log_summary
from support.nodes import family
from support.server import COMMAND, serve

NOISE = """
import logging, sys, threading, warnings
from mlaserve.server.process.logs import start_json_logging

start_json_logging("main")
logging.getLogger("mlaserve.x").info("two\\nlines", extra={"fields": {"tokens": 3, "level": "mine"}})
logging.getLogger("library").warning("of a library")
warnings.warn("deprecated")
print("printed", file=sys.stderr)
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise KeyError("uncaught")
"""


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_fields_warnings_prints_and_tracebacks_are_one_object_a_line():
    result = subprocess.run([sys.executable, "-P", "-c", NOISE], capture_output=True, text=True)
    ours, library, warning, printed, thread, uncaught = records(result.stderr)
    assert (ours["message"], ours["tokens"], ours["level"], ours["process"]) == ("two\nlines", 3, "INFO", "main")
    assert (library["logger"], library["level"], printed["message"]) == ("library", "WARNING", "printed")
    assert "UserWarning: deprecated" in warning["message"]
    assert "ZeroDivisionError" in thread["traceback"] and "KeyError: 'uncaught'" in uncaught["traceback"]


def test_bad_flags_are_reported_in_the_format_that_the_line_asks_for():
    result = subprocess.run([*COMMAND, "m", "--bogus", "--log-format", "json"], capture_output=True, text=True)
    (record,) = records(result.stderr)
    assert result.returncode == 2 and record["level"] == "ERROR" and "--bogus" in record["message"]


def test_every_process_logs_json_from_the_settings_to_a_native_crash(tiny):
    flags = ["--device", "cpu", "--no-self-check", "--log-format", "json", "--api-key", "Xy7secret", "--enable-eplb"]
    with serve(tiny[0], *flags, "--max-model-len", "1K", wait=False, env={"PYTHONFAULTHANDLER": "1"}) as server:
        server.wait_for_log("Serving")
        family(server.process.pid)["rank=0"].send_signal(signal.SIGABRT)  # its dump comes from C
        assert server.process.wait(30) == 1
        log = server.log
    lines = records(log)
    assert {line["process"] for line in lines} == {"main", "scheduler", "rank 0"}
    merged = {key: value for line in lines for key, value in line.items()}
    assert merged["versions"]["mlaserve"] == version("mlaserve")
    assert (merged["settings"]["max_model_len"], merged["settings"]["block_size"]) == (1024, 64)
    assert merged["limits"]["max_num_seqs"] == 256
    assert merged["settings"]["api_key"] == ["***"] and "Xy7secret" not in log
    assert any(line["process"] == "rank 0" and "Fatal Python error" in line["message"] for line in lines)
    assert "--enable-eplb is ignored" in log and "killed by SIGABRT" in log


def test_the_settings_line_hides_what_may_be_a_secret(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlaserve"), "propagate", True)
    endpoint = "https://user:Xy7@collector.test/v1/traces?token=Xy7"
    with caplog.at_level(logging.INFO, "mlaserve"):
        log_summary(HttpConfig(served_model_name=["m"], root="m", api_key=["Xy7"], otlp_traces_endpoint=endpoint))
    assert f"mlaserve {version('mlaserve')} (torch" in caplog.text and "port=8000" in caplog.text
    assert '"https://***@collector.test/v1/traces?***"' in caplog.text and "Xy7" not in caplog.text
