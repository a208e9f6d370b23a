"""What the import contracts in pyproject.toml cannot see: the libraries' own imports, and calls that pickle."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each with the libraries that it brings in later, such as for the first grammar.
LIGHT_PROCESSES = {
    "scheduler": "mlaserve.server.scheduler.main, mlaserve.models.families, llguidance, tokenizers, tiktoken",
    "api": "mlaserve.server.cli.serve, mlaserve.server.api.server, mlaserve.server.llm",
}


@pytest.mark.parametrize("process", LIGHT_PROCESSES)
def test_only_the_workers_load_torch(process):
    code = f"import sys, {LIGHT_PROCESSES[process]}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split())
    assert "zmq" in loaded
    assert not {"torch", "triton", "transformers"} & loaded


@pytest.mark.parametrize("package", ["models", "server"])
def test_no_library_is_asked_to_pickle(package):
    calls = "_pyobj(", "gather_object(", "_object_list(", "torch.load("
    sources = {path: path.read_text() for path in (ROOT / package).rglob("*.py")}
    assert sources
    assert not [(path, call) for path, source in sources.items() for call in calls if call in source]
