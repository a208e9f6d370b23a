"""The check at every start, against planted faults and against none."""

import contextlib
import logging
import re

import pytest
import torch
from checks import faults
from checks.rigs import ALIGNED, start_ranks, verified

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning
from mlaserve.kernels.types import END, Routing
from mlaserve.server.checks import report
from mlaserve.server.checks.deviation import wrong_selections
from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.checks.selfcheck import SelfCheckFailed, recheck_graph
from mlaserve.server.scheduler.idle import IdleChecks
from support.checkpoints import build_model
from support.engines import LocalEngine, random_prompts
from support.graphs import EagerGraphs
from support.ranks import layout_flags
from support.stock import assert_matches, stock


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "name", "recipe", "operation"),
    [
        (faults.dropped_page, "deepseek_v3", None, "paged_attention"),
        (faults.dropped_page, "hy_v3", None, "paged_attention"),
        (faults.wrong_last_head, "deepseek_v3", None, "paged_attention"),
        (faults.zeroed_rows, "deepseek_v3", None, "experts"),
        (faults.swapped_nibbles, "kimi_k2", "int4", "experts"),
        (faults.swapped_nibbles, "kimi_k2", "mxfp4", "experts"),
    ],
)
def test_a_planted_fault_is_refused_by_name(fault, name, recipe, operation, dtype):
    folder = stock(name, recipe, **ALIGNED)[0]
    with pytest.raises(SelfCheckFailed, match=rf"on rank 0: {operation} \({dtype}\[\d+, .*\): error .*, tolerance"):
        LocalEngine(folder, fault(faults.PackedOps()), dtype=dtype, kv_cache_dtype="fp8")
    LocalEngine(folder, fault(faults.PackedOps()), dtype=dtype, self_check=False)


def last_expert_is_the_first(run, x, ids, weights, held, *valid):
    return run(x, torch.where(ids == held.down.stack - 2, 0, ids), weights, held, *valid)


def last_page_wraps(run, query, cache, plan, *rest):
    run(query, cache, plan._replace(page_table=plan.page_table % (len(cache.data) - 1)), *rest)


