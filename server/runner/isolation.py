"""A rank cut down to what is distinct about it, so that many steps of a deep model take little time."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlaserve.server.runner.runner import Runner


@contextmanager
def isolated(runner: Runner) -> Iterator[None]:
    """Inside, the model runs only one layer of each kind, and a collective gives a rank its own data back.

    The kernels and their shapes stay the same, and no rank waits for another.
    """
    with runner.model.only_distinct_layers(), runner.model.mesh.disconnected():
        yield
