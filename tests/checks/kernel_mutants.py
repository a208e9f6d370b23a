"""Faults in every family of kernels. Each is `fault(run, *arguments)`, in the place of an operation of any device."""

from dataclasses import replace
from typing import NamedTuple

import torch

from mlaserve.kernels import types as t
from mlaserve.kernels.formats import FP8
from mlaserve.kernels.types import Activations


class KernelMutant(NamedTuple):
    operation: str
    deployment: str  # a key of `mutation.DEPLOYMENTS`
    fault: object


MUTANTS = {}


def mutant(operation, deployment="bf16"):
    def register(fault):
        MUTANTS[fault.__name__] = KernelMutant(operation, deployment, fault)
        return fault

    return register


def scaled(weight, factor):
    return replace(weight, scale=weight.scale * factor)


# Embedding, sums and norms


@mutant("embed")
def embedding_is_5_percent_large(run, ids, table, first, scale):
    return run(ids, table, first, scale * 1.05)


@mutant("embed")
def embedding_lacks_its_last_row(run, ids, table, *rest):
    return run(ids, table[:-1], *rest)


@mutant("add", "dp2-a2a")
def sum_skips_the_last_columns(run, x, other):
    other[:, -8:] = 0
    return run(x, other)


@mutant("add_rmsnorm")
def norm_loses_the_residual_past_row_64(run, x, residual, *rest):
    if residual is not None:
        residual = residual.clone()
        residual[64:] = 0
    return run(x, residual, *rest)


@mutant("add_rmsnorm")
def norm_averages_over_a_padded_width(run, x, residual, weight, *rest):
    return run(x, residual, weight * 1.07, *rest)


# Products


