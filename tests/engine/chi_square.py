"""Pearson's chi-square test."""

import torch


def assert_drawn_from(draws, probabilities):
    """Outcomes that are expected under five times share one cell. A right sampler fails once in 10,000 seeds."""
    counts = torch.bincount(torch.tensor(draws), minlength=len(probabilities)).double()
    expected = probabilities.double() * len(draws)
    assert not counts[expected == 0].any(), "an excluded outcome was drawn"
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    cells = [torch.cat([x[common], x[rare].sum()[None][: int(rare.any())]]) for x in (counts, expected)]
    statistic, freedom = ((cells[0] - cells[1]).square() / cells[1]).sum(), len(cells[0]) - 1
    chance = torch.special.gammaincc(torch.tensor(freedom / 2).double(), statistic / 2)
    assert freedom >= 3 and chance > 1e-4, f"chi-square {statistic:.1f} with {freedom} degrees of freedom"
