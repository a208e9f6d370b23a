"""Kimi Delta Attention: the references against transformers, and the kernels against the references."""

import json
import os
import random
import subprocess
import sys
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mlaserve.kernels.cases import Cases
from mlaserve.kernels.gpu.kda import conv, decode, norm, prefill, sequences
from mlaserve.kernels.reference import kda as reference
from mlaserve.kernels.reference.kda import KdaGate, KdaInputs, KdaState, Sequences
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tiles
from mlaserve.kernels.types import TokenPlaces
from support.compare import BF16, TOLERANCE, assert_rows_close, ints, on_gpu, slow_on_cpu
from support.interpreter import DEVICE, EMULATED, GPU, kernel_ops

F32 = torch.float32
TAPS = 4
BOUNDS = [None, -5.0]
cpu_only = pytest.mark.skipif(bool(EMULATED or GPU), reason="it launches no kernel")


def bind(runtime):
    """The kernels, with the references' signatures."""
    functions = sequences.plan_sequences, conv.short_conv, decode.kda_decode, prefill.kda_prefill, norm.gated_norm
    return SimpleNamespace(**{function.__name__: partial(function, runtime) for function in functions})


@pytest.fixture
def kernels(ops):
    return bind(ops.runtime)


def new_state(slots, heads, dim, drafts):
    """All NaN: no kernel may rely on a slot's contents at position 0."""
    ring = 1 + 2 * drafts
    log = (torch.empty(slots, ring, heads, 3, dim), torch.empty(slots, ring, 1)) if drafts else ()
    return KdaState(torch.empty(slots, heads, dim, dim), *log)


def copied(state):
    return KdaState(*(None if tensor is None else tensor.clone() for tensor in state))


def random_gate(heads, dim, bound):
    """From channels that forget in a few tokens to those that remember for hundreds."""
    return KdaGate(torch.rand(heads) * 3 + 1, torch.rand(heads * dim) * 6 - 7, bound)


def random_inputs(tokens, heads, dim, dtype):
    """Columns of one tensor, as one GEMM makes them."""
    sizes = [3 * heads * dim, heads * dim, heads, -heads % 16]
    return KdaInputs(*torch.randn(tokens, sum(sizes)).to(dtype).split(sizes, 1)[:3])


def runs(lengths, positions, width=0):
    """With a gap before each. The slots are in reverse, and the first is nobody's."""
    ends = list(accumulate(length + 1 for length in lengths))
    slots = range(len(lengths), 0, -1)
    spans = [(end - length, end, *rest) for length, end, *rest in zip(lengths, ends, positions, slots, strict=True)]
    return Sequences(ints(spans), width), ends[-1] + 2


def assert_same_where_written(actual, expected, tolerance=None):
    """What the reference has left as NaN, so must the kernel."""
    written = ~expected.isnan().any(-1)
    assert actual[~written].isnan().all()
    assert_rows_close(actual[written], expected[written], tolerance)


def assert_matches_reference(kernel, name, inputs, gate, state, plan):
    heads, dim = state.matrices.shape[1:3]
    expected_state = copied(state)
    out, expected = (inputs.qkv.new_empty(len(inputs.qkv), heads * dim) for _ in range(2))
    kernel(inputs, gate, state, plan, out)
    getattr(reference, name)(inputs, gate, expected_state, plan, expected)
    assert_same_where_written(out, expected)
    tolerance = TOLERANCE[out.dtype if name == "kda_prefill" else F32]  # decode never rounds the state
    assert_same_where_written(state.matrices.flatten(2), expected_state.matrices.flatten(2), tolerance)


