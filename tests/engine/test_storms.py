"""Seeded storms of requests, aborts and resets on the simulated device, with and without state slots."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from engine.simulated import SHIFTING, STOP, VOCABULARY, true_reply
from engine.world import PAGE, FlakyGuide, World
from mlaserve.server.ipc.messages import Constraint
from mlaserve.server.ipc.wire import CLEAR
from mlaserve.server.scheduler import masks
from mlaserve.server.scheduler.cache import CacheManager
from mlaserve.server.scheduler.replica import Replica
from mlaserve.server.scheduler.slots import SlotPool
from mlaserve.server.scheduler.stateful import StatefulCacheManager


@pytest.fixture(autouse=True)
def guides_clock(monkeypatch):
    monkeypatch.setattr(masks, "time", SimpleNamespace(thread_time=lambda: FlakyGuide.clock))


def storm(seed, stateful, offloading):
    chance = random.Random(seed)
    pick = chance.choice
    sizes = pick([1, 1, 3]), pick([0, 0, 1, 3, 7]), pick([3, 8, 12, 40]), pick([1, 4, 9]), pick([5, 16, 50, 300])
    threshold, priorities = pick([None, None, 0, 7]), pick([[0], [-1, 0, 0, 1]])
    guided = pick([0, 0.1, 0.6])
    slots = pick([1, 2, 5, 12, 40]) if stateful else 0
    host = {"host": (pick([1, 4, 20, 200]), pick([1, 3, 50])), "step_loads": pick([0, 1, 2])} if offloading else {}
    caching = chance.random() < 0.85
    world = World(chance, *sizes, caching=caching, slots=slots, long_prefill_token_threshold=threshold, **host)
    context, texts = world.limits.max_model_len, [[]]
    for _ in range(300):
        if (event := chance.random()) < 0.15:
            head = pick(texts)[: pick([PAGE, 2 * PAGE, 2 * PAGE + 1, context])]
            prompt = (head + chance.choices(range(VOCABULARY), k=pick([0, 0, 1, 5, 40])))[: context - 1] or [1]
            room = context - len(prompt)
            request = world.submit(
                prompt,
                priority=pick(priorities),
                cache_salt=pick([None] * 5 + ["salt"]),
                fanout=pick([1, 1, 2, 16, 16]),
                max_tokens=min(pick([1, 2, 17, room]), room),
                stop_token_ids=pick([(), (STOP,)]),
                prompt_logprobs=pick([None] * 5 + [0]),
                constraint=Constraint(grammar=SHIFTING) if chance.random() < guided else None,
            )
            texts.append(prompt + true_reply(prompt, world.submits[request].sampling))
        elif event < 0.19 and world.submits:
            world.abort(pick(world.submits[-6:]).id)
        elif event < 0.195:
            world.scheduler.reset_prefix_cache()
        elif event < 0.65:
            world.plan()
        else:
            world.finish_step()
    world.drain()
    return world


def check_storm(seed, stateful, offloading=False):
    """Returns how often each thing happened."""
    world = storm(seed, stateful, offloading)
    seen = Counter(world.ends.values())
    for submit in world.submits:
        expected = true_reply(submit.prompt, submit.sampling)
        tokens = world.tokens[submit.id]
        end = world.ends[submit.id]
        assert tokens == (expected[: len(tokens)] if end in ("abort", "error") else expected), f"seed {seed}"
        assert end != "error" or submit.sampling.constraint
    for replica in world.scheduler.replicas:
        cache = replica.cache
        assert not replica.roster.load and not cache._unwritten, f"seed {seed}"
        assert cache.pages.available == world.limits.pages, f"seed {seed}"
        if stateful:
            slots = [cache.slots.take() for _ in range(cache.slots.available)]
            assert sorted(slots) == list(range(world.limits.state_slots)) and not cache._snapshots, f"seed {seed}"
        assert all(pool.available == pool.count for pool in (cache.host_pages, cache.host_snapshots)), f"seed {seed}"
        seen.update(pages_loaded=cache.host_pages.loads, snapshots_loaded=cache.host_snapshots.loads)
        stats = replica.stats
        seen.update(preempted=stats.preemptions, hit=stats.prefix_hits, kept=stats.accepted_tokens)
        seen.update(rejected=stats.draft_tokens - stats.accepted_tokens)
    assert not world.scheduler._placed
    return seen


@pytest.mark.parametrize("stateful", [False, True], ids=["pages", "slots"])
@pytest.mark.parametrize("seeds", [range(start, start + 25) for start in (0, 25, 50, 75)], ids=str)
def test_every_request_gets_the_reply_that_it_gets_alone_and_nothing_leaks(seeds, stateful):
    seen = sum((check_storm(seed, stateful) for seed in seeds), Counter())
    assert all(seen[key] for key in ("stop", "length", "abort", "error", "preempted", "hit", "kept", "rejected"))


@pytest.mark.parametrize("stateful", [False, True], ids=["pages", "slots"])
@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 500), marks=pytest.mark.slow)], ids=str)
def test_the_same_holds_with_host_memory(seeds, stateful):
    seen = sum((check_storm(seed, stateful, offloading=True) for seed in seeds), Counter())
    assert seen["pages_loaded"] > 50 and (seen["snapshots_loaded"] > 10 or not stateful)


def slots_are_not_cleared(reserve, cache, request, match):
    reserve(cache, request, match)
    if cache.copies[-1].source == CLEAR:
        cache.copies.pop()


def a_snapshot_is_not_retaken_after_rejected_drafts(snapshot, cache, request, position):
    if cache._snapshots[request].slot is None:
        snapshot(cache, request, position)


def a_copy_runs_again_a_step_later(launched, replica, step, graph):
    launched(replica, step, graph)
    replica.cache.copies[:0] = [copy for copy in step.plan.copies if copy.source != CLEAR][:1]


def a_snapshot_under_way_is_not_released(release, cache, request):
    cache._snapshots[request].slot = None
    release(cache, request)


def an_evicted_snapshot_stays_listed(take, pool):
    return take(pool) if pool._blank else next(iter(pool._snapshots.values()))


def hits_ignore_snapshots(resumable, cache, keys, cached):
    cache.slots.use_snapshot = lambda key: cache.slots._snapshots.get(key, CLEAR)
    return CacheManager._resumable(cache, keys, cached)


def a_row_goes_without_its_mask(sound, replica):
    return sound(replica)[1:]


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (StatefulCacheManager, "reserve", slots_are_not_cleared),
        (StatefulCacheManager, "_resumable", hits_ignore_snapshots),
        (StatefulCacheManager, "snapshot", a_snapshot_is_not_retaken_after_rejected_drafts),
        (StatefulCacheManager, "release", a_snapshot_under_way_is_not_released),
        (Replica, "launched", a_copy_runs_again_a_step_later),
        (Replica, "masks", a_row_goes_without_its_mask),
        (SlotPool, "take", an_evicted_snapshot_stays_listed),
    ],
)
def test_the_storms_notice_a_planted_fault(owner, method, fault, monkeypatch):
    sound = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments, **named: fault(sound, *arguments, **named))
    with pytest.raises(AssertionError):
        for seed in range(100):
            check_storm(seed, stateful=True)
