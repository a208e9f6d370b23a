"""The declared places where checks and tools may look into a running model. Unset, they cost next to nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from torch import Tensor

from mlaserve.kernels.ops import Ops

ENDS = -1  # as a layer's number: the embedding, the final norm and the head

Watcher = Callable[[int, str, Tensor], None]  # (layer, the point's name, a tensor that may be overwritten later)
Interceptor = Callable[..., Any]  # (operation's name, the operation, *its arguments) to its result
Show = Callable[[str, Tensor], None]  # how a part shows a tensor: (the point's name, the tensor)


class Hooks:
    def __init__(self) -> None:
        self.watcher: Watcher | None = None
        self.interceptor: Interceptor | None = None

    @contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        """Inside, `watcher` sees the tensors that the parts show. Each part's docstring names its points."""
        self.watcher = watcher
        try:
            yield
        finally:
            self.watcher = None

    @contextmanager
    def intercepting(self, interceptor: Interceptor) -> Iterator[None]:
        """Inside, every call that the model and the step make to their `Ops` goes to `interceptor`."""
        self.interceptor = interceptor
        try:
            yield
        finally:
            self.interceptor = None

    def show_at(self, layer: int, prefix: str = "") -> Show:
        def show(name: str, tensor: Tensor) -> None:
            if self.watcher:
                self.watcher(layer, prefix + name, tensor)

        return show

    def around(self, ops: Ops) -> Ops:
        """`ops`, as the parts call them."""
        return cast(Ops, _HookedOps(ops, self))


class _HookedOps:
    def __init__(self, ops: Ops, hooks: Hooks) -> None:
        self._ops = ops
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._ops, name)
        interceptor = self._hooks.interceptor
        return partial(interceptor, name, attribute) if interceptor and callable(attribute) else attribute
