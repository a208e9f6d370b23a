import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from emulator import llvm


def pytest_runtest_setup(item):
    if item.get_closest_marker("amd") and not llvm.installed():
        if os.environ.get("CI"):
            pytest.fail(f"the emulator {llvm.MISSING}", pytrace=False)
        pytest.skip(f"the emulator {llvm.MISSING}")


@pytest.fixture(scope="session")
def compiler():
    """Runs Python in a process of its own: this one has Triton's interpreter on, or a GPU's driver."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)

    def run(*words):
        return subprocess.run([sys.executable, "-P", *map(str, words)], env=environment, capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def findings(compiler):
    """What a script in this folder prints as JSON."""

    def run(script, *words):
        result = compiler(Path(__file__).with_name(script), *words)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run
