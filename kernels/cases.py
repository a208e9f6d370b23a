"""Single operations at given shapes, each with its float32 reference: what is tuned and benchmarked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.packing import live_experts
from mlaserve.kernels.reference import kda
from mlaserve.kernels.reference.compressed import attend_window
from mlaserve.kernels.reference.sparse import attend_lists
from mlaserve.kernels.samples import decode_blocks, random_cache, random_index, random_weight
from mlaserve.kernels.types import Activations, ExpertWeights, KeyMask, PagedPlan, Rotary, Routing, Weight

Calls = dict[str, Callable[[], Tensor]]
SOFTMAX_SCALE = 0.07
_CHECKED_ROWS = 24  # the reference runs on this many rows, spread over the batch
_PAGE = 64


@dataclass
class Case:
    run: Callable[[], Tensor]
    reference: Callable[[Tensor], Tensor]  # of the given rows of the result
    rows: int  # how many of the result's rows are defined
    nbytes: float  # that must be read
    operations: float  # floating-point
    tolerance: float = 1.2e-2  # of a row's length
    operands: dict[str, Any] = field(default_factory=dict)
    plan: Callable[[], object] = lambda: None  # work that all layers of a step share, to be done before `run`

    def expected(self) -> tuple[Tensor, Tensor]:
        rows = torch.linspace(0, self.rows - 1, min(self.rows, _CHECKED_ROWS)).long()
        return rows, self.reference(rows).float()

    def error(self, rows: Tensor, expected: Tensor) -> float:
        """The worst row's, as a share of the tolerance. Infinite for NaN."""
        self.plan()
        errors = (self.run()[rows] - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
        return float(errors.nan_to_num(torch.inf).max()) / self.tolerance


class Cases:
    """Builds cases for `ops`. Consecutive ones share their weights."""

    def __init__(self, ops: Ops, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        self.ops = ops
        self.device = device
        self.dtype = dtype
        self._weights: dict[tuple[str, tuple[int, int, int]], Weight] = {}

    def _weight(self, form: str, *shape: int) -> Weight:
        key = form, (shape[0], shape[1], shape[2])
        if key not in self._weights:
            self._weights = dict(list(self._weights.items())[-1:])
            self._weights[key] = self.ops.prepare(random_weight(*key, self.dtype, self.device), self.dtype)
        return self._weights[key]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def matmul(
        self,
        form: str,
        rows: int,
        columns: int,
        tokens: int,
        gated: bool = False,
        normed: bool = False,
        float32: bool = False,
    ) -> Case:
        """`normed`: the input comes from a norm, which has quantized it already."""
        weight = self._weight(form, 1, rows, columns)
        x = [Activations(self._normal(tokens, columns))]
        raw = x[0].values
        gain = torch.ones(columns, device=self.device)

        def plan() -> None:
            if normed:
                x[0] = self.ops.add_rmsnorm(raw, None, gain, 1e-6, feeds=weight)[0]

        def reference(picked: Tensor) -> Tensor:
            plan()
            return Ops.matmul(Activations(x[0].values[picked].float()), weight, gated)

        return Case(
            lambda: self.ops.matmul(x[0], weight, gated, float32), reference, tokens, weight.nbytes,
            2 * tokens * rows * columns, operands={"x": raw, "weight": weight}, plan=plan,
        )  # fmt: skip

    def route(self, count: int, hidden: int, routing: Routing, tokens: int) -> Case:
        router = self._weight("dense", 1, count, hidden)
        x = self._normal(tokens, hidden)
        valid = self._ints([tokens])
        return Case(
            lambda: self.ops.route(x, router, None, routing, valid)[1],
            lambda picked: Ops.route(x[picked], router, None, routing, valid)[1],
            *(tokens, router.nbytes, 2 * tokens * count * hidden),
        )

    def experts(
        self, form: str, count: int, top_k: int, hidden: int, width: int, tokens: int,
        *, total: int = 0, always: int = 0, skew: float = 0.0, capacity: int = 0, gate_up_form: str = "",
    ) -> Case:  # fmt: skip
        """`count` of `total` experts are here, the last `always` of them shared. Popularity falls as rank ** -skew."""
        gate_up = self._weight(gate_up_form or form, count, 2 * width, hidden)
        down = self._weight(form, count, hidden, width)
        held = ExpertWeights(gate_up, down, 0, total or count, live_experts(gate_up, down, self.dtype))
        routed = held.total - always
        rows = capacity or tokens
        merit = -skew * (torch.randperm(routed) + 1.0).log() - torch.empty(tokens, routed).exponential_().log()
        chosen = torch.cat([merit.topk(top_k).indices, torch.arange(routed, held.total).expand(tokens, -1)], 1)
        ids = chosen.int().repeat(-(-rows // tokens), 1)[:rows].to(self.device)
        x = self._normal(rows, hidden)
        weights = torch.rand(ids.shape, device=self.device)
        valid = self._ints([tokens])
        own = chosen[chosen < count]

        def reference(picked: Tensor) -> Tensor:
            return Ops.experts(Activations(x[picked]), ids[picked], weights[picked], held)

        return Case(
            lambda: self.ops.experts(Activations(x), ids, weights, held, valid), reference, tokens,
            (gate_up.nbytes + down.nbytes) * len(own.unique()) / count, 6 * len(own) * hidden * width,
            # A last-bit difference in a hidden value can move it a whole step of its quantization.
            tolerance={0: 1.5e-2, 8: 3e-2, 4: 8e-2}[down.activations.bits],
            operands={"x": x, "ids": ids, "weights": weights, "held": held},
        )  # fmt: skip

    def paged(
        self, heads: int, lengths: list[int], tokens: int = 1, fp8: bool = False,
        *, dims: tuple[int, int] = (512, 64), kv_heads: int = 0, page: int = 64,
    ) -> Case:  # fmt: skip
        """Absorbed MLA, or with `kv_heads` grouped queries. `dims` are the value's and the key part's."""
        pages = sum(-(-length // page) for length in lengths)
        stored = self.ops.fp8_dtype if fp8 else self.dtype
        cache = random_cache((pages, page, kv_heads or 1), *dims, not kv_heads, self.dtype, stored, self.device)
        table, blocks = decode_blocks(lengths, tokens, page, pages, self.device)
        query = self._normal(len(lengths) * tokens, heads, dims[1] if kv_heads else sum(dims))
        out = query.new_empty(len(query), heads, dims[0])
        lse = torch.empty(query.shape[:2], device=self.device)
        plans = [Ops.plan_paged(table, blocks, tokens, heads, cache)]

        def plan() -> None:
            plans[0] = self.ops.plan_paged(table, blocks, tokens, heads, cache)
            out.fill_(torch.nan)

        def run() -> Tensor:
            self.ops.paged_attention(query, cache, plans[0], SOFTMAX_SCALE, out, lse)
            return out

        def reference(picked: Tensor) -> Tensor:
            wide = out.float()
            few = Ops.plan_paged(table, blocks[(picked // tokens).unique()], tokens, heads, cache)
            Ops.paged_attention(query, cache, few, SOFTMAX_SCALE, wide, lse)
            return wide[picked]

        keys = sum(lengths)
        return Case(
            run, reference, len(query), keys * (cache.data[0, 0].nbytes + 8 * fp8 * (kv_heads or 1)),
            2 * keys * tokens * heads * (query.shape[2] + dims[0]), plan=plan,
            operands={"query": query, "cache": cache, "table": table, "lengths": self._ints(lengths)},
        )  # fmt: skip

    def _sparse_plan(self, blocks: int, tokens: int, length: int, shared: bool) -> tuple[PagedPlan, int]:
        """And the pool's pages. If `shared`, the blocks are a prompt's chunk. Else each has a sequence of its own."""
        pages = -(-length // _PAGE) * (1 if shared else blocks)
        table, rows = decode_blocks([length] * (1 if shared else blocks), tokens, _PAGE, pages, self.device)
        rows = rows.expand(blocks, -1).clone()
        rows[:, t.FIRST] = torch.arange(blocks, device=self.device) * tokens
        return PagedPlan(table, rows, tokens), pages

    def index_scores(
        self, heads: int, dim: int, blocks: int, tokens: int, length: int, fp8: bool = True, shared: bool = False
    ) -> Case:
        """Each of `blocks` has `tokens`, which end a context of `length`."""
        plan, pages = self._sparse_plan(blocks, tokens, length, shared)
        stored = self.ops.fp8_dtype if fp8 else self.dtype
        queries, cache = random_index(blocks * tokens, heads, dim, (pages, _PAGE), stored, self.device)
        seen_by_all = length - tokens + 1

        def reference(picked: Tensor) -> Tensor:
            few = plan._replace(blocks=plan.blocks[picked // tokens])
            rows = torch.arange(len(picked)) * tokens + picked % tokens
            return Ops.score_index(queries, cache, few, 0)[rows, :seen_by_all]

        return Case(
            lambda: self.ops.score_index(queries, cache, plan, 1)[:, :seen_by_all], reference, blocks * tokens,
            pages * _PAGE * (cache.data[0, 0].nbytes + 4), 2 * blocks * tokens * length * heads * dim,
            operands={"queries": queries, "cache": cache, "plan": plan},
        )  # fmt: skip

    def sparse(
        self, heads: int, blocks: int, tokens: int, length: int, top_k: int, fp8: bool = False,
        *, dims: tuple[int, int] = (512, 64), shared: bool = False,
    ) -> Case:  # fmt: skip
        """Like `index_scores`. Every token has selected at random."""
        plan, pages = self._sparse_plan(blocks, tokens, length, shared)
        stored = self.ops.fp8_dtype if fp8 else self.dtype
        cache = random_cache((pages, _PAGE, 1), *dims, True, self.dtype, stored, self.device)
        query = self._normal(blocks * tokens, heads, sum(dims))
        out = query.new_empty(len(query), heads, dims[0])
        lists = plan.blocks.new_empty(len(query), top_k)
        if not query.is_meta:
            Ops.select_top(torch.rand(len(query), length, device=self.device), plan, _PAGE, lists)

        def run() -> Tensor:
            self.ops.sparse_attention(query, cache, plan, lists, None, SOFTMAX_SCALE, out)
            return out

        return Case(
            run, lambda picked: attend_lists(query[picked], cache, lists[picked], None, SOFTMAX_SCALE), len(query),
            lists.numel() * (cache.data[0, 0].nbytes + 8 * fp8), 2 * lists.numel() * heads * (sum(dims) + dims[0]),
            operands={"cache": cache}, plan=lambda: out.fill_(torch.nan),
        )  # fmt: skip

    def window(
        self, heads: int, tokens: int, window: int, top_k: int, fp8: bool = False, *, dims: tuple[int, int] = (512, 64)
    ) -> Case:
        """One chunk, far into its sequence, whose tokens have each selected at random. `dims`: a head, and its end."""
        dim, rope = dims
        ratio = 4
        pages = -(-8 * top_k // _PAGE)
        _, cache = random_index(1, 1, dim, (pages, _PAGE), self.ops.fp8_dtype if fp8 else self.dtype, self.device)
        lists = self._ints([0]).new_empty(tokens, top_k).random_(pages * _PAGE)
        entries = t.Entries(cache, ratio, ratio * _PAGE, lists[:0], lists)
        positions = self._ints(range(ratio * top_k, ratio * top_k + tokens))
        places = t.TokenPlaces(positions, positions, self._ints([0] * tokens), self._ints([0]))
        settings = t.WindowSettings(window, torch.zeros(heads, device=self.device), SOFTMAX_SCALE, 1e-6)
        rotary = Rotary(torch.rand(ratio * top_k + tokens, rope, device=self.device), True)
        tensors = self._normal(tokens, heads, dim), self._normal(tokens, dim), self._normal(1, window, dim)
        return Case(
            lambda: self.ops.window_attention(*tensors, places, entries, settings, rotary),
            lambda picked: attend_window(*tensors, places, entries, settings, rotary, picked.to(self.device)),
            tokens, lists.numel() * cache.data[0, 0].nbytes, 4 * tokens * (window + top_k) * heads * dim,
        )  # fmt: skip

    def kda(self, heads: int, dim: int, rows: int, width: int, lower_bound: float | None, chunk: int = 2048) -> Case:
        """Decode rows of `width` tokens, or chunks where that is 0. `plan` puts the states back as they were."""
        length = width or chunk
        inputs = kda.KdaInputs(*(self._normal(rows * length, size * heads) for size in (3 * dim, dim, 1)))
        rates = torch.ones(heads, device=self.device)
        gate = kda.KdaGate(rates, self._normal(heads * dim).float() - 4, lower_bound)
        before = self._normal(heads, dim, dim).float() / 10
        log = ((2 * width - 1, heads, 3, dim), (2 * width - 1, 1)) if width > 1 else ()
        state = kda.KdaState(*(before.new_zeros(rows, *shape) for shape in (before.shape, *log)))
        spans = self._ints([(row * length, (row + 1) * length, 1, row) for row in range(rows)])
        name = "kda_decode" if width else "kda_prefill"

        def run(ops: Ops = self.ops, spans: Tensor = spans) -> Tensor:
            out = torch.empty_like(inputs.forget)
            getattr(ops, name)(inputs, gate, state, kda.Sequences(spans, width), out)
            return out

        def reset() -> None:
            state.matrices.copy_(before)
            for tensor in state[1:]:
                if tensor is not None:
                    tensor.zero_()

        def reference(picked: Tensor) -> Tensor:
            reset()
            return run(Ops(), spans[(picked // length).unique()])[picked]

        operations = 8 * rows * length * before.numel()
        return Case(run, reference, rows * length, 2 * state.matrices.nbytes, operations, plan=reset)

    def prefill(
        self, heads: int, sizes: list[int], dims: tuple[int, int, int] = (128, 64, 128), masked: bool = False
    ) -> Case:
        """`masked`: each query skips about half of the keys."""
        nope, rope, width = dims
        tokens = sum(sizes)
        query = self._normal(tokens, heads, nope + rope)
        shared = self._normal(tokens, rope)
        key, value = self._normal(tokens, heads, nope + width).tensor_split([nope], 2)
        firsts = [sum(sizes[:index]) for index in range(len(sizes))]
        segments = self._ints([(first, size, first, size) for first, size in zip(firsts, sizes, strict=True)])
        out = query.new_empty(tokens, heads, width)
        lse = torch.empty(query.shape[:2], device=self.device)

        bits = segments.new_empty(tokens, -(-max(sizes) // 32)).random_() | 1 if masked else None

        def mask(segments: Tensor) -> KeyMask | None:
            return None if bits is None else KeyMask(bits, segments.new_zeros(len(segments)))

        own_mask = mask(segments)

        def run() -> Tensor:
            self.ops.prefill_attention(query, key, shared, value, segments, SOFTMAX_SCALE, out, lse, False, own_mask)
            return out

        def reference(picked: Tensor) -> Tensor:
            starts = [max(first for first in firsts if first <= row) for row in picked.tolist()]
            alone = self._ints([(row, 1, at, row + 1 - at) for row, at in zip(picked.tolist(), starts, strict=True)])
            wide = torch.zeros_like(out, dtype=torch.float32)
            lse.fill_(-torch.inf)
            Ops.prefill_attention(query, key, shared, value, alone, SOFTMAX_SCALE, wide, lse, True, mask(alone))
            return wide[picked]

        return Case(
            run, reference, tokens, query.nbytes + 2 * out.nbytes, sum(size**2 for size in sizes) * heads * sum(dims),
            operands={"query": query, "key": key, "shared": shared, "value": value, "sizes": sizes},
            plan=lambda: out.fill_(torch.nan),
        )  # fmt: skip

    def absorb(self, heads: int, tokens: int, nope: int = 128, rope: int = 64, latent: int = 512) -> Case:
        query = self._normal(tokens, heads, nope + rope)
        up = self._normal(heads, nope, latent)
        positions = self._ints([0] * tokens)
        rotary = Rotary(torch.ones(1, rope, device=self.device), True)
        return Case(
            lambda: self.ops.absorb_query(query, up, positions, rotary),
            lambda picked: Ops.absorb_query(query[picked].float(), up.float(), positions[picked], rotary),
            *(tokens, up.nbytes, 2 * tokens * up.numel()),
        )

    def expand(self, heads: int, tokens: int, value: int = 128, latent: int = 512) -> Case:
        mixed, up, out = (
            self._normal(*s) for s in ((tokens, heads, latent), (heads, value, latent), (tokens, heads, value))
        )

        def run() -> Tensor:
            self.ops.expand_values(mixed, up, out)
            return out

        return Case(
            run, lambda picked: torch.einsum("thl,hvl->thv", mixed[picked].float(), up.float()),
            tokens, up.nbytes, 2 * tokens * up.numel(), plan=lambda: out.fill_(torch.nan),
        )  # fmt: skip
