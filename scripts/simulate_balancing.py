"""Simulates expert balancing under Zipf routing: the busiest rank's load over the mean, before and after.

    python scripts/simulate_balancing.py

The scheduler's policy chooses the moves from the load of some tokens, and the server's own table routes others.
The expert in place i of a layer's random order has the weight i ** -exponent, and a token draws its experts without
replacement. No model runs.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
import torch

from mlaserve.kernels.reference.balancing import SlotTable, assign_slots
from mlaserve.models.layout import Layout
from mlaserve.models.placement import Placement
from mlaserve.server.scheduler.rearranging import rearrangement

EXPERTS = 256
CHOICES = 8
TOKENS = 8192  # of each measurement


class Outcome(NamedTuple):
    """Of one layer."""

    plain: float  # the imbalance without --enable-eplb
    balanced: float
    sent: int  # experts
    sent_again: int  # by the next rearrangement, under the same weights
    milliseconds: float  # of the CPU, to find the moves


def draw(weights: np.ndarray, generator: np.random.Generator) -> torch.Tensor:
    """[TOKENS, CHOICES]."""
    arrivals = generator.standard_exponential((TOKENS, EXPERTS), np.float32) / weights.astype(np.float32)
    return torch.from_numpy(arrivals).topk(CHOICES, largest=False).indices.int()


def route(placement: Placement, ids: torch.Tensor) -> tuple[np.ndarray, float]:
    """The load by expert, and the imbalance."""
    load = torch.zeros(EXPERTS + placement.slots, dtype=torch.int32)
    assign_slots(ids, SlotTable(EXPERTS, torch.from_numpy(placement.table()), load), 0)
    by_rank = placement.by_rank(load[EXPERTS:].numpy())
    return load[:EXPERTS].numpy(), by_rank.max() / by_rank.mean()


def simulate(ranks: int, redundant: int, exponent: float, seed: int) -> Outcome:
    generator = np.random.default_rng(seed)
    weights = generator.permutation(np.arange(1.0, EXPERTS + 1) ** -exponent)
    load, plain = route(Placement(EXPERTS, Layout(dp=ranks)), draw(weights, generator))
    placement = Placement(EXPERTS, Layout(dp=ranks, redundant_experts=redundant))
    started = time.process_time()
    sent = sum(len(move.transfers) for move in rearrangement(0, placement, load))
    milliseconds = 1000 * (time.process_time() - started)
    load, balanced = route(placement, draw(weights, generator))
    sent_again = sum(len(move.transfers) for move in rearrangement(0, placement, load))
    return Outcome(plain, balanced, sent, sent_again, milliseconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--redundant", type=int, nargs="+", default=[0, 32])
    parser.add_argument("--exponents", type=float, nargs="+", default=[1.0])
    parser.add_argument("--layers", type=int, default=58)
    options = parser.parse_args()
    print("| Exponent | Ranks | Redundant | Before | After | Its worst layer | Experts sent a layer | Next time | ms |")
    print("|--:" * 9 + "|")
    for exponent in options.exponents:
        for ranks in options.ranks:
            for redundant in options.redundant:
                layers = np.array([simulate(ranks, redundant, exponent, seed) for seed in range(options.layers)])
                mean = Outcome(*layers.mean(0))
                worst = Outcome(*layers.max(0))
                print(
                    f"| {exponent} | {ranks} | {redundant} | {mean.plain:.2f} | {mean.balanced:.2f} | "
                    f"{worst.balanced:.2f} | {mean.sent:.0f} | {mean.sent_again:.1f} | {mean.milliseconds:.1f} |"
                )


if __name__ == "__main__":
    main()
