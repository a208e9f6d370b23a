"""The kernels over peer memory, with real concurrency between the ranks. See `support.peers`."""

import pytest
import torch

from mlaserve.kernels.formats import FP8, MXFP4
from mlaserve.kernels.gpu.peers import collectives, dispatch
from mlaserve.kernels.gpu.quantize import quantized
from mlaserve.kernels.reference.dense import add_rmsnorm
from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.layout import share
from mlaserve.models.mesh import ordered_sum
from support.interpreter import GPU
from support.peers import DISPATCH_PROGRAMS, POLL, linked

EXPECTED = {
    collectives.one_shot: lambda parts, rank: ordered_sum(parts),
    collectives.two_shot: lambda parts, rank: ordered_sum(parts),
    collectives.all_gather: lambda parts, rank: parts.flatten(0, 1),
    collectives.reduce_scatter: lambda parts, rank: ordered_sum(parts).chunk(len(parts))[rank],
    collectives.broadcast: lambda parts, rank: parts[0],
}


def same_bits(got, wanted):
    return got.shape == wanted.shape and torch.equal(got.view(torch.uint8), wanted.contiguous().view(torch.uint8))


def feeding(form, width, rig):
    if form is None:
        return None
    data = torch.zeros(1, 16, width * form.bits // 8, dtype=torch.uint8)
    data = data.view(rig.runtime.target.fp8_dtype) if form is FP8 else data
    return Weight(form, data, column_group=form.group, activations=form)


@pytest.mark.parametrize(("ranks", "dtype"), [(2, "float32"), (3, "bfloat16"), (8, "float16")])
def test_collectives_equal_the_sum_in_rank_order(ranks, dtype):
    """Grids change from round to round, a rank lags, and a message is spoiled once it is sent (ROCm/aiter#3514)."""
    widths = [6] if ranks == 8 and not GPU else [6, 1100]
    rounds = [(kernel, torch.randn(ranks, ranks, width)) for kernel in EXPECTED for width in widths]
    rounds = [(kernel, parts.to(getattr(torch, dtype))) for kernel, parts in rounds]

    def job(links):
        results = []
        for turn, (kernel, parts) in enumerate(rounds):
            if turn % ranks == links.rank:
                rig.delay()
            sent = parts[links.rank].clone()
            results.append(kernel(links, sent))
            sent.fill_(torch.nan)
        return results

    with linked(ranks) as rig:
        for rank, results in enumerate(rig.each(job)):
            for (kernel, parts), got in zip(rounds, results, strict=True):
                assert same_bits(got, EXPECTED[kernel](parts, rank)), (kernel.__name__, parts.shape, rank)
        assert not any(rig.stalled)


def test_any_bits_are_gathered_from_any_view():
    parts = torch.tensor([[0, 0, 0, 0, 0, 255, 255, 255, 255], [7, 0, 0, 0, 128, 1, 2, 3, 4]], dtype=torch.uint8)
    with linked(2) as rig:
        for got in rig.each(lambda links: collectives.all_gather(links, parts[links.rank, 1:])):
            assert torch.equal(got, parts[:, 1:].flatten())


@pytest.mark.parametrize(
    ("ranks", "rows", "width", "form"),
    [(2, 3, 384, FP8), (3, 1, 200, None), (2, 1, 256, MXFP4), (8, 1, 7168, FP8)],
    ids=["fp8", "odd", "mxfp4", "r1"],
)
def test_the_fused_norm(ranks, rows, width, form):
    parts = torch.randn(ranks, rows, width).bfloat16()
    residual, gain = torch.randn(rows, width).bfloat16(), torch.randn(width).bfloat16()
    wanted, wanted_stream = add_rmsnorm(ordered_sum(parts), residual, gain, 1e-6, 0.5)
    with linked(ranks) as rig:
        feeds = feeding(form, width, rig)
        results = rig.each(
            lambda links: collectives.all_reduce_norm(links, parts[links.rank], residual, gain, 1e-6, 0.5, feeds)
        )
        for normed, stream in results:
            assert same_bits(stream, wanted_stream) and same_bits(normed.values, results[0][0].values)
        torch.testing.assert_close(normed.values, wanted.values)
        if form:
            again = quantized(rig.runtime, Activations(normed.values), feeds)
            assert all(map(same_bits, normed.quantized_for(feeds), again.quantized))


def test_a_missing_rank_ends_in_poison_and_an_alarm_and_nothing_waits_again():
    x = torch.ones(2, 8).bfloat16()
    tokens = torch.ones(2, dtype=torch.int32)
    with linked(2) as rig:
        alone, other = rig.links
        rig.restart(3 * POLL)
        assert collectives.two_shot(alone, x).isnan().all() and rig.stalled == [True, False]
        assert collectives.all_reduce_norm(alone, x, x, x[0], 1e-6, 1.0, None)[0].values.isnan().all()

        rig.restart(3 * POLL)
        collectives.all_gather(alone, tokens)
        assert collectives.all_gather(other, tokens).tolist() == [1] * 4
        collectives.all_gather(other, tokens)
        assert collectives.all_gather(alone, tokens).tolist() == [-1] * 4, "it is all there, but too late"


def test_a_message_too_large_for_the_inbox_is_refused_before_any_launch():
    with linked(2, nbytes=2**14) as rig, pytest.raises(OverflowError, match="1536 packets exceeds the inbox's 1024"):
        collectives.one_shot(rig.links[0], torch.zeros(513))


class Routed:
    """One round of a dispatch. Rank r has counts[r] real tokens, and the rest is NaN. An expert multiplies."""

    def __init__(self, counts, width, experts=7, choices=3):
        shape = len(counts), max(counts)
        real = (torch.arange(shape[1]) < torch.tensor(counts)[:, None])[..., None]
        self.experts = experts
        self.x = torch.randn(*shape, width).bfloat16().masked_fill(~real, torch.nan)
        self.x[..., :2] = 0  # a whole word of zeros
        self.weights, ids = torch.rand(*shape, experts).topk(choices)
        self.ids = ids.int().masked_fill(~real, -1)

    @staticmethod
    def answer(x, ids, weights):
        factors = sum(torch.where(chosen >= 0, (chosen + 1) * share, 0) for chosen, share in zip(ids.T, weights.T))  # noqa: B905
        return torch.where((ids >= 0).any(1, keepdim=True), x.values * factors[:, None], torch.nan).bfloat16()

    def run(self, via, rank, feeds):
        own = self.x[rank], self.ids[rank], self.weights[rank]
        arrived, ids, weights = dispatch.dispatch(via, *own, self.experts, feeds)
        return arrived, ids, dispatch.combine(via, self.answer(arrived, ids, weights), ids, own[1], self.experts)

    def check(self, results, runtime, feeds):
        ranks = len(self.x)
        x, ids, weights = (part.flatten(0, 1) for part in (self.x, self.ids, self.weights))
        values = x
        if feeds:
            data, scales = quantized(runtime, Activations(x), feeds).quantized
            values = (data.float() * scales.repeat_interleave(128, 1)).bfloat16()
        answers = []
        for rank, (arrived, their_ids, _) in enumerate(results):
            held = share(self.experts, ranks, rank)
            assert torch.equal(their_ids, torch.where((ids >= held.start) & (ids < held.stop), ids, -1))
            comes = (their_ids >= 0).any(1, keepdim=True)
            assert torch.equal(arrived.values, torch.where(comes, values, 0))
            if feeds:
                for got, wanted in zip(arrived.quantized_for(feeds), (data, scales), strict=True):
                    assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8) * comes)
            answers.append(torch.where(comes, self.answer(Activations(values), their_ids, weights), 0))
        assert torch.equal(torch.cat([out for *_, out in results]), ordered_sum(answers))


