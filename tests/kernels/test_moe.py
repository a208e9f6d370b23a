"""Routing and the fused experts."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from mlaserve.kernels import packing
from mlaserve.kernels.formats import UNQUANTIZED
from mlaserve.kernels.gpu import experts as fused
from mlaserve.kernels.gpu.miscompiles import MiscompiledError
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.samples import random_weight
from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import Rule, Tiles
from mlaserve.kernels.types import Activations, ExpertWeights, Routing, Weight
from support.compare import BF16, assert_rows_close, ints, on_gpu, slow_on_cpu
from support.interpreter import DEVICE, GPU, kernel_ops


def make_experts(ops, form="dense", count=4, hidden=64, width=32, first=0, total=None, dtype=BF16):
    shapes = (count, 2 * width, hidden), (count, hidden, width)
    gate_up, down = (ops.prepare(random_weight(form, shape, dtype, DEVICE), dtype) for shape in shapes)
    return ExpertWeights(gate_up, down, first, total or count, packing.live_experts(gate_up, down))


def random_routes(tokens, experts, choices):
    weights, ids = torch.rand(tokens, experts).topk(choices)
    return ids.int(), weights


def expected_sum(x, ids, weights, held, their_hidden=None):
    """The kernel's hidden values [tokens, choices, width], if given, are checked and then replace the reference's."""
    out = torch.zeros(x.shape)
    for index in range(held.down.stack):
        token, choice = (ids == held.first + index).nonzero(as_tuple=True)
        if len(token):
            gate, up = F.linear(
                packing.fake_quantize(x[token], held.gate_up), packing.decode(held.gate_up, index)
            ).chunk(2, 1)
            if limit := held.swiglu_limit:
                gate = torch.where(gate > limit, limit, gate)
                up = torch.where(up.abs() > limit, limit * up.sign(), up)
            hidden = F.silu(gate) * up
            if their_hidden is not None:
                assert_rows_close(their_hidden[token, choice], hidden)
                hidden = their_hidden[token, choice]
            hidden = packing.fake_quantize(hidden.to(x.dtype), held.down)
            out.index_add_(0, token, F.linear(hidden, packing.decode(held.down, index)) * weights[token, choice, None])
    return out


def check_experts(ops, held, tokens, choices, valid=None):
    """Each GEMM by itself: a last-bit difference in a hidden value can move it a whole step of its quantization."""
    x, routes = torch.randn(tokens, held.down.rows, dtype=BF16), random_routes(tokens, held.total, choices)
    observe = mock.Mock()
    out = ops.experts(Activations(x), *routes, held._replace(observe=observe), valid and ints([valid]))
    ids, weights = (part[:valid] for part in routes)
    hidden, places = observe.call_args.args
    if places is not None:  # undo the sort by expert, which gives other ranks' experts no place
        hidden = hidden[places[: ids.numel()].clamp(0, len(hidden) - 1).long()]
    hidden = hidden[: ids.numel()].unflatten(0, ids.shape)
    assert_rows_close(out[:valid], expected_sum(x[:valid], ids, weights, held, hidden))


@pytest.mark.parametrize("form", [slow_on_cpu("dense"), "fp8", slow_on_cpu("int4"), "mxfp4"])
def test_formats_with_some_experts_on_other_ranks(each_chip, form):
    held = make_experts(each_chip, form, count=3, hidden=160, width=128, first=1, total=5)
    check_experts(each_chip, held, tokens=1, choices=4)
    for tokens in (8, 32, 128, 2048):  # the buffer's size picks the tiles
        check_experts(each_chip, held, tokens, choices=2, valid=None if GPU else 4)


@pytest.mark.parametrize("form", ["nvfp4", "int4_g64_zp"])
def test_each_expert_has_its_own_global_scales_and_zero_points(ops, form):
    held = make_experts(ops, form, count=3, hidden=160, width=96, first=1, total=5)
    check_experts(ops, held, tokens=1, choices=4)
    check_experts(ops, held, tokens=8, choices=2)


@pytest.fixture
def gemv_ops(monkeypatch):
    monkeypatch.setattr(Target, "native_mxfp4", False)  # or gfx950 keeps MXFP4 for its own instruction
    tiles = Tiles(block_n=16 if GPU else 64, block_k=256, num_warps=2, variant="gemv")
    return kernel_ops(rules=[Rule("gate_up", tiles), Rule("down", tiles)])


@pytest.mark.parametrize(
    ("form", "hidden", "width"),
    [
        ("dense", 328, 72),
        ("fp8", 416, 128),
        ("fp8_channel", 384, 136),
        ("fp8_g32", 288, 96),
        ("int4", 352, 96),
        ("int4_g128", 384, 128),
        ("mxfp4", 352, 96),
    ],
)
def test_a_gemv_for_each_pair(gemv_ops, form, hidden, width):
    held = make_experts(gemv_ops, form, count=3, hidden=hidden, width=width, first=1, total=5)
    check_experts(gemv_ops, held._replace(swiglu_limit=0.5), tokens=1, choices=4)


@pytest.mark.parametrize("form", ["dense", "int4", "mxfp4"])
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 1e-5), (BF16, 1e3), (torch.float16, 1.0)])
def test_the_gemv_on_tiny_and_huge_tokens_beside_padding(gemv_ops, form, dtype, size):
    held = make_experts(gemv_ops, form, count=2, total=64, dtype=dtype)
    x, ids, weights = size * torch.randn(3, 64, dtype=dtype), ints([[1, 0], [0, 7], [1, 0]]), torch.rand(3, 2)
    x[2] = torch.nan
    out = gemv_ops.experts(Activations(x), ids, weights, held, ints([2]))
    assert_rows_close(out[:2], expected_sum(x[:2], ids[:2], weights[:2], held))


@pytest.mark.parametrize(
    ("form", "tokens", "cause"), [("dense", 8, "not sorted by expert"), ("nvfp4", 1, "nvfp4"), ("int4_g64_zp", 1, "zp")]
)
def test_a_rule_that_picks_the_gemv_where_it_cannot_run_is_named(gemv_ops, form, tokens, cause):
    with pytest.raises(MiscompiledError, match=f"{cause}.* rule 1 of"):
        check_experts(gemv_ops, make_experts(gemv_ops, form, width=64), tokens, choices=2)


@pytest.mark.parametrize("rounds", [1, 2])
def test_an_addend_gives_the_bits_of_a_separate_sum(ops, rounds, monkeypatch):
    if rounds > 1:
        monkeypatch.setattr(fused, "SCRATCH_BYTES", 2 * 2 * 96 * 2)
    x, more = torch.randn(2, 3, 96, dtype=BF16)
    arguments = Activations(x), *random_routes(3, 4, 2), make_experts(ops, count=2, hidden=96, total=4), None
    for implementation in (ops, Ops):
        assert torch.equal(implementation.experts(*arguments, lambda: more), implementation.experts(*arguments) + more)


@pytest.mark.parametrize("path", ["reference", "fused", "split-K", "two regimes", on_gpu("defaults")])
def test_swiglu_is_clamped_at_its_limit(path, monkeypatch):
    rules = [Rule("gate_up", Tiles(block_n=32, split_programs=8 * (path == "split-K")))]
    ops = kernel_ops(rules=[] if path == "defaults" else rules)
    if path == "two regimes":
        monkeypatch.setattr(fused, "_HUGE_BUFFER", 4)
    tokens = 2000 if path == "defaults" else 4
    held = make_experts(ops, count=2, hidden=256, width=128 if GPU else 32)._replace(swiglu_limit=0.5)
    x = torch.randn(tokens, 256, dtype=BF16)
    ids, weights = random_routes(tokens, 2, 1)
    out = (Ops if path == "reference" else ops).experts(Activations(x), ids, weights, held)
    assert_rows_close(out, expected_sum(x, ids, weights, held))


def test_an_expert_whose_elements_equal_its_zero_points_is_dead():
    gate_up, down = (random_weight("int4_g32_zp", shape, BF16, DEVICE) for shape in ((2, 64, 64), (2, 64, 32)))
    down.data[0] = 0x55
    down.zero_points[0] = 5
    assert packing.live_experts(gate_up, down).isinf().tolist() == [True, False]


@pytest.mark.parametrize("form", ["dense", "fp8"])
def test_experts_with_several_tiles_of_tokens(form):
    ops = kernel_ops("generic")
    check_experts(ops, make_experts(ops, form, count=3, hidden=32, width=32), tokens=60, choices=2)


@pytest.mark.parametrize(
    ("form", "count", "choices", "hidden", "width"),
    [
        on_gpu("dense", 66, 8, 2048, 1408),
        on_gpu("fp8", 257, 9, 7168, 256),
        on_gpu("int4", 384, 8, 7168, 512),
        on_gpu("mxfp4", 257, 9, 7168, 512),
        on_gpu("mxfp4", 32, 6, 5120, 576),
        on_gpu("mxfp4", 384, 6, 7168, 384),
        on_gpu("fp8", 80, 8, 7168, 2048),  # past 2 GiB in one tensor
    ],
)
def test_real_widths(ops, form, count, choices, hidden, width):
    held = make_experts(ops, form, count, hidden, width)
    for tokens in (1, 16, 200, 1000, 5000):
        check_experts(ops, held, tokens, choices)


@pytest.mark.parametrize("capacity", [8, 4096, slow_on_cpu(32_768), on_gpu(524_288)])
def test_few_valid_rows_in_a_large_poisoned_buffer(ops, capacity):
    """vllm-project/vllm#53108."""
    held = make_experts(ops)
    x, ids, weights = (
        torch.empty(capacity, 64, dtype=BF16),
        torch.empty(capacity, 2, dtype=torch.int32),
        torch.empty(capacity, 2),
    )
    ids[4::2] = 1  # stale routes are as likely as wild ones
    for _ in range(20):
        x[:4], (ids[:4], weights[:4]) = torch.randn(4, 64), random_routes(4, 4, 2)
        out = ops.experts(Activations(x), ids, weights, held, ints([4]))
        assert_rows_close(out[:4], expected_sum(x[:4], ids[:4], weights[:4], held))