class Layer:
    """A KDA layer between its projections, on `ops`, fed as the engine feeds one."""

    def __init__(self, ops, taps, gate, gain, eps, drafts, slots=4):
        heads, dim = len(gate.rate), len(gain)
        self.ops, self.taps, self.gate, self.gain, self.eps, self.width = ops, taps, gate, gain, eps, 1 + drafts
        self.ring = torch.empty(slots, TAPS - 1 + 2 * drafts, 3 * heads * dim)
        self.state = new_state(slots, heads, dim, drafts)
        self.state_slots = ints([[0, slots - 1 - row] for row in range(slots)])[:, 1]  # strided, as the table's are

    def step(self, projected, decodes, chunks):
        """Each of these is (row, position, tokens). Decode rows are filled up with tokens that write no state."""
        sizes = [self.taps.shape[1], len(self.gate.bias), len(self.gate.rate), len(self.gate.bias)]
        entries = [(*one, self.width) for one in decodes] + [(*one, one[2]) for one in [*chunks, (-1, 0, 2)]]
        fields = [(at + i, 0 if i < real and row >= 0 else -1, row) for row, at, real, n in entries for i in range(n)]
        positions, slots, rows = ints(fields).T.contiguous()
        x = torch.empty(len(rows), sum(sizes))
        x[slots >= 0] = projected
        raw, forget, beta, gate = x.split(sizes, 1)
        qkv, out = torch.empty(raw.shape), torch.empty(gate.shape)
        places = TokenPlaces(positions, slots, rows, self.state_slots)
        for count, name in ((len(decodes), "kda_decode"), (3, "kda_prefill")):
            plan = self.ops.plan_sequences(places, ints([len(decodes)]), self.width, count, name == "kda_prefill")
            self.ops.short_conv(raw, self.taps, self.ring, plan, qkv)
            getattr(self.ops, name)(KdaInputs(qkv, forget, beta), self.gate, self.state, plan, out)
        result = self.ops.gated_norm(out, gate, self.gain, self.eps, slots)
        assert not result[slots < 0].any()
        return result[slots >= 0]


def serve(layer, requests, rng):
    """Each request's outputs, from chunks and decode rows in any order, with drafts of which any number are kept."""
    outputs = [[] for _ in requests]
    while waiting := [row for row, request in enumerate(requests) if len(outputs[row]) < len(request)]:
        decodes, chunks = [(-1, 0, 0)], []
        for row in waiting:
            at, left = len(outputs[row]), len(requests[row]) - len(outputs[row])
            if at and rng.random() < 0.7:
                decodes.insert(rng.randint(0, len(decodes)), (row, at, min(layer.width, left)))
            else:
                chunks.append((row, at, min(rng.choice([1, 2, 19]), left)))
        inputs, kept = [], []
        for one in [one for one in decodes + chunks if one[0] >= 0]:
            row, at, tokens = one
            right = rng.randint(1, tokens) if one in decodes else tokens
            inputs += [requests[row][at : at + right], torch.randn(tokens - right, requests[row].shape[1])]
            kept += [row] * right + [None] * (tokens - right)
        for row, output in zip(kept, layer.step(torch.cat(inputs), decodes, chunks), strict=True):
            if row is not None:
                outputs[row].append(output)
    return [torch.stack(output) for output in outputs]


def transformers_layer(family, heads, dim):
    import transformers
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    sizes = {"hidden_size": 64, "linear_num_heads": heads, "linear_head_dim": dim}
    if family == "kimi_linear":
        module = KimiLinearDeltaAttention(transformers.KimiLinearConfig(**sizes), 0)
    else:
        module = Glm5NextTextLinearAttention(transformers.Glm5NextTextConfig(**sizes), 0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.25)
    module.forget_gate.dt_bias -= 3
    module.o_norm.weight += 1
    return module


