"""Carries out a rank's part of the plans' transfers, in threads beside the steps.

Two servers may cut a block into different stripes. So a transfer has a piece for each pair of ranks, one on either
side: the bytes of each block that both keep. Each piece has a checksum, made before it is read and compared after.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import xxhash

from mlaserve.server.config import KvTransferConfig
from mlaserve.server.ipc.wire import MOST_PULLS, Contact, Pool, Pull, Report, Seal, Transfer
from mlaserve.server.runner.host import Event, HostMemory
from mlaserve.server.transfer.engines import Region, Span, TransferError, open_engine
from mlaserve.server.transfer.landing import Landing

_POLL_SECONDS = 0.0005


class Courier:
    def __init__(
        self, config: KvTransferConfig, ip: str, host: HostMemory, member: int, report: Callable[[Report], None]
    ) -> None:
        """`member`: this rank's place in its replica. `report` is called from any thread."""
        self._host = host
        self._member = member
        self._report = report
        self._stripes = {pool: stripes.numpy() for pool, stripes in host.stripes.items()}
        self._starts = {pool: stripes.data_ptr() for pool, stripes in host.stripes.items()}
        self._landing = Landing()
        regions = [self._landing.region] if config.consumes else []
        if config.produces:
            regions += (
                Region(stripes.data_ptr(), stripes.nbytes) for stripes in host.stripes.values() if stripes.nbytes
            )
        self._engine = open_engine(config, ip, regions)
        self.contact = Contact(self._engine.contact, self._starts)
        self._sealers = ThreadPoolExecutor(4, initializer=host.enter_thread)
        # A thread for each, so that a silent peer holds up no other's.
        self._pullers = ThreadPoolExecutor(MOST_PULLS, initializer=host.enter_thread)
        self._jobs: set[Future[None]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def start(self, order: Transfer) -> None:
        """It follows the copies that have been launched."""
        if isinstance(order, Seal):
            events = self._host.stores_of(order.blocks)
            job = self._sealers.submit(self._run, order.id, events, partial(self._seal, order))
        else:
            events = self._host.stores_of(order.targets) | {self._host.loads_so_far()}
            pull = partial(self._pull, order, time.monotonic() + order.seconds)
            job = self._pullers.submit(self._run, order.id, events, pull)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)

    def _run(self, id: int, events: set[Event], work: Callable[[], Report]) -> None:
        try:
            while not all(event.query() for event in events):
                time.sleep(_POLL_SECONDS)
            report = work()
        except Exception as error:  # whatever a peer or an engine does, it fails only this transfer
            named = str(error) if isinstance(error, TransferError) else f"{type(error).__name__}: {error}"
            report = Report(id, self._member, error=named)
        self._report(report)

    def _seal(self, order: Seal) -> Report:
        pieces = [self._piece(order.ranks, member) for member in range(order.ranks)]
        return Report(order.id, self._member, [self._checksum(order.blocks, piece) for piece in pieces])

    def _pull(self, order: Pull, deadline: float) -> Report:
        nbytes = 0
        ranks = len(order.grant.contacts)
        for member, contact in enumerate(order.grant.contacts):
            piece = self._piece(ranks, member)
            spans = []
            for pool, shared in piece.items():
                ours = self._host.formats[pool]
                theirs = ours._replace(tp=ranks)
                local = self._starts[pool] + shared.start - ours.stripe(self._member).start
                remote = contact.starts[pool] + shared.start - theirs.stripe(member).start
                local_step = ours.stripe_bytes
                remote_step = theirs.stripe_bytes
                for source, target in zip(order.grant.blocks[pool], order.targets[pool], strict=True):
                    spans.append(Span(local + target * local_step, remote + source * remote_step, len(shared)))
            self._landing.read(self._engine, contact.engine, spans, deadline)
            if self._checksum(order.targets, piece) != order.grant.checksums[member][self._member]:
                raise TransferError("what arrived is damaged: its checksum is wrong")
            nbytes += sum(span.nbytes for span in spans)
        return Report(order.id, self._member, nbytes=nbytes)

    def _piece(self, ranks: int, member: int) -> dict[Pool, range]:
        """The bytes of a block that this rank has in common with one of a replica of `ranks`."""
        piece = {}
        for pool, format in self._host.formats.items():
            ours = format.stripe(self._member)
            theirs = format._replace(tp=ranks).stripe(member)
            if shared := range(max(ours.start, theirs.start), min(ours.stop, theirs.stop)):
                piece[pool] = shared
        return piece

    def _checksum(self, blocks: dict[Pool, list[int]], piece: dict[Pool, range]) -> bytes:
        checksum = xxhash.xxh3_128()
        for pool, shared in piece.items():
            first = shared.start - self._host.formats[pool].stripe(self._member).start
            for block in blocks[pool]:
                checksum.update(self._stripes[pool][block, first : first + len(shared)].data)
        return checksum.digest()
