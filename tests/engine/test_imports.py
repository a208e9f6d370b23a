"""Which part may import which. Imports inside functions count too."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("kernels", "models", "server")  # each may import those before it


def imports(package, root=ROOT):
    """(file, dotted name) for all that the files under `package` import."""
    paths = sorted((root / package).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def within(name, *modules):
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def upward_imports(package, root=ROOT):
    allowed = [f"mlaserve.{name}" for name in PACKAGES[: PACKAGES.index(package) + 1]]
    return [(path, name) for path, name in imports(package, root) if within(name, "mlaserve") > within(name, *allowed)]


@pytest.mark.parametrize("package", ["kernels", "models"])
def test_imports_run_from_server_to_models_to_kernels(package):
    assert not upward_imports(package)


@pytest.mark.parametrize(
    "line",
    ["import mlaserve.models.mesh", "from mlaserve import server", "from mlaserve import LLM", "import mlaserve"],
)
def test_an_upward_import_is_noticed(line, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/late.py").write_text(f"import mlaserve.kernels.ops\ndef late():\n    {line}\n")
    assert len(upward_imports("kernels", tmp_path)) == 1


@pytest.mark.parametrize("package", PACKAGES)
def test_nothing_comes_from_other_engines_or_from_outside_the_installed_package(package):
    foreign = "vllm", "aiter", "flashinfer", "scripts", "support", *PACKAGES
    assert not [(path, name) for path, name in imports(package) if within(name, *foreign)]


@pytest.mark.parametrize("package", ["models", "server/engine", "server/scheduler", "server/worker", "server/checks"])
def test_nothing_between_processes_is_pickled(package):
    assert not [(path, name) for path, name in imports(package) if within(name, "pickle", "multiprocessing")]
    calls = "_pyobj(", "gather_object(", "_object_list(", "torch.load("
    assert not [(path, call) for path in (ROOT / package).rglob("*.py") for call in calls if call in path.read_text()]


def test_the_scheduler_imports_no_torch():
    heavy = "torch", "triton", "transformers"
    assert not [(path, name) for path, name in imports("server/scheduler") if within(name, *heavy, "mlaserve.kernels")]
    # What its imports import, and the libraries that the first grammar brings in.
    code = "import sys, mlaserve.server.scheduler.main, llguidance, tokenizers, tiktoken; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert "zmq" in loaded.split() and not set(heavy) & set(loaded.split())
