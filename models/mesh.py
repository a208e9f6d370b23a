"""Groups of ranks and their collectives."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mlaserve.kernels.ops import Ops
from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.layout import Layout
from mlaserve.models.peers import Peers

# Newer releases of torch renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

MOST_MERGED_TOKENS = 512  # of all replicas; see `Mesh.sum_for_replica`


def ordered_sum(parts: Iterable[Tensor]) -> Tensor:
    """Left to right in float32, so that an element's bits depend on nothing around it."""
    first, *rest = parts
    total = first.to(torch.float32, copy=True)
    for part in rest:
        total += part
    return total.to(first.dtype)


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made in warm-up, so outside any graph's memory."""
    return torch.zeros((), dtype=dtype, device=device)


class RankGroup:
    """Every member must make the same calls with the same shapes. Without a `handle`, each gets its own data back.

    A library's reductions sum in an order that depends on an element's place in the message; an
    `ordered` group moves the parts instead and sums them by rank. So do the kernels of `peers`, which take
    the messages for which they were faster at the start.
    """

    def __init__(self, size: int = 1, index: int = 0, handle: Any = None, ordered: bool = False) -> None:
        self.size = size
        self.index = index
        self.handle = handle
        self.ordered = ordered
        self.peers: Peers | None = None
        self._settled: dict[Tensor, Tensor] = {}  # the last result of `as_partial`, by identity, and its total

    def peer_kernel(self, operation: str, x: Tensor) -> Callable[..., Any] | None:
        """What runs `operation` on this message over peer memory, if anything does."""
        return self.peers.pick(operation, x) if self.peers and self.handle is not None else None

    def as_partial(self, total: Tensor) -> Tensor:
        """For a part that already has its `total` on every rank: a true partial sum, which must not be changed.

        When that very tensor is all-reduced, nothing travels.
        """
        if self.size == 1:
            return total
        partial = _zero(total.dtype, total.device).expand_as(total) if self.index else total
        self._settled = {partial: total}
        return partial

    def all_reduce(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if x in self._settled:
            return self._settled.pop(x)
        if self.handle is None:
            return x
        if kernel := self.peer_kernel("all_reduce", x):
            return kernel(x)
        if self.ordered and self.size > 2:
            return ordered_sum(self.all_gather(x).chunk(self.size))
        x = x.contiguous()  # a library would write past the end of an expanded tensor
        dist.all_reduce(x, group=self.handle)
        return x

    def all_reduce_norm(
        self,
        ops: Ops,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        scale: float,
        feeds: Weight | None,
    ) -> tuple[Activations, Tensor]:
        """`ops.add_rmsnorm` of the ranks' sum. May overwrite `x`."""
        if residual is not None and x not in self._settled and (kernel := self.peer_kernel("all_reduce_norm", x)):
            return kernel(x, residual, weight, eps, scale, feeds)
        return ops.add_rmsnorm(self.all_reduce(x), residual, weight, eps, scale, feeds)

    def all_gather(self, x: Tensor) -> Tensor:
        """Joined along the first axis."""
        if self.size == 1:
            return x
        if self.handle is None:
            # The self-check's padding is NaN, and in the others' sections the same rows may be real tokens.
            others = x.nan_to_num(1.0) if x.is_floating_point() and x.element_size() > 1 else x
            return torch.cat([x if index == self.index else others for index in range(self.size)])
        if kernel := self.peer_kernel("all_gather", x):
            return kernel(x)
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(out, x.contiguous(), group=self.handle)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's section of the sum."""
        if self.size == 1:
            return x
        if self.handle is None:
            return x.chunk(self.size)[self.index].clone()
        if kernel := self.peer_kernel("reduce_scatter", x):
            return kernel(x)
        if self.ordered and self.size > 2:
            return ordered_sum(self.all_to_all(x, torch.empty_like(x)).chunk(self.size))
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(out, x, group=self.handle)
        return out

    def all_to_all(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Section i of `x` goes to rank i, and section i of the result comes from it. Only the library fills `out`."""
        if out is None:
            kernel = self.peer_kernel("all_to_all", x)
            return kernel(x) if kernel else self.all_to_all(x, torch.empty_like(x))
        if self.handle is None:
            return out.copy_(x)
        dist.all_to_all_single(out, x, group=self.handle)
        return out

    def send_sections(self, x: Tensor, sizes: list[int], out: Tensor, out_sizes: list[int]) -> None:
        """An all-to-all with a size for each section, which may be 0. Only the library runs it."""
        dist.all_to_all_single(out, x, out_sizes, sizes, group=self.handle)

    def broadcast(self, x: Tensor) -> Tensor:
        """The first member's `x`. May overwrite `x`."""
        if kernel := self.peer_kernel("broadcast", x):
            return kernel(x)
        if self.handle is not None:
            dist.broadcast(x, group=self.handle, group_src=0)
        return x


class Mesh(NamedTuple):
    """Rank r is member r % tp of data-parallel replica r // tp. Attention spans `tp`; experts span `world`."""

    layout: Layout
    tp: RankGroup
    dp: RankGroup  # the ranks that hold the same heads, one in each data-parallel replica
    world: RankGroup
    dcp: RankGroup = RankGroup()  # the neighbours within `tp` that share out the cached tokens

    @property
    def groups(self) -> tuple[RankGroup, ...]:
        return self.tp, self.dp, self.world, self.dcp

    def sum_for_replica(self, ops: Ops, everyone: Tensor, more: Tensor | None) -> Tensor:
        """A partial sum over `tp` for this replica's tokens, from a partial sum over `world` for all replicas' tokens.

        `more` is another partial sum over `tp`, to add. May overwrite `everyone`.

        A reduce-scatter leaves the next norm an all-reduce. While latency is the bound, one all-reduce of everything
        takes the place of both. It rounds differently, so an `ordered` mesh cannot choose it by size.
        """
        if self.tp.size == 1 or self.world.ordered or len(everyone) > MOST_MERGED_TOKENS:
            own = self.dp.reduce_scatter(everyone)
            return own if more is None else ops.add(own, more)
        if more is not None:
            ops.add(everyone.chunk(self.dp.size)[self.dp.index], more)
        return self.tp.as_partial(self.world.all_reduce(everyone).chunk(self.dp.size)[self.dp.index])

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Inside, no collective waits for another rank."""
        handles = [(group, group.handle) for group in self.groups]
        for group, _ in handles:
            group.handle = None
        try:
            yield
        finally:
            for group, handle in handles:
                group.handle = handle

    @contextmanager
    def summing_in_rank_order(self) -> Iterator[None]:
        """Call on every rank."""
        orders = [(group, group.ordered) for group in self.groups]
        for group, _ in orders:
            group.ordered = True
        try:
            yield
        finally:
            for group, ordered in orders:
                group.ordered = ordered

    def raise_if_stalled(self) -> None:
        """If a collective over peer memory has given up waiting, in any step that the device has finished."""
        for group in self.groups:
            if group.peers:
                group.peers.raise_if_stalled()

    def end_step(self) -> None:
        """Call on every rank, after launching a step."""
        for group in dict.fromkeys(self.groups):
            if group.peers and group.handle is not None:
                group.peers.end_step()

    def open_communicators(self, device: torch.device) -> None:
        """Call on every rank. A library connects a group at its first use, and RCCL has hung there amid other work."""
        for group in self.groups:
            if group.handle is not None:
                message = torch.zeros(group.size, device=device)
                dist.all_reduce(message, group=group.handle)
                exchanges_experts = group is self.world and (self.layout.all_to_all or self.layout.balanced)
                by_pairs = group.ordered or group is self.dcp or exchanges_experts
                if by_pairs:  # those have links of their own
                    message = group.all_to_all(message, torch.empty_like(message))
                message.cpu()  # waits, so that no two communicators are set up at once

    def await_watchdogs(self) -> None:
        """On GPUs: until no watchdog thread has a collective left to poll, which HIP forbids during a capture."""
        blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT") or "0"
        if blocking.lower() in ("0", "n", "no", "f", "false"):  # otherwise there is no watchdog, and no end to the wait
            for handle in {group.handle for group in self.groups} - {None}:
                handle._wait_for_pending_works()


def unconnected_mesh(layout: Layout | None = None, rank: int = 0) -> Mesh:
    """All that one rank needs, and enough to size or compile any rank of a larger layout."""
    layout = layout or Layout()
    dp_index, tp_index = divmod(rank, layout.tp)
    tp = RankGroup(layout.tp, tp_index)
    dcp = RankGroup(layout.dcp, rank % layout.dcp)
    return Mesh(layout, tp, RankGroup(layout.dp, dp_index), RankGroup(layout.world, rank), dcp)


def connected_mesh(layout: Layout, ordered: bool, **options: Any) -> Mesh:
    """Call on every rank, after `init_process_group`. `options` go to each new group."""
    rank = dist.get_rank()
    ranks = list(range(layout.world))

    def group(partition: list[list[int]]) -> RankGroup:
        size = len(partition[0])
        handle = None
        if size == layout.world:
            handle = dist.group.WORLD
        elif size > 1:
            handle = dist.new_subgroups_by_enumeration(partition, **options)[0]
        return RankGroup(size, next(members.index(rank) for members in partition if rank in members), handle, ordered)

    def neighbours(size: int) -> RankGroup:
        return group([ranks[start : start + size] for start in ranks[::size]])

    tp = neighbours(layout.tp)
    dp = group([ranks[start :: layout.tp] for start in range(layout.tp)])
    dcp = RankGroup(tp.size, tp.index, tp.handle, ordered) if 1 < layout.dcp == tp.size else neighbours(layout.dcp)
    return Mesh(layout, tp, dp, group([ranks]), dcp)
