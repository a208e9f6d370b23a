"""The start's choice between peer memory and the library, and engines that serve through it. Ranks are threads."""

import logging
import threading
import time
from collections import Counter
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from mlaserve.kernels.gpu.peers import collectives, dispatch
from mlaserve.kernels.gpu.peers.links import Links
from mlaserve.kernels.ops import Ops
from mlaserve.models import peers
from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.worker.peers import Trial, link_peers
from support.engines import random_prompts
from support.interpreter import GPU, kernel_ops
from support.peers import POLL, Clock, shared_memory
from support.ranks import ThreadEngine
from support.stock import assert_matches, stock

pytestmark = pytest.mark.skipif(GPU, reason="needs Triton's interpreter")


@pytest.fixture
def memory(monkeypatch, caplog):
    monkeypatch.setattr(collectives, "INBOX_BYTES", 2**18)
    caplog.set_level(logging.INFO, "mlaserve.server.worker.peers")
    with shared_memory() as shared:
        yield shared


def new_engine(layout, **flags):
    """The layers run on the reference operations, which are quick."""

    def ops(rank):
        made = Ops()
        made.runtime = kernel_ops("sm90", processors=1).runtime
        made.compiling = partial(made.runtime.compiling, load=False)
        return made

    folder, model = stock("deepseek_v3", num_hidden_layers=2)
    engine = ThreadEngine(folder, layout, ops, **flags)
    engine.reference = model
    engine.meshes = engine.threads.meshes
    return engine


def link(engine, memory, clock=None, patience=1500 * POLL, sizes=(1, 2), **changes):
    ranks = len(engine.runners)
    votes, barrier = [0] * ranks, threading.Barrier(ranks, timeout=120)
    config = replace(engine.config, **changes)
    trial = Trial(lambda: memory, clock or Clock(), sizes, rounds=0, patience=patience)

    def on_rank(rank):
        def agree(value):
            votes[rank] = value
            barrier.wait()
            least = min(votes)
            barrier.wait()
            return least

        link_peers(engine.runners[rank].model, config, agree, trial)

    engine.threads.each(on_rank)


def serves_rightly(engine):
    assert_matches(engine.reference, engine.generate(random_prompts([3, 2]), max_tokens=2))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def launches(monkeypatch):
    counts, launch = Counter(), Links.launch

    def counting(self, kernel, *arguments, **constants):
        counts.update([kernel.fn.__name__, threading.get_ident()])
        launch(self, kernel, *arguments, **constants)

    monkeypatch.setattr(Links, "launch", counting)
    return counts


@pytest.mark.parametrize(
    ("layout", "kernels"),
    [("dp2-tp2", {"_exchange", "_all_reduce_norm"}), ("dp2-a2a", {"_dispatch", "_combine"})],
)
def test_an_engine_serves_through_peer_memory(layout, kernels, memory, launches, caplog, poisoned):
    engine = new_engine(layout, max_num_batched_tokens=4, max_num_seqs=2)
    link(engine, memory, sizes=(2,))
    launches.clear()
    inboxes = memory.spans()

    def on_side_stream(work, rows):
        before = launches[threading.get_ident()]
        result = work()
        assert launches[threading.get_ident()] == before, "ROCm/aiter#2941: a collective left the step's stream"
        return lambda: result

    for runner in engine.runners:
        runner.model.backend.on_side_stream = on_side_stream
    serves_rightly(engine)
    assert {name for name in launches if isinstance(name, str)} == kernels and not warnings(caplog)
    assert memory.spans() == inboxes, "ROCm/aiter#2638: ranks share nothing but what they allocated at the start"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2-dcp2", "tp6-dcp3"])
def test_context_parallel_ranks_gather_and_merge_through_peer_memory(layout, memory, caplog, poisoned, monkeypatch):
    engine = new_engine(layout, max_num_batched_tokens=2, max_num_seqs=2)
    link(engine, memory, sizes=(16,))
    for mesh in engine.meshes:
        mesh.tp.peers = None  # which are slow here, and have tests of their own
    monkeypatch.delattr(torch.distributed, "all_to_all_single")
    serves_rightly(engine)
    assert "peer memory in the context-parallel group equalled" in caplog.text and not warnings(caplog)