@pytest.mark.parametrize(("ranks", "form"), [(2, FP8), (3, None)], ids=["fp8", "bf16"])
def test_dispatch_with_big_and_small_rounds_on_one_inbox(ranks, form):
    """vllm-project/vllm#53108: a small round must not see what a big one left."""
    rounds = [Routed(counts[:ranks], 256) for counts in ([3, 2, 3], [0, 1, 0], [2, 0, 1])]
    with linked(ranks, dispatch.inbox_bytes(ranks, 3, 3, 512), DISPATCH_PROGRAMS) as rig:
        feeds = feeding(form, 256, rig)

        def job(links):
            results = []
            for turn, routed in enumerate(rounds):
                if turn % ranks == links.rank:
                    rig.delay()
                results.append(routed.run(links, links.rank, feeds))
            return results

        for routed, *results in zip(rounds, *rig.each(job), strict=True):
            routed.check(results, rig.runtime, feeds)
        assert not any(rig.stalled)
        assert GPU or not any(block.any() for block in rig.memory.blocks.values()), "an inbox is left empty"


def test_a_dispatched_nan_of_all_ones_arrives_as_nan():
    routed = Routed([1, 1], 8, experts=2, choices=2)
    routed.x.view(torch.int32)[0, 0, 1] = -1
    with linked(2, programs=DISPATCH_PROGRAMS) as rig:
        for arrived, _, _ in rig.each(lambda links: routed.run(links, links.rank, None)):
            assert arrived.values.isnan().nonzero().tolist() == [[0, 2], [0, 3]]
        assert not any(rig.stalled)


