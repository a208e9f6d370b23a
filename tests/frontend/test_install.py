"""The wheel holds every file of the package, and serves from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlaserve.models.errors import ConfigError
from mlaserve.server.process.versions import check_gpu_libraries
from support.server import serve

ROOT = Path(__file__).parents[2]
FOLDERS = ("server", "models", "kernels")


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_the_gpu_libraries_must_lie_in_a_named_range():
    check_gpu_libraries("2.10.0+rocm7.2.4.git3d3aa833", "3.6.0+rocm7.2.4")
    check_gpu_libraries("2.13.0a0", "3.9.1")
    for torch, triton, cause in [
        ("2.10.0", "3.5.1", "Triton 3.6 to 3.9, and this environment has 3.5.1"),
        ("2.10.0", "3.10.0", "Triton 3.6 to 3.9"),
        ("3.0.0", "3.6.0", "torch 2.10 to"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            check_gpu_libraries(torch, triton)


def test_a_wheel_is_whole_and_serves_by_itself(tiny, tmp_path, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = files(source) | files(source / "server/public")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, source]
    subprocess.run(install, check=True)
    assert files(site / "mlaserve") == expected

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    where = "import mlaserve.kernels, mlaserve.server; print(mlaserve.kernels.__file__, mlaserve.server.__file__)"
    assert subprocess.check_output([sys.executable, "-c", where], text=True).count(str(site)) == 2
    with serve(tiny[0], "--device", "cpu") as server:
        assert server.complete("a", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
