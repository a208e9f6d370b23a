"""From a plan to the tensors that the step function reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.types import PagedPlan
from mlaserve.models.batch import Context, Expanded
from mlaserve.models.model import Model
from mlaserve.models.specs import CONTEXT_KEYS
from mlaserve.server.ipc.wire import GRAPH_CHUNKS, SAMPLE, Chunk, Plan
from mlaserve.server.runner.table import Table
from mlaserve.server.runner.transfer import upload

_LONGEST_ABSORBED = 128  # up to here, absorbing a chunk costs less than expanding its context


class PromptInputs(NamedTuple):
    """What a step with chunks needs beyond its decode rows."""

    tokens: Tensor  # the fields of `TokenInputs`, [4, tokens + 1], with padding for the decode rows
    following: Tensor  # [tokens + 1]: each prompt token's successor, where it is known
    sample_indices: Tensor  # the tokens whose successors are sampled; padding names the spare last one
    blocks: Tensor | None  # for paged attention
    block_tokens: int  # the most in a block
    paged_tokens: int
    expanded: Expanded | None

    def at_samples(self, per_token: Tensor) -> Tensor:
        return per_token.index_select(0, self.sample_indices.clamp(max=len(per_token) - 1))


class StepInputs(NamedTuple):
    valid: Tensor  # [replicas]: real tokens
    valid_sequences: Tensor  # [replicas]
    decode_rows: Tensor  # then -1, in a graph's step
    decoding: Tensor  # [1]: how many of them are real
    rows: Tensor  # the real decode rows, then the rows of chunks that sample, then -1; as many in every replica
    sampling: int  # of those rows, a graph's padding included
    prompts: PromptInputs | None = None  # None: a graph of decode rows alone
    offsets: tuple[int, ...] = ()  # of each chunk among the tokens


class _Segment(NamedTuple):
    """A row of `prefill_attention`'s segments."""

    first_query: int
    queries: int
    first_key: int
    keys: int


class _Pass(NamedTuple):
    """What becomes a `Context`."""

    slots: list[np.ndarray]
    segments: list[_Segment]
    starts: list[int]


class _Room(NamedTuple):
    """The sizes that a mixed step's lists are padded to."""

    decode_rows: int
    rows: int
    samples: int
    blocks: int


def longest_expanded(model: Model) -> int:
    """A chunk may be expanded if it ends by this position."""
    if model.ops.deterministic:
        return 0
    return min((shape.longest_expanded for shape in model.paged_shapes), default=0)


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