def test_each_size_goes_to_the_fastest_on_its_slowest_rank(memory, caplog):
    def ours(function, tokens):
        seconds = {"one_shot": [0.1, 0.6, 2], "two_shot": [0.2, 0.5, 0.9]}.get(function.__name__, [3] * 3)[tokens - 1]
        if tokens == 3 and function.__name__ == "two_shot" and not slow.acquire(blocking=False):
            return 1.1  # on one of the ranks
        return seconds

    engine, slow = new_engine("tp2"), threading.Lock()
    link(engine, memory, Clock(ours), sizes=(1, 2, 3))
    for mesh in engine.meshes:
        x = torch.zeros(4, engine.reference.config.hidden_size)
        picks = [mesh.tp.peer_kernel("all_reduce", x[:tokens]) for tokens in (1, 2, 3, 4)]
        assert [pick and pick.func for pick in picks] == [collectives.one_shot, collectives.two_shot, None, None]
        assert not mesh.tp.peer_kernel("all_gather", x[:1]) and not mesh.tp.peer_kernel("all_reduce", x[:1].half())
        with mesh.disconnected():
            assert not mesh.tp.peer_kernel("all_reduce", x[:1])
    assert "all_reduce: one_shot up to 1 tokens" in caplog.text and "NCCL up to 3 tokens" in caplog.text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"disable_custom_all_reduce": True}, "--disable-custom-all-reduce"), ({"local_ranks": 1}, "it spans machines")],
)
def test_the_library_alone_serves_and_the_log_says_why(changes, reason, memory, caplog):
    engine = new_engine("tp2")
    link(engine, memory, **changes)
    assert f"the tensor-parallel group uses only NCCL: {reason}" in caplog.text
    assert not memory.blocks and not any(mesh.tp.peers for mesh in engine.meshes)


def once(fault, original):
    """`fault(original, ...)` in place of one call, on whichever rank comes first."""
    unused = threading.Lock()
    return lambda *args, **named: (
        fault(original, *args, **named) if unused.acquire(blocking=False) else original(*args, **named)
    )


def refusing(original, *arguments):
    raise RuntimeError("planted")


def assert_fell_back(engine, memory, caplog, reason):
    assert len(warnings(caplog)) == 2 and any(reason in warning for warning in warnings(caplog)), warnings(caplog)
    assert not memory.blocks and not any(mesh.tp.peers for mesh in engine.meshes)
    serves_rightly(engine)


@pytest.mark.parametrize("step", ["allocate", "export", "open", "zero"])
def test_a_failure_on_one_rank_leaves_all_on_the_library(step, memory, caplog):
    setattr(memory, step, once(refusing, getattr(memory, step)))
    engine = new_engine("tp2")
    link(engine, memory, sizes=(1,))
    assert_fell_back(engine, memory, caplog, "RuntimeError: planted")


