"""Faults in the kernels of DeepSeek-V4 and V4.1, in the form of `kernel_mutants.py`."""

import torch
from checks.kernel_mutants import mutant

from mlaserve.kernels import types as t
from mlaserve.kernels.reference.rings import keep_rows

DEPLOYMENTS = ("v4", "v41")


@mutant("mix_streams", "v4")
def sinkhorn_stops_after_one_round(run, update, streams, mixing, *rest):
    return run(update, streams, mixing._replace(sinkhorn_iterations=1), *rest)


@mutant("mix_streams", "v41")
def an_input_is_mixed_with_its_own_weights(run, update, streams, mixing, *rest):
    return run(update, streams, mixing._replace(delayed=mixing.projection is None), *rest)


@mutant("normalize_latents", "v4")
def window_entries_are_rotated_one_position_early(run, projected, gains, eps, positions, *rest):
    return run(projected, gains, eps, (positions - 1).clamp(min=0), *rest)


@mutant("pool_entries", "v4")
def pooling_ignores_its_bias(run, rows, ring, places, pooling, *rest):
    run(rows, ring, places, pooling._replace(bias=None), *rest)


@mutant("pool_entries", "v4")
def pooling_reads_another_requests_ring(run, rows, ring, places, *rest):
    run(rows, ring, places._replace(state_slots=torch.zeros_like(places.state_slots)), *rest)


@mutant("index_queries", "v4")
def index_queries_stop_turning_at_position_200(run, query, weights, scale, positions, *rest):
    """vllm-project/vllm#52109: retrieval failed silently past some length."""
    return run(query, weights, scale, positions.clamp(max=200), *rest)


@mutant("plan_entries", "v4")
def a_token_sees_an_entry_that_a_later_one_closes(run, plan, *rest):
    blocks = plan.blocks.clone()
    blocks[:, t.POSITION] += 1
    return run(plan._replace(blocks=blocks), *rest)


@mutant("block_maxima", "v41")
def the_newest_block_is_not_pinned(run, *arguments):
    return run(*arguments).nan_to_num(posinf=-1e9)


@mutant("window_attention", "v4")
def the_window_is_one_token_short(run, query, current, ring, places, entries, settings, *rest):
    return run(query, current, ring, places, entries, settings._replace(window=settings.window - 1), *rest)


@mutant("window_attention", "v4")
def heavily_compressed_entries_are_left_out(run, query, current, ring, places, entries, *rest):
    return run(query, current, ring, places, entries if entries and entries.ratio < 128 else None, *rest)


@mutant("window_attention", "v4")
def the_compressors_ring_is_not_written(run, *arguments):
    return run(*arguments[:-1], arguments[-1][:1])


@mutant("window_attention", "v4")
def the_ring_is_written_before_it_is_read(run, query, current, ring, places, *rest):
    keep_rows(places, rest[-1])
    return run(query, current, ring, places, *rest)


@mutant("keep_rows", "v41")
def the_memorys_ring_is_written_one_position_late(run, places, pairs):
    run(places._replace(positions=places.positions + 1), pairs)


@mutant("grouped_matmul", "v4")
def groups_get_their_neighbours_matrix(run, x, *rest):
    return run(x.roll(1, 1), *rest)


@mutant("matmul", "v4")
def the_shared_expert_is_not_clamped(run, x, weight, gated, float32, limit):
    return run(x, weight, gated, float32, None)


@mutant("experts", "v4")
def the_shared_experts_last_columns_are_not_added(run, *arguments):
    more = arguments[-1]().clone()
    more[:, -8:] = 0
    return run(*arguments[:-1], lambda: more)


@mutant("route", "v4")
def the_table_of_hashed_routing_is_ignored(run, *arguments):
    return run(*arguments[:-1], None)


@mutant("hash_ngrams", "v41")
def ngrams_forget_the_last_step(run, ids, ring, *rest):
    return run(ids, torch.zeros_like(ring), *rest)


@mutant("read_rows", "v41")
def a_rows_first_scale_serves_all_of_it(run, rows, table, dtype):
    return run(rows, table._replace(scales=table.scales[:, :1].contiguous()), dtype)


@mutant("add_memory", "v41")
def the_memorys_gate_ignores_its_weights(run, update, streams, memory, weight, eps):
    return run(update, streams, memory, torch.ones_like(weight), eps)
