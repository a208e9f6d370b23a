"""The reference, one token at a time: `--deterministic` on a CPU.

BLAS picks its blocking by the batch, and vectorised functions treat a tail differently, so only the
same call on the same shapes is sure to give the same bits. Inputs are copied, because alignment counts too.
"""

import torch
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference.dense import add_residual, rmsnorm
from mlaserve.kernels.reference.sparse import Sequence, attend_lists, planned_tokens, score_sequence, sequences
from mlaserve.kernels.types import (
    START,
    Activations,
    ExpertWeights,
    IndexCache,
    IndexQueries,
    IndexSettings,
    KVCache,
    PagedPlan,
    Rotary,
    Routing,
    StreamMixing,
    Streams,
    Weight,
)


def _each(x: Tensor) -> list[Tensor]:
    return [row.clone() for row in x.split(1)]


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
    def mix_streams(update: Tensor, streams: Streams | None, mixing: StreamMixing) -> tuple[Tensor, Streams]:
        before = [None] * len(update) if streams is None else map(Streams, _each(streams.values), _each(streams.post))
        results = [Ops.mix_streams(row, own, mixing) for row, own in zip(_each(update), before, strict=True)]
        values = torch.cat([after.values for _, after in results])
        post = torch.cat([after.post for _, after in results])
        return torch.cat([mixed for mixed, _ in results]), Streams(values, post)

    @staticmethod
    def matmul(x: Activations, weight: Weight, gated: bool = False, float32: bool = False) -> Tensor:
        return torch.cat([Ops.matmul(Activations(row), weight, gated, float32) for row in _each(x.values)])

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
    def gate(x: Tensor, logits: Tensor) -> None:
        for i, (row, own_logits) in enumerate(zip(_each(x), _each(logits), strict=True)):
            Ops.gate(row, own_logits)
            x[i] = row[0]

    @staticmethod
    def route(x: Tensor, router: Weight, bias: Tensor | None, routing: Routing, valid: Tensor) -> tuple[Tensor, Tensor]:
        real = (torch.arange(len(x) // len(valid)) < valid[:, None]).view(-1, 1).int()
        ids, weights = zip(
            *(Ops.route(row, router, bias, routing, real[i]) for i, row in enumerate(_each(x))), strict=True
        )
        return torch.cat(ids), torch.cat(weights)

    @staticmethod
    def experts(
        x: Activations, ids: Tensor, weights: Tensor, held: ExpertWeights, valid: Tensor | None = None
    ) -> Tensor:
        out = torch.zeros_like(x.values)
        for i, row in enumerate(_each(x.values)[: len(ids) if valid is None else int(valid[0])]):
            out[i] = Ops.experts(Activations(row), ids[i, None], weights[i, None], held)[0]
        return out
