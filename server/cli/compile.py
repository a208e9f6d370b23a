"""`mlaserve compile`."""

import argparse
import logging
import time
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from mlaserve.models.errors import ConfigError
from mlaserve.server.cli.flags import add_engine_flags
from mlaserve.server.cli.plan import GPU_MEMORY
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.engine.preflight import read_model

if TYPE_CHECKING:
    from mlaserve.server.tuning.resources import ResourceReport
    from mlaserve.server.tuning.variants import Variant

_CARDS = {"gfx942": ("mi300x", "mi325x"), "gfx950": ("mi355x",), "sm90": ("h100", "h200")}  # the first is the default


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --arch ARCH [ARCH ...] [flags]"
    parser.add_argument("--arch", nargs="+", choices=_CARDS, required=True, help="the chips to build for")
    parser.add_argument(
        "--gpu", type=str.lower, choices=GPU_MEMORY, help="the card, which sizes the KV cache (mi300x, mi355x, h100)"
    )
    parser.add_argument("--jobs", type=int, default=0, metavar="N", help="compilers at a time (one a core)")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = engine_config(args)
    folder, model = read_model(config)
    if args.gpu and not any(args.gpu in _CARDS[arch] for arch in args.arch):
        raise ConfigError(f"--gpu {args.gpu} is no {' or '.join(args.arch)}")
    if args.jobs < 0:
        raise ConfigError("--jobs cannot be negative")
    try:
        from mlaserve.server.tuning.resources import build_all
        from mlaserve.server.tuning.variants import Recorder, record
    except ImportError as error:
        raise ConfigError(f"compiling needs Triton 3.6 or newer: {error}") from error
    from mlaserve.kernels.target import TARGETS
    from mlaserve.server.worker import startup
    from mlaserve.server.worker.devices import load_tuning

    startup.logger.setLevel(logging.WARNING)  # it would speak of weights that do not exist
    console = Console(highlight=False, markup=False, width=160)
    errors = Console(stderr=True)
    faults = 0
    for arch in dict.fromkeys(args.arch):
        started = time.monotonic()
        card = args.gpu if args.gpu in _CARDS[arch] else _CARDS[arch][0]
        recorder = Recorder(
            TARGETS[arch], load_tuning(config, arch), config.deterministic, portable=config.portable_kernels
        )
        variants = record(config, folder, model, recorder, int(GPU_MEMORY[card] * 2**30))
        built = build_all(variants, TARGETS[arch], args.jobs)
        # No refreshing thread, since the compilers are forked.
        bar = track(
            built,
            arch,
            len(variants),
            auto_refresh=False,
            console=errors,
            transient=True,
            disable=not errors.is_terminal,
        )
        results = sorted(bar, key=lambda result: _describe(result[0]))
        console.print(_table(results))
        for variant, report in results:
            for fault in report.faults:
                console.print(f"FAULT: {' '.join(filter(None, _describe(variant)))} {fault}", soft_wrap=True)
        for line in recorder.tuning.slow_paths():
            console.print(f"Slow path: {line}", soft_wrap=True)
        failed = sum(bool(r.faults) for _, r in results)
        cached = sum(r.cached for _, r in results)
        seconds = time.monotonic() - started
        console.print(f"{arch}: {len(results)} variants, {cached} from the cache, {failed} faulty, {seconds:.0f} s\n")
        faults += failed
    return int(faults > 0)


def _describe(variant: "Variant") -> tuple[str, str, str]:
    tiles = variant.tiles
    shape = (
        f"{tiles.block_m}x{tiles.block_n}x{tiles.block_k} {tiles.num_warps}w {tiles.num_stages}s"
        if variant.choice
        else f"{tiles.num_warps}w"
    )
    return variant.kernel, variant.choice, shape


def _table(results: list[tuple["Variant", "ResourceReport"]]) -> Table:
    """Variants with the same tiles share a row, which has their largest figures."""
    rows: dict[tuple[str, ...], list[ResourceReport]] = {}
    for variant, report in results:
        rows.setdefault((*_describe(variant), "decode" if variant.decode else "prefill"), []).append(report)
    numbers = (Column(title, justify="right") for title in ("variants", "LDS", "registers", "spills"))
    table = Table("kernel", "rule", "tiles", "step", *numbers, "loads", "matrix instructions", box=None, pad_edge=False)
    for names, reports in rows.items():
        largest = (max(column) for column in zip(*((r.shared, r.registers, r.spills) for r in reports), strict=True))
        instructions = " ".join(sorted({name for report in reports for name in report.instructions}))
        kinds = enumerate(("buffer", "64-bit"))
        loads = "+".join(kind for index, kind in kinds if any(report.loads[index] for report in reports))
        figures = (f"{figure:,}" for figure in largest)
        style = "red" if any(report.faults for report in reports) else None
        table.add_row(*names, str(len(reports)), *figures, loads, instructions, style=style)
    return table
