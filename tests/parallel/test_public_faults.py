"""Faults that were reported against other servers. Each scenario passes, and fails once its fault is planted."""

import threading

import pytest
import torch
import torch.nn.functional as F

from mlaserve.kernels.formats import UNQUANTIZED
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.reference import attention
from mlaserve.kernels.types import ExpertWeights, Weight
from mlaserve.models.layers.exchange import Exchange
from mlaserve.models.layout import share
from mlaserve.models.mesh import RankGroup
from mlaserve.server.ipc.messages import ResetPrefixCache
from parallel.workloads import KIMI_FLAGS, KIMI_SHAPE, assert_agrees, hits_among_fresh_prompts
from support.checkpoints import errors_against
from support.engines import ProcessEngine, random_prompts
from support.ranks import Crew, ThreadEngine, interpreted_ops, layout_flags
from support.stock import assert_matches, stock


def test_aiter_1455_kimi_at_dp2_tp4_with_prefix_hits_among_fresh_prompts():
    folder, model = stock("kimi_k2", "int4", **KIMI_SHAPE)
    with ProcessEngine(folder, **layout_flags("dp2-tp4"), **KIMI_FLAGS) as engine:
        assert_matches(model, hits_among_fresh_prompts(engine))
        assert all(group.prefix_hits for group in engine.stats)
        engine.send(ResetPrefixCache())
        assert_agrees(engine, folder, model)


def test_aiter_1455_planted_an_empty_context_gets_weight_in_the_merge(monkeypatch):
    def faulty(query, key, shared_key, value, segments, scale, out, lse, context, mask):
        attention.prefill_attention(query, key, shared_key, value, segments, scale, out, lse, context, mask)
        fresh = torch.full((len(query),), context)
        for first, tokens, *_ in segments.tolist():
            fresh[first : first + tokens] = False
        out[fresh] *= lse[fresh].sigmoid()[..., None]  # merged with zeros whose log-sum-exp is 0, not -inf

    monkeypatch.setattr(Ops, "prefill_attention", staticmethod(faulty))
    folder, model = stock("kimi_k2", "int4", **KIMI_SHAPE)
    replies = hits_among_fresh_prompts(ThreadEngine(folder, "dp2-tp4", **KIMI_FLAGS))
    with pytest.raises(AssertionError, match="mean error"):
        assert_matches(model, replies[1::2])


def decode_128_heads_at_tp4(spoil=lambda ops: None):
    """Through the Triton decode kernel, unless a GPU keeps the interpreter off."""

    def ops(rank):
        made = Ops() if torch.cuda.is_available() else interpreted_ops("plan_paged", "paged_attention")
        spoil(made)
        return made

    folder, model = stock("deepseek_v3", num_attention_heads=128, hidden_size=128, num_hidden_layers=1)
    engine = ThreadEngine(folder, "tp4", ops)
    assert engine.runners[0].model.layers[0].mixer.heads == 32
    return errors_against(model, engine.generate(random_prompts([3, 70]), max_tokens=3)).mean()


def test_aiter_1468_128_heads_at_tp4(poisoned):
    assert decode_128_heads_at_tp4() < 1e-4


def test_aiter_1468_planted_the_kernel_knows_only_16_heads():
    def spoil(ops):
        def faulty(query, cache, plan, scale, out, lse):
            attend(query, cache, plan, scale, out, lse)
            out[:, 16:] = 0

        attend, ops.paged_attention = ops.paged_attention, faulty

    assert decode_128_heads_at_tp4(spoil) > 1e-2


class SharedMemoryGroup(RankGroup):
    """An all-to-all between threads, which is all that the dispatch uses."""

    def __init__(self, index, posts, barrier):
        super().__init__(len(posts), index)
        self.posts, self.barrier = posts, barrier

    def all_to_all(self, x, out):
        self.posts[self.index] = x.chunk(self.size)
        self.barrier.wait()
        torch.cat([sections[self.index] for sections in self.posts], out=out)
        self.barrier.wait()
        return out


class LosesSmallRounds(SharedMemoryGroup):
    """What was seen upstream: zeros, where the valid rows are a tiny part of the buffer."""

    def all_to_all(self, x, out):
        super().all_to_all(x, out)
        return out.zero_() if out.untyped_storage().nbytes() > 100 * out.nbytes else out