@cpu_only
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(("family", "bound"), [("kimi_linear", None), ("glm5_next", -5.0)])
def test_the_references_equal_transformers(family, bound, drafts):
    module = transformers_layer(family, 3, 16)
    forget = module.forget_gate
    gate = KdaGate(forget.A_log.exp().flatten(), forget.dt_bias, bound)
    taps = module.conv1d.weight[:, 0].T.contiguous()
    layer = Layer(reference, taps, gate, module.o_norm.weight, module.o_norm.variance_epsilon, drafts)

    def project(x):
        qkv = module.q_proj(x), module.k_proj(x), module.v_proj(x)
        gates = forget.f_b_proj(forget.f_a_proj(x)), module.b_proj(x), module.g_b_proj(module.g_a_proj(x))
        return torch.cat([*qkv, *gates], 1)

    for lengths in ([150, 1, 40], [3, 70]):  # the second round finds the slots as the first left them
        hidden = [torch.randn(length, 64) for length in lengths]
        for x, output in zip(hidden, serve(layer, list(map(project, hidden)), random.Random(0)), strict=True):
            assert_rows_close(module.o_proj(output), module(x[None])[0])


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_kernels_serve_mixed_steps_as_the_references_do(kernels, drafts):
    """With a strided list of slots, and drafted rows beside plain ones: vllm-project/vllm#52792."""
    heads, dim = 1, 16
    weights = torch.randn(TAPS, 3 * heads * dim), random_gate(heads, dim, None), torch.rand(dim) + 0.5, 1e-5
    requests = [torch.randn(length, 5 * heads * dim + heads) for length in (30, 1, 9)]
    outputs = serve(Layer(kernels, *weights, drafts), requests, random.Random(1))
    for request, output in zip(requests, outputs, strict=True):
        assert_rows_close(output, Layer(reference, *weights, 0).step(request, [], [(0, 0, len(request))]))


def test_deterministic_kernels_give_the_same_bits_in_chunks_and_with_drafts():
    kernels = bind(kernel_ops(deterministic=True).runtime)
    heads, dim = 1, 16
    weights = torch.randn(TAPS, 3 * heads * dim), random_gate(heads, dim, -5.0), torch.rand(dim) + 0.5, 1e-5
    request = torch.randn(14, 5 * heads * dim + heads)
    whole = Layer(kernels, *weights, 0).step(request, [], [(0, 0, len(request))])
    assert_rows_close(whole, Layer(reference, *weights, 0).step(request, [], [(0, 0, len(request))]))
    assert torch.equal(serve(Layer(kernels, *weights, 2), [request], random.Random(1))[0], whole)


def test_the_plan_finds_runs_across_its_blocks(kernels):
    rows = ints([-1] * 3 + [2] * 1021 + [0] * 1500 + [5] + [-1] + [1] * 4)
    slots = torch.where(rows >= 0, 7, -1).int()
    slots[-2:] = -1
    places = TokenPlaces(torch.arange(len(rows)).int() + 10, slots, rows, torch.arange(12).int()[::2])
    arguments = places, ints([1]), 3, 6, True
    expected = [[3, 1024, 13, 4], [1024, 2524, 1034, 0], [2524, 2525, 2534, 10], [2526, 2528, 2536, 2]]
    for ops in (reference, kernels):
        assert ops.plan_sequences(*arguments).spans.tolist() == expected + [[2530, 2530, 0, 0]] * 2


@pytest.mark.parametrize(
    ("lengths", "width", "dtype"), [([1, 0, 40, 2, 16], 0, BF16), ([1, 1, 0, 1, 1], 1, F32), ([3, 2, 0, 3, 1], 3, BF16)]
)
def test_the_convolution(kernels, lengths, width, dtype):
    plan, tokens = runs(lengths, [0, 9, 1, 2, 1000], width)
    channels = 304
    x = torch.randn(tokens, channels + 16).to(dtype)[:, 16:]
    weight = torch.randn(TAPS, channels)
    ring = torch.randn(6, TAPS - 1 + 2 * max(width - 1, 0), channels).to(dtype)
    expected_ring = ring.clone()
    out, expected = x.new_empty(x.shape), x.new_empty(x.shape)
    kernels.short_conv(x, weight, ring, plan, out)
    reference.short_conv(x, weight, expected_ring, plan, expected)
    assert_same_where_written(out, expected)
    assert torch.equal(ring, expected_ring)


