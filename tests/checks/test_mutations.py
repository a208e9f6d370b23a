"""Planted faults: every one that moves the output by more than 3% is caught. `-s` prints the tally."""

import functools
from collections import defaultdict

import pytest
from checks import context_mutants, faults, hybrid_mutants, kernel_mutants, model_mutants, windowed_mutants
from checks.mutation import DEPLOYMENTS, clean_replies, deployment, judge

from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.checks.operations import COMPARISONS
from support.engines import LocalEngine

MATTERS = 0.03


@pytest.fixture(scope="module")
def tally():
    verdicts = defaultdict(dict)
    yield verdicts
    print("\nfamily: faults, of which move the output by more than 3%; caught by the self-check, by verify")
    for family, own in verdicts.items():
        columns = zip(*((1, v.moved > MATTERS, v.self_check, v.verify) for v in own.values()), strict=True)
        slight = {name: f"{verdict.moved:.1%}" for name, verdict in own.items() if verdict.moved <= MATTERS}
        print(f"{family}:", *map(sum, columns), f"(slight: {slight})" * bool(slight))


def test_every_operation_has_a_mutant():
    assert {mutant.operation for mutant in kernel_mutants.MUTANTS.values()} == set(COMPARISONS)


SLOW_TO_START = {*windowed_mutants.DEPLOYMENTS, *hybrid_mutants.DEPLOYMENTS, context_mutants.DEPLOYMENT}
COSTLY = [name for name, mutant in kernel_mutants.MUTANTS.items() if mutant.deployment in SLOW_TO_START]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in COSTLY)) for name in kernel_mutants.MUTANTS]
)
def test_a_fault_in_a_kernel(name, tally):
    operation, where, fault = kernel_mutants.MUTANTS[name]
    verdict = tally["kernels"][name] = judge(where, lambda rank, mesh, ops: faults.wrap(ops, operation, fault))
    if where == "float32":  # the one that is harmless
        assert verdict.moved < MATTERS / 10 and not verdict.self_check
    else:
        assert verdict.self_check and verdict.verify, verdict


@functools.cache
def cpu_runner(name):
    folder, flags = deployment(name)
    return LocalEngine(folder, faults.ChipLikeOps(), **flags, max_num_batched_tokens=32).runner


def assert_the_kernels_check_names_it(runner, name, monkeypatch):
    operation, _, fault = kernel_mutants.MUTANTS[name]
    ops = runner.model.backend
    monkeypatch.setattr(ops, operation, functools.partial(fault, getattr(ops, operation)))
    findings = check_kernels(runner, every_variant=False)
    assert operation in {finding.operation for finding in findings if not finding.deviation.ok}


@pytest.mark.parametrize("name", COSTLY)
def test_a_fault_in_a_kernel_of_a_started_model(name, monkeypatch):
    """In a fraction of the time of two starts and a workload."""
    assert_the_kernels_check_names_it(cpu_runner(kernel_mutants.MUTANTS[name].deployment), name, monkeypatch)


@pytest.mark.parametrize("name", model_mutants.MUTANTS)
def test_a_fault_around_the_kernels(name, tally, monkeypatch):
    family, where, plant = model_mutants.MUTANTS[name]
    clean_replies(where)
    plant(monkeypatch)
    verdict = tally[family][name] = judge(where)
    assert verdict.verify and (verdict.self_check or family == "configuration"), verdict


@functools.lru_cache(maxsize=1)
def gpu_runner(name):
    folder, flags = deployment(name)
    limits = {"max_num_batched_tokens": 256, "enforce_eager": True, "num_gpu_blocks_override": 400}
    return LocalEngine(folder, **flags | limits, device="cuda").runner


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        name
        for where in DEPLOYMENTS
        for name, mutant in kernel_mutants.MUTANTS.items()
        if mutant.deployment == where != "float32"
    ],
)
def test_the_same_fault_around_a_real_kernel(name, monkeypatch):
    runner = gpu_runner(kernel_mutants.MUTANTS[name].deployment)
    assert not runner.limits.fallbacks
    assert_the_kernels_check_names_it(runner, name, monkeypatch)
