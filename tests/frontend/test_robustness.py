"""Generated requests, and a short soak."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_seeded_schemathesis_gets_no_server_error(live, tmp_path):
    pytest.importorskip("schemathesis")
    description = live.get("/openapi.json").json()
    schemas = description["components"]["schemas"]
    # Random values would all stop at the model's name, and ask for replies that take minutes.
    generating = ("CompletionRequest", "ChatRequest", "MessagesRequest", "ResponsesRequest")
    for name in (*generating, "TokenizeRequest", "DetokenizeRequest"):
        schemas[name]["properties"]["model"] = {"enum": ["tiny"]}
    for name in generating:
        small = {"type": "integer", "minimum": 1, "maximum": 3}
        sizes = {"n", "max_tokens", "max_completion_tokens", "max_output_tokens"} & schemas[name]["properties"].keys()
        schemas[name]["properties"] |= dict.fromkeys(sorted(sizes), small)
        schemas[name]["required"] = [*schemas[name].get("required", []), "max_tokens"]
    (tmp_path / "openapi.json").write_text(json.dumps(description))
    options = "--seed 1 --max-examples 40 --checks not_a_server_error --phases fuzzing --generation-database none"
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", live.url, *options.split()]
    served = live.metric("generation_tokens_total")
    result = subprocess.run([*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert live.metric("generation_tokens_total") > served and "Traceback" not in live.log


def test_a_short_soak(tiny):
    script = Path(__file__).parents[2] / "scripts" / "soak.py"
    flags = ["--requests", "200", "--clients", "48", "--device", "cpu", "--dtype", "float32"]
    result = subprocess.run([sys.executable, script, tiny[0], *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert sum(json.loads(result.stdout)["requests"].values()) == 200
