"""Every default launch rule of both AMD chips, against float32, at sizes that fill one tile and part of the next.

On gfx942 FP8 is e4m3fnuz, and on gfx950 MXFP4 weights get MXFP4 activations.
"""

import itertools
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from mlaserve.kernels.cases import Cases
from mlaserve.kernels.formats import FP8
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.packing import decode, to_fnuz
from mlaserve.kernels.target import TARGETS, Target
from mlaserve.kernels.tuning import Rule, Tiles, Tuning, default_rules
from mlaserve.kernels.types import Weight
from mlaserve.models.loader import META
from mlaserve.server import testmodel
from mlaserve.server.cli.tune import save
from mlaserve.server.config import make_config
from mlaserve.server.tuning import search
from mlaserve.server.tuning.dry import DryRuntime
from mlaserve.server.tuning.jobs import find_jobs
from mlaserve.server.tuning.search_space import neighbours
from mlaserve.server.tuning.streams import LayerCases
from mlaserve.server.worker.devices import gpu_ops
from support.interpreter import DEVICE, GPU, kernel_ops
from support.stock import stock

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about the poison in masked lanes
TEST_MODEL = Path(testmodel.__file__).parent


def forms(arch, rule):
    if rule.kernel in ("matmul", "gate_up", "down"):
        others = ["fp8", "int4", *["mxfp4"] * (arch == "gfx942")]
        return [rule.when["format"].removesuffix("_native")] if "format" in rule.when else others
    return ["dense", "fp8"] if rule.kernel in ("paged", "sparse") and "format" not in rule.when else ["dense"]


def distinct_rules():
    """The interpreter ignores warps, stages and compiler options, so rules that differ only in those run once."""
    rules = {}
    for arch in ("gfx942", "gfx950"):
        for index, rule in enumerate(default_rules(arch)):
            for form in () if rule.use.variant == "library" else forms(arch, rule):
                tiles = replace(rule.use, num_warps=0, num_stages=0, options={})
                key = rule.kernel, repr(tiles), rule.upto.get("width"), form, (GPU or form in ("fp8", "mxfp4")) and arch
                rules.setdefault(key, pytest.param(arch, rule, form, id=f"{arch}-{rule.kernel}-{index}-{form}"))
    return list(rules.values())


@pytest.mark.parametrize("arch", [*TARGETS, "generic"])
def test_no_default_rule_is_hidden_by_an_earlier_one(arch):
    for earlier, rule in itertools.combinations(default_rules(arch), 2):
        covers = earlier.when.items() <= rule.when.items() and earlier.fits(rule.upto | rule.when)
        assert not (earlier.kernel == rule.kernel and covers), rule


