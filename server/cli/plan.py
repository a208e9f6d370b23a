"""`mlaserve plan`."""

import argparse
from itertools import groupby, islice

from rich.console import Console
from rich.table import Column, Table

from mlaserve.models.errors import ConfigError
from mlaserve.server.cli.flags import add_engine_flags
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.engine.preflight import read_model

# In GiB, a little under the data sheets: drivers keep some of it.
GPU_MEMORY = {"mi300x": 191.9, "mi325x": 255.9, "mi355x": 287.9, "h100": 79.1, "h200": 139.8}
_SIZES_SHOWN = 3  # from the fewest GPUs that fit, doubling
_ESTIMATES = "KV tokens are estimates; a start measures them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --gpu NAME [flags]"
    parser.add_argument("--gpu", type=str.lower, choices=GPU_MEMORY, required=True, help="the card to plan for")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    """If the flags name a layout, that one has to fit too."""
    from mlaserve.server.memory.capacity import layout_flags, planner_for
    from mlaserve.server.memory.sizing import GIB
    from mlaserve.server.scheduler.stateful import most_running

    config = engine_config(args)
    planner = planner_for(config, read_model(config)[1], int(GPU_MEMORY[args.gpu] * GIB))
    sizes = islice(groupby(planner.fitting(), lambda fit: fit.layout.world), _SIZES_SHOWN)
    fits = [fit for _, group in sizes for fit in group]
    named = args.tensor_parallel_size is not None or args.data_parallel_size is not None
    if named and (asked := planner.measure(config.layout)) not in fits and asked.kv_tokens >= planner.context:
        fits = sorted([asked, *fits], key=lambda fit: fit.layout.world)
    if not fits:
        cache = f" in --kv-cache-memory-bytes {planner.kv_bytes:,}" if planner.kv_bytes else ""
        raise ConfigError(
            f"no layout holds the weights and a context of {planner.context:,} tokens{cache} on {args.gpu} GPUs"
        )

    numbers = ["GPUs", "weights/GPU", "KV tokens/replica", "KV tokens in all"]
    if any(fit.state_slots for fit in fits):
        numbers += ["requests/replica", "state slots/replica"]
    table = Table("flags", *(Column(title, justify="right") for title in numbers), box=None, pad_edge=False)
    for fit in fits:
        layout = fit.layout
        tokens = fit.kv_tokens
        cells = [str(layout.world), f"{fit.weights / GIB:.1f} GiB", f"{tokens:,}", f"{tokens * layout.dp:,}"]
        if fit.state_slots:
            cells.append(f"{most_running(config, planner.limits.max_seqs, fit.state_slots):,}")
            cells.append(f"{fit.state_slots:,} of {fit.per_request / 2**20:.3g} MiB")
        table.add_row(layout_flags(layout, short=True), *cells)
    console = Console(highlight=False, width=140)
    console.print(table)
    console.print(
        f"\nFor {planner.budget / GIB:.1f} GiB of each {args.gpu} and a context of at least {planner.context:,}. "
        + ("KV tokens follow from --kv-cache-memory-bytes." if planner.kv_bytes else _ESTIMATES)
    )
    if named:
        planner.check()
        if asked not in fits:
            raise ConfigError(f"{layout_flags(config.layout)} leaves too little working memory: {asked.describe()}")
    return 0
