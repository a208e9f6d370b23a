import contextlib
import os
import sys

import pytest
import torch

EMULATED = os.environ.get("EMULATE")  # the AMD chip whose machine code the kernels run as; see docs/emulation.md

if EMULATED:
    pytest_plugins = ["emulator.plugin"]
elif not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:  # on busy cores, OpenMP's threads spend their time waiting for each other
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the servers that the tests start
if sys.platform == "linux":
    # Gloo's socket thread spins on a lock whose holder it has just preempted. Under this policy, which threads and
    # children inherit, a thread that wakes preempts nobody.
    with contextlib.suppress(OSError):  # some sandboxes forbid it, and it only saves time
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


# `-m quick` leaves out the files that start so. They compile, download, plant many faults or start many processes.
LONG = (
    "amd/",
    *(f"checks/test_{name}" for name in ("mutations", "verify", "test_model", "deterministic", "on_kernels")),
    *(f"engine/test_{name}" for name in ("cache", "speculation", "deepseek_v4")),
    *(f"frontend/test_{name}" for name in ("trained", "robustness", "vllm_lines", "lifecycle", "large_requests")),
    *(f"frontend/test_{name}" for name in ("lm_eval", "install", "routers", "split")),
    "models/test_format_libraries",
    *(f"parallel/test_{name}" for name in ("layouts", "public_faults", "watchdog", "nodes", "failures", "peer")),
)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.nodeid.removeprefix("tests/").startswith(LONG) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.quick)
        if item.get_closest_marker("gpu") and (EMULATED or not torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def poisoned(monkeypatch):
    """Fills every new tensor that nobody initialised with NaN, or with an integer that is out of every range."""

    def poisoning(make):
        def made(*args, **kwargs):
            tensor = make(*args, **kwargs)
            if tensor.is_floating_point() and tensor.element_size() == 1:
                tensor.view(torch.uint8).fill_(0x80 if tensor.dtype == torch.float8_e4m3fnuz else 0x7F)
            elif tensor.is_floating_point():
                tensor.fill_(torch.nan)
            elif tensor.dtype != torch.bool:
                tensor.fill_(torch.iinfo(tensor.dtype).max)
            return tensor

        return made

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
