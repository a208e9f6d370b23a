"""What both sides of the split get from the scheduler."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from mlaserve.server.config import KvTransferConfig
from mlaserve.server.ipc.wire import Contact
from mlaserve.server.scheduler.replica import Replica
from mlaserve.server.scheduler.request import Request


class Surroundings(NamedTuple):
    config: KvTransferConfig
    identity: dict[str, str]
    contacts: dict[Replica, list[Contact]]  # of each one's ranks
    ids: Iterator[int]  # for the orders to the ranks
    clock: Callable[[], float]
    enter: Callable[[Request, Replica], None]  # the request joins the replica's queue
    fail: Callable[[Request, str], None]  # it ends without having done so
