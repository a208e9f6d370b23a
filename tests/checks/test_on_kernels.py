"""The checks with the Triton kernels: on a GPU with real graphs, and a small part under the interpreter."""

import logging
import random

import msgspec
import pytest
import torch
from checks import faults
from checks.rigs import verified
from make_checkpoint import make_checkpoint, preset_config
from msgspec.structs import replace

from mlaserve.kernels.formats import MXFP4
from mlaserve.kernels.ops import Ops
from mlaserve.server.checks import report
from mlaserve.server.checks.operations import COMPARISONS
from mlaserve.server.checks.selfcheck import SelfCheckFailed
from mlaserve.server.runner.graphs import Graphs
from support.engines import LocalEngine, random_prompts
from support.interpreter import GPU, kernel_ops
from support.stock import assert_matches, stock

FLAGS = {"device": "cuda", "dtype": "bfloat16", "block_size": 64, "max_model_len": 1024, "max_num_seqs": 32}
FLAGS |= {"max_num_batched_tokens": 1024, "num_gpu_blocks_override": 256}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Real sizes of a head, bf16 attention and INT4 experts."""
    folder = tmp_path_factory.mktemp("tiny")
    make_checkpoint(folder, preset_config("kimi-slice", layers=3, mtp=True, tiny=True), "int4")
    return folder


@pytest.mark.skipif(GPU, reason="the tests below do more")
@pytest.mark.parametrize(("arch", "recipe"), [("gfx942", "fp8"), ("gfx950", "mxfp4")])
@pytest.mark.slow
def test_no_false_alarm_from_quantized_activations(arch, recipe):
    shape = {"hidden_size": 128, "num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 2}
    folder = stock("moonlight", recipe, **shape, n_routed_experts=4)[0]
    (rank,) = verified(folder, ops=kernel_ops(arch), dtype="bfloat16", max_model_len=12, max_num_seqs=1)
    assert rank.kernels == "specialised" and not report.faults([rank])


@pytest.mark.skipif(GPU, reason="needs gfx950's number formats")
def test_a_fallback_leaves_gfx950s_mxfp4_instructions():
    def wrong_if_native(run, x, ids, weights, held, *valid):
        return run(x, ids, weights * (1.2 if held.down.activations is MXFP4 else 1), held, *valid)

    shape = {"hidden_size": 128, "num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 2}
    folder, model = stock("moonlight", "mxfp4", **shape, n_routed_experts=4)
    ops = faults.wrap(kernel_ops("gfx950"), "experts", wrong_if_native)
    for name in set(COMPARISONS) - {"experts"} | {"plan_paged"}:  # the interpreter is slow
        setattr(ops, name, getattr(Ops, name))
    engine = LocalEngine(folder, ops, max_model_len=8, max_num_seqs=4)
    assert engine.runner.limits.fallbacks == ("kernels",)
    assert not any(linear.weight.activations is MXFP4 for linear in engine.runner.model.linears)
    assert_matches(model, engine.generate(random_prompts([4]), max_tokens=2))


@pytest.mark.gpu
def test_a_sound_gpu_passes(tiny, caplog):
    with caplog.at_level(logging.INFO):
        (rank,) = verified(tiny, **FLAGS)
    print(caplog.text)
    assert rank.kernels == "specialised" and not report.faults([rank])
    assert sum(check.operation == "graph" for check in rank.checks) == 7 + 7  # of decode rows, and mixed


@pytest.mark.gpu
def test_planted_faults_in_the_real_kernels(tiny):
    """All at once, since each start takes seconds."""
    ops = faults.zeroed_rows(faults.dropped_page(kernel_ops()), beyond=600)
    ops.runtime.tuning.generic, ops.runtime.tuning.pick = True, kernel_ops().runtime.tuning.pick  # no way back
    found = report.faults(verified(tiny, ops=ops, enforce_eager=True, **FLAGS))
    assert {check.operation for check in found if check.stage == "self-check"} == {"paged_attention", "experts"}
    assert {check.operation for check in found if check.stage == "model"} == {"attention", "experts"}


@pytest.mark.gpu
def test_a_graph_that_reads_a_freed_tensor_is_refused(tiny, monkeypatch):
    capture = Graphs.capture

    def from_a_temporary(self, shape, inputs, step):
        capture(self, shape, inputs._replace(valid=inputs.valid.clone()), step)
        kept.append(torch.empty(1, device="cuda"))  # keeps its part of the pool mapped, so the read is silent

    kept = []
    monkeypatch.setattr(Graphs, "capture", from_a_temporary)
    with pytest.raises(SelfCheckFailed, match=r"graph \(32 rows\)"):
        LocalEngine(tiny, **FLAGS)


@pytest.mark.gpu
def test_drafts_change_no_bit_of_deterministic_output(tiny):
    flags = FLAGS | {"deterministic": True, "self_check": False, "max_num_seqs": 8, "max_num_batched_tokens": 128}
    plain, drafted = (
        LocalEngine(tiny, **flags, num_speculative_tokens=drafts).generate(
            random_prompts([1, 60, 300], 2048), max_tokens=40, logprobs=3
        )
        for drafts in (0, 5)
    )
    assert [(reply.finish, reply.logprobs) for reply in drafted] == [("length", reply.logprobs) for reply in plain]


@pytest.mark.gpu
def test_one_result_from_200_repeats_amid_random_traffic(tiny):
    """Small steps and a small pool make for chunks and preemption; some repeats find their prefix cached."""
    flags = FLAGS | {"deterministic": True, "num_gpu_blocks_override": 72, "max_num_batched_tokens": 512}
    engine, draw, repeats, others = LocalEngine(tiny, **flags), random.Random(0), [], []
    engine.scheduler.limits = replace(engine.runner.limits, token_buckets=(64, 128, 256))  # longer steps stay eager
    (prompt,) = random_prompts([300], 2048)
    request = {"max_tokens": 48, "temperature": 1.0, "top_p": 0.9, "seed": 42, "logprobs": 5}
    for _ in range(200):
        for other in random_prompts([draw.randint(1, 400) for _ in range(draw.randrange(3))], 2048, len(others)):
            others.append(engine.submit(other, max_tokens=draw.randint(1, 200), temperature=1.0))
        repeats.append(engine.submit(prompt, **request, prompt_logprobs=draw.choice([None, None, 0])))
        for _ in range(draw.randrange(12)):
            engine.advance()
    replies = engine.wait(repeats + others)[:200]
    stats, hits = engine.stats[0], sum(reply.cached_tokens > 0 for reply in replies)
    graphs = sum(plan.graph is not None for plan in engine.plans)
    replies += LocalEngine(tiny, **flags, enforce_eager=True, self_check=False).generate([prompt], **request)
    results = {msgspec.msgpack.encode((reply.finish, reply.tokens, reply.logprobs)) for reply in replies}
    print(f"{len(results)} result(s); {hits} prefix hits, {stats.preemptions} preemptions, {graphs} graph steps")
    assert len(results) == 1 and replies[0].finish == "length"
    assert len({reply.values.numpy().tobytes() for reply in replies if reply.prompt_logprobs}) == 1
    assert 0 < hits < 200 and stats.preemptions and 0 < graphs < len(engine.plans)
