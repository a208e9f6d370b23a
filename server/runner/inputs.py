"""From a plan to the tensors that the step function reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.models.batch import Expanded
from mlaserve.models.model import Model
from mlaserve.server.ipc.wire import GRAPH_CHUNKS, SAMPLE, Chunk, Plan
from mlaserve.server.runner.table import Table
from mlaserve.server.runner.transfer import upload

Segment = tuple[int, int, int, int]  # first query, queries, first key, keys
CONTEXT_KEYS = 16384  # cached tokens that MLA expands at a time
_LONGEST_ABSORBED = 128  # up to here, absorbing a chunk costs less than expanding its context


class StepInputs(NamedTuple):
    valid: Tensor  # [replicas]: real tokens
    valid_sequences: Tensor  # [replicas]
    decode_rows: Tensor  # then -1, in a graph's step
    decoding: Tensor  # [1]: how many of them are real
    rows: Tensor  # the real decode rows, then the rows of chunks that sample, then -1; as many in every replica
    sampling: int  # of those rows, a graph's padding included
    # The rest is absent from a graph of decode rows alone.
    tokens: Tensor | None = None  # the fields of `TokenInputs`, [4, tokens + 1], with padding for the decode rows
    following: Tensor | None = None  # [tokens + 1]: each prompt token's successor, where it is known
    picks: Tensor | None = None  # the tokens whose successors are sampled; padding names the spare last one
    prompt_blocks: tuple[Tensor, int] | None = None  # for paged attention, and the tokens in each
    paged_tokens: int = 0
    expanded: Expanded | None = None
    offsets: tuple[int, ...] = ()  # of each chunk among the tokens


def expands_prompts(model: Model) -> bool:
    return model.attention.latent and not model.ops.deterministic


def step_inputs(plan: Plan, model: Model, table: Table, page_size: int, buffer: Tensor | None = None) -> StepInputs:
    """For one shape of graph, they have the same sizes and the same addresses in `buffer` whatever the plan."""
    if plan.graph is None or plan.graph.mixed:
        return _mixed_inputs(plan, model, table, page_size, buffer)
    decode = np.frombuffer(plan.replicas[model.mesh.dp.index].decode, np.int32)
    arrays: list[ArrayLike] = [plan.tokens, plan.sequences, _padded(decode, plan.graph.size, -1), [len(decode)]]
    valid, sequences, rows, decoding = upload(arrays, model.device, buffer)
    return StepInputs(valid, sequences, rows, decoding, rows, len(rows))


def _padded(values: ArrayLike, size: int, fill: int) -> np.ndarray:
    known = np.asarray(values, np.int32)
    return np.concatenate([known, np.full((size - len(known), *known.shape[1:]), fill, np.int32)])


def _mixed_inputs(plan: Plan, model: Model, table: Table, page_size: int, buffer: Tensor | None) -> StepInputs:
    """In a graph all chunks attend through the pages, the one way whose launches do not depend on the lengths."""
    own = plan.replicas[model.mesh.dp.index]
    graph = plan.graph
    pages = table.host_pages
    chunks = own.chunks
    decode = np.frombuffer(own.decode, np.int32)
    width = table.requests.pending.shape[1]
    size = graph.size if graph else max(plan.tokens)

    def slots(row: int, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop, dtype=np.int32)
        return pages[row, positions // page_size] * page_size + positions % page_size

    def expands(chunk: Chunk) -> bool:
        short_with_context = chunk.start > 0 and chunk.size <= _LONGEST_ABSORBED
        return expands_prompts(model) and not graph and not short_with_context

    tokens = np.zeros((4, size + 1), np.int32)
    following = np.zeros(size + 1, np.int32)
    ids, positions, token_slots, token_rows = tokens
    tokens[2:] = -1
    block_tokens = model.ops.prompt_block_tokens(model.attention.heads // model.attention.kv_heads)
    offsets = [0] * len(chunks)
    blocks = [np.zeros((0, t.BLOCK_FIELDS), np.int32)]
    segments = list[Segment]()
    passes: list[tuple[list[np.ndarray], list[Segment]]] = []
    cursor = paged_tokens = len(decode) * width
    pass_keys = CONTEXT_KEYS
    for index, chunk in sorted(enumerate(chunks), key=lambda pair: expands(pair[1])):
        part = slice(cursor, cursor + chunk.size)
        end = chunk.start + chunk.size
        ids[part] = np.frombuffer(chunk.tokens, np.int32)
        positions[part] = np.arange(chunk.start, end)
        following[part] = np.append(ids[part][1:], chunk.following)
        token_slots[part] = slots(chunk.row, chunk.start, end)
        token_rows[part] = chunk.row
        if expands(chunk):
            first = cursor - paged_tokens
            done = 0
            segments.append((first, chunk.size, first, chunk.size))
            while done < chunk.start:
                if pass_keys == CONTEXT_KEYS:
                    passes.append(([], []))
                    pass_keys = 0
                count = min(chunk.start - done, CONTEXT_KEYS - pass_keys)
                passes[-1][0].append(slots(chunk.row, done, done + count))
                passes[-1][1].append((first, chunk.size, pass_keys, count))
                done = done + count
                pass_keys = pass_keys + count
        else:
            blocks.append(_blocks(chunk, cursor, block_tokens))
            paged_tokens = part.stop
        offsets[index] = cursor
        cursor = part.stop

    sampled = [
        (chunk.row, at + chunk.size - 1) for chunk, at in zip(chunks, offsets, strict=True) if chunk.following == SAMPLE
    ]
    rows = [*decode.tolist(), *(row for row, _ in sampled)]
    picks = [*range(len(decode) * width), *(last for _, last in sampled)]
    all_blocks = np.concatenate(blocks)
    decode_room = len(decode)
    row_room = max(plan.sequences)
    pick_room = len(picks)
    block_room = len(all_blocks)
    if graph:
        most_rows = len(pages)
        paged_tokens = size
        block_room = size // block_tokens + GRAPH_CHUNKS
        decode_room = min(size // width, most_rows)
        row_room = min(decode_room + GRAPH_CHUNKS, most_rows, size)
        pick_room = min(decode_room * width + GRAPH_CHUNKS, size)
    uploaded = upload(
        [
            *(plan.tokens, plan.sequences, _padded(decode, decode_room, -1), [len(decode)]),
            *(_padded(rows, row_room, -1), tokens, following, _padded(picks, pick_room, size)),
            *(_padded(all_blocks, block_room, 0), segments),
            *(array for keys, spans in passes for array in (np.concatenate(keys), spans)),
        ],
        model.device,
        buffer,
    )
    valid, sequences, decode_rows, decoding, device_rows, device_tokens, device_following, *rest = uploaded
    device_picks, device_blocks, device_segments, *rest = rest
    contexts = list(zip(rest[::2], rest[1::2], strict=True))
    return StepInputs(
        valid,
        sequences,
        decode_rows,
        decoding,
        device_rows,
        sampling=row_room if graph else len(rows),
        tokens=device_tokens,
        following=device_following,
        picks=device_picks,
        prompt_blocks=(device_blocks, block_tokens) if block_room else None,
        paged_tokens=paged_tokens,
        expanded=Expanded(slice(paged_tokens, cursor), device_segments, contexts) if segments else None,
        offsets=tuple(offsets),
    )


def _blocks(chunk: Chunk, first: int, block_tokens: int) -> np.ndarray:
    """Late blocks have the most keys, so they go first."""
    starts = np.arange(0, chunk.size, block_tokens)[::-1]
    blocks = np.zeros((len(starts), t.BLOCK_FIELDS), np.int32)
    blocks[:, t.ROW] = chunk.row
    blocks[:, t.FIRST] = first + starts
    blocks[:, t.POSITION] = chunk.start + starts
    blocks[:, t.TOKENS] = np.minimum(chunk.size - starts, block_tokens)
    blocks[:, t.END] = blocks[:, t.POSITION] + blocks[:, t.TOKENS]
    return blocks
