"""Faults in the kernels of the models with KDA, in the form of `kernel_mutants.py`."""

import torch
from checks.kernel_mutants import mutant

DEPLOYMENTS = ("kimi_k3", "glm5_next")


@mutant("plan_sequences", "kimi_k3")
def every_request_gets_the_first_state_slot(run, places, *rest):
    return run(places._replace(state_slots=torch.zeros_like(places.state_slots)), *rest)


@mutant("short_conv", "kimi_k3")
def the_convolution_forgets_the_last_step(run, x, weight, ring, *rest):
    run(x, weight, ring.zero_(), *rest)


@mutant("kda_prefill", "kimi_k3")
def prefill_leaves_the_state_transposed(run, inputs, gate, state, sequences, out):
    """ROCm/ATOM#1750: prefill and decode could disagree on its layout."""
    run(inputs, gate, state, sequences, out)
    for first, end, _, slot in sequences.spans.tolist():
        if end > first:
            state.matrices[slot] = state.matrices[slot].mT.clone()


@mutant("kda_prefill", "kimi_k3")
def the_last_short_tile_of_a_chunk_gives_nan(run, inputs, gate, state, sequences, out):
    """vllm-project/vllm#50649."""
    run(inputs, gate, state, sequences, out)
    for first, end, *_ in sequences.spans.tolist():
        out[end - (end - first) % 64 : end] = torch.nan


@mutant("kda_decode", "kimi_k3")
def decode_ignores_the_bound_on_the_decay(run, inputs, gate, *rest):
    run(inputs, gate._replace(lower_bound=None), *rest)


@mutant("kda_decode", "glm5_next")
def drafts_enter_the_state_at_once(run, inputs, gate, state, sequences, out):
    run(inputs, gate, state, sequences._replace(width=0), out)


@mutant("gated_norm", "kimi_k3")
def the_output_norm_has_no_gain(run, x, gate, weight, *rest):
    return run(x, gate, torch.ones_like(weight), *rest)


@mutant("mix_blocks", "kimi_k3")
def all_blocks_weigh_the_same(run, x, residual, blocks, mixing, feeds):
    return run(x, residual, blocks, mixing._replace(query=mixing.query * 0), feeds)


@mutant("matmul", "kimi_k3")
def situ_is_plain_swiglu(run, x, weight, gated, float32, limit):
    return run(x, weight, gated, float32, None)


@mutant("pool_keys", "glm5_next")
def pooled_keys_ignore_their_positions(run, rows, ring, places, pooling, cache):
    run(rows, ring, places, pooling._replace(position_bias=pooling.position_bias * 0), cache)


@mutant("list_tokens", "glm5_next")
def pages_are_taken_to_be_as_short_as_those_of_the_keys(run, chosen, places, page_table, page_size, size):
    """vllm-project/vllm#54359 and #56380."""
    return run(chosen, places._replace(positions=places.positions // size), page_table, page_size // size, size)
