"""The scheduler against a simulated device."""

import random
from collections import Counter, deque
from concurrent.futures import Future

import bench_scheduler
import pytest

from engine.simulated import STOP, VOCABULARY, Blind, Device, true_reply
from mlaserve.server.config import make_config
from mlaserve.server.ipc.messages import Constraint, Sampling, Submit
from mlaserve.server.ipc.wire import Limits
from mlaserve.server.scheduler import replica as replica_module
from mlaserve.server.scheduler.scheduler import Scheduler

PAGE = 16


class FlakyGuide:
    """Allows every token, and now and then fails."""

    active = True

    def __init__(self, chance):
        self.chance = chance

    def mask(self):
        if self.chance.random() < 0.2:
            raise ValueError("the grammar cannot continue")

    def advance(self, token):
        pass


class World:
    def __init__(
        self,
        chance=None,
        replicas=1,
        drafts=0,
        pages=64,
        rows=8,
        tokens=256,
        caching=True,
        context=128,
        exact=True,
        **more,
    ):
        self.chance = chance or random.Random(0)
        flags = {"data_parallel_size": replicas, "num_speculative_tokens": drafts, "enable_prefix_caching": caching}
        self.limits = Limits(
            min(pages * PAGE, context), rows, max(tokens, rows * (1 + drafts)), pages, (1, 2, rows + 2)
        )
        config = make_config(model="none", block_size=PAGE, **flags, **more)
        self.scheduler = Scheduler(config, self.limits, self.start_guide)
        self.devices = [
            Device(replica, PAGE, drafts, self.chance) if exact else Blind(replica) for replica in range(replicas)
        ]
        self.flying, self.submits, self.tokens, self.ends, self.cached = deque(), [], {}, {}, {}

    def make_guide(self, sampling):
        return FlakyGuide(self.chance)

    def start_guide(self, sampling):
        (future := Future()).set_result(self.make_guide(sampling))
        return future

    def submit(self, prompt, priority=0, cache_salt=None, fanout=1, **sampling):
        sampling = Sampling(**{"max_tokens": 4} | sampling)
        self.submits.append(submit := Submit(len(self.submits), prompt, sampling, priority, cache_salt, fanout))
        self.tokens[submit.id] = []
        self.scheduler.submit(submit)
        return submit.id

    def abort(self, request):
        self.collect()
        self.scheduler.abort([request])
        self.ends.setdefault(request, "abort")

    def plan(self):
        if plan := self.scheduler.plan():
            assert max(plan.tokens) <= self.limits.max_tokens and max(plan.sequences) <= self.limits.max_seqs
            assert plan.graph is None or plan.graph.size >= max(plan.tokens if plan.graph.mixed else plan.sequences)
            self.flying.append(plan)
        self.collect()
        return plan

    def finish_step(self):
        if self.flying:
            for device, part in zip(self.devices, self.flying.popleft().replicas, strict=True):
                self.scheduler.update(device.run(part))
        self.collect()

    def collect(self):
        for output in self.scheduler.take_update().outputs:
            assert output.id not in self.ends, "an output followed the end"
            assert bool(output.start) == bool(output.tokens and not self.tokens[output.id])
            self.tokens[output.id] += output.tokens
            self.cached |= {output.id: output.start.cached_tokens} if output.start else {}
            self.ends |= {output.id: output.finish} if output.finish else {}
        for replica in self.scheduler.replicas:
            held = Counter(page for request in replica.running.values() for page in request.pages)
            assert replica.pool.available == self.limits.pages - len(held), "a page is lost, or both held and free"

    def drain(self):
        for _ in range(20_000):
            if len(self.ends) == len(self.submits) and not self.flying:
                return
            self.plan()
            self.plan()
            self.finish_step()
        raise AssertionError("some request never ends")

    def replica_of(self, request):
        return next(index for index, replica in enumerate(self.scheduler.replicas) if request in replica.waiting)


def storm(seed):
    chance = random.Random(seed)
    pick = chance.choice
    sizes = pick([1, 1, 3]), pick([0, 0, 1, 3]), pick([3, 8, 12, 40]), pick([1, 4, 9]), pick([5, 16, 50, 300])
    threshold, priorities = pick([None, None, 0, 7]), pick([[0], [-1, 0, 0, 1]])
    world = World(chance, *sizes, caching=chance.random() < 0.85, long_prefill_token_threshold=threshold)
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
                constraint=Constraint() if chance.random() < 0.1 else None,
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


@pytest.mark.parametrize("seeds", [range(start, start + 25) for start in (0, 25, 50, 75)], ids=str)
def test_every_request_ends_with_its_true_reply_and_no_page_is_lost(seeds, monkeypatch):
    monkeypatch.setattr(
        replica_module, "SLOW_MASK_SECONDS", -1 if seeds[0] % 50 else 1e9
    )  # all masks are slow, or none
    monkeypatch.setattr(replica_module, "SLOW_MASKS_SECONDS", 0)
    seen = Counter()
    for seed in seeds:
        world = storm(seed)
        for submit in world.submits:
            expected, tokens, end = (
                true_reply(submit.prompt, submit.sampling),
                world.tokens[submit.id],
                world.ends[submit.id],
            )
            assert tokens == (expected[: len(tokens)] if end in ("abort", "error") else expected), f"seed {seed}"
            assert end != "error" or submit.sampling.constraint
            seen[end] += 1
        for replica in world.scheduler.replicas:
            assert (replica.load, replica.pool.available, replica._unwritten) == (0, world.limits.pages, {}), (
                f"seed {seed}"
            )
            seen.update(
                preempted=replica.stats.preemptions, hit=replica.stats.prefix_hits, kept=replica.stats.accepted_tokens
            )
        assert not world.scheduler._placed
    assert all(seen[key] for key in ("stop", "length", "abort", "error", "preempted", "hit", "kept"))


def test_requests_go_to_their_prefix_and_else_to_the_least_loaded():
    world, prefixes = World(replicas=3), [[token] * 40 for token in (1, 2, 3)]
    assert [world.group_of(world.submit(prefix)) for prefix in prefixes] == [0, 1, 2]
    world.drain()
    again = [world.submit([*prefixes[index], 7]) for index in (2, 2, 0, 2)]
    assert [world.group_of(request) for request in again] == [2, 2, 0, 2]
    assert world.group_of(world.submit([9] * 40)) == 1
    world.drain()
    assert [world.cached[request] for request in again] == [32] * 4


def test_one_popular_prefix_does_not_send_everything_to_one_replica():
    world = World(replicas=2)
    world.submit([1] * 40)
    world.drain()
    loads = Counter(world.group_of(world.submit([1] * 40)) for _ in range(60))
    assert loads[0] >= loads[1] >= 25


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    world = World()
    requests = [world.submit([1] * 70 + [tail]) for tail in range(4)]
    world.drain()
    assert [world.cached[request] for request in requests] == [0, 64, 64, 64]


def test_a_second_step_is_planned_while_the_first_runs_but_no_third():
    world = World()
    world.submit([1, 2, 3])
    assert [bool(world.plan()) for _ in range(3)] == [True, True, False]


def test_the_benchmark_keeps_its_requests_running():
    times = bench_scheduler.measure(requests=64, replicas=8, steps=20)
    assert len(times["plan"]) == 20 and times["running"].min() >= 60