def test_a_batch_larger_than_the_scratch_goes_in_rounds(ops, monkeypatch):
    monkeypatch.setattr(fused, "SCRATCH_BYTES", 8 * 2 * 64 * 2)
    held, x, (ids, weights) = make_experts(ops), torch.randn(30, 64, dtype=BF16), random_routes(30, 4, 2)
    out = ops.experts(Activations(x), ids, weights, held, ints([19]))
    assert_rows_close(out[:19], expected_sum(x, ids, weights, held)[:19])


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
@pytest.mark.parametrize("tokens", [slice(0, 1), slice(2, 3), slice(0, 3)])
def test_invalid_ids_add_exactly_zero(ops, implementation, tokens):
    """ROCm/aiter#4636."""
    held, x = make_experts(ops), torch.randn(3, 64, dtype=BF16)[tokens]
    ids = ints([[-1, 2, 4], [2**30, 0, 3], [-1, 4, -(2**31)]])[tokens]
    weights = torch.where((ids >= 0) & (ids < 4), 0.5, torch.nan)
    out = (ops if implementation == "kernel" else Ops).experts(Activations(x), ids, weights, held)
    assert_rows_close(out, expected_sum(x, ids, weights, held))


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_the_sentinel_marks_a_silent_expert_but_not_a_dead_one(ops, implementation):
    held, x = make_experts(ops), torch.randn(4, 64, dtype=BF16)
    held.down.data[0] = 0
    held = held._replace(live=packing.live_experts(held.gate_up, held.down))
    held.down.data[1], held.down.data[2, :40], x[3] = 0, 0, 0
    ids = ints([[0, 3], [3, 1], [2, 3], [1, 3]])
    out = (ops if implementation == "kernel" else Ops).experts(Activations(x), ids, torch.ones(4, 2), held)
    assert out.isnan().any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("form", ["dense", "fp8", "int4"])
