"""Every default launch rule of both AMD chips, against float32, at sizes that fill one tile and part of the next.

On gfx942 FP8 is e4m3fnuz, and on gfx950 MXFP4 weights get MXFP4 activations.
"""

from concurrent.futures import BrokenExecutor, Future
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from mlaserve.kernels.cases import Cases
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.packing import decode, to_fnuz
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Rule, Tuning, default_rules
from mlaserve.kernels.types import Weight
from mlaserve.models.loader import META
from mlaserve.server.tuning import search
from support.interpreter import DEVICE, GPU, kernel_ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about the poison in masked lanes


def forms(arch, rule):
    if rule.kernel in ("matmul", "gate_up", "down"):
        others = ["fp8", "int4", *["mxfp4"] * (arch == "gfx942")]
        return {"dense": ["dense"], "mxfp4_native": ["mxfp4"]}.get(rule.when.get("kind"), others)
    return ["dense", "fp8"] if rule.kernel == "paged" and "kind" not in rule.when else ["dense"]


def distinct_rules():
    """The interpreter ignores warps, stages and compiler options, so rules that differ only in those run once."""
    rules = {}
    for arch in ("gfx942", "gfx950"):
        for index, rule in enumerate(default_rules(arch)):
            for form in () if rule.use.variant == "library" else forms(arch, rule):
                tiles = replace(rule.use, warps=0, stages=0, options={})
                key = rule.kernel, repr(tiles), rule.upto.get("width"), form, (GPU or form in ("fp8", "mxfp4")) and arch
                rules.setdefault(key, pytest.param(arch, rule, form, id=f"{arch}-{rule.kernel}-{index}-{form}"))
    return list(rules.values())


def make_case(cases, rule, form):
    m, n, columns = rule.use.m, rule.use.n, max(rule.use.k, 128) + 32
    match rule.kernel:
        case "matmul":
            gated = bool(rule.when.get("gated"))
            return cases.matmul(form, (n + 16) * (1 + gated), columns, m + 3, gated)
        case "gate_up":
            return cases.experts(form, 1, 1, columns, 128 if form == "fp8" else n + 32, m + 3)
        case "down":
            return cases.experts(form, 1, 1, n + 32, 256 if form == "fp8" else columns, m + 3)
        case "paged" if rule.upto["width"] <= 256:
            return cases.paged(8, [2 * n + 70], m // 8 + 1, form == "fp8", dims=(128, 128), kv_heads=1)
        case "paged":
            return cases.paged(m + 4, [2 * n + 70], 1, form == "fp8")
        case "merge":
            return cases.paged(2, [64 * (m + 2)])
        case "prefill":
            return cases.prefill(1, [m + n + 3], (128, 64, 128) if rule.upto["width"] <= 320 else (192, 64, 256))
        case _:
            return getattr(cases, rule.kernel)(1, m + 3)


@pytest.mark.parametrize(("arch", "rule", "form"), distinct_rules())
def test_a_rule_gives_the_references_result(arch, rule, form, poisoned):
    ops = kernel_ops(arch, rules=[Rule(rule.kernel, rule.use)], processors=10)
    if GPU and ops.runtime.target.arch != arch:
        pytest.skip(f"needs a {arch}, or no GPU and so the interpreter")
    torch.manual_seed(0)
    case = make_case(Cases(ops, DEVICE), rule, form)
    rows = torch.arange(case.rows)
    assert case.error(rows, case.reference(rows).float()) <= 1
    assert any(tiles is rule.use for tiles in ops.runtime.tuning.picked.values())


def test_every_fp8_number_survives_the_conversion_to_fnuz():
    """sgl-project/sglang#28455."""
    codes = [code for code in range(256) if code & 0x7F != 0x7F]  # but for the two NaNs
    data = torch.tensor([[codes]], dtype=torch.uint8).view(torch.float8_e4m3fn)
    expected = data[0].float() * 0.375
    converted = to_fnuz(Weight("fp8", data, torch.full((1, 1, 1), 0.375), activations="fp8"))
    assert converted.data.dtype == torch.float8_e4m3fnuz and decode(converted, 0).equal(expected)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_search_for_better_tiles_outlives_a_compiler_that_hangs_or_crashes(crashes, monkeypatch):
    """It has to return, or `mlaserve tune` would save nothing of what it had found."""
    built = Future()
    if crashes:
        built.set_exception(BrokenExecutor())
    monkeypatch.setattr(search, "Timer", lambda: None)
    monkeypatch.setattr(search.ProcessPoolExecutor, "submit", lambda *_: built)
    tuner = search.Search(TARGETS["gfx942"], [search.Job("expand", (2, 4))])
    tuner.run(rounds=1, seconds=float("inf") if crashes else 0.1)
    assert [finding.tried for finding in tuner.findings] == [[]]


@pytest.mark.parametrize(("rounds", "dtype"), [(1, torch.bfloat16), (3, torch.bfloat16), (3, torch.float32)])
def test_a_search_tunes_the_shapes_that_its_own_choices_bring_up(rounds, dtype, monkeypatch):
    """Fewer parts of attention make the merge another shape. Here the clock favours them, and more warps there."""
    built, target, job = Future(), TARGETS["gfx942"], search.Job("paged", (16, [2048]))
    built.set_result(True)
    tuner = search.Search(target, [job], dtype)
    at_first = [finding.question for finding in tuner.findings]

    def microseconds(*_, **__):
        paged, merge = (tuner.runtime.tuning.picked[finding.question] for finding in tuner.findings)
        return 100 + 50 * abs(paged.programs - 0.5) - 2 * merge.warps

    case = SimpleNamespace(expected=tuple, error=float, run=None)
    build = search.Job.build
    monkeypatch.setattr(search.Job, "build", lambda job, cases: build(job, cases) if cases.device == META else case)
    monkeypatch.setattr(search, "Timer", lambda: SimpleNamespace(microseconds=microseconds))
    monkeypatch.setattr(search.ProcessPoolExecutor, "submit", lambda *_: built)
    tuner.run(rounds, seconds=60)
    served = GpuOps(Runtime(target, Tuning(target.arch, [finding.rule for finding in tuner.findings])))
    served.runtime.launch = lambda *_, **__: None
    real = job.build(Cases(served, META, dtype))
    real.plan()
    real.run()
    paged, merge = tuner.findings
    assert paged.best.programs == 0.5 and merge.question not in at_first and merge.after < merge.before
    assert served.runtime.tuning.untuned == 0
