"""Measurements as tables, warnings and a plot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from mlaserve.server.bench.results import Level

Curves = Mapping[str, Sequence[Level]]  # by label

_BUSY_CLIENT = 0.9  # of a core
_ERRORS_SHOWN = 3  # a server that dies cuts each reply at another length, and so gives each its own message


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="left" if column.endswith("ms") else "right")
    return table


def throughput_table(levels: Sequence[Level]) -> Table:
    table = _table("clients", "completed", "failed", "seconds", "output tokens/s", "input tokens/s")
    for level in levels:
        counts = (level.workload.concurrency, level.completed, level.workload.requests - level.completed)
        rates = (level.output_tokens_per_s, level.input_tokens_per_s)
        table.add_row(*map(str, counts), f"{level.duration_s:.2f}", *(f"{rate:,.1f}" for rate in rates))
    return table


def latency_table(levels: Sequence[Level]) -> Table:
    table = _table("latency, ms", "clients", "mean", "p50", "p90", "p99")
    names = {
        "ttft_ms": "first token",
        "tpot_ms": "per output token",
        "itl_ms": "between tokens",
        "e2e_ms": "end to end",
    }
    for field, name in names.items():
        for level in levels:
            if spread := getattr(level, field):
                figures = (f"{value:,.2f}" for value in (spread.mean, spread.p50, spread.p90, spread.p99))
                table.add_row(name, str(level.workload.concurrency), *figures)
                name = ""
    return table


def caveats(level: Level) -> list[str]:
    """Whatever keeps the figures from meaning what they seem to."""
    errors = Counter(level.errors).most_common()
    notes = [f"{count} of {level.workload.requests} requests failed: {why}" for why, count in errors[:_ERRORS_SHOWN]]
    if others := sum(count for _, count in errors[_ERRORS_SHOWN:]):
        notes.append(f"{others} more failed with other messages, which the JSON report lists")
    if level.cached_tokens:
        notes.append(f"{level.cached_tokens:,} prompt tokens came from the server's prefix cache; use another seed")
    if level.client_cpu_share > _BUSY_CLIENT:
        notes.append(f"this client used {level.client_cpu_share:.0%} of a core, so the server may be faster than shown")
    return [f"concurrency {level.workload.concurrency}: {note}" for note in notes]


class _Point(NamedTuple):
    clients: int
    latency_ms: float
    tokens_per_s: float


def save_plot(panels: Mapping[str, Curves], path: Path) -> None:
    """One panel for each title, one curve for each label. Needs matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8 * len(panels), 4), layout="constrained")
    (row,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, curves) in zip(row, panels.items(), strict=True):
        _draw_panel(axes, title, curves)
    figure.savefig(path, dpi=130)


def _draw_panel(axes: Any, title: str, curves: Curves) -> None:
    """It shows decoding, or else prefill, where replies have only one token."""
    decodes = all(level.tpot_ms for levels in curves.values() for level in levels if level.completed)
    for index, (label, levels) in enumerate(curves.items()):
        points = _points(levels, decodes)
        latencies = [point.latency_ms for point in points]
        rates = [point.tokens_per_s for point in points]
        axes.plot(latencies, rates, marker="o", label=label)
        side, offset = ("left", (6, -4)) if index % 2 else ("right", (-4, 5))  # so that two curves' labels part
        for clients, latency, rate in points:
            axes.annotate(str(clients), (latency, rate), offset, textcoords="offset points", ha=side, fontsize=8)
    axes.set_xlabel(f"median time {'per output' if decodes else 'to first'} token, ms (labels: clients)")
    axes.set_ylabel(f"{'output' if decodes else 'input'} tokens/s")
    axes.set_title(title, parse_math=False)
    axes.margins(0.1)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    if len(curves) > 1:
        axes.legend()


def _points(levels: Sequence[Level], decodes: bool) -> list[_Point]:
    points = []
    for level in levels:
        latency = level.tpot_ms if decodes else level.ttft_ms
        rate = level.output_tokens_per_s if decodes else level.input_tokens_per_s
        if latency:
            points.append(_Point(level.workload.concurrency, latency.p50, rate))
    return sorted(points)