def test_deterministic_results_do_not_depend_on_the_batch(form):
    ops, tokens = kernel_ops(deterministic=True), 2000 if GPU else 20
    held = make_experts(ops, form, count=4, hidden=256, width=128)
    x, (ids, weights) = torch.randn(tokens, 256, dtype=BF16), random_routes(tokens, 4, 2)
    alone = ops.experts(Activations(x[-1:].clone()), ids[-1:].clone(), weights[-1:].clone(), held)
    assert ops.experts(Activations(x), ids, weights, held)[-1:].equal(alone)


ROUTERS = [
    (64, Routing(6, "softmax", False, 1.0, always=2)),
    (160, Routing(6, "softmax", False, 16.0, groups=8, top_groups=3)),
    (256, Routing(8, "sigmoid", True, 2.5, groups=8, top_groups=4, always=1)),
    (384, Routing(8, "sigmoid", True, 2.827)),
    (12, Routing(3, "softmax", True, 1.0)),
]


@pytest.mark.parametrize(("count", "routing"), ROUTERS)
def test_routing_with_padding_in_each_section(ops, count, routing):
    hidden = 2048 if GPU else 272
    router, x = random_weight("dense", (1, count, hidden), BF16, DEVICE), torch.randn(8, hidden, dtype=BF16)
    bias = 0.1 * torch.randn(count) if routing.scoring == "sigmoid" else None
    x[3], x[5:] = torch.nan, torch.nan
    ids, weights = ops.route(x, router, bias, routing, ints([3, 1]))
    expected_ids, expected_weights = Ops.route(x, router, bias, routing, ints([3, 1]))
    assert ids.equal(expected_ids) and (ids[[3, 5, 6, 7]] == -1).all()
    assert_rows_close(weights, expected_weights)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
@pytest.mark.parametrize(("bias", "shift"), [(-2.0, 0.0), (12.0, -17.0)])
def test_the_bias_only_selects_and_excluded_groups_never_win(ops, implementation, bias, shift):
    """vllm-project/vllm#13474, flashinfer-ai/flashinfer#3875."""
    logits = shift + torch.tensor([0, 0, 0, 0, 3, -9, -9, -9, 1, 2, -1, -2, -3, -3, -3, -3.0])
    biases = torch.full((16,), bias)
    biases[8:12] += torch.tensor([0.02, 0.03, 0.01, 0])
    route = (ops if implementation == "kernel" else Ops).route
    routing = Routing(3, "sigmoid", True, 2.5, groups=4, top_groups=1)
    ids, weights = route(logits[None], Weight(UNQUANTIZED, torch.eye(16)[None]), biases, routing, ints([1]))
    scores = logits[[9, 8, 10]].double().sigmoid()
    assert ids.tolist() == [[9, 8, 10]]
    assert_rows_close(weights[0], 2.5 * scores / scores.sum())


def test_a_token_that_is_not_finite_still_gets_real_experts(ops):
    router = random_weight("dense", (1, 12, 32), BF16, DEVICE)
    ids, _ = ops.route(torch.full((1, 32), torch.nan, dtype=BF16), router, None, ROUTERS[-1][1], ints([1]))
    assert len(set(ids[0].tolist()) & set(range(12))) == 3
