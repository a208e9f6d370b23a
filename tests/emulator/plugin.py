"""The pytest plugin of a process with EMULATE=gfx942 or gfx950, in which every Triton launch is emulated."""

import json
import os
from pathlib import Path

import pytest
import triton

from emulator import llvm
from emulator.driver import install
from emulator.observers import Counts
from emulator.scheduler import WAVE_ORDERS

_counts = Counts()


def pytest_addoption(parser):
    parser.addoption("--wave-order", choices=WAVE_ORDERS, default="together", help="of a program's waves")
    parser.addoption("--launched", type=Path, metavar="FILE", help="write the kernels that were launched, as JSON")


def pytest_configure(config):
    if not llvm.installed():
        raise pytest.UsageError(f"EMULATE {llvm.MISSING}")
    driver = install(os.environ["EMULATE"])
    driver.wave_order = config.getoption("wave_order")
    driver.observers.append(_counts)


@pytest.fixture
def driver():
    return triton.runtime.driver.active


def pytest_terminal_summary(terminalreporter, config):
    driver = triton.runtime.driver.active
    terminalreporter.write_line(
        f"emulated {driver.arch} under Triton {triton.__version__}: {_counts.launches.total():,} launches, "
        f"{_counts.instructions.total():,} instructions, {len(_counts.instructions)} opcodes"
    )
    if path := config.getoption("launched"):
        path.write_text(json.dumps(sorted(driver.launched)))
