"""The reference, one token at a time: `--deterministic` on a CPU.

BLAS picks its blocking by the batch, and vectorised functions treat a tail differently, so only the
same call on the same shapes is sure to give the same bits. Inputs are copied, because alignment counts too.
"""

from collections import abc

import torch
from torch import Tensor

from mlaserve.kernels.formats import Limit
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference import kda, pooled
from mlaserve.kernels.reference.compressed import attend_window, closing_tokens, store_entries
from mlaserve.kernels.reference.dense import add_residual, rmsnorm
from mlaserve.kernels.reference.sparse import Sequence, attend_lists, planned_tokens, score_sequence, sequences
from mlaserve.kernels.types import (
    START,
    Activations,
    BlockMixing,
    Entries,
    ExpertWeights,
    HashedChoice,
    IndexCache,
    IndexQueries,
    IndexSettings,
    KeyPooling,
    KVCache,
    PagedPlan,
    Pooling,
    Rotary,
    Routing,
    StreamMixing,
    Streams,
    TokenPlaces,
    Weight,
    WindowSettings,
)


def _each(x: Tensor) -> list[Tensor]:
    return [row.clone() for row in x.split(1)]


def _each_of_streams(streams: Streams) -> list[Streams]:
    return list(map(Streams, _each(streams.values), _each(streams.weights)))