def resumed_state(count, heads, dim, positions):
    state = new_state(count + 1, heads, dim, 0)
    for slot, position in zip(range(count, 0, -1), positions, strict=True):
        if position:
            state.matrices[slot].normal_(std=0.1)
    return state


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "lengths"),
    [
        (1, 128, BF16, [1, 0, 70]),
        (3, 16, F32, [15, 16, 17, 0, 1, 50]),
        slow_on_cpu(3, 64, torch.float16, [63, 64, 65, 0, 2, 200]),
        on_gpu(12, 128, BF16, [1, 700, 0, 63, 64, 65, 1, 129]),
    ],
)
def test_prefill_of_ragged_sequences(kernels, heads, dim, dtype, lengths, bound):
    """Short, one-token and empty ones gave NaN in vllm-project/vllm#50649 and ROCm/ATOM#1750."""
    positions = [index % 2 * 5 for index in range(len(lengths))][::-1]
    positions[0] = 3
    plan, tokens = runs(lengths, positions)
    state = resumed_state(len(lengths), heads, dim, positions)
    inputs = random_inputs(tokens, heads, dim, dtype)
    assert_matches_reference(kernels.kda_prefill, "kda_prefill", inputs, random_gate(heads, dim, bound), state, plan)


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("case", ["closed", "spikes", "one key", "large values"])
def test_prefill_with_extreme_gates_and_keys(kernels, case, dtype, bound):
    """A token's decay may be 0. Or nothing decays and all keys are nearly one, which is the hardest inverse."""
    heads, dim = 1, 128 if dtype == BF16 else 16
    plan, tokens = runs([100], [1])
    inputs = random_inputs(tokens, heads, dim, dtype)
    inputs.qkv[:, : 2 * dim].abs_()  # so that no output is the small remainder of a sum
    if case == "closed":
        inputs.forget.fill_(1e4)
    elif case == "spikes":
        inputs.forget.masked_fill_(torch.rand(tokens, dim) < 0.1, 3e4)
    elif case == "large values":  # beyond float16, and only in a later tile
        inputs.qkv[80:, 2 * dim :] *= 1e6
    else:
        inputs.forget.fill_(-1e4)
        inputs.beta.fill_(9)
        inputs.qkv[:, : 2 * dim] += 10
    kernel = kernels.kda_prefill
    if dtype == F32 and not (GPU or EMULATED):  # every level of blocks, without bfloat16's rounding
        kernel = partial(kernel, tiles=prefill.PrefillTiles(Tiles(block_m=64), Tiles()))
    state = resumed_state(1, heads, dim, [1])
    assert_matches_reference(kernel, "kda_prefill", inputs, random_gate(heads, dim, bound), state, plan)


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize(("heads", "dim", "dtype"), [(1, 128, BF16), (3, 32, F32), on_gpu(12, 128, BF16)])
def test_a_decode_step(kernels, heads, dim, dtype, bound):
    positions = [7, 0, 0, 2**20]
    plan, tokens = runs([1, 0, 1, 1], positions, width=1)
    state = resumed_state(4, heads, dim, positions)
    inputs = random_inputs(tokens, heads, dim, dtype)
    assert_matches_reference(kernels.kda_decode, "kda_decode", inputs, random_gate(heads, dim, bound), state, plan)