def make_case(cases, rule, form):
    m, n, columns = rule.use.block_m, rule.use.block_n, max(rule.use.block_k, 128) + 32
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
        case "index_scores":
            return cases.index_scores(32, 128, 2, m // 32 + 1, 2 * n + 70)
        case "sparse":
            return cases.sparse(m + 4, 2, 1, 8 * n, 2 * n + 5, form == "fp8")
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
    converted = to_fnuz(Weight(FP8, data, torch.full((1, 1, 1), 0.375), activations=FP8))
    assert converted.data.dtype == torch.float8_e4m3fnuz and decode(converted, 0).equal(expected)


def test_a_search_never_runs_a_miscompiled_candidate_however_fast(monkeypatch):
    tuner = search.Search(TARGETS["gfx942"], [search.KernelCall("expand", (2, 4))])
    (finding,) = tuner.findings
    default = finding.best

    def submit(pool, function, job, target, rules, dtype):
        built = Future()
        built.set_result("miscompiled" if rules[0].use.num_warps == 8 else "built")
        return built

    def microseconds(*_, **__):
        return 100 - 10 * tuner.runtime.tuning.picked[finding.key].num_warps

    pretend(monkeypatch, microseconds, submit)
    tuner.run(rounds=2, seconds=60)
    assert finding.best == default and finding.miscompiled == 2 and not finding.wrong


def pretend(monkeypatch, microseconds, submit=None):
    """A GPU on which every candidate is right, and a compiler that builds them all."""
    built = Future()
    built.set_result("built")
    case = SimpleNamespace(expected=tuple, error=float, run=None)
    build = search.KernelCall.build
    monkeypatch.setattr(
        search.KernelCall, "build", lambda job, cases: build(job, cases) if cases.device == META else case
    )
    monkeypatch.setattr(search, "Timer", lambda: SimpleNamespace(microseconds=microseconds))
    monkeypatch.setattr(search.ProcessPoolExecutor, "submit", submit or (lambda *_: built))


def layer_jobs(arch, expert_parallel=True):
    config = make_config(model="", enable_expert_parallel=expert_parallel, max_num_seqs=2, max_num_batched_tokens=2)
    return find_jobs(config, TEST_MODEL, TARGETS[arch])[0]


def test_a_sparse_models_jobs_run_and_have_other_tiles_to_try():
    config = make_config(model="", dtype="bfloat16", max_num_seqs=2, max_num_batched_tokens=140, max_model_len=512)
    target = TARGETS["gfx942"]
    jobs, dtype = find_jobs(config, stock("glm_moe_dsa")[0], target)
    keys = search.Search(target, jobs, dtype).findings
    for kernel in ("index_scores", "sparse", "prefill"):
        own = [finding for finding in keys if finding.key.kernel == kernel]
        assert own and all(neighbours(kernel, dict(each.key.fields), each.best, target) for each in own)
    for job in {job.method: job for job in reversed(jobs) if job.method in ("index_scores", "sparse")}.values():
        case = job.build(Cases(kernel_ops("gfx942"), DEVICE))
        assert case.error(*case.expected()) <= 1


@pytest.mark.parametrize(("arch", "expert_parallel"), [("gfx950", False), ("gfx942", True), ("sm90", True)])
def test_streams_are_timed_only_on_gfx950_and_for_a_shared_expert_that_is_not_folded(arch, expert_parallel):
    jobs = layer_jobs(arch, expert_parallel)
    assert "shared_expert" not in {job.method for job in jobs}
    assert {job.keywords["always"] for job in jobs if job.method == "experts"} == {int(not expert_parallel)}


def test_gfx950_gets_a_second_stream_where_the_search_measures_a_gain(monkeypatch, tmp_path):
    """Here the clock gives it 10% at one token, and less than the noise at two."""
    target = TARGETS["gfx950"]
    tuner = search.Search(target, [job for job in layer_jobs("gfx950") if job.method == "shared_expert"])

    def rows(tokens):
        return torch.empty(tokens, 128, device=META)

    def microseconds(*_, **__):
        ops = GpuOps(tuner.runtime)
        return 100 - 10 * ops.wants_second_stream(rows(1)) - 0.5 * ops.wants_second_stream(rows(2))

    pretend(monkeypatch, microseconds)
    tuner.run(rounds=1, seconds=60)
    save(tmp_path / "tuning.json", "gfx950", "", [finding.rule for finding in tuner.findings])
    served = gpu_ops(make_config(model="", tuning_file=str(tmp_path / "tuning.json")), target)
    assert [served.wants_second_stream(rows(tokens)) for tokens in (1, 2, 4)] == [True, False, False]


@pytest.mark.parametrize(
    ("arch", "by_default", "by_a_rule"), [("gfx942", False, False), ("gfx950", False, True), ("sm90", True, True)]
)
def test_which_chips_use_a_second_stream(arch, by_default, by_a_rule):
    for rules, wanted in (([], by_default), ([Rule("shared_expert", Tiles(variant="second_stream"))], by_a_rule)):
        ops = GpuOps(Runtime(TARGETS[arch], Tuning(arch, rules)))
        assert ops.wants_second_stream(torch.empty(256, 8)) == wanted
        assert not ops.wants_second_stream(torch.empty(257, 8))


@pytest.mark.parametrize("variant", ["", "second_stream"])
def test_the_case_that_times_the_streams_gives_the_references_result(variant, monkeypatch):
    monkeypatch.setattr(Target, "second_stream", "tuned")
    ops = kernel_ops("gfx950", rules=[Rule("shared_expert", Tiles(variant=variant))])
    case = layer_jobs("gfx950")[-1].build(LayerCases(ops, DEVICE))
    assert case.error(*case.expected()) <= 1
    if GPU:
        assert search.Timer().microseconds(case.run) > 0  # it can be captured
        assert ("_second_stream" in vars(ops)) == bool(variant)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_search_for_better_tiles_outlives_a_compiler_that_hangs_or_crashes(crashes, monkeypatch):
    """It has to return, or `mlaserve tune` would save nothing of what it had found."""
    built = Future()
    if crashes:
        built.set_exception(BrokenExecutor())
    monkeypatch.setattr(search, "Timer", lambda: None)
    monkeypatch.setattr(search.ProcessPoolExecutor, "submit", lambda *_: built)
    tuner = search.Search(TARGETS["gfx942"], [search.KernelCall("expand", (2, 4))])
    tuner.run(rounds=1, seconds=float("inf") if crashes else 0.1)
    assert [finding.tried for finding in tuner.findings] == [[]]


@pytest.mark.parametrize(("rounds", "dtype"), [(1, torch.bfloat16), (3, torch.bfloat16), (3, torch.float32)])
def test_a_search_tunes_the_shapes_that_its_own_choices_bring_up(rounds, dtype, monkeypatch):
    """Fewer parts of attention make the merge another shape. Here the clock favours them, and more warps there."""
    target, job = TARGETS["gfx942"], search.KernelCall("paged", (16, [2048]))
    tuner = search.Search(target, [job], dtype)
    at_first = [finding.key for finding in tuner.findings]

    def microseconds(*_, **__):
        paged, merge = (tuner.runtime.tuning.picked[finding.key] for finding in tuner.findings)
        return 100 + 50 * abs(paged.split_programs - 0.5) - 2 * merge.num_warps

    pretend(monkeypatch, microseconds)
    tuner.run(rounds, seconds=60)
    served = GpuOps(DryRuntime(target, Tuning(target.arch, [finding.rule for finding in tuner.findings])))
    real = job.build(Cases(served, META, dtype))
    real.plan()
    real.run()
    paged, merge = tuner.findings
    assert paged.best.split_programs == 0.5 and merge.key not in at_first and merge.after < merge.before
    assert served.runtime.tuning.untuned == 0
