"""Engines for tests, driven by token ids: one inside this process, and the real one with its own processes."""

import itertools
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.config import make_config
from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc.messages import Sampling, Submit
from mlaserve.server.scheduler.scheduler import Scheduler
from mlaserve.server.worker import startup
from mlaserve.server.worker.devices import choose_ops

SMALL = {"device": "cpu", "dtype": "float32", "max_model_len": 512, "max_num_seqs": 8, "block_size": 16}


@dataclass
class Reply:
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    cached_tokens: int = 0
    finish: str | None = None
    error: str | None = None

    @property
    def values(self):
        """The logprob of every scored token, the prompt's first."""
        return torch.tensor([entry.value for entry in (self.prompt_logprobs or []) + self.logprobs])


class Driver:
    def __init__(self):
        self.ids, self.replies, self.stats = itertools.count(), {}, []

    def submit(self, prompt, handoff=None, **sampling):
        """Greedy, with logprobs, unless told otherwise."""
        request_id = next(self.ids)
        self.replies[request_id] = Reply(list(prompt))
        settings = {"max_tokens": 8, "temperature": 0.0, "logprobs": 1} | sampling
        self.send(Submit(request_id, list(prompt), Sampling(**settings), handoff=handoff))
        return request_id

    def advance(self):
        update = self.receive()
        self.stats = update.stats
        for output in update.outputs:
            reply = self.replies[output.id]
            assert reply.finish is None, "an output followed the last one"
            if output.start:
                assert not reply.tokens
                reply.cached_tokens, reply.prompt_logprobs = output.start.cached_tokens, output.start.prompt_logprobs
            reply.tokens += output.tokens
            reply.logprobs += output.logprobs or []
            reply.finish, reply.error = output.finish, output.error

    def wait(self, ids):
        while not all(self.replies[i].finish for i in ids):
            self.advance()
        return [self.replies[i] for i in ids]

    def generate(self, prompts, **sampling):
        return self.wait([self.submit(prompt, **sampling) for prompt in prompts])


def poison(runner, pool, places):
    for allocation in runner.pools.allocations(pool):
        allocation.raw[places] = 0x80 if allocation.tensor.dtype == torch.float8_e4m3fnuz else 0xFF  # NaN


class LocalEngine(Driver):
    """The real scheduler and runner of one rank, overlapped as between processes. The cache starts poisoned."""

    def __init__(self, folder, ops=None, start_guide=None, **flags):
        super().__init__()
        self.config = make_config(model=str(folder), **SMALL | flags)
        device = torch.device(self.config.device)
        ops = ops or choose_ops(self.config, device)
        self.runner = startup.start(self.config, Path(folder), device, unconnected_mesh(self.config.layout), ops)
        self.scheduler = Scheduler(self.config, self.runner.limits, start_guide)
        self.flying, self.plans, self.unsampled = deque(), [], None
        poison(self.runner, "pages", slice(None))
        poison(self.runner, "state_slots", slice(None))

    def poison_pages(self, pages):
        poison(self.runner, "pages", pages)

    def send(self, submit):
        self.scheduler.submit(submit)

    def receive(self):
        while self._launch():
            pass
        if self.flying:
            self.scheduler.update(self.runner.result(self.flying.popleft()))
        return self.scheduler.take_update()

    def drain(self):
        while self.scheduler.in_flight:
            self.advance()

    def _launch(self):
        if masks := self.scheduler.masks():
            self.flying.append(self.runner.launch_finish(self.unsampled, masks))
        elif plan := self.scheduler.plan():
            self.plans.append(plan)
            if plan.awaits_masks:
                self.unsampled = self.runner.launch_forward(plan)
            else:
                self.flying.append(self.runner.launch(plan))
        return masks or plan


class ProcessEngine(Driver):
    def __init__(self, folder, **flags):
        super().__init__()
        self.engine = Engine(make_config(model=str(folder), **SMALL | flags))
        self.send = self.engine.send

    def __enter__(self):
        try:
            self.ready = self.engine.wait_ready()
        except BaseException:
            self.engine.close()
            raise
        return self

    def __exit__(self, *_):
        self.engine.close()

    def receive(self):
        return self.engine.receive()


def random_prompts(lengths, vocabulary=331, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, vocabulary, (length,), generator=generator).tolist() for length in lengths]