@pytest.mark.parametrize(("heads", "dim"), [(1, 32), slow_on_cpu(3, 128)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_kept_drafts_leave_the_state_of_plain_decoding_to_the_last_bit(deterministic, heads, dim):
    """Plain decoding is the same server's with one token a step, or under --deterministic one without drafts."""
    kernels = bind(kernel_ops(deterministic=deterministic).runtime)
    drafts, kept = 3, [4, 1, 2, 4, 3]
    gate = random_gate(heads, dim, -5.0)
    inputs = random_inputs(sum(kept) + drafts, heads, dim, BF16)

    def run(kernel, state, position, right, wrong):
        rejected = random_inputs(wrong, heads, dim, BF16)
        given = [
            torch.cat([own[position : position + right], other]) for own, other in zip(inputs, rejected, strict=True)
        ]
        out = torch.empty(right + wrong, heads * dim, dtype=BF16)
        width = len(out) if kernel is kernels.kda_decode else 0
        kernel(KdaInputs(*given), gate, state, Sequences(ints([[0, len(out), position, 0]]), width), out)
        return out[:right]

    plain, drafting = new_state(1, heads, dim, 0 if deterministic else drafts), new_state(1, heads, dim, drafts)
    position = 0
    for right in kept:
        outputs = run(kernels.kda_decode, drafting, position, right, 1 + drafts - right)
        for index, output in enumerate(outputs):
            assert torch.equal(output, run(kernels.kda_decode, plain, position + index, 1, 0)[0])
            assert index or torch.equal(drafting.matrices, plain.matrices)
        position += right
    for state in (plain, drafting):
        run(kernels.kda_prefill, state, position, drafts, 0)
    assert torch.equal(drafting.matrices, plain.matrices)


@pytest.mark.parametrize(("heads", "dim", "dtype"), [(3, 128, BF16), (5, 16, F32)])
def test_the_gated_norm(kernels, heads, dim, dtype):
    slots = ints([4, -1, 0, 9, -1, 2, 3])
    x = torch.randn(len(slots), heads * dim).to(dtype).masked_fill(slots[:, None] < 0, torch.nan)
    arguments = x, torch.randn(len(slots), 2 * heads * dim).to(dtype)[:, heads * dim :], torch.randn(dim), 1e-5, slots
    assert_rows_close(kernels.gated_norm(*arguments), reference.gated_norm(*arguments))


@pytest.mark.parametrize(("rows", "width"), [(2, 1), (1, 3), (1, 0)])
def test_tunes_case_can_be_run_again_and_again(ops, rows, width):
    case = Cases(ops, DEVICE).kda(1, 16, rows, width, -5.0, chunk=20)
    expected = case.expected()
    assert case.error(*expected) <= 1 and case.error(*expected) <= 1


@pytest.mark.slow
@cpu_only
@pytest.mark.parametrize("arch", TARGETS)
def test_real_widths_compile_without_a_fault(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", Path(__file__).with_name("kda_variants.py"), arch]
    reports = json.loads(subprocess.check_output(command, env=environment))
    assert len({report["kernel"] for report in reports}) == 7
    assert not [report for report in reports if report["faults"]]


@pytest.mark.gpu
def test_one_graph_serves_any_lengths(kernels):
    heads, dim, tokens = 3, 128, 200
    inputs, gate = random_inputs(tokens, heads, dim, BF16), random_gate(heads, dim, -5.0)
    state = KdaState(torch.randn(4, heads, dim, dim) / 10)
    rows, positions, state_slots = ints([-1] * tokens), ints([5] * tokens), ints([3, 1, 0])
    no_rows = ints([0])
    out = torch.empty(tokens, heads * dim, dtype=BF16)

    def step(ops, state, out):
        plan = ops.plan_sequences(TokenPlaces(positions, rows, rows, state_slots), no_rows, 1, 3, True)
        ops.kda_prefill(inputs, gate, state, plan, out)

    step(kernels, state, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(kernels, state, out)
    for lengths in ([200], [1, 130, 64], []):
        real = [row for row, length in enumerate(lengths) for _ in range(length)]
        rows.copy_(ints(real + [-1] * (tokens - len(real))))
        expected_state, expected = copied(state), torch.empty_like(out)
        out.fill_(torch.nan)
        graph.replay()
        step(reference, expected_state, expected)
        assert_same_where_written(out, expected)
        assert_rows_close(state.matrices.flatten(2), expected_state.matrices.flatten(2), TOLERANCE[BF16])
