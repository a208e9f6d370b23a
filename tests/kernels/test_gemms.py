"""GEMMs in every format, against exactly decoded weights in float32."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mlaserve.kernels import packing
from mlaserve.kernels.formats import FP8
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.quantize import quantized
from mlaserve.kernels.gpu.runtime import Runtime
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.samples import FORMS, random_weight
from mlaserve.kernels.tuning import Rule, Tiles, Tuning, default_rules
from mlaserve.kernels.types import Activations, Weight
from support.compare import BF16, assert_rows_close, on_gpu
from support.interpreter import DEVICE, EMULATED, GPU, kernel_ops

ON_EACH_CHIP = ["dense", "fp8", "fp8_power_of_two", "fp8_channel", "int4", "int4_g64_zp", "mxfp4", "nvfp4"]


def check_matmul(ops, form, tokens, rows, columns, dtype=BF16, gated=False, float32=False):
    stored = random_weight(form, (1, rows, columns), dtype, DEVICE)
    matrix = packing.decode(stored, 0)
    weight = ops.prepare(stored, dtype)
    x = torch.randn(tokens, columns + 16, dtype=dtype)[:, :columns]
    expected = packing.fake_quantize(x, weight) @ matrix.T
    if gated:
        expected = F.silu(expected[:, : rows // 2]) * expected[:, rows // 2 :]
    actual = ops.matmul(Activations(x), weight, gated, float32)
    assert actual.dtype == (torch.float32 if float32 else dtype)
    assert_rows_close(actual, expected, 1e-3 if form.startswith("fp8") and dtype == torch.float32 else None)


@pytest.mark.parametrize("form", ON_EACH_CHIP)
def test_ragged_last_blocks(each_chip, form):
    check_matmul(each_chip, form, tokens=3, rows=144, columns=608)
    check_matmul(each_chip, form, tokens=37, rows=256, columns=160, gated=True)


@pytest.mark.parametrize("form", [form for form in FORMS if form not in ON_EACH_CHIP])
@pytest.mark.parametrize("block_k", [64, 512])
def test_groups_that_are_wider_and_narrower_than_a_step(form, block_k):
    """The wide step reads scales and zero points in words, of which a row's last is partial."""
    ops = kernel_ops(rules=[Rule("matmul", Tiles(block_n=16, block_k=block_k, num_stages=1))])
    check_matmul(ops, form, tokens=3, rows=24, columns=608, gated=True)


@pytest.mark.parametrize(
    ("form", "block_m", "dtype"), [("int4", 4, BF16), ("int4_g64_zp", 8, torch.float16), ("int4_g128_zp", 16, BF16)]
)
def test_scales_and_zero_points_that_apply_to_the_sums(form, block_m, dtype):
    ops = kernel_ops(rules=[Rule("matmul", Tiles(block_m=block_m, block_k=128, variant="scale_sums"))])
    check_matmul(ops, form, tokens=7, rows=144, columns=608, dtype=dtype, gated=True)


@pytest.mark.parametrize("form", ["fp8", "fp8_channel"])
def test_fp8_with_the_tokens_as_the_left_operand(form):
    ops = kernel_ops(rules=[Rule("matmul", Tiles(block_m=64, block_k=128))])
    check_matmul(ops, form, tokens=70, rows=256, columns=288, gated=True)


@pytest.mark.parametrize(("form", "rows"), [("fp8", 320), ("fp8_channel", 400)])
def test_wide_fp8_tiles_whose_second_half_is_absent_or_partial(form, rows):
    ops = kernel_ops(rules=[Rule("matmul", Tiles(block_m=64, block_n=256, block_k=128))])
    check_matmul(ops, form, tokens=5, rows=rows, columns=160)


@pytest.mark.parametrize(("form", "gated"), [("fp8", False), ("int4", False), ("nvfp4", True)])
def test_tokens_that_are_held_for_several_tiles_of_rows(form, gated):
    ops = kernel_ops(rules=[Rule("matmul", Tiles(block_n=32, block_k=128, tiles_per_job=2, variant="hold_tokens"))])
    check_matmul(ops, form, tokens=5, rows=80 * (1 + gated), columns=160, gated=gated)


