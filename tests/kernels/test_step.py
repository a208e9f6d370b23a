"""Gathering, sampling and committing: integer results, which must equal the reference's."""

import random

import pytest
import torch

from mlaserve.kernels import types as t
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.types import Requests, TokenInputs
from support.compare import BF16, ints, on_gpu


def make_table(rows, width, vocabulary):
    def draw(high, *shape):
        return torch.randint(high, (rows, *shape), dtype=torch.int32)

    integers, floats = draw(1, t.INTEGERS), torch.zeros(rows, t.FLOATS)
    integers[:, t.LIMIT], integers[:, t.SEED_LOW], integers[:, t.SEED_HIGH] = (
        40,
        draw(2**31 - 1) * 2,
        draw(2**31 - 1) * 2,
    )
    floats[:, t.TOP_P] = floats[:, t.REPETITION] = 1
    marks = (
        draw(4, vocabulary)
        | (draw(40, vocabulary) - 35).clamp(min=0) << t.BIAS_SHIFT
        | draw(3, vocabulary) << t.COUNT_SHIFT
    )
    allowed = draw(2**31 - 1, -(-vocabulary // 32)) * 2 + draw(2, 1)
    return Requests(draw(1000, 3), draw(36), draw(3, width), integers, floats, marks, torch.randn(rows, 4), allowed)


@pytest.mark.parametrize(("width", "draft"), [(1, 0), (4, 0), (3, 0), (4, 2)])
def test_gather(ops, width, draft):
    table, rows = make_table(6, width, 8), ints([4, -1, 0, 5, 2])
    table.length[0], table.length[5] = 38, 40  # drafts that pass the limit, and a row that has reached it
    results = []
    for implementation in (ops, Ops):
        inputs = TokenInputs(*torch.empty(4, 24, dtype=torch.int32))
        results.append([implementation.gather(table, rows, 16, draft, inputs), *inputs])
    assert all(actual.equal(expected) for actual, expected in zip(*results, strict=True))


@pytest.mark.parametrize("width", [1, 4])
def test_commit(ops, width):
    table, rows = make_table(40, width, 3), torch.randperm(40, dtype=torch.int32)
    table.integers[::2, t.HAS_STATS], table.integers[::7, t.MASKED], rows[5] = 1, 1, -1
    table.pending[rows[:10], 1:], table.length[rows[0]] = 2, 39
    sampled = torch.randint(-1, 3, (30 * width + 10,), dtype=torch.int32)
    sampled[: 8 * width] = 2
    copy = Requests(*(tensor.clone() for tensor in table))
    kept = ops.commit(table, rows, ints([30]), sampled)
    assert kept.equal(Ops.commit(copy, rows, ints([30]), sampled)) and kept[:, 0].max() == width
    assert all(actual.equal(expected) for actual, expected in zip(table, copy, strict=True))


@pytest.mark.parametrize(("count", "vocabulary"), [(40, 331), (12, 4500), on_gpu(200, 163_840)])
def test_sampling_with_every_setting_mixed(ops, count, vocabulary):
    table, choose = make_table(count, 3, vocabulary), random.Random(0).choice
    for row in range(count):
        table.floats[row, :6] = torch.tensor(
            [
                choose(values)
                for values in ([0, 0.7, 1, 3], [1, 0.9, 0.3, 1e-9], [0, 0, 0.1], [0, 1.5], [0, -0.4], [1, 1.3])
            ]
        )
        for field, values in (
            (t.TOP_K, [0, 0, 1, 20]),
            (t.HAS_STATS, [0, 1]),
            (t.MASKED, [0, 0, 1]),
            (t.MIN_LENGTH, [0, 99]),
        ):
            table.integers[row, field] = choose(values)
    logits, rows = (
        (2 * torch.randn(count, vocabulary + 5)).to(BF16)[:, :vocabulary],
        torch.randperm(count, dtype=torch.int32),
    )
    positions = table.length[rows] + torch.randint(3, (count,), dtype=torch.int32)
    rows[1], logits[1], logits[2, -1], logits[3, 7] = -1, torch.nan, torch.nan, torch.inf
    tokens = ops.sample(logits, table, rows, positions)
    assert tokens.tolist() == Ops.sample(logits, table, rows, positions).tolist()
    assert tokens[1:4].tolist() == [0, t.FAULT, t.FAULT]


def test_greedy_ties_go_to_the_lowest_id(ops):
    logits = torch.zeros(1, 5000)
    logits[0, [4999, 2100, 2500]] = 1
    assert ops.sample(logits, make_table(1, 1, 5000), ints([0]), ints([0])).tolist() == [2100]