def whole_pages_are_read(run, query, cache, plan, scale, out, lse):
    run(query, cache, plan, scale, out, lse)
    out += 0 * cache.data[plan.page_table[0, : 1 + plan.blocks[0, END] // cache.data.shape[1]]].sum()


def padding_enters_a_scale(run, x, *rest):
    return run(x, *rest) + 0 * x.values.amax()


def padding_writes_the_last_slot(run, *arguments):
    run(*arguments)
    if (arguments[-2] < 0).any():
        arguments[-1].data[-1, -1] = 1


def bias_is_ignored(run, x, router, bias, *rest):
    return run(x, router, None, *rest)


def context_replaces_the_chunk(run, *arguments):
    *_, lse, context, _ = arguments
    if context:
        lse.fill_(-torch.inf)
    run(*arguments)


def noise_ignores_the_position(run, logits, table, rows, positions):
    return run(logits, table, rows, positions * 0 + 1)


def length_is_not_advanced(run, table, *rest):
    return run(table._replace(length=table.length.clone()), *rest)


@pytest.mark.parametrize(
    ("operation", "fault"),
    [
        ("experts", last_expert_is_the_first),
        ("paged_attention", last_page_wraps),
        ("paged_attention", whole_pages_are_read),
        ("matmul", padding_enters_a_scale),
        ("store_latent", padding_writes_the_last_slot),
        ("route", bias_is_ignored),
        ("prefill_attention", context_replaces_the_chunk),
        ("sample", noise_ignores_the_position),
        ("commit", length_is_not_advanced),
    ],
)
def test_faults_at_the_edges(operation, fault):
    with pytest.raises(SelfCheckFailed, match=rf"[:;] {operation} \("):
        LocalEngine(stock("deepseek_v3", **ALIGNED)[0], faults.wrap(Ops(), operation, fault))


@pytest.mark.parametrize("stale", ["rows", "valid"])
def test_a_stale_graph_input(stale, monkeypatch):
    faults.use_eager_graphs(monkeypatch, stale)
    with pytest.raises(SelfCheckFailed, match=r"graph \(8 rows\).*--enforce-eager"):
        LocalEngine(stock("deepseek_v3", **ALIGNED)[0])


def test_a_clean_start_logs_one_line_and_leaves_nothing_behind(monkeypatch, caplog):
    faults.use_eager_graphs(monkeypatch)
    monkeypatch.setattr("mlaserve.server.checks.selfcheck._GRAPH_SECONDS", 600)
    monkeypatch.setattr("support.engines.poison", lambda *_: None)
    folder, model = stock("deepseek_v3", draft=True)
    with caplog.at_level(logging.INFO):
        engine = LocalEngine(folder, num_speculative_tokens=2)
    assert re.search(r"self-check has no kernels to test on a CPU.*: \d+ weights.* 13 of 13 graphs.*error", caplog.text)
    assert "passed" not in caplog.text and "kernel calls" not in caplog.text
    assert not any(cache.data[[0, -1]].any() for cache in engine.runner.caches)
    assert_matches(model, engine.generate(random_prompts([3, 40]), prompt_logprobs=0))


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_an_idle_server_rechecks_its_graphs_and_keeps_its_cached_prefixes(cache, monkeypatch):
    faults.use_eager_graphs(monkeypatch)
    engine = LocalEngine(stock("deepseek_v3", **ALIGNED)[0], kv_cache_dtype=cache, num_gpu_blocks_override=32)
    (prompt,), runner = random_prompts([500]), engine.runner
    _, before = (engine.generate([prompt])[0] for _ in range(2))
    engine.drain()
    for turn in range(13):
        recheck_graph(runner, turn)
    (after,) = engine.generate([prompt])
    assert after.cached_tokens == 496 and after.values.equal(before.values)

    engine.drain()
    faults.wrap(runner.graphs, "replay", lambda run, shape: (out := run(shape))._replace(logits=out.logits.roll(1, 1)))
    with pytest.raises(SelfCheckFailed, match=r"graph \(2 rows\).*right at the start"):
        recheck_graph(runner, 1)


def test_rechecks_are_rare_and_wait_for_a_pause():
    checks, busy = IdleChecks(0), range(55, 130)
    due = {now: recheck.turn for now in range(260) if (recheck := checks.due(now, idle=now not in busy))}
    assert due == {134: 0, 194: 1, 254: 2}


@pytest.mark.parametrize(("noise", "passes"), [("now and then", True), ("always", False)])
def test_among_many_ranks_only_a_mismatch_that_persists_is_a_fault(noise, passes, monkeypatch):
    """As when a library sums in another order inside a graph, and a near-tie in a router tips."""
    replay = EagerGraphs.replay

    def tipping(self, shape):
        self.replays = getattr(self, "replays", 0) + 1
        outputs = replay(self, shape)
        outputs.logits[0] *= 1.1 if noise == "always" or self.replays % 2 else 1
        return outputs

    faults.use_eager_graphs(monkeypatch)
    monkeypatch.setattr(EagerGraphs, "replay", tipping)
    with contextlib.nullcontext() if passes else pytest.raises(SelfCheckFailed, match=r"graph .* tolerance 0.02"):
        start_ranks(stock("deepseek_v3", **ALIGNED)[0], tensor_parallel_size=4)


@pytest.mark.parametrize(
    ("weight", "operation"),
    [
        ("model.layers.0.self_attn.o_proj.weight", "matmul"),
        ("model.layers.1.mlp.gate.weight", "route"),
        ("model.layers.1.mlp.experts.down_proj", "experts"),
        ("model.layers.1.input_layernorm.weight", "add_rmsnorm"),
    ],
)
def test_a_reference_that_is_itself_nan_is_a_fault(weight, operation, tmp_path):
    model = build_model("deepseek_v3")
    model.state_dict()[weight].view(-1)[1000 % model.state_dict()[weight].numel()] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(SelfCheckFailed, match=rf"rank 0: {operation} \(.*the reference is not finite"):
        LocalEngine(tmp_path)


def test_one_lost_page_shows_at_the_end_of_a_long_context():
    """It holds one key in a thousand, so among keys of equal weight nothing would show."""

    def fault(run, query, cache, plan, *rest):
        pages = plan.page_table.clone()
        pages[plan.blocks[:, END].argmax(), 0] = pages[plan.blocks[:, END].argmax(), 1]
        run(query, cache, plan._replace(page_table=pages) if plan.blocks[:, END].max() > 16000 else plan, *rest)

    folder = stock("deepseek_v3", max_position_embeddings=16384, **ALIGNED)[0]
    with pytest.raises(SelfCheckFailed, match=r"rank 0: paged_attention .*: error (0\.[2-9]|[1-9])"):
        LocalEngine(folder, faults.wrap(Ops(), "paged_attention", fault), dtype="bfloat16", max_model_len=16384)


class Specialised(Ops):
    """Its attention is wrong until the generic parameters are chosen."""

    def __init__(self, curable):
        self.runtime, self.tuning, self.curable = self, Tuning("sm90"), curable
        self.target = TARGETS["sm90"]
        self.broken = faults.wrong_last_head(Ops())

    def paged_attention(self, *arguments):
        (Ops if self.tuning.generic and self.curable else self.broken).paged_attention(*arguments)


def test_a_specialised_kernel_gives_way_to_the_generic_one_loudly(caplog):
    folder, model = stock("deepseek_v3", **ALIGNED)
    engine = LocalEngine(folder, Specialised(curable=True))
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "GENERIC KERNELS" in record.message and "paged_attention" in record.message
    assert engine.runner.limits.fallbacks == ("kernels",)
    assert_matches(model, engine.generate(random_prompts([40])))
    with pytest.raises(SelfCheckFailed, match="paged_attention"):
        LocalEngine(folder, Specialised(curable=False))


def test_verify_fails_after_a_fallback_and_names_the_kernel():
    found = report.faults(verified(stock("deepseek_v3", **ALIGNED)[0], ops=Specialised(curable=True)))
    assert (found[0].operation, found[-1].operation) == ("paged_attention", "fallback")
    assert {check.stage for check in found} == {"self-check"}


def test_verify_fails_without_the_graphs_that_were_asked_for(monkeypatch):
    def failing(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    faults.use_eager_graphs(monkeypatch)
    monkeypatch.setattr(EagerGraphs, "capture", failing)
    (fault,) = report.faults(verified(stock("deepseek_v3", **ALIGNED)[0]))
    assert fault.operation == "fallback" and "graphs" in fault.where


def test_all_ranks_fall_back_together():
    def sabotage(rank, mesh, ops):
        special = Specialised(curable=True)
        ops.runtime, ops.paged_attention = special, special.paged_attention if rank else ops.paged_attention

    runners = start_ranks(stock("deepseek_v3", **ALIGNED)[0], sabotage, tensor_parallel_size=2)
    assert [runner.model.ops.runtime.tuning.generic for runner in runners] == [True, True]


def test_the_failing_rank_is_named():
    def sabotage(rank, mesh, ops):
        if rank == 2:
            faults.wrong_last_head(ops)

    with pytest.raises(SelfCheckFailed, match="on rank 2: paged_attention"):
        start_ranks(stock("deepseek_v3", **ALIGNED)[0], sabotage, **layout_flags("dp2-tp2"))


@pytest.mark.parametrize(
    ("layout", "group", "name"),
    [("tp2", "tp", "all_reduce"), ("dp2", "dp", "reduce_scatter"), ("dp2-a2a", "world", "all_to_all")],
)
def test_a_collective_that_loses_the_end_of_large_messages(layout, group, name):
    def lossy(run, *arguments):
        out = run(*arguments)
        if out.numel() > 30_000:
            out.view(-1)[-128:] = 0
        return out

    def sabotage(rank, mesh, ops):
        if rank == 1:
            faults.wrap(getattr(mesh, group), name, lossy)

    with pytest.raises(SelfCheckFailed, match=rf"on rank 1: {name} \(\[256, 128\]"):
        start_ranks(stock("deepseek_v3", **ALIGNED)[0], sabotage, **layout_flags(layout))


def test_a_near_tie_may_go_either_way_and_a_clear_loser_may_not():
    def wrong(scores, ids, *groups):
        routing = Routing(len(ids), "sigmoid", True, 1.0, *groups)
        return bool(wrong_selections(torch.tensor([scores]), None, torch.tensor([ids]), routing))

    close, clear = [0.9, 0.5, 0.50001, 0.1], [0.9, 0.5, 0.51, 0.1]
    assert not wrong(close, [0, 1]) and not wrong(close, [2, 0])
    assert wrong(clear, [0, 1]) and wrong(close, [0, 0]) and wrong(close, [0, 4]) and wrong(close, [0, -1])
    # The last two groups tie for second place. Only if the last one wins does its best expert count.
    groups = [0.9, 0.6, 0.4, 0.4, 0.7, 0.10001]
    assert not wrong(groups, [0, 1], 3, 2) and not wrong(groups, [0, 4], 3, 2)
    assert wrong(groups, [0, 2], 3, 2) and wrong([*groups[:5], 0.2], [0, 1], 3, 2)
    assert wrong([*groups[:5], 0.0], [0, 4], 3, 2)


def test_a_gpu_tries_every_step_of_its_warm_up():
    """Its larger set of steps, run here on the CPU's operations, reaches a fault of one size only."""

    def only_at_33_to_64(run, x, *rest):
        return run(x, *rest) * (1.1 if 32 < len(x.values) <= 64 else 1)

    flags = {"max_model_len": 200, "max_num_batched_tokens": 256, "max_num_seqs": 5, "num_speculative_tokens": 1}
    runner = LocalEngine(stock("deepseek_v3", draft=True)[0], self_check=False, **flags).runner
    faults.wrap(runner.model.backend, "experts", only_at_33_to_64)
    (fault,) = [finding for finding in check_kernels(runner, every_variant=True) if not finding.deviation.ok]
    assert fault.operation == "experts" and fault.shape.startswith("float32[61, 96]")
