"""The scheduler with simulated devices, stepped by hand."""

import random
from collections import Counter, deque
from concurrent.futures import Future

from engine.simulated import Blind, Device, shift_after, true_reply
from mlaserve.server.config import make_config
from mlaserve.server.ipc.messages import Sampling, Submit
from mlaserve.server.ipc.wire import Limits
from mlaserve.server.scheduler.scheduler import Scheduler

PAGE = 16


class FlakyGuide:
    """Follows the grammar `SHIFTING`. Now and then it fails, or is slow by `FlakyGuide.clock`."""

    clock = 0.0

    def __init__(self, chance):
        self.chance = chance
        self.reply = []

    @property
    def active(self):
        return bool(shift_after(self.reply))

    def mask(self):
        FlakyGuide.clock += self.chance.choice([0, 0, 0, 0.015, 0.2])
        if self.chance.random() < 0.08:
            raise ValueError("the grammar cannot continue")
        return bytes([shift_after(self.reply)])

    def advance(self, token):
        self.reply.append(token)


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
        slots=0,
        host=(0, 0),
        step_loads=0,
        **more,
    ):
        self.chance = chance or random.Random(0)
        flags = {"data_parallel_size": replicas, "num_speculative_tokens": drafts, "enable_prefix_caching": caching}
        self.limits = Limits(
            max_model_len=min(pages * PAGE, context),
            max_seqs=rows,
            max_tokens=max(tokens, rows * (1 + drafts)),
            pages=pages,
            buckets=(1, 2, rows + 2),
            state_slots=slots,
            draft_lookahead=min(drafts, 1),
            draft_positions=max(drafts - 1, 0),
            step_loads=step_loads,
            host_pages=host[0],
            host_snapshots=host[1] if slots else 0,
        )
        config = make_config(model="none", block_size=PAGE, **flags, **more)
        self.scheduler = Scheduler(config, self.limits, self.start_guide)
        self.devices = [
            Device(replica, PAGE, drafts, self.chance, slots) if exact else Blind(replica)
            for replica in range(replicas)
        ]
        self.flying, self.submits, self.tokens, self.ends, self.cached = deque(), [], {}, {}, {}
        self.masks = None  # for the step in flight that awaited them

    def make_guide(self, sampling):
        return FlakyGuide(self.chance)

    def start_guide(self, sampling):
        (future := Future()).set_result(self.make_guide(sampling))
        return future

    def submit(self, prompt, priority=0, cache_salt=None, fanout=1, handoff=None, **sampling):
        sampling = Sampling(**{"max_tokens": 4} | sampling)
        self.submits.append(submit := Submit(len(self.submits), prompt, sampling, priority, cache_salt, fanout))
        submit.handoff = handoff
        self.tokens[submit.id] = []
        self.scheduler.submit(submit)
        return submit.id

    def abort(self, request):
        self.collect()
        self.scheduler.abort([request])
        self.ends.setdefault(request, "abort")

    def plan(self):
        self.send_masks()
        if plan := self.scheduler.plan():
            assert max(plan.tokens) <= self.limits.max_tokens and max(plan.sequences) <= self.limits.max_seqs
            assert plan.graph is None or plan.graph.size >= max(plan.tokens if plan.graph.mixed else plan.sequences)
            self.flying.append(plan)
        self.collect()
        return plan

    def finish_step(self):
        self.send_masks()
        if self.flying:
            plan = self.flying.popleft()
            assert plan.awaits_masks == bool(self.masks)
            masks = self.masks.replicas if self.masks else [[]] * len(self.devices)
            self.masks = None
            for device, part, own in zip(self.devices, plan.replicas, masks, strict=True):
                self.scheduler.update(device.run(part, own))
        self.collect()

    def send_masks(self):
        self.masks = self.scheduler.masks() or self.masks

    def collect(self):
        for output in self.scheduler.take_update().outputs:
            assert output.id not in self.ends, "an output followed the end"
            assert bool(output.start) == bool(output.tokens and not self.tokens[output.id])
            self.tokens[output.id] += output.tokens
            self.cached |= {output.id: output.start.cached_tokens} if output.start else {}
            self.ends |= {output.id: output.finish} if output.finish else {}
        for replica in self.scheduler.replicas:
            held = Counter(page for request in replica.running.values() for page in request.pages)
            assert replica.cache.pages.available == self.limits.pages - len(held), "a page is lost, or held and free"
            if self.limits.state_slots:
                under_way = sum(snapshots.slot is not None for snapshots in replica.cache._snapshots.values())
                slots = replica.cache.slots.available + len(replica.running) + under_way
                assert slots == self.limits.state_slots, "a state slot is lost, or held and free"

    def drain(self):
        for _ in range(20_000):
            if len(self.ends) == len(self.submits) and not self.flying:
                return
            self.plan()
            self.plan()
            self.finish_step()
        raise AssertionError("some request never ends")

    def replica_of(self, request):
        return next(index for index, replica in enumerate(self.scheduler.replicas) if request in replica.roster.waiting)

    def assert_true_replies(self):
        self.drain()
        assert all(self.tokens[one.id] == true_reply(one.prompt, one.sampling) for one in self.submits)
