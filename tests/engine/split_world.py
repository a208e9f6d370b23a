"""Simulated servers of a split, with a network between them and a clock, all stepped by hand."""

import copy
import itertools
from collections import deque

import msgspec

from engine.world import World
from mlaserve.server.ipc.messages import Handoff, Update
from mlaserve.server.ipc.wire import Contact, Copies, Reachable, Report, Seal
from mlaserve.server.scheduler.split.protocol import Answer, Question

LEASE = 30


def over_the_wire(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


def checksum(device, blocks):
    """A device's blocks are never changed in place, so the objects' identities stand for their contents."""
    return str([id(device.host.get((pool, block))) for pool in sorted(blocks) for block in blocks[pool]]).encode()


class Server(World):
    """Its devices run their copies in the plans' order, and their transfers at any time after."""

    def __init__(self, network, port, role, policy="fail", identity=None, **sizes):
        transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": policy}
        super().__init__(network.chance, kv_transfer_config=transfer, **{"host": (16, 4)} | sizes)
        self.network = network
        self.address = ("127.0.0.1", port)
        self.jobs = []  # (device, order)
        self.errors = {}
        self.held_copies = deque()  # each with how many plans had been sent before it
        self.plans_sent = self.plans_run = 0
        ranks = []
        for device in self.devices:
            network.devices[name := str(next(network.names)).encode()] = device
            ranks.append(Reachable(0, Contact(name, {}), identity or {"model": "one"}))
        self.split = self.scheduler.join_split(ranks, lambda: network.now)
        network.servers[self.address] = self

    def plan(self):
        plan = super().plan()
        self.plans_sent += bool(plan)
        if not plan and (copies := self.scheduler.copies()):
            self.held_copies.append((self.plans_sent, over_the_wire(copies, Copies)))
        self._run_copies()

    def finish_step(self):
        if self.flying:
            for device, part in zip(self.devices, self.flying[0].replicas, strict=True):
                self.jobs += ((device, order) for order in part.transfers)
            self.plans_run += 1
        super().finish_step()
        self._run_copies()

    def finish_job(self, damage=0.0):
        if not self.jobs:
            return
        device, order = self.jobs.pop(self.chance.randrange(len(self.jobs)))
        if isinstance(order, Seal):
            device.sealed = [*getattr(device, "sealed", []), copy.copy(device.host)]  # keeps those identities unique
            return self.split.take(Report(order.id, 0, [checksum(device, order.blocks)]))
        source = self.network.devices.get(order.grant.contacts[0].engine)
        damaged = self.chance.random() < damage
        for pool, targets in order.targets.items():
            for block, target in zip(order.grant.blocks[pool], targets, strict=True):
                device.host[pool, target] = source.host[pool, block] if source and not damaged else None
        sound = checksum(device, order.targets) == order.grant.checksums[0][0]
        self.split.take(Report(order.id, 0, error=None if sound else "damaged"))

    def collect(self):
        outputs = Update(self.scheduler._outputs, []).outputs
        self.errors |= {output.id: output.error for output in outputs if output.error}
        super().collect()

    def kill(self):
        del self.network.servers[self.address]
        self.network.devices = {name: each for name, each in self.network.devices.items() if each not in self.devices}

    def assert_holds_nothing(self):
        for replica in self.scheduler.replicas:
            stats = replica.current_stats()
            assert (stats.running, stats.waiting, stats.kv_usage, stats.host_pinned, stats.leases) == (0,) * 5
            for side in self.split:
                gate = side._gates[replica]
                fresh = type(gate)(replica, self.scheduler.config.kv_transfer_config.sides, gate._requests)
                assert vars(gate) == vars(fresh)
        assert not self.split.pulls.peers and not self.split.leases._sealing

    def _run_copies(self):
        while self.held_copies and self.held_copies[0][0] == self.plans_run:
            for device, part in zip(self.devices, self.held_copies.popleft()[1].replicas, strict=True):
                for order in part.copies:
                    device.copy(order)
                self.jobs += ((device, order) for order in part.transfers)


class Network:
    def __init__(self, chance):
        self.chance = chance
        self.now = 0.0
        self.servers, self.devices = {}, {}
        self.names = itertools.count()

    def deliver(self, server):
        """What this server has to say."""
        for address, question in server.split.pulls.questions:
            if address in self.servers:
                self.servers[address].split.leases.hear(server.address, over_the_wire(question, Question))
        server.split.pulls.questions.clear()
        for address, answer in server.split.leases.answers:
            if address in self.servers:
                self.servers[address].split.pulls.hear(server.address, over_the_wire(answer, Answer))
        server.split.leases.answers.clear()

    def run(self, seconds=0.0, rounds=30, damage=0.0):
        for _ in range(rounds):
            self.now += seconds / rounds
            for server in self.servers.values():
                server.plan()
                server.finish_step()
                server.finish_job(damage)
                self.deliver(server)

    def prefill(self, server, prompt, **fields):
        """The request's id, and the other leg's handoff."""
        ticket = str(next(self.names))
        request = server.submit(prompt, handoff=Handoff(ticket), **fields | {"max_tokens": 1})
        return request, Handoff(ticket, server.address)
