"""Each default launch rule of the chip, with its own warps, stages and compiler options; and real widths."""

import pytest
import torch
import triton
from amd.test_tiles import forms, make_case

from mlaserve.kernels.cases import Cases
from mlaserve.kernels.gpu import runtime
from mlaserve.kernels.gpu.miscompiles import find_miscompiles
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Rule, Tiles, default_rules
from support.interpreter import DEVICE, EMULATED, kernel_ops

RULES = [
    pytest.param(rule, form, id=f"{rule.kernel}-{index}-{form}")
    for index, rule in enumerate(default_rules(EMULATED))
    if rule.use.variant != "library"
    for form in forms(EMULATED, rule)
]
REAL_WIDTHS = {
    "fp8 decode": lambda cases: cases.matmul("fp8", 2112, 7168, 8),
    "fp8 prefill": lambda cases: cases.matmul("fp8", 256, 7168, 130),
    "mxfp4 prefill": lambda cases: cases.matmul("mxfp4", 256, 7168, 130),
    "mxfp4 experts": lambda cases: cases.experts("mxfp4", 4, 2, 7168, 256, 3),
    "int4 experts": lambda cases: cases.experts("int4", 2, 1, 7168, 256, 1),
    "nvfp4 experts": lambda cases: cases.experts("nvfp4", 2, 1, 6144, 256, 1),
    "awq experts": lambda cases: cases.experts("int4_g128_zp", 2, 1, 7168, 256, 1),
    "128 heads on an fp8 cache": lambda cases: cases.paged(128, [300], 1, True),
    "16 heads on a long context": lambda cases: cases.paged(16, [9000, 70], 1, False),
    "prefill attention": lambda cases: cases.prefill(2, [300, 17]),
    "masked prefill at GLM's widths": lambda cases: cases.prefill(1, [200], (192, 64, 256), masked=True),
    "64 index heads on a long context": lambda cases: cases.index_scores(64, 128, 1, 2, 9000),
    "8 heads on 2,048 selected entries": lambda cases: cases.sparse(8, 1, 1, 5000, 2048, True),
}


def assert_every_row_is_close(case):
    rows = torch.arange(case.rows)
    assert case.error(rows, case.reference(rows).float()) <= 1


@pytest.mark.parametrize(("rule", "form"), RULES)
def test_a_rule_gives_the_references_result(rule, form, poisoned):
    ops = kernel_ops(rules=[Rule(rule.kernel, rule.use)], processors=10)
    assert_every_row_is_close(make_case(Cases(ops, DEVICE), rule, form))
    assert any(tiles is rule.use for tiles in ops.runtime.tuning.picked.values())


@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_real_widths_with_the_real_number_of_processors(name, poisoned):
    ops = kernel_ops(processors=TARGETS[EMULATED].processors)
    assert_every_row_is_close(REAL_WIDTHS[name](Cases(ops, DEVICE)))


def test_tiles_that_spill_are_wrong_exactly_where_a_lost_reload_is_found(monkeypatch, poisoned):
    """Under Triton 3.6 they are, and under 3.9 they are not."""
    found = []
    monkeypatch.setattr(runtime, "find_miscompiles", lambda code: found.extend(find_miscompiles(code)) or [])
    kernel, block_m, warps = ("paged", 64, 4) if EMULATED == "gfx942" else ("sparse", 16, 1)
    tiles = Tiles(block_m, 32, num_warps=warps, num_stages=1, split_programs=1, options={"matrix_instr_nonkdim": 16})
    cases = Cases(kernel_ops(rules=[Rule(kernel, tiles)], processors=2), DEVICE)
    case = cases.paged(128, [512], fp8=True) if kernel == "paged" else cases.sparse(16, 2, 1, 600, 512)
    assert (case.error(*case.expected()) > 1) == bool(found)
    assert found or not triton.__version__.startswith("3.6.")