class _Layout:
    """Lays chunks out behind the decode rows' tokens: first all that attend through the pages, then the expanded."""

    def __init__(self, size: int, decode_tokens: int, pages: np.ndarray, page_size: int, block_tokens: int) -> None:
        self._pages = pages
        self._page_size = page_size
        self._block_tokens = block_tokens
        self.tokens = np.zeros((len(t.TokenInputs._fields), size + 1), np.int32)
        self._ids, self._positions, self._slots, self._rows = self.tokens
        self._slots[:] = -1
        self._rows[:] = -1
        self.following = np.zeros(size + 1, np.int32)
        self.end = decode_tokens
        self.paged_tokens = decode_tokens
        self.blocks = [np.zeros((0, t.BLOCK_FIELDS), np.int32)]
        self.segments: list[_Segment] = []
        self.expanded: list[Chunk] = []
        self.passes: list[_Pass] = []
        self._pass_keys = CONTEXT_KEYS  # in the last pass

    def add_paged(self, chunk: Chunk) -> None:
        self.blocks.append(_blocks(chunk, self.end, self._block_tokens))
        self._add_tokens(chunk)
        self.paged_tokens = self.end

    def add_expanded(self, chunk: Chunk) -> None:
        first = self.end - self.paged_tokens
        self.segments.append(_Segment(first, chunk.size, first, chunk.size))
        self.expanded.append(chunk)
        done = 0
        while done < chunk.start:
            if self._pass_keys == CONTEXT_KEYS:
                self.passes.append(_Pass([], [], []))
                self._pass_keys = 0
            count = min(chunk.start - done, CONTEXT_KEYS - self._pass_keys)
            slots, segments, starts = self.passes[-1]
            starts.append(done)
            slots.append(self._kv_slots(chunk.row, done, done + count))
            segments.append(_Segment(first, chunk.size, self._pass_keys, count))
            done += count
            self._pass_keys += count
        self._add_tokens(chunk)

    def expanded_blocks(self) -> np.ndarray:
        firsts = (self.paged_tokens + segment.first_query for segment in self.segments)
        pairs = zip(self.expanded, firsts, strict=True)
        return np.concatenate([_blocks(chunk, first, self._block_tokens) for chunk, first in pairs])

    def _add_tokens(self, chunk: Chunk) -> None:
        part = slice(self.end, self.end + chunk.size)
        stop = chunk.start + chunk.size
        self._ids[part] = np.frombuffer(chunk.tokens, np.int32)
        self._positions[part] = np.arange(chunk.start, stop)
        self._slots[part] = self._kv_slots(chunk.row, chunk.start, stop)
        self._rows[part] = chunk.row
        self.following[part] = np.append(self._ids[part][1:], chunk.following)
        self.end = part.stop

    def _kv_slots(self, row: int, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop, dtype=np.int32)
        return self._pages[row, positions // self._page_size] * self._page_size + positions % self._page_size


def _mixed_inputs(plan: Plan, model: Model, table: Table, page_size: int, buffer: Tensor | None) -> StepInputs:
    """In a graph all chunks attend through the pages, the one way whose launches do not depend on the lengths."""
    own = plan.replicas[model.mesh.dp.index]
    decode = np.frombuffer(own.decode, np.int32)
    decode_len = table.requests.pending.shape[1]
    size = plan.graph.size if plan.graph else max(plan.tokens)
    block_tokens = min((shape.block_tokens for shape in model.paged_shapes), default=size)
    expanded_end = 0 if plan.graph else longest_expanded(model)

    short = sum(chunk.size for chunk in own.chunks if chunk.start and chunk.size <= _LONGEST_ABSORBED)
    longest_absorbed = _LONGEST_ABSORBED if all(short <= shape.most_absorbed for shape in model.paged_shapes) else 0

    def expands(chunk: Chunk) -> bool:
        return chunk.start + chunk.size <= expanded_end and (chunk.start == 0 or chunk.size > longest_absorbed)

    layout = _Layout(size, len(decode) * decode_len, table.host_pages, page_size, block_tokens)
    offsets = [0] * len(own.chunks)
    for index, chunk in sorted(enumerate(own.chunks), key=lambda pair: expands(pair[1])):
        offsets[index] = layout.end
        (layout.add_expanded if expands(chunk) else layout.add_paged)(chunk)

    rows = decode.tolist()
    sample_indices = list(range(len(decode) * decode_len))
    for chunk, offset in zip(own.chunks, offsets, strict=True):
        if chunk.following == SAMPLE:
            rows.append(chunk.row)
            sample_indices.append(offset + chunk.size - 1)
    blocks = np.concatenate(layout.blocks)
    if plan.graph:
        room = _graph_room(size, len(table.host_pages), decode_len, block_tokens)
    else:
        room = _Room(len(decode), max(plan.sequences), len(sample_indices), len(blocks))

    arrays: dict[str, ArrayLike] = {
        "valid": plan.tokens,
        "valid_sequences": plan.sequences,
        "decode_rows": _padded(decode, room.decode_rows, -1),
        "decoding": [len(decode)],
        "rows": _padded(rows, room.rows, -1),
        "tokens": layout.tokens,
        "following": layout.following,
        "sample_indices": _padded(sample_indices, room.samples, size),
        "blocks": _padded(blocks, room.blocks, 0),
        "segments": layout.segments,
    }
    selecting = any(shape.selects for shape in model.paged_shapes)
    if layout.expanded:
        arrays["starts"] = [chunk.start for chunk in layout.expanded]
        arrays["expanded_blocks"] = layout.expanded_blocks() if selecting else []
    pass_arrays = [array for own in layout.passes for array in (np.concatenate(own.slots), own.segments, own.starts)]
    uploaded = upload([*arrays.values(), *pass_arrays], model.device, buffer)
    device = dict(zip(arrays, uploaded, strict=False))
    pass_tensors = uploaded[len(arrays) :]

    expanded = None
    if layout.expanded:
        expanded = Expanded(
            tokens=slice(layout.paged_tokens, layout.end),
            segments=device["segments"],
            starts=device["starts"],
            contexts=[Context(*pass_tensors[at : at + 3]) for at in range(0, len(pass_tensors), 3)],
            blocks=PagedPlan(table.requests.pages, device["expanded_blocks"], block_tokens) if selecting else None,
        )
    prompts = PromptInputs(
        tokens=device["tokens"],
        following=device["following"],
        sample_indices=device["sample_indices"],
        blocks=device["blocks"] if room.blocks else None,
        block_tokens=block_tokens,
        paged_tokens=size if plan.graph else layout.paged_tokens,
        expanded=expanded,
    )
    return StepInputs(
        valid=device["valid"],
        valid_sequences=device["valid_sequences"],
        decode_rows=device["decode_rows"],
        decoding=device["decoding"],
        rows=device["rows"],
        sampling=room.rows if plan.graph else len(rows),
        prompts=prompts,
        offsets=tuple(offsets),
    )


def _graph_room(size: int, table_rows: int, decode_len: int, block_tokens: int) -> _Room:
    decode_rows = min(size // decode_len, table_rows)
    return _Room(
        decode_rows=decode_rows,
        rows=min(decode_rows + GRAPH_CHUNKS, table_rows, size),
        samples=min(decode_rows * decode_len + GRAPH_CHUNKS, size),
        blocks=size // block_tokens + GRAPH_CHUNKS,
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
