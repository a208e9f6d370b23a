"""`mlaserve compile`. The deployments themselves are compiled by scripts/compile_deployments.py."""

import json
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest
from compile_deployments import DEPLOYMENTS

from mlaserve.kernels.tuning import default_rules
from support.checkpoints import build_model

ROOT = Path(__file__).parents[2]
FAULTY_TRITON = version("triton").startswith("3.6.")  # it has both of the known faults


def deployment(name, folder):
    config, flags = DEPLOYMENTS[name]
    (folder / "config.json").write_text(json.dumps(config))
    return [folder, *shlex.split(flags)]


@pytest.fixture(scope="module")
def reports(findings):
    return findings("planted.py")


@pytest.mark.parametrize(
    ("case", "instruction"),
    [
        ("bf16 on gfx942", r"mfma_f32_\w+_bf16"),
        ("bf16 on sm90", r"mma\.\w+\.bf16"),
        ("gluon", ""),
        ("fnuz on gfx942", r"mfma_f32_\w+_fp8_fp8"),
        ("fn on gfx950", r"mfma_\w+_(f8f6f4|fp8_fp8)"),
        ("mxfp4 on gfx950", r"mfma_scale_f32_\w+_f8f6f4"),
        ("128 KiB on gfx950", r"mfma_f32_\w+_bf16"),
    ],
)
def test_sound_kernels_pass(reports, case, instruction):
    report = reports[case]
    assert not report["faults"] and report["registers"] > 0
    assert re.fullmatch(instruction, " ".join(report["instructions"]))


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("error", "does not compile: .*planted error"),
        ("crash", "does not compile: the compiler crashed"),
        ("hang", "does not compile: the compiler was stopped"),
        ("128 KiB on gfx942", "needs 131,072 bytes of LDS, and gfx942 has 65,536"),
        ("spill in decode", r"spills \d+ registers"),
        ("tiny product", "without matrix instructions"),
        ("fn on gfx942", "emulates FP8"),
        ("fnuz on gfx950", "emulates FP8"),
        ("mxfp4 by bf16 on gfx950", "emulates MXFP4"),
    ],
)
def test_each_fault_is_found(reports, case, fault):
    (found,) = reports[case]["faults"]
    assert re.search(fault, found, re.DOTALL)


@pytest.fixture(scope="module")
def miscompiled(findings, tmp_path_factory):
    return findings("miscompiled.py", tmp_path_factory.mktemp("tuning"))


def test_a_halved_accumulator_is_found_exactly_where_llvm_multiplies_it(miscompiled):
    """These kernels hold no multiplication of their own."""
    dots = miscompiled["dots"]
    assert all(bool(dot["found"]) == dot["scales"] for dot in dots.values()), dots
    assert not miscompiled["from zero"]["found"]
    assert not FAULTY_TRITON or sum(dot["scales"] for dot in dots.values()) == 3


def test_of_the_ping_pong_schedules_only_the_one_with_a_bare_barrier_is_refused(miscompiled):
    """triton-lang/triton#11765 mends the race by giving that barrier a fence."""
    for schedule in ("one cluster", "two clusters", "four clusters"):
        found = miscompiled[schedule]
        assert found["ping-pong"] and bool(found["found"]) == found["bare barrier"], schedule
    assert not FAULTY_TRITON or "triton#11696" in miscompiled["two clusters"]["found"][0]


def test_the_defaults_are_clear_at_the_least_depth_of_every_dot(miscompiled):
    assert len(miscompiled["defaults"]) >= 10 and not any(miscompiled["defaults"])
    assert miscompiled["start on defaults"] is None and miscompiled["tune"][1] == "built"


def test_no_default_of_gfx942_has_the_eight_warps_that_the_racing_schedule_needs():
    assert max(rule.use.num_warps for arch in ("gfx942", "generic") for rule in default_rules(arch)) == 4


@pytest.mark.skipif(not FAULTY_TRITON, reason="needs a Triton that has the fault")
def test_compile_tune_and_a_start_refuse_a_rule_that_is_hit(miscompiled):
    ((printed,),) = miscompiled["compile"]
    assert re.search(r"miscompiled under rule 1 .*kpack.*halves the accumulator", printed)
    assert miscompiled["tune"][0] == "miscompiled"
    rule = r'rule 2 of the tuning file \S+tuning.json, \{"kernel": "prefill"'
    assert re.match(f"ConfigError: the kernel attend_rows .*{rule}.*halves the accumulator", miscompiled["start"])