def test_a_link_that_delivers_nothing_is_given_up_in_bounded_time(memory, caplog):
    void = torch.zeros(collectives.INBOX_BYTES // 4, dtype=torch.int32)
    spans = memory.spans
    memory.spans = lambda: [*spans(), (void.data_ptr(), void.data_ptr() + void.nbytes)]
    memory.open, memory.close = once(lambda *_: void.data_ptr(), memory.open), lambda address: None
    engine = new_engine("tp2")
    link(engine, memory, patience=20 * POLL, sizes=(1,))
    assert_fell_back(engine, memory, caplog, "gave up waiting")


def test_one_wrong_value_on_one_rank_is_found(memory, caplog, monkeypatch):
    def two_shot(links, x):
        out = right(links, x)
        out[-1, -1] += links.rank
        return out

    right = collectives.two_shot
    monkeypatch.setattr(collectives, "two_shot", two_shot)
    engine = new_engine("tp2")
    link(engine, memory, sizes=(1,))
    assert_fell_back(engine, memory, caplog, "all_reduce (two_shot) of 1 tokens differs from NCCL's")


def test_wrong_dispatch_kernels_leave_the_torch_operations_in_place(memory, caplog, monkeypatch):
    combine = dispatch.combine
    monkeypatch.setattr(dispatch, "combine", lambda *arguments: combine(*arguments).flip(1))
    engine = new_engine("dp2-a2a")
    link(engine, memory, sizes=(1,))
    assert_fell_back(engine, memory, caplog, "dispatched by plain torch operations")


@pytest.mark.parametrize("planted", [False, True])
def test_pytorch_196546_no_rank_sends_before_all_have_zeroed_their_inboxes(planted, memory, caplog, monkeypatch):
    """At the start, and when the round numbers start afresh."""

    def late(original, *arguments):
        time.sleep(0.3)
        original(*arguments)

    zero = memory.zero
    memory.zero = once(late, zero)
    engine = new_engine("tp2")
    link(engine, memory, sizes=(1,), distributed_timeout_seconds=(50 if planted else 5000) * POLL)
    assert not warnings(caplog)

    monkeypatch.setattr(peers, "RENEWAL_STEPS", 2)
    memory.zero = once(late, zero)

    def steps(rank):
        mesh, sums = engine.meshes[rank], []
        for step in range(3):
            sums.append(mesh.tp.all_reduce(torch.full((4,), float(step + rank)))[0].item())
            mesh.end_step()
        return sums

    if planted:
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda *arguments, **named: None)
        ends = [engine.threads.pool.submit(steps, rank) for rank in range(2)]
        assert peers.PeerTimeout in {type(end.exception()) for end in ends}
        return
    assert engine.threads.each(steps) == [[1, 3, 5]] * 2
    assert {int(block.view(torch.int64).max()) >> 32 for block in memory.blocks.values()} == {1}, "the first round"


def test_a_rank_that_never_comes_fails_the_step_by_name(memory, monkeypatch):
    engine = new_engine("tp2")
    link(engine, memory, sizes=(2,), distributed_timeout_seconds=3 * POLL)
    runner = engine.runners[0]
    engine.submit(random_prompts([1])[0])
    plan = replace(engine.scheduler.plan(), graph=None)
    message = r"tensor-parallel group.*--disable-custom-all-reduce"
    with pytest.raises(peers.PeerTimeout, match=message):
        runner.launch(plan)
    with monkeypatch.context() as patch:  # on a GPU, a launch returns before its step has stalled
        patch.setattr(peers.Peers, "end_step", lambda self: None)
        step = runner.launch(plan)
    with pytest.raises(peers.PeerTimeout, match=message):
        runner.result(step)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about the poison in masked lanes
@pytest.mark.parametrize(("layout", "kernel"), [("tp2", "_all_reduce_norm"), ("dp2-a2a", "_dispatch")])
def test_an_fp8_model_on_the_triton_kernels_replies_as_without_peer_memory(layout, kernel, memory, launches, caplog):
    def ops(rank):
        made = kernel_ops("gfx942", processors=1)
        made.compiling = partial(made.runtime.compiling, load=False)
        return made

    shape = {"hidden_size": 256, "num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 2}
    flags = {"dtype": "bfloat16", "max_num_batched_tokens": 4, "max_num_seqs": 1, "max_model_len": 16}
    engine = ThreadEngine(stock("deepseek_v3", "fp8", **shape)[0], layout, ops, enable_prefix_caching=False, **flags)
    (before,) = engine.generate(random_prompts([3]), max_tokens=2)
    link(engine, memory, sizes=(4,))
    launches.clear()
    (after,) = engine.generate(random_prompts([3]), max_tokens=2)
    assert launches[kernel] and not warnings(caplog)
    assert after.tokens == before.tokens and torch.equal(after.values, before.values)
    assert all(finding.deviation.ok for finding in check_kernels(engine.runners[0], every_variant=False))
