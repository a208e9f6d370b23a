"""Links the ranks of one machine through peer memory, and keeps the kernels that are right and faster than the library.

Whatever can fail on one rank alone is followed by a vote. So all ranks go on together, or all stay on the library.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from mlaserve.kernels.gpu.peers import collectives, dispatch
from mlaserve.kernels.gpu.peers.links import MOST_RANKS, Links
from mlaserve.kernels.gpu.peers.memory import IpcMemory
from mlaserve.models.layers.exchange import Exchange
from mlaserve.models.layers.moe import Moe
from mlaserve.models.mesh import RankGroup
from mlaserve.models.model import Model
from mlaserve.models.peers import Choice, Peers
from mlaserve.server.checks.contests import Contest, Contests, DeviceClock, Entry, fitting_entries, run_skewed, schedule
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import Agree

if TYPE_CHECKING:
    from mlaserve.kernels.gpu.runtime import Runtime

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LIBRARY = "RCCL" if torch.version.hip else "NCCL"
_ROUNDS_AT_ONCE = 50


class Trial(NamedTuple):
    memory: Callable[[], IpcMemory] = IpcMemory
    clock: DeviceClock = DeviceClock()
    sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # in tokens
    rounds: int = 2000
    patience: float = 5.0  # seconds


class _Refused(Exception):
    """Raised on all ranks at once."""


class _Inbox:
    """This rank's inbox for one group, and its mappings of the others'."""

    memory: IpcMemory
    links: Links

    def __init__(self, group: RankGroup, nbytes: int, device: torch.device, patience: float) -> None:
        self.patience = patience
        self._group = group
        self._nbytes = nbytes
        self._device = device
        self._own: int | None = None
        self._opened: list[int] = []

    @property
    def stalled(self) -> bool:
        return self.links.stalled

    def allocate(self, memory: Callable[[], IpcMemory]) -> bytes:
        self.memory = memory()
        self._own = self.memory.allocate(self._nbytes)
        return self.memory.export(self._own)

    def open(self, runtime: "Runtime", handles: list[bytes]) -> None:
        assert self._own is not None
        me = self._group.index
        for handle in handles[:me] + handles[me + 1 :]:
            self._opened.append(self.memory.open(handle))
        addresses = [*self._opened[:me], self._own, *self._opened[me:]]
        self.links = Links(runtime, me, addresses, self._nbytes, self._device)

    def empty(self) -> None:
        """No rank may send until all have returned from this, or its first words could be erased."""
        self.memory.zero(self.links.inbox, self._nbytes)
        if not self.stalled:
            self.links.restart(self.patience)

    @torch.inference_mode()
    def renew(self) -> None:
        self.empty()
        dist.all_reduce(torch.zeros(1, device=self._device), group=self._group.handle)

    def close(self) -> None:
        while self._opened:
            self.memory.close(self._opened.pop())

    def free(self) -> None:
        if self._own is not None:
            self.memory.free(self._own)


@torch.inference_mode()
def link_peers(model: Model, config: EngineConfig, agree: Agree, trial: Trial = Trial()) -> None:  # noqa: B008
    """Call on every rank, once the model is loaded and before its kernels are compiled."""
    linker = _Linker(model, config, agree, trial)
    mesh = model.mesh
    contests = Contests(model, trial.sizes)
    first = mesh.world.index - mesh.tp.index
    members = range(first, first + mesh.tp.size)
    linker.link("tensor-parallel", mesh.tp, members, collectives.INBOX_BYTES, contests.tensor_parallel)
    first = mesh.world.index - mesh.dcp.index
    members = range(first, first + mesh.dcp.size)
    linker.link("context-parallel", mesh.dcp, members, collectives.INBOX_BYTES, contests.context_parallel)
    parts = [layer.feed_forward for layer in model.layers + model.draft_layers]
    exchanges = [part.exchange for part in parts if isinstance(part, Moe) and part.exchange]
    if not exchanges:
        members = range(mesh.tp.index, mesh.world.size, mesh.tp.size)
        linker.link("data-parallel", mesh.dp, members, collectives.INBOX_BYTES, contests.data_parallel)
        if mesh.dp.size > 1 and mesh.tp.size > 1:
            linker.link("world", mesh.world, range(mesh.world.size), collectives.INBOX_BYTES, contests.world)
        return
    distinct = list(dict.fromkeys(exchanges))
    if all([linker.use_kernels(exchange, contests) for exchange in distinct]) and len(distinct) == 1:  # noqa: C419
        (exchange,) = distinct
        tokens = min(exchange.capacity, trial.sizes[-1])
        row_bytes = exchange.width * model.dtype.itemsize
        nbytes = dispatch.inbox_bytes(mesh.world.size, tokens, exchange.choices, row_bytes)
        members = range(mesh.world.size)
        linker.link("expert-parallel", mesh.world, members, nbytes, lambda links: [contests.exchange(exchange, links)])


class _Linker:
    def __init__(self, model: Model, config: EngineConfig, agree: Agree, trial: Trial) -> None:
        self.model = model
        self.config = config
        self.agree = agree
        self.trial = trial
        self.runtime: Runtime = model.backend.runtime  # type: ignore[attr-defined]

    def use_kernels(self, exchange: Exchange, contests: Contests) -> bool:
        """For the dispatch through the library. Its all-to-all is the same either way, so there is nothing to time."""
        world = exchange.world
        contest = contests.exchange(exchange, dispatch.Library(self.runtime, world.size, world.all_to_all))
        try:
            with self.model.mesh.disconnected():  # a rank that fails here strands no other in the library
                entries = self._compile([contest])
                self._together(lambda: [entry.run(*entry.message()) for entry in entries])
            self._compare(entries, rounds=0)
        except _Refused as reason:
            logger.warning("experts are dispatched by plain torch operations, which is slower: %s", reason)
            return False
        exchange.use_kernels(*contest.ours.values())
        return True

    def link(
        self, name: str, group: RankGroup, members: range, nbytes: int, contests: Callable[[Links], list[Contest]]
    ) -> None:
        if group.size == 1:
            return
        if obstacle := self._obstacle(members):
            logger.info("the %s group uses only %s: %s", name, _LIBRARY, obstacle)
            return
        started = time.monotonic()
        inbox = _Inbox(group, nbytes, self.model.device, self.trial.patience)
        try:
            handle = self._together(lambda: inbox.allocate(self.trial.memory))
            handles = group.all_gather(torch.tensor([list(handle)], dtype=torch.uint8, device=self.model.device))
            self._together(lambda: inbox.open(self.runtime, [bytes(row) for row in handles.tolist()]))
            entries = self._compile(contests(inbox.links))
            self._together(inbox.empty)
            rounds = self._compare(entries, self.trial.rounds, inbox)
            group.peers = Peers(name, group.size, self.model.dtype, inbox)
            verdicts = [
                self._race(list(some), group.peers, inbox)
                for _, some in groupby(entries, lambda entry: entry.contest.operation)
            ]
            inbox.patience = self.config.distributed_timeout_seconds
            self._together(inbox.empty)
        except _Refused as reason:
            group.peers = None
            logger.warning("the %s group uses only %s, since peer memory failed: %s", name, _LIBRARY, reason)
            self._release(inbox)
            return
        logger.info(
            "peer memory in the %s group equalled %s in %d rounds, and was timed, in %.1f s. %s",
            *(name, _LIBRARY, rounds, time.monotonic() - started, ". ".join(verdicts)),
        )

    def _obstacle(self, members: range) -> str | None:
        on_one_machine = self.agree(int(all(member in self.config.ranks for member in members)))
        if not self.agree(int(not self.config.disable_custom_all_reduce)):
            return "--disable-custom-all-reduce"
        if not on_one_machine:
            return "it spans machines"
        if len(members) > MOST_RANKS:
            return f"it has more than {MOST_RANKS} ranks"
        if self.model.config.hidden_size * self.model.dtype.itemsize % 4:
            return "a token is not a whole number of 32-bit words"
        return None

    def _together(self, work: Callable[[], T]) -> T:
        """`work` must not wait for another rank without a bound. This is also a barrier."""
        try:
            result = work()
        except Exception as error:
            self.agree(0)
            raise _Refused(f"{type(error).__name__}: {error}") from error
        if not self.agree(1):
            raise _Refused("see another rank's warning")
        return result

    def _compile(self, contests: list[Contest]) -> list[Entry]:
        """Before the first launch, so that no rank has to wait for another's compiler."""

        def build() -> list[Entry]:
            with self.model.backend.compiling():
                return fitting_entries(contests)

        return self._together(build)

    def _compare(self, entries: list[Entry], rounds: int, inbox: _Inbox | None = None) -> int:
        """Returns how many rounds there were."""

        def judge(some: list[Entry], messages: list[Any], ours: list[Any], theirs: list[Any]) -> None:
            for entry, message, got, wanted in zip(some, messages, ours, theirs, strict=True):
                if not entry.contest.same(got, wanted, *message):
                    fault = "gave up waiting" if inbox and inbox.stalled else f"differs from {_LIBRARY}'s"
                    raise ArithmeticError(f"{entry} {fault}")

        done = 0
        for some in schedule(entries, rounds, _ROUNDS_AT_ONCE):
            messages = [entry.message() for entry in some]
            seed = done * self.model.mesh.world.size + self.model.mesh.world.index
            ours = self._together(partial(run_skewed, some, messages, self.trial.clock, seed))
            theirs = [entry.contest.library(*message) for entry, message in zip(some, messages, strict=True)]
            self._together(partial(judge, some, messages, ours, theirs))
            done += len(some)
        return done

    def _race(self, entries: list[Entry], peers: Peers, inbox: _Inbox) -> str:
        """Gives each size of one operation to the fastest. Returns that in words."""
        contest = entries[0].contest
        rival = "unfused" if contest.operation == "all_reduce_norm" else _LIBRARY
        choices = []
        lines = {}  # by winner: its largest size
        for tokens in sorted({entry.tokens for entry in entries}):
            methods = [entry.method for entry in entries if entry.tokens == tokens]
            message = contest.message(tokens, 0)
            micros = {rival: self._slowest(self.trial.clock.seconds(partial(contest.library, *message)))}
            for method in dict.fromkeys(methods):
                if methods.count(method) == contest.forms:  # every form fits
                    call = partial(contest.ours[method], *message)
                    micros[method] = self._slowest(self._together(partial(self._time, call, inbox)))
            winner = min(micros, key=micros.__getitem__)
            choices.append(Choice(message[0].nbytes, contest.ours.get(winner)))
            lines[tokens] = winner, f"{micros[winner]:.1f} µs" + f" against {micros[rival]:.1f}" * (winner != rival)
        peers.choices[contest.operation] = choices
        lasts = [list(run)[-1] for _, run in groupby(lines.items(), lambda item: item[1][0])]
        spans = [f"{winner} up to {tokens} tokens ({times})" for tokens, (winner, times) in lasts]
        return f"{contest.operation}: {', '.join(spans)}"

    def _time(self, call: Callable[[], Any], inbox: _Inbox) -> float:
        seconds = self.trial.clock.seconds(call)
        if inbox.stalled:
            raise TimeoutError("a rank gave up waiting while it was timed")
        return seconds

    def _slowest(self, seconds: float) -> float:
        """Of all ranks, in microseconds."""
        return -self.agree(-round(seconds * 1e9)) / 1000

    def _release(self, inbox: _Inbox) -> None:
        try:
            self._together(inbox.close)
            self._together(inbox.free)
        except _Refused as reason:
            logger.warning("the peer memory stays allocated: %s", reason)