@pytest.mark.parametrize("group", ["hopper", "formats"])
def test_kernels_that_no_cpu_test_runs_at_these_tiles_compile_without_a_fault(findings, group):
    found = findings("cross_compiled.py", group)
    assert not found["faults"] and not found["missed"], found
    assert found["compiled"] >= 6


def test_a_spill_outside_decode_is_only_reported(reports):
    assert reports["spill in prefill"]["spills"] > 0 and not reports["spill in prefill"]["faults"]


def test_buffer_loads_end_at_2_gib(reports):
    """ROCm/aiter#4417."""
    assert (reports["under 2 GiB"]["loads"], reports["2 GiB"]["loads"]) == ([1, 0], [0, 1])


def test_the_command_names_a_tuning_files_faulty_tile_and_caches_the_rest(compiler, tmp_path):
    """sgl-project/sglang#2384."""
    rule = {"kernel": "paged", "use": {"m": 16, "n": 64, "stages": 2}}
    (tmp_path / "tuning.json").write_text(json.dumps({"version": 1, "arch": "gfx942", "rules": [rule]}))
    words = "-m", "mlaserve", "compile", *deployment("r1-fp8", tmp_path), "--arch", "gfx942"
    sound, faulty = compiler(*words), compiler(*words, "--tuning-file", tmp_path / "tuning.json")
    assert (sound.returncode, faulty.returncode) == (0, 1), sound.stdout + sound.stderr + faulty.stderr
    assert re.search(r"gemm +gate_up fp8 .* decode .* buffer +mfma_f32_\w+_fp8_fp8", sound.stdout)
    assert re.search(r"FAULT: attend_pages paged 16x64.* bytes of LDS", faulty.stdout)
    total, cached, failed = map(int, re.search(r"(\d+) variants, (\d+) from.*, (\d+) faulty", faulty.stdout).groups())
    assert cached >= total - failed > 20


@pytest.mark.slow
def test_the_portable_kernels_alone_build_for_hopper_and_are_named_as_slow(compiler, tmp_path):
    limits = ["--max-num-seqs", "1", "--max-num-batched-tokens", "1", "--max-model-len", "128", "--enforce-eager"]
    words = *deployment("r1-fp8", tmp_path), *limits, "--arch", "sm90", "--gpu", "h200", "--portable-kernels"
    result = compiler("-m", "mlaserve", "compile", *words)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Slow path: paged format=dense width=576 runs on the portable kernel" in result.stdout


def test_an_option_of_another_vendor_is_one_message(compiler, tmp_path):
    rule = {"kernel": "paged", "use": {"options": {"maxnreg": 128}}}
    (tmp_path / "tuning.json").write_text(json.dumps({"version": 1, "arch": "gfx950", "rules": [rule]}))
    words = *deployment("r1-fp8", tmp_path), "--arch", "gfx950", "--tuning-file", tmp_path / "tuning.json"
    result = compiler("-m", "mlaserve", "compile", *words)
    assert result.returncode == 2 and "maxnreg" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("name", "arch", "gpu"), [("kimi-k2-thinking", "gfx942", "mi300x"), ("r1-mxfp4", "gfx950", "mi355x")]
)
@pytest.mark.slow
def test_steps_of_any_size_need_no_other_variant(findings, name, arch, gpu, tmp_path):
    found = findings("sweep.py", *deployment(name, tmp_path), "--arch", arch, "--gpu", gpu)
    assert found["known"] > 20 and not found["missed"]
    assert found["grid"][0] < 2**32 and found["grid"][1] < 2**16  # HIP's limits


@pytest.mark.parametrize("name", ["glm_moe_dsa", "deepseek_v3"])
def test_nor_do_those_of_a_model_with_odd_sizes(findings, name, tmp_path):
    build_model(name).config.save_pretrained(tmp_path)
    limits = "--dtype bfloat16 --max-model-len 1024 --max-num-batched-tokens 512 --max-num-seqs 24"
    found = findings("sweep.py", tmp_path, *limits.split(), "--arch", "sm90", "--gpu", "h100")
    assert found["known"] > 20 and not found["missed"]


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_documented_commands_are_the_compiled_ones(name):
    text = " ".join((ROOT / "docs/deployment.md").read_text().replace("\\\n", " ").split())
    assert DEPLOYMENTS[name][1] in text