class Dispatch:
    EXPERTS, TOP_K, HIDDEN, WIDTH, CAPACITY = 192, 8, 16, 8, 512

    def __init__(self, ranks, kind=SharedMemoryGroup):
        self.generator, self.crew = torch.Generator().manual_seed(ranks), Crew(ranks)
        self.gate_up = torch.randn(self.EXPERTS, 2 * self.WIDTH, self.HIDDEN, generator=self.generator) / 4
        self.down = torch.randn(self.EXPERTS, self.HIDDEN, self.WIDTH, generator=self.generator) / 3
        posts, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
        sizes = self.EXPERTS, self.TOP_K, self.HIDDEN, self.CAPACITY, torch.device("cpu"), torch.float32
        self.exchanges = [Exchange(kind(rank, posts, barrier), *sizes) for rank in range(ranks)]

    def round(self, counts):
        """The valid rows' results, and what plain PyTorch makes of them. Padding and the buffers are poisoned."""
        shape = len(counts), max(counts)
        real = torch.arange(shape[1]) < torch.tensor(counts)[:, None]
        x = torch.randn(*shape, self.HIDDEN, generator=self.generator).masked_fill(~real[..., None], torch.nan)
        weights, ids = torch.rand(*shape, self.EXPERTS, generator=self.generator).topk(self.TOP_K)
        ids = ids.int().masked_fill(~real[..., None], -1)

        def on_rank(rank):
            exchange, own = self.exchanges[rank], share(self.EXPERTS, len(counts), rank)
            for tokens, routes in zip(exchange.tokens, exchange.routes, strict=True):
                tokens.fill_(torch.nan)
                routes.fill_(own.start + 1)  # would pass for a choice of one of this rank's experts
            matrices = (Weight(UNQUANTIZED, whole[own.start : own.stop]) for whole in (self.gate_up, self.down))
            held = ExpertWeights(*matrices, own.start, self.EXPERTS, torch.ones(len(own), dtype=torch.int32))
            return exchange.run(x[rank], ids[rank], weights[rank], None, lambda *routed: Ops.experts(*routed, held))

        gate, up = torch.einsum("th,tkwh->tkw", x[real], self.gate_up[ids[real]]).chunk(2, -1)
        expected = torch.einsum("tkw,tkhw,tk->th", F.silu(gate) * up, self.down[ids[real]], weights[real])
        return torch.stack(self.crew.each(on_rank))[real], expected

    def alternate(self):
        ranks, buffers = len(self.exchanges), [exchange.tokens[0].data_ptr() for exchange in self.exchanges]
        for turn in range(20):
            torch.testing.assert_close(*self.round([24 - (rank + turn) % 7 for rank in range(ranks)]))
            torch.testing.assert_close(*self.round([int((rank + turn) % 8 == 0) for rank in range(ranks)]))
        assert buffers == [exchange.tokens[0].data_ptr() for exchange in self.exchanges]


@pytest.mark.parametrize("ranks", [16, 32])
def test_vllm_53108_big_and_small_rounds_on_reused_dispatch_buffers(ranks):
    Dispatch(ranks).alternate()


@pytest.mark.parametrize("ranks", [16, 32])
def test_vllm_53108_planted_small_rounds_come_back_as_zeros(ranks):
    dispatch = Dispatch(ranks, LosesSmallRounds)
    with pytest.raises(AssertionError, match="not close"):
        dispatch.alternate()
    assert dispatch.round([1] * ranks)[0].isnan().any(1).all(), "the sentinel must mark every such token"


def test_combine_follows_the_senders_routing_when_ranks_hold_unequal_tokens():
    torch.testing.assert_close(*Dispatch(4).round([5, 0, 1, 9]))


def test_traffic_follows_the_steps_tokens_and_not_the_buffers():
    class Counting(SharedMemoryGroup):
        def all_to_all(self, x, out):
            sent.append(x.nbytes)
            return super().all_to_all(x, out)

    dispatch, totals = Dispatch(4, Counting), []
    for tokens in (1, 16):
        sent = []
        dispatch.round([tokens] * 4)
        totals.append(sum(sent))
    assert totals[1] == 16 * totals[0] > 0


def test_more_tokens_than_the_dispatch_buffers_hold_are_refused():
    with pytest.raises(ValueError, match="513 tokens a rank exceed the dispatch buffers' 512"):
        Dispatch(2).round([513, 1])
