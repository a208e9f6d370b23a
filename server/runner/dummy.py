"""Made-up steps, which between them use every kernel variant and as much memory as any real step can."""

from collections.abc import Iterator, Sequence

import numpy as np

from mlaserve.models.specs import CONTEXT_KEYS
from mlaserve.server.ipc.messages import MAX_LOGPROBS, Sampling
from mlaserve.server.ipc.wire import CLEAR, SAMPLE, Admit, Chunk, Copy, GraphShape, Plan, ReplicaPlan
from mlaserve.server.runner.graphs import graph_shapes
from mlaserve.server.runner.inputs import longest_expanded
from mlaserve.server.runner.runner import Runner

# The shortest chunk whose context is expanded. Where its tiles just fill the chip, only the second's context is split.
EXPANDED_CHUNKS = 129, 257


def dummy_plan(
    runner: Runner,
    decoding: int,
    chunks: Sequence[tuple[int, int]] = (),
    scored: bool = False,
    graph: GraphShape | None = None,
) -> Plan:
    """The same step in every replica: `decoding` rows, then (start, size) chunks. Rows repeat if there are too few."""
    limits = runner.limits
    replicas = runner.config.data_parallel_size
    rows = [index % limits.max_seqs for index in range(decoding + len(chunks))]
    generator = np.random.default_rng(0)
    plan = ReplicaPlan(np.array(rows[:decoding], np.int32).tobytes())
    for row, (start, size) in zip(rows[decoding:], chunks, strict=True):
        tokens = generator.integers(runner.model.config.vocab_size, size=size, dtype=np.int32).tobytes()
        plan.chunks.append(Chunk(row, start, tokens, SAMPLE, MAX_LOGPROBS if scored else None))
    plan.admits = [Admit(row, 1, Sampling(max_tokens=limits.max_model_len - 1), row, b"") for row in set(rows)]
    if rows and runner.state_layout.slot_bytes:  # all rows share the first state slot, as they do the first page
        plan.copies = [Copy("state_slots", CLEAR, 0), Copy("state_slots", 0, 0)]
    plan.logprobs = [(index, MAX_LOGPROBS) for index in range(len(rows) if scored else 0)]
    total = decoding * runner.decode_len + sum(size for _, size in chunks)
    return Plan([plan] * replicas, [total] * replicas, [len(rows)] * replicas, graph)


def _powers_of_two(most: int) -> list[int]:
    return sorted({min(2**exponent, most) for exponent in range(most.bit_length() + 1)})


def _filling(tokens: int, start: int, longest: int) -> list[tuple[int, int]]:
    return [(start, min(longest, tokens - done)) for done in range(0, tokens, longest)]


def every_variant(runner: Runner) -> Iterator[Plan]:
    """Kernels are chosen by counts rounded up to powers of two, so each kind of count takes each such value."""
    limits = runner.limits
    page = runner.config.page_size
    longest = limits.max_model_len - 1
    expanded_end = longest_expanded(runner.model)
    for rows in {*_powers_of_two(limits.max_seqs), *(max(2**e // runner.decode_len, 1) for e in range(14))}:
        if rows <= limits.max_seqs:
            yield dummy_plan(runner, rows)
    for tokens in _powers_of_two(limits.max_tokens):
        yield dummy_plan(runner, 0, _filling(tokens, 0, longest), scored=tokens <= 1024)
        if longest > 1:  # with context: chunks that are absorbed, then ones that are expanded
            start = min(page, longest // 2)
            yield dummy_plan(runner, 0, _filling(tokens, start, min(128, longest - start))[: limits.max_seqs])
            yield dummy_plan(runner, 0, _filling(tokens, start, longest - start))
        if 0 < expanded_end < longest:  # on either side of that position
            yield dummy_plan(runner, 0, _filling(tokens, 0, expanded_end)[: limits.max_seqs])
            yield dummy_plan(runner, 0, _filling(tokens, expanded_end, longest - expanded_end)[: limits.max_seqs])
    contexts = _powers_of_two(min(CONTEXT_KEYS, limits.max_model_len))
    for size in EXPANDED_CHUNKS:
        fitting = [tokens for tokens in contexts if tokens + size <= longest and size <= limits.max_tokens]
        for tokens in fitting if size == EXPANDED_CHUNKS[0] else fitting[-1:]:
            yield dummy_plan(runner, 0, [(tokens, size)])
    if not runner.config.enforce_eager:
        yield from (dummy_plan(runner, 0, graph=shape) for shape in graph_shapes(limits) if shape.mixed)


def largest_prefill(runner: Runner) -> Plan:
    limits = runner.limits
    size = max(min(limits.max_tokens, limits.max_model_len // 2), 1)
    start = min(CONTEXT_KEYS, limits.max_model_len - 1 - size)
    return dummy_plan(runner, 0, _filling(limits.max_tokens, max(start, 0), size), scored=True)


def largest_decode(runner: Runner) -> Plan:
    return dummy_plan(runner, runner.limits.max_seqs, scored=True)