class RowwiseOps(Ops):
    deterministic = True

    def prompt_block_tokens(self, group: int) -> int:
        return 1

    @staticmethod
    def add_rmsnorm(
        x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float = 1.0, feeds: Weight | None = None
    ) -> tuple[Activations, Tensor]:
        total = add_residual(x, residual, scale)
        return Activations(torch.cat([rmsnorm(row, weight, eps) for row in _each(total)])), total

    @staticmethod
    def mix_streams(
        update: Tensor, streams: Streams | None, mixing: StreamMixing, gain: Tensor, feeds: Weight | None = None
    ) -> tuple[Activations, Streams]:
        before = [None] * len(update) if streams is None else _each_of_streams(streams)
        results = [Ops.mix_streams(row, own, mixing, gain) for row, own in zip(_each(update), before, strict=True)]
        values = torch.cat([after.values for _, after in results])
        weights = torch.cat([after.weights for _, after in results])
        return Activations(torch.cat([normed.values for normed, _ in results])), Streams(values, weights)

    @staticmethod
    def mix_blocks(
        x: Tensor, residual: Tensor | None, blocks: Tensor, mixing: BlockMixing, feeds: Weight | None = None
    ) -> tuple[Activations, Tensor]:
        total = add_residual(x, residual, 1.0)
        normed = [Ops.mix_blocks(row, None, blocks[i, None], mixing)[0].values for i, row in enumerate(_each(total))]
        return Activations(torch.cat(normed)), total

    @staticmethod
    def short_conv(x: Tensor, weight: Tensor, ring: Tensor, sequences: kda.Sequences, out: Tensor) -> None:
        kda.convolve(x, weight, ring, sequences, out, at_once=1)

    @staticmethod
    def kda_prefill(
        inputs: kda.KdaInputs, gate: kda.KdaGate, state: kda.KdaState, sequences: kda.Sequences, out: Tensor
    ) -> None:
        kda.recur(inputs, gate, state, sequences, out, at_once=1)

    @staticmethod
    def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, slots: Tensor) -> Tensor:
        rows = enumerate(zip(_each(x), _each(gate), strict=True))
        return torch.cat([Ops.gated_norm(row, own_gate, weight, eps, slots[i, None]) for i, (row, own_gate) in rows])

    @staticmethod
    def matmul(
        x: Activations, weight: Weight, gated: bool = False, float32: bool = False, swiglu_limit: Limit = None
    ) -> Tensor:
        return torch.cat(
            [Ops.matmul(Activations(row), weight, gated, float32, swiglu_limit) for row in _each(x.values)]
        )

    @staticmethod
    def store_latent(
        projected: Tensor,
        query_norm: Tensor | None,
        latent_norm: Tensor,
        eps: float,
        positions: Tensor,
        rotary: Rotary,
        slots: Tensor,
        cache: KVCache,
    ) -> None:
        for i, row in enumerate(_each(projected)):
            Ops.store_latent(row, query_norm, latent_norm, eps, positions[i, None], rotary, slots[i, None], cache)
            projected[i] = row[0]

    @staticmethod
    def store_grouped(
        projected: Tensor,
        norms: tuple[Tensor, Tensor] | None,
        eps: float,
        positions: Tensor,
        rotary: Rotary,
        slots: Tensor,
        cache: KVCache,
    ) -> None:
        for i, row in enumerate(_each(projected)):
            Ops.store_grouped(row, norms, eps, positions[i, None], rotary, slots[i, None], cache)
            projected[i] = row[0]

    @staticmethod
    def absorb_query(query: Tensor, key_up: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
        return torch.cat([Ops.absorb_query(q, key_up, positions[i, None], rotary) for i, q in enumerate(_each(query))])

    @staticmethod
    def paged_attention(query: Tensor, cache: KVCache, plan: PagedPlan, scale: float, out: Tensor, lse: Tensor) -> None:
        singles = [
            [row, first + i, 1, position + i, min(position + i + 1, end)]
            for row, first, tokens, position, end in plan.blocks[:, :START].tolist()
            for i in range(tokens)
        ]
        if singles:
            Ops.paged_attention(query, cache, PagedPlan(plan.page_table, torch.tensor(singles), 1), scale, out, lse)

    @staticmethod
    def expand_values(mixed: Tensor, value_up: Tensor, out: Tensor) -> None:
        for i, row in enumerate(_each(mixed)):
            Ops.expand_values(row, value_up, out[i, None])

    @staticmethod
    def merge_partials(message: Tensor, out: Tensor) -> None:
        for i in range(len(out)):
            Ops.merge_partials(message[:, i, None].clone(memory_format=torch.contiguous_format), out[i, None])

    @staticmethod
    def store_index(
        query: Tensor,
        key: Tensor,
        weights: Tensor,
        settings: IndexSettings,
        positions: Tensor,
        rotary: Rotary,
        slots: Tensor,
        cache: IndexCache,
    ) -> IndexQueries:
        results = []
        for i, (own_query, own_key, own_weights) in enumerate(zip(*map(_each, (query, key, weights)), strict=True)):
            place = positions[i, None], rotary, slots[i, None], cache
            results.append(Ops.store_index(own_query, own_key, own_weights, settings, *place))
            key[i] = own_key[0]
        values = torch.cat([result.values.view(torch.uint8) for result in results]).view(cache.data.dtype)
        return IndexQueries(values, torch.cat([result.weights for result in results]))

    @staticmethod
    def score_index(queries: IndexQueries, cache: IndexCache, plan: PagedPlan, top_k: int) -> Tensor:
        scores = Ops.score_index(queries, cache, plan, top_k)  # for the shape
        for sequence in sequences(plan):
            for i, visible in enumerate(sequence.visible.tolist()):
                if visible > top_k:
                    own = sequence.tokens[i, None], sequence.score_rows[i, None], sequence.visible[i, None]
                    alone = Sequence(*own, sequence.pages, visible)
                    scores[alone.score_rows, :visible] = score_sequence(queries, cache, alone)
        return scores

    @staticmethod
    def sparse_attention(
        query: Tensor, cache: KVCache, plan: PagedPlan, lists: Tensor, sinks: Tensor | None, scale: float, out: Tensor
    ) -> None:
        for token in planned_tokens(plan).tolist():
            out[token] = attend_lists(query[token, None].clone(), cache, lists[token, None], sinks, scale)[0]

    @staticmethod
    def pool_keys(rows: Tensor, ring: Tensor, places: TokenPlaces, pooling: KeyPooling, cache: IndexCache) -> None:
        for token in pooled.closers(places, len(pooling.position_bias)).view(-1, 1):
            pooled.store_keys(rows, ring, places, pooling, cache, token)

    @staticmethod
    def gate(x: Tensor, logits: Tensor) -> None:
        for i, (row, own_logits) in enumerate(zip(_each(x), _each(logits), strict=True)):
            Ops.gate(row, own_logits)
            x[i] = row[0]

    @staticmethod
    def normalize_latents(
        projected: Tensor,
        gains: tuple[Tensor, Tensor],
        eps: float,
        positions: Tensor,
        rotary: Rotary,
        feeds: Weight | None = None,
    ) -> tuple[Activations, Tensor]:
        rows = enumerate(_each(projected))
        results = [Ops.normalize_latents(row, gains, eps, positions[i, None], rotary) for i, row in rows]
        return Activations(torch.cat([latent.values for latent, _ in results])), torch.cat([e for _, e in results])

    @staticmethod
    def pool_entries(
        rows: Tensor,
        ring: Tensor | None,
        places: TokenPlaces,
        pooling: Pooling,
        rotary: Rotary,
        cache: IndexCache,
        page_size: int,
        unrotated: Tensor | None = None,
    ) -> None:
        if unrotated is not None:
            unrotated.zero_()
        for token in closing_tokens(places, pooling.ratio).split(1):
            store_entries(rows, ring, places, pooling, rotary, cache, page_size, unrotated, token)

    @staticmethod
    def window_attention(
        query: Tensor,
        current: Tensor,
        ring: Tensor,
        places: TokenPlaces,
        entries: Entries | None,
        settings: WindowSettings,
        rotary: Rotary,
        kept: abc.Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        out = query.new_empty(query.shape)
        for token in (places.rows >= 0).nonzero():
            out[token] = attend_window(query, current, ring, places, entries, settings, rotary, token).to(out.dtype)
        Ops.keep_rows(places, kept)
        return out

    @staticmethod
    def grouped_matmul(x: Tensor, weight: Weight, feeds: Weight | None = None) -> Activations:
        return Activations(torch.cat([Ops.grouped_matmul(row, weight).values for row in _each(x)]))

    @staticmethod
    def add_memory(update: Tensor, streams: Streams, memory: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = zip(_each(update), _each_of_streams(streams), _each(memory), strict=True)
        return torch.cat([Ops.add_memory(*row, weight, eps) for row in rows])

    @staticmethod
    def route(
        x: Tensor,
        router: Weight,
        bias: Tensor | None,
        routing: Routing,
        valid: Tensor,
        hashed: HashedChoice | None = None,
    ) -> tuple[Tensor, Tensor]:
        real = (torch.arange(len(x) // len(valid)) < valid[:, None]).view(-1, 1).int()
        results = [
            Ops.route(row, router, bias, routing, real[i], hashed and hashed._replace(ids=hashed.ids[i, None]))
            for i, row in enumerate(_each(x))
        ]
        ids, weights = zip(*results, strict=True)
        return torch.cat(ids), torch.cat(weights)

    @staticmethod
    def experts(
        x: Activations,
        ids: Tensor,
        weights: Tensor,
        held: ExpertWeights,
        valid: Tensor | None = None,
        addend: abc.Callable[[], Tensor] | None = None,
    ) -> Tensor:
        out = torch.zeros_like(x.values)
        for i, row in enumerate(_each(x.values)[: len(ids) if valid is None else int(valid[0])]):
            out[i] = Ops.experts(Activations(row), ids[i, None], weights[i, None], held)[0]
        return Ops.add(out, addend()) if addend else out
