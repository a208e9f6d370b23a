"""A rank's part in `mlaserve verify`: describe itself, and bring its findings to rank 0."""

import math
import platform
from pathlib import Path
from typing import Literal

import msgspec
import torch

from mlaserve.server.checks.deviation import Finding, exactly
from mlaserve.server.checks.report import RANKS_FILE, Check, RankReport, package_versions
from mlaserve.server.ipc.wire import Agree
from mlaserve.server.runner.runner import Runner


def hand_in(runner: Runner, agree: Agree, self_check: list[Finding], model: list[Finding]) -> None:
    """Call on every rank. Reports travel through the rendezvous store, since the collectives may be the fault."""
    world = runner.model.mesh.world
    runtime = getattr(runner.model.ops, "runtime", None)
    checks = [_check("model", world.index, finding) for finding in model]
    checks += (_check("self-check", world.index, finding) for finding in self_check)
    checks += (
        _check("self-check", world.index, Finding("fallback", f"the {kind} failed; the log says why", exactly(False)))
        for kind in runner.limits.fallbacks
    )
    versions = package_versions() | {"cuda": torch.version.cuda, "hip": torch.version.hip}
    own = RankReport(world.index, _describe(runner.model.device), versions, "reference", checks)
    if runtime:
        own.kernels = "generic" if runtime.tuning.generic else "specialised"
        own.device["arch"] = runtime.target.arch
    reports = [msgspec.json.encode(own)]
    if world.handle is not None:
        store = world.handle.get_group_store()
        store.set(f"verify {world.index}", reports[0])
        agree(0)
        reports = [store.get(f"verify {rank}") for rank in range(world.size if world.index == 0 else 0)]
    if world.index == 0 and runner.config.report_dir:
        Path(runner.config.report_dir, RANKS_FILE).write_bytes(b"[" + b",".join(reports) + b"]")


def _check(stage: Literal["self-check", "model"], rank: int, finding: Finding) -> Check:
    operation, where, deviation, layer = finding
    error = deviation.error if math.isfinite(deviation.error) else None
    return Check(stage, rank, layer, operation, where, error, deviation.tolerance, deviation.ok)


def _describe(device: torch.device) -> dict[str, str | int]:
    system: dict[str, str | int] = {"system": platform.platform()}
    if device.type != "cuda":
        return system | {"name": "cpu", "arch": torch.backends.cpu.get_cpu_capability()}
    properties = torch.cuda.get_device_properties(device)
    sizes = {"memory_bytes": properties.total_memory, "processors": properties.multi_processor_count}
    return system | {"name": properties.name} | sizes
