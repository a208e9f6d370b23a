"""When the experts' load is read, and when they move. Both travel in the plan, so the ranks cannot disagree."""

import logging
from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from mlaserve.models.layout import Move
from mlaserve.models.placement import Placement
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import ReplicaStats
from mlaserve.server.ipc.wire import Balancing, Limits
from mlaserve.server.scheduler.rearranging import rearrangement

logger = logging.getLogger(__name__)

MOVES_A_STEP = 4  # bounds the pause: so many experts cross a link, one after the other
READING_STEPS = 100  # at most, between two readings


class Balancer:
    """Steps count from 1. The figures go into `stats`."""

    def __init__(self, config: EngineConfig, limits: Limits, stats: ReplicaStats) -> None:
        self.placements = [Placement(experts, config.layout) for experts in limits.balanced_layers]
        self._settings = config.eplb_config
        self._stats = stats
        self._planned = 0
        self._asked: deque[int] = deque()  # the steps whose readings are on their way
        self._moves: Iterator[Move] | None = None  # what is left of a rearrangement
        # Loads are as the ranks send them: for each layer, by expert and then by slot.
        self._ends = np.cumsum([placement.experts + placement.slots for placement in self.placements])
        self._total = np.zeros(self._ends[-1], np.int64)
        self._windows: dict[int, np.ndarray] = {}  # by the step that ends one: the total before it began
        self._shown = self._logged = self._total

    def plan(self) -> Balancing | None:
        """Call once for each step."""
        self._planned = step = self._planned + 1
        settings = self._settings
        most = MOVES_A_STEP if settings.use_async else None
        moves = list(islice(self._moves or (), most))
        if len(moves) != most:
            self._moves = None
        self._stats.expert_moves += sum(len(move.transfers) for move in moves)
        bounds_window = self._ends_window(step) or self._ends_window(step + settings.window_size)
        if not (moves or bounds_window or self._logs(step) or step % READING_STEPS == 0):
            return None
        self._asked.append(step)
        return Balancing(moves)

    def update(self, reading: bytes) -> None:
        """With the load since the last reading."""
        step = self._asked.popleft()
        self._total = self._total + np.frombuffer(reading, np.int64)
        if self._ends_window(later := step + self._settings.window_size):
            self._windows[later] = self._total
        if self._ends_window(step):
            window = self._total - self._windows.pop(step, 0)
            self._moves = self._moves or self._rearrange(window)  # one that is under way ends first
        if step % READING_STEPS == 0:
            mean, busiest = self._rank_loads(self._total - self._shown)
            self._shown = self._total
            self._stats.expert_imbalance = busiest / mean if mean else 1.0
        if self._logs(step):
            mean, busiest = self._rank_loads(self._total - self._logged)
            self._logged = self._total
            logger.info(
                "expert load up to step %d: avg_tokens=%.2f, max_tokens=%d, balancedness=%.4f",
                *(step, mean, busiest, mean / busiest if busiest else 0),
            )

    def _ends_window(self, step: int) -> bool:
        """As in vLLM, the first rearrangement comes after a quarter of the interval."""
        interval = self._settings.step_interval
        return (step - interval // 4) % interval == 0

    def _logs(self, step: int) -> bool:
        return self._settings.log_balancedness and step % self._settings.log_balancedness_interval == 0

    def _layers(self, load: np.ndarray) -> Iterator[tuple[Placement, np.ndarray]]:
        return zip(self.placements, np.split(load, self._ends[:-1]), strict=True)

    def _rearrange(self, load: np.ndarray) -> Iterator[Move]:
        """Lazily, so that a plan only pays for finding its own moves."""
        for layer, (placement, own) in enumerate(self._layers(load)):
            yield from rearrangement(layer, placement, own[: placement.experts])

    def _rank_loads(self, load: np.ndarray) -> tuple[float, float]:
        """The ranks' mean and the busiest rank's, each summed over the layers."""
        by_rank = np.stack([placement.by_rank(own[placement.experts :]) for placement, own in self._layers(load)])
        return float(by_rank.mean(1).sum()), float(by_rank.max(1).sum())
