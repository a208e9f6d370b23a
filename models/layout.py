"""How a model is cut over ranks. Imports no torch."""

from typing import NamedTuple

SMALLEST_GROUP = 32  # no quantized matrix can be cut at a column that is not a multiple of this
# Under context parallelism an absorbed token travels as all heads' queries and results, which is far more than its
# latent. So a step absorbs only this many prompt tokens.
MOST_GATHERED_TOKENS = 256


class Layout(NamedTuple):
    tp: int = 1
    dp: int = 1
    expert_parallel: bool = False
    all_to_all: bool = False  # only with `expert_parallel`
    dcp: int = 1  # so many neighbours among the `tp` ranks share out a request's cached tokens
    balanced: bool = False  # experts move between the ranks; only with `expert_parallel`, on several
    redundant_experts: int = 0  # of each layer; only if `balanced`

    @property
    def world(self) -> int:
        return self.tp * self.dp

    def most_redundant(self, experts: int) -> int:
        """The copies of a layer's experts that there is room for, since no rank holds an expert twice."""
        return experts * (self.world - 1)


class Move(NamedTuple):
    """Of an expert: slot `target` gets that of slot `source`. Its own goes the other way, or loses that copy."""

    layer: int  # among those that have experts
    target: int
    source: int
    swap: bool

    @property
    def transfers(self) -> list[tuple[int, int]]:
        """(from, to), which happen at once."""
        return [(self.source, self.target), (self.target, self.source)][: 1 + self.swap]


def share(size: int, parts: int, index: int, step: int = 1) -> range:
    """Part `index` of `size` items, cut at multiples of `step`. Earlier parts are never smaller; later may be empty."""
    each, spare = divmod(-(-size // step), parts)
    start, stop = (min((i * each + min(i, spare)) * step, size) for i in (index, index + 1))
    return range(start, stop)
