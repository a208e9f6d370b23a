"""The check at every start, against planted faults and against none."""

import logging
import re

import pytest
import torch
from checks import faults
from checks.rigs import ALIGNED, start_ranks

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.tuning import Tuning
from mlaserve.kernels.types import END, Routing
from mlaserve.server.checks.deviation import wrong_selections
from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.checks.selfcheck import SelfCheckFailed
from support.engines import LocalEngine, random_prompts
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
    if arguments[-1]:
        arguments[-2].fill_(-torch.inf)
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
    monkeypatch.setattr(LocalEngine, "poison_pages", lambda *_: None)
    folder, model = stock("deepseek_v3", draft=True)
    with caplog.at_level(logging.INFO):
        engine = LocalEngine(folder, num_speculative_tokens=2)
    assert re.search(r"self-check passed in [\d.]+ s: \d+ kernel calls.* 13 of 13 graphs.*error", caplog.text)
    assert not any(cache.data[[0, -1]].any() for cache in engine.runner.caches)
    assert_matches(model, engine.generate(random_prompts([3, 40]), prompt_logprobs=0))


class Specialised(Ops):
    """Its attention is wrong until the generic parameters are chosen."""

    def __init__(self, curable):
        self.runtime, self.tuning, self.curable = self, Tuning("sm90"), curable
        self.broken = faults.wrong_last_head(Ops())

    def paged_attention(self, *arguments):
        (Ops if self.tuning.generic and self.curable else self.broken).paged_attention(*arguments)


def test_a_specialised_kernel_gives_way_to_the_generic_one_loudly(caplog):
    folder, model = stock("deepseek_v3", **ALIGNED)
    engine = LocalEngine(folder, Specialised(curable=True))
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "GENERIC KERNELS" in record.message and "paged_attention" in record.message
    assert_matches(model, engine.generate(random_prompts([40])))
    with pytest.raises(SelfCheckFailed, match="paged_attention"):
        LocalEngine(folder, Specialised(curable=False))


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
    faults.wrap(runner.model.ops, "experts", only_at_33_to_64)
    (fault,) = [finding for finding in check_kernels(runner, every_variant=True) if not finding.deviation.ok]
    assert fault.operation == "experts" and fault.shape.startswith("float32[61, 96]")