@mutant("matmul")
def noise_in_all_rows_but_three(run, x, *rest):
    out = run(x, *rest)
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    noise[[0, len(out) * 5 // 8, -1]] = 0
    return out * (1 + 0.1 * noise) if len(out) > 100 else out


@mutant("matmul", "fp8")
def one_tile_is_never_written(run, *arguments):
    out = run(*arguments)
    out[96:112, 32:48] = 0
    return out


@mutant("matmul", "fp8")
def the_last_columns_are_dropped(run, x, *rest):
    values = x.values.clone()
    values[:, -4:] = 0
    return run(Activations(values), *rest)


@mutant("matmul", "fp8")
def fp8_products_are_4_percent_small(run, x, weight, *rest):
    return run(x, scaled(weight, 0.96) if weight.format is FP8 else weight, *rest)


@mutant("matmul")
def gate_and_up_change_places(run, x, weight, gated, *rest):
    return run(x, replace(weight, data=weight.data.roll(weight.rows // 2, 1)) if gated else weight, gated, *rest)


@mutant("matmul", "float32")
def products_are_50_millionths_large(run, *arguments):
    """Under every tolerance, and too slight to matter."""
    return run(*arguments) * (1 + 5e-5)


# Routing


@mutant("route")
def router_ignores_its_bias(run, x, router, bias, *rest):
    return run(x, router, None, *rest)


@mutant("route")
def router_ignores_its_groups(run, x, router, bias, routing, *rest):
    return run(x, router, bias, routing._replace(top_groups=routing.groups), *rest)


@mutant("route")
def one_token_gets_its_neighbours_experts(run, *arguments):
    ids, weights = run(*arguments)
    if len(ids) > 100:
        ids[37] = ids[38]
    return ids, weights


@mutant("route")
def shares_are_not_renormalized(run, x, router, bias, routing, *rest):
    return run(x, router, bias, routing._replace(renormalize=False), *rest)


@mutant("assign_slots", "balanced")
def copies_are_looked_up_one_slot_on(run, ids, slots, first_row):
    bounds, listed = slots.table.tensor_split([slots.experts + 1])
    return run(ids, slots._replace(table=torch.cat([bounds, listed.roll(1)])), first_row)


# Experts


@mutant("experts", "fp8")
def every_fp8_experts_scale_is_12_percent_off(run, x, ids, weights, held, *valid):
    return run(x, ids, weights, held._replace(down=scaled(held.down, 1.12)), *valid)


@mutant("experts", "mxfp4")
def every_mxfp4_experts_scale_is_12_percent_off(run, x, ids, weights, *rest):
    return run(x, ids, weights * 1.12, *rest)


@mutant("experts", "int4")
def every_int4_experts_gate_is_4_percent_off(run, x, ids, weights, held, *valid):
    return run(x, ids, weights, held._replace(gate_up=scaled(held.gate_up, 1.04)), *valid)


@mutant("experts", "mxfp4")
def one_of_eight_experts_is_dropped(run, x, ids, *rest):
    ids = ids.clone()
    ids[:, 7] = -1
    return run(x, ids, *rest)


@mutant("experts", "mxfp4")
def one_token_loses_one_of_eight_experts(run, x, ids, *rest):
    ids = ids.clone()
    ids[41:42, 3] = -1
    return run(x, ids, *rest)


@mutant("experts", "fp8")
def one_expert_stands_in_for_another(run, x, ids, *rest):
    return run(x, torch.where(ids == 5, 6, ids), *rest)


@mutant("experts")
def expert_rows_past_128_are_zero(run, *arguments):
    out = run(*arguments)
    out[128:] = 0
    return out


@mutant("experts", "int4")
def nibbles_change_places(run, x, ids, weights, held, *valid):
    data = held.down.data
    return run(x, ids, weights, held._replace(down=replace(held.down, data=data << 4 | data >> 4)), *valid)


# Rotation and the cache


@mutant("rotate")
def prompt_queries_turn_one_position_late(run, x, positions, rotary):
    run(x, (positions - 1).clamp(min=0), rotary)


@mutant("store_latent", "long")
def key_positions_wrap_at_2048(run, *arguments):
    *settings, positions, rotary, slots, cache = arguments
    run(*settings, positions % 2048, rotary, slots, cache)


@mutant("store_latent", "mxfp4")
def cache_scales_are_6_percent_large(run, *arguments):
    *_, slots, cache = arguments
    run(*arguments)
    cache.scales.flatten(0, 1)[slots.clamp(min=0)] *= torch.where(slots >= 0, 1.06, 1.0)[:, None, None]


@mutant("store_latent")
def a_write_spills_into_the_slot_before(run, *arguments):
    *_, slots, cache = arguments
    run(*arguments)
    cache.data.flatten(0, 1)[(slots[:1] - 1).clamp(min=0), :, -16:] = 9


@mutant("store_grouped", "gqa")
def query_and_key_norms_change_places(run, projected, norms, *rest):
    run(projected, norms[::-1], *rest)


# Attention


@mutant("absorb_query")
def decode_queries_are_not_turned(run, query, key_up, positions, rotary):
    return run(query, key_up, positions * 0, rotary)


@mutant("expand_values")
def two_heads_values_change_places(run, mixed, value_up, out):
    run(mixed, value_up, out)
    out[:, 1:3] = out[:, 1:3].flip(1)


@mutant("paged_attention", "long")
def pages_past_2100_tokens_wrap_around(run, query, cache, plan, *rest):
    pages, first = plan.page_table.clone(), 2100 // cache.data.shape[1] + 1
    pages[:, first:] = pages[:, : pages.shape[1] - first].clone()
    run(query, cache, plan._replace(page_table=pages), *rest)


@mutant("paged_attention", "gqa")
def the_pools_last_page_wraps_around(run, query, cache, plan, *rest):
    run(query, cache, plan._replace(page_table=plan.page_table % (len(cache.data) - 1)), *rest)


@mutant("paged_attention", "mxfp4")
def decode_softmax_is_10_percent_sharp(run, query, cache, plan, scale, *rest):
    run(query, cache, plan, scale * 1.1, *rest)


@mutant("paged_attention", "drafts")
def a_token_sees_its_draft(run, query, cache, plan, *rest):
    splits = plan.splits and plan.splits._replace(work=_one_position_later(plan.splits.work))
    run(query, cache, plan._replace(blocks=_one_position_later(plan.blocks), splits=splits), *rest)


def _one_position_later(blocks):
    later = blocks.clone()
    later[:, t.POSITION] += 1
    return later


@mutant("paged_attention", "gqa")
def one_head_of_one_prompt_token_is_wrong(run, query, cache, plan, scale, out, lse):
    run(query, cache, plan, scale, out, lse)
    out[77:78, 3] *= -1


@mutant("prefill_attention")
def context_replaces_the_chunk(run, *arguments):
    *_, lse, context, _ = arguments
    if context:
        lse.fill_(-torch.inf)
    run(*arguments)


@mutant("prefill_attention")
def the_rotary_scores_are_halved(run, query, key, shared_key, *rest):
    run(query, key, shared_key / 2, *rest)


@mutant("prefill_attention", "fp8")
def one_tile_of_one_head_is_stale(run, *arguments):
    run(*arguments)
    out = arguments[6]
    if len(out) > 48:
        out[32:48, 1] = out[16:32, 1]


# Sparse attention and hyper-connections


@mutant("store_index", "sparse")
def the_indexer_rotates_the_other_pairs(run, query, key, weights, settings, positions, rotary, *rest):
    other = rotary._replace(adjacent_pairs=not rotary.adjacent_pairs)
    return run(query, key, weights, settings, positions, other, *rest)


@mutant("store_index", "sparse")
def the_index_keys_norm_has_no_bias(run, query, key, weights, settings, *rest):
    return run(query, key, weights, settings._replace(bias=settings.bias * 0), *rest)


@mutant("score_index", "sparse")
def scores_past_256_positions_are_zero(run, *arguments):
    scores = run(*arguments)
    scores[:, 256:] = 0
    return scores


@mutant("score_index", "sparse")
def negative_head_weights_lose_their_sign(run, queries, *rest):
    return run(queries._replace(weights=queries.weights.abs()), *rest)


@mutant("select_top", "sparse")
def top_k_sees_only_the_first_300_scores(run, scores, *rest):
    scores = scores.clone()
    scores[:, 300:] = -1e9
    run(scores, *rest)


@mutant("sparse_attention", "sparse")
def the_last_listed_entry_is_skipped(run, query, cache, plan, lists, *rest):
    lists = lists.clone()
    lists[:, -1] = -1
    run(query, cache, plan, lists, *rest)


@mutant("prefill_attention", "sparse")
def prefill_ignores_the_selection(run, *arguments):
    run(*arguments[:-1], None)


@mutant("sparse_attention", "streams")
def sinks_are_ignored(run, query, cache, plan, lists, sinks, *rest):
    run(query, cache, plan, lists, None, *rest)


@mutant("gate", "streams")
def the_gate_is_half_as_steep(run, x, logits):
    run(x, logits / 2)


@mutant("mix_streams", "streams")
def updates_are_added_to_the_streams_at_half_size(run, update, streams, mixing, *rest):
    return run(update, streams, mixing._replace(magnitude=mixing.magnitude / 2), *rest)


# The ends of a step


@mutant("gather", "drafts")
def drafts_repeat_their_position(run, table, rows, page_size, draft, inputs):
    blocks = run(table, rows, page_size, draft, inputs)
    if not draft:
        width = table.pending.shape[1]
        positions = inputs.positions[: len(rows) * width].view(-1, width)
        positions[:, 1:] = positions[:, :1]
    return blocks


def _ignoring(name, field, column, neutral):
    def fault(run, logits, table, rows, positions):
        values = getattr(table, field).clone()
        values[:, column] = neutral
        return run(logits, table._replace(**{field: values}), rows, positions)

    MUTANTS[f"sampling_ignores_{name}"] = KernelMutant("sample", "bf16", fault)


_ignoring("the_temperature", "floats", t.TEMPERATURE, 1.0)
_ignoring("top_k", "integers", t.TOP_K, 0)
_ignoring("top_p", "floats", t.TOP_P, 1.0)
_ignoring("min_p", "floats", t.MIN_P, 0.0)
_ignoring("the_repetition_penalty", "floats", t.REPETITION, 1.0)
_ignoring("the_presence_penalty", "floats", t.PRESENCE, 0.0)
_ignoring("the_frequency_penalty", "floats", t.FREQUENCY, 0.0)
_ignoring("min_tokens", "integers", t.MIN_LENGTH, 0)
_ignoring("the_grammars_mask", "integers", t.MASKED, 0)
_ignoring("the_seed", "integers", t.SEED_LOW, 12345)


@mutant("commit", "drafts")
def every_draft_is_accepted(run, table, rows, decoding, sampled):
    width, count = table.pending.shape[1], int(decoding)
    table.pending[rows[:count].long(), 1:] = sampled[: count * width].view(-1, width)[:, :-1]
    return run(table, rows, decoding, sampled)


@mutant("commit", "drafts")
def no_draft_is_accepted(run, table, *rest):
    table.pending[:, 1:] = 0
    return run(table, *rest)


@mutant("commit")
def generated_tokens_are_not_counted(run, table, *rest):
    return run(table._replace(token_stats=table.token_stats.clone()), *rest)
