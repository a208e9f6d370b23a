"""Our own collectives against the library's: first for equal results, then for time.

Messages are small integers, whose sums are exact in any order. They differ in every round and on every rank.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlaserve.kernels.gpu.peers import collectives, dispatch
from mlaserve.kernels.gpu.peers.links import Links
from mlaserve.kernels.gpu.quantize import quantized
from mlaserve.kernels.types import Activations, Weight
from mlaserve.models.layers.exchange import Exchange
from mlaserve.models.layers.moe import Moe
from mlaserve.models.layers.norm import AddNorm
from mlaserve.models.mesh import RankGroup
from mlaserve.models.model import Model

_LARGEST = 7  # as a group's largest value, it gives FP8 a scale under which all these integers are exact
_NORM_TOLERANCE = 2**-7  # the squares are added in another order, which can tip one rounding to bfloat16
_TIMED_CALLS = 10
_HEAD_START = 10**7  # cycles, some 5 ms


class Contest(NamedTuple):
    """One operation. `message(tokens, form)` makes the arguments, of which the first is the tensor that travels."""

    operation: str
    message: Callable[[int, int], tuple[Any, ...]]
    library: Callable[..., Any]
    ours: dict[str, Callable[..., Any]]  # by the name in the log
    sizes: Sequence[int]  # in tokens
    forms: int = 1  # that compile to different kernels
    same: Callable[..., bool] = lambda got, wanted, *arguments: torch.equal(got, wanted)


class Entry(NamedTuple):
    contest: Contest
    method: str
    tokens: int
    form: int

    def message(self) -> tuple[Any, ...]:
        return self.contest.message(self.tokens, self.form)

    def run(self, *arguments: Any) -> Any:
        return self.contest.ours[self.method](*arguments)

    def __str__(self) -> str:
        return f"{self.contest.operation} ({self.method}) of {self.tokens} tokens"


class DeviceClock:
    def delay(self, cycles: int) -> None:
        torch.cuda._sleep(cycles)

    def seconds(self, call: Callable[[], Any]) -> float:
        """On the device. The host gets a head start, so that the launches follow each other as in a graph."""
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        self.delay(_HEAD_START)
        call()  # which brings the ranks into step
        start.record()
        for _ in range(_TIMED_CALLS):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / _TIMED_CALLS


class Contests:
    """Those of one model on one rank."""

    def __init__(self, model: Model, sizes: Sequence[int]) -> None:
        self._model = model
        self._sizes = sizes
        self._layers = model.layers + model.draft_layers
        self._generator = torch.Generator(model.device).manual_seed(model.mesh.world.index)

    def tensor_parallel(self, links: Links) -> list[Contest]:
        """The fused norm comes last, since it has to beat whichever all-reduce has won."""
        group = self._model.mesh.tp
        contests = [
            self._plain(group, links, "all_reduce", "one_shot", "two_shot"),
            self._plain(group, links, "all_gather", "all_gather"),
            self._plain(group, links, "broadcast", "broadcast")._replace(sizes=self._sizes[:2]),
        ]
        # With fusion for some sizes only, a token's last bits would depend on its batch.
        if isinstance(self._model.norm, AddNorm) and not links.runtime.deterministic:
            contests.append(self._norm(group, links, self._model.norm))
        return contests

    def data_parallel(self, links: Links) -> list[Contest]:
        group = self._model.mesh.dp
        scatter = self._plain(group, links, "reduce_scatter", "reduce_scatter")
        scatter = scatter._replace(message=lambda tokens, _: (self._rows(group.size * tokens),))
        return [self._plain(group, links, "all_gather", "all_gather"), scatter]

    def context_parallel(self, links: Links) -> list[Contest]:
        group = self._model.mesh.dcp
        exchange = self._plain(group, links, "all_to_all", "all_to_all")
        exchange = exchange._replace(message=lambda tokens, _: (self._rows(group.size * tokens),))
        return [self._plain(group, links, "all_gather", "all_gather"), exchange]

    def world(self, links: Links) -> list[Contest]:
        return [self._plain(self._model.mesh.world, links, "all_reduce", "one_shot", "two_shot")]

    def exchange(self, exchange: Exchange, via: Links | dispatch.Library) -> Contest:
        parts = [layer.feed_forward for layer in self._layers]
        forms = _distinct(
            [part.gate_up.weight for part in parts if isinstance(part, Moe) and part.exchange is exchange]
        )

        def message(tokens: int, form: int) -> tuple[Any, ...]:
            x = self._integers(-_LARGEST, _LARGEST, tokens, exchange.width).to(self._model.dtype)
            x[:, ::16] = _LARGEST
            merits = torch.rand(tokens, exchange.experts, generator=self._generator, device=x.device)
            ids = merits.topk(exchange.choices).indices.int()
            ids[2::3] = -1  # padding
            return x, ids, self._integers(0, 1, *ids.shape).float(), forms[form], _mock_experts

        sizes = sorted({min(size, exchange.capacity) for size in self._sizes})
        ours = {"dispatch and combine": partial(dispatch.exchange, via, exchange.experts)}
        return Contest("exchange", message, exchange.run, dict(ours), sizes, len(forms))

    def _plain(self, group: RankGroup, links: Links, operation: str, *methods: str) -> Contest:
        ours: dict[str, Any] = {method: partial(getattr(collectives, method), links) for method in methods}
        return Contest(operation, lambda tokens, _: (self._rows(tokens),), getattr(group, operation), ours, self._sizes)

    def _norm(self, group: RankGroup, links: Links, norm: AddNorm) -> Contest:
        parts = [part.first_weight for layer in self._layers for part in (layer.mixer, layer.feed_forward)]
        forms = _distinct([*parts, None])

        def message(tokens: int, form: int) -> tuple[Any, ...]:
            return self._rows(tokens), self._rows(tokens), torch.ones_like(norm.weight), norm.eps, 1.0, forms[form]

        def same(got: tuple[Activations, Tensor], wanted: tuple[Activations, Tensor], *arguments: Any) -> bool:
            normed, stream = got
            pairs = [(stream, wanted[1])]
            if normed.quantized:
                again = quantized(links.runtime, Activations(normed.values), arguments[-1]).quantized
                pairs += zip(normed.quantized, again or (), strict=True)
            exact = all(torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)) for ours, theirs in pairs)
            return exact and torch.allclose(normed.values, wanted[0].values, rtol=_NORM_TOLERANCE)

        library = partial(group.all_reduce_norm, self._model.backend)
        ours: dict[str, Any] = {"fused": partial(collectives.all_reduce_norm, links)}
        return Contest("all_reduce_norm", message, library, ours, self._sizes, len(forms), same)

    def _integers(self, least: int, most: int, *shape: int) -> Tensor:
        return torch.randint(least, most + 1, shape, generator=self._generator, device=self._model.device)

    def _rows(self, tokens: int) -> Tensor:
        return self._integers(-_LARGEST, _LARGEST, tokens, self._model.config.hidden_size).to(self._model.dtype)


def _distinct(weights: list[Weight | None]) -> list[Weight | None]:
    """One for each way in which activations are quantized."""
    by_form = {}
    for weight in weights:
        if weight is not None and weight.activations.quantized:
            by_form[weight.activations, weight.activation_group] = weight
    plain = not all(weight is not None and weight.activations.quantized for weight in weights)
    return [*by_form.values(), *[None] * plain]


def _mock_experts(x: Activations, ids: Tensor, weights: Tensor) -> Tensor:
    """Depends on every id, weight and value that should have arrived."""
    factors = torch.where(ids >= 0, weights + ids % 2, 0).sum(1, keepdim=True)
    return x.values * factors.to(x.values.dtype)


def fitting_entries(contests: list[Contest]) -> list[Entry]:
    """Inside `Runtime.compiling`, which so sees every kernel that these can launch."""
    entries = []
    for contest in contests:
        for method, tokens, form in product(contest.ours, contest.sizes, range(contest.forms)):
            entry = Entry(contest, method, tokens, form)
            try:
                entry.run(*entry.message())
            except OverflowError:
                continue
            entries.append(entry)
    return entries


def schedule(entries: list[Entry], rounds: int, at_once: int) -> Iterator[list[Entry]]:
    """The same on every rank: each entry at least once, the small ones most often, in a random order."""
    chance = random.Random(0)
    drawn = entries + chance.choices(entries, [1 / entry.tokens for entry in entries], k=max(rounds - len(entries), 0))
    chance.shuffle(drawn)
    for start in range(0, len(drawn), at_once):
        yield drawn[start : start + at_once]


def run_skewed(entries: list[Entry], messages: list[tuple[Any, ...]], clock: DeviceClock, seed: int) -> list[Any]:
    """Our results. Nothing else keeps the ranks in step, and each message is spoiled as soon as it has been sent."""
    chance = random.Random(seed)
    results = []
    clock.delay(chance.randrange(_HEAD_START))
    for entry, (x, *others) in zip(entries, messages, strict=True):
        if chance.random() < 0.2:
            clock.delay(chance.randrange(_HEAD_START // 50))
        sent = x.clone()
        results.append(entry.run(sent, *others))
        sent.fill_(torch.nan)
    return results