@pytest.mark.parametrize(
    ("form", "tiles", "reason"),
    [
        ("fp8", Tiles(variant="scale_sums"), "for INT4 in 16-bit models"),
        ("int4", Tiles(variant="hold_tokens"), "up to 4 steps"),
        ("int4", Tiles(block_k=128, split_programs=4, variant="hold_tokens"), "without split-K"),
    ],
)
def test_a_users_rule_with_a_misplaced_variant_is_the_users_error(form, tiles, reason):
    target = kernel_ops().runtime.target
    tuning = Tuning(target.arch, [Rule("matmul", tiles)], "mine.json")
    ops = GpuOps(Runtime(target, tuning, user_error=LookupError))
    with pytest.raises(LookupError, match=f"{reason}.* rule 1 of mine.json"):
        check_matmul(ops, form, tokens=1, rows=16, columns=512)


@pytest.mark.parametrize("form", ["dense", "fp8", "int4", "int4_g128_zp", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(ops, form, dtype):
    check_matmul(ops, form, tokens=5, rows=256, columns=288, dtype=dtype, gated=True)


@pytest.mark.parametrize("columns", [4, 96, 1100, 2048, 2600, 8200])
@pytest.mark.parametrize("tokens", [1, 3])
def test_few_tokens_with_whole_rows_in_registers(tokens, columns):
    rules = [rule for rule in default_rules("sm90") if rule.use.variant == "gemv"]  # no other chip's defaults use it
    ops = kernel_ops("sm90", rules=rules)
    check_matmul(ops, "dense", tokens, rows=7, columns=columns, float32=True)
    check_matmul(ops, "dense", tokens, rows=10, columns=columns, gated=True, dtype=torch.float16)
    assert tokens > 1 or {tiles.variant for tiles in ops.runtime.tuning.picked.values()} == {"gemv"}


@pytest.mark.parametrize(
    ("form", "rows", "columns"),
    [
        ("fp8_power_of_two", 9, 2176),
        ("fp8", 9, 800),
        ("fp8", 20, 1664),
        ("fp8_channel", 9, 800),
        ("fp8_g32", 36, 576),
        ("fp8_g32", 12, 1280),
        on_gpu("fp8_power_of_two", 2048, 7168),
        on_gpu("fp8_power_of_two", 7168, 2048),
        on_gpu("fp8", 7168, 2048),
        on_gpu("fp8", 7168, 2304),
        on_gpu("fp8_g32", 8192, 1280),
    ],
)
def test_one_token_times_fp8_rows_in_registers(form, rows, columns):
    ops = kernel_ops("sm90", rules=[rule for rule in default_rules("sm90") if rule.use.variant == "gemv"])
    weight = ops.prepare(random_weight(form, (1, rows, columns), BF16, DEVICE), BF16)
    x = Activations((torch.randn(1, columns) * torch.logspace(-1, 1, columns)).to(BF16))
    wanted = packing.fake_quantize(x.values, weight) @ packing.decode(weight, 0).T
    for given in (x, quantized(ops.runtime, x, weight)):
        assert_rows_close(ops.matmul(given, weight, False, True), wanted, 1e-4)
    assert {tiles.variant for tiles in ops.runtime.tuning.picked.values()} == {"gemv"}


def test_one_token_times_fp8_gate_and_up():
    ops = kernel_ops("sm90", rules=[rule for rule in default_rules("sm90") if rule.use.variant == "gemv"])
    weight = ops.prepare(random_weight("fp8_g32", (1, 64, 96), BF16, DEVICE), BF16)
    x = Activations(torch.randn(1, 96, dtype=BF16))
    assert_rows_close(ops.matmul(x, weight, True, False, 0.5), Ops.matmul(x, weight, True, False, 0.5))
    assert {tiles.variant for tiles in ops.runtime.tuning.picked.values()} == {"gemv"}


def test_float32_results_are_not_rounded(each_chip):
    check_matmul(each_chip, "dense", tokens=2, rows=50, columns=1040, float32=True)


@pytest.mark.parametrize("form", [on_gpu(form) for form in ("dense", "fp8", "int4", "int4_g128_zp", "mxfp4", "nvfp4")])
@pytest.mark.parametrize("tokens", [1, 24, 200, 3000])
def test_real_widths(ops, form, tokens):
    check_matmul(ops, form, tokens, rows=2112, columns=7168)
    check_matmul(ops, form, tokens, rows=4608, columns=7168, gated=True)
    check_matmul(ops, form, tokens, rows=7168, columns=2048)


@pytest.mark.parametrize("form", ["int4", "mxfp4"])
def test_every_nibble_lands_in_its_column(ops, form):
    stored = random_weight(form, (1, 64, 128), BF16, DEVICE)
    stored.scale.fill_(1 if form == "int4" else 127)
    expected = packing.decode(stored, 0).T.to(BF16)
    assert ops.matmul(Activations(torch.eye(128, dtype=BF16)), ops.prepare(stored, BF16)).equal(expected)


@pytest.mark.parametrize("form", ["int4", "int4_g32_zp"])
def test_int4_weights_are_rounded_once_whatever_their_scale(form):
    ops = kernel_ops(rules=[Rule("matmul", Tiles(block_m=64))])
    stored = random_weight(form, (1, 64, 64), BF16, DEVICE)
    stored.scale.mul_(torch.logspace(-30, 30, 64)[:, None].to(BF16))
    expected = packing.decode(stored, 0).T.to(BF16)
    assert ops.matmul(Activations(torch.eye(64, dtype=BF16)), ops.prepare(stored, BF16)).equal(expected)


def test_every_e4m3_scale_multiplies_every_e2m1_number_exactly(ops):
    stored = random_weight("nvfp4", (1, 127, 32), BF16, DEVICE)
    stored.data[:] = torch.arange(16, dtype=torch.uint8) * 0x11
    stored.scale[:] = torch.arange(127, dtype=torch.uint8)[:, None]  # from zero through the subnormals to 448
    stored.global_scales.fill_(0.25)
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).repeat_interleave(2)
    expected = 0.25 * numbers[:, None] * stored.scale[0, :, 0].view(torch.float8_e4m3fn).float()
    out = ops.matmul(Activations(torch.eye(32, dtype=BF16)), ops.prepare(stored, BF16), float32=True)
    assert out.equal(expected)


@pytest.mark.parametrize("arch", ["native"] if GPU or EMULATED else ["sm90", "gfx942"])
def test_the_largest_value_negative_zero_and_tiny_negatives_in_both_fp8_encodings(arch):
    ops = kernel_ops(arch)
    data = torch.tensor([0x7E, 0x80, 0x81, 0xFE], dtype=torch.uint8).repeat(1, 16, 32).view(torch.float8_e4m3fn)
    weight = ops.prepare(Weight(FP8, data, torch.ones(1, 1, 1), 128, 128, FP8), BF16)
    fnuz = ops.runtime.target.arch == "gfx942"
    assert weight.data.dtype == (torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn)
    out = ops.matmul(Activations(torch.eye(4, 128, dtype=BF16)), weight)
    assert out[:, 0].tolist() == [448.0, 0.0, -(2.0**-9), -448.0]


@pytest.mark.parametrize(("arch", "form"), [("sm90", "fp8"), ("sm90", "fp8_power_of_two"), ("gfx950", "mxfp4")])
def test_activations_are_rounded_as_the_reference_rounds_them(arch, form):
    ops, weight = kernel_ops(arch), random_weight(form, (1, 16, 416), BF16, DEVICE)
    x = torch.randn(5, 416, dtype=BF16) * torch.tensor([0, 1e-6, 1, 30, 1e4], dtype=BF16)[:, None]
    gain = torch.rand(416) + 0.5
    normed, _ = ops.add_rmsnorm(x, None, gain, 1e-6, feeds=weight)
    for values, (data, scales), _ in (quantized(ops.runtime, Activations(x), weight), normed):
        decoded = packing.decode(replace(weight, data=data[None], scale=scales[None], row_group=1), 0)
        expected = packing.fake_quantize(values, weight)
        assert decoded.equal(expected)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("width", [96, 7168])
def test_residual_and_norm(ops, dtype, width):
    x, residual, gain = *torch.randn(2, 3, width, dtype=dtype), torch.rand(width) + 0.5
    for before, total in ((None, x.float()), (residual, residual.float() + 0.22 * x.float())):
        normed, stream = ops.add_rmsnorm(x, before, gain, 1e-5, 0.22)
        assert_rows_close(stream, total)
        assert_rows_close(normed.values, F.rms_norm(total, (width,), gain, 1e-5))


@pytest.mark.parametrize("shape", [(1, 96), (3, 2100)])
def test_a_sum_is_rounded_once(ops, shape):
    x, other = torch.randn(2, *shape, dtype=BF16)
    assert ops.add(x.clone(), other).equal((x.float() + other.float()).to(BF16))


def test_the_embedding_gives_zeros_for_other_ranks_ids(ops):
    table, ids = torch.randn(10, 96, dtype=BF16), torch.tensor([20, 29, 19, 30, -1, 2**31 - 1], dtype=torch.int32)
    out = ops.embed(ids, table, 20, 3.0)
    assert out.equal(Ops.embed(ids, table, 20, 3.0)) and out[:2].all() and not out[2:].any()