def test_a_dispatch_without_its_peer_ends_in_nan_and_an_alarm():
    with linked(2) as rig:
        rig.restart(3 * POLL)
        _, _, out = Routed([2, 2], 8, experts=2, choices=2).run(rig.links[0], 0, None)
        assert out.isnan().all() and rig.stalled == [True, False]


class Transposition:
    """A library's all-to-all for ranks that run one after the other, again and again until all messages are known."""

    def __init__(self, ranks, lose=lambda call, out: None):
        self.ranks, self.lose, self.sent = ranks, lose, {}

    def run(self, routed, runtime, feeds):
        for _ in range(3):
            results = [routed.run(self._library(runtime, rank), rank, feeds) for rank in range(self.ranks)]
        return results

    def _library(self, runtime, rank):
        calls = iter(range(2))

        def all_to_all(x, out):
            call = next(calls)
            self.sent[call, rank] = x
            sections = [self.sent.get((call, sender), x).chunk(self.ranks)[rank] for sender in range(self.ranks)]
            self.lose(call, out.copy_(torch.cat(sections)))
            return out

        return dispatch.Library(runtime, self.ranks, all_to_all)


def test_dispatch_through_a_library_with_more_ranks_than_experts():
    routed = Routed([2, 0, 1], 128, experts=2, choices=1)
    with linked(1) as rig:
        feeds = feeding(FP8, 128, rig)
        routed.check(Transposition(3).run(routed, rig.runtime, feeds), rig.runtime, feeds)


@pytest.mark.parametrize("lost_call", [0, 1], ids=["tokens", "answers"])
def test_a_row_that_a_library_loses_turns_only_its_token_into_nan(lost_call, ops):
    def lose(call, out):
        if call == lost_call:
            out[0] = 0

    results = Transposition(2, lose).run(Routed([2, 2], 8, experts=2, choices=2), ops.runtime, None)
    spoiled = [out.isnan().any(1).tolist() for *_, out in results]
    assert spoiled == [[True, False], [bool(lost_call), False]]


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "most"), [(8, 0.55), (4, 0.40)], ids=["uniform", "r1"])
def test_the_bytes_of_128_tokens_on_eight_ranks(groups, most, ops, monkeypatch):
    """Against a bfloat16 slot for every token and rank. No word is sent as zero, so the others are what travels."""
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    allowed = torch.rand(128, 8).argsort(1) < groups  # R1 keeps a token to four of eight groups, here one a rank
    weights, ids = (torch.rand(128, 256) * allowed.repeat_interleave(32, 1)).topk(8)
    sent = []

    def loop_back(x, out):
        sent.append(4 * int(x.count_nonzero()))
        return out.copy_(x)

    library, x = dispatch.Library(ops.runtime, 8, loop_back), torch.randn(128, 7168).bfloat16()
    dispatch.exchange(library, 256, x, ids.int(), weights, feeding(FP8, 7168, ops), lambda rows, *_: rows.values)
    share = sum(sent) / (8 * 128 * (2 * 2 * 7168 + 2 * 8 * 4))
    print(f"{sent} bytes, {share:.3f} of the slots'")
    assert 0.3 < share <= most
