"""Counts the collectives of a decode step in each layout, and the bytes that one rank hands to them.

It runs the server's own step on the meta device, so it needs no weights and no GPU.
"""

import argparse
import json
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compile_deployments import DEPLOYMENTS
from torch import Tensor

from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.gpu.peers import dispatch
from mlaserve.kernels.reference.sampling import Share
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning
from mlaserve.models.layers.moe import Moe
from mlaserve.models.loader import META
from mlaserve.models.mesh import Mesh, RankGroup
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.ipc.wire import GraphShape
from mlaserve.server.runner.dummy import dummy_plan
from mlaserve.server.runner.runner import Runner
from mlaserve.server.tuning.dry import DryRuntime
from mlaserve.server.worker.startup import load_model

ALL_TO_ALL = "--enable-expert-parallel --all2all-backend all_to_all"
LAYOUTS = [
    "-tp 8",
    "-tp 8 -dcp 8",
    "-dp 2 -tp 4",
    "-dp 8 --enable-expert-parallel",
    f"-dp 8 {ALL_TO_ALL}",
    f"-dp 2 -tp 8 {ALL_TO_ALL}",
]

Messages = dict[str, list[int]]  # the bytes of each call, by group and operation


class CountingGroup(RankGroup):
    """Stands in for the library, and gives each rank its own data back."""

    def __init__(self, name: str, size: int, messages: Messages) -> None:
        super().__init__(size, handle=object() if size > 1 else None)
        self._name = name
        self._messages = messages

    def peer_kernel(self, operation: str, x: Tensor) -> Callable[..., Any] | None:
        if self.size == 1 or operation in ("all_reduce_norm", "exchange"):  # these come back as their parts
            return None
        self._messages[f"{self._name} {operation}"].append(x.nbytes)
        return getattr(RankGroup(self.size), operation)

    def all_to_all(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        self._messages[f"{self._name} all_to_all"].append(x.nbytes)
        return x if out is None else out


@torch.inference_mode()
def count(folder: Path, flags: str, rows: int, all_logits: bool = False) -> Messages:
    """`rows` decode in each replica."""
    config = engine_config(parse([str(folder), *shlex.split(flags)])[1])
    layout = config.layout
    messages: Messages = defaultdict(list)
    sizes = {"tp": layout.tp, "dp": layout.dp, "world": layout.world, "dcp": layout.dcp}
    mesh = Mesh(layout, *(CountingGroup(name, size, messages) for name, size in sizes.items()))
    runtime = DryRuntime(TARGETS["gfx950"], Tuning("gfx950"))
    model, limits = load_model(config, folder, META, mesh, GpuOps(runtime))
    library = dispatch.Library(runtime, layout.world, mesh.world.all_to_all)
    for part in (layer.feed_forward for layer in model.layers + model.draft_layers):
        if isinstance(part, Moe) and part.exchange:
            part.exchange.use_kernels(partial(dispatch.exchange, library, part.exchange.experts))
    runner = Runner(model, config, limits)
    if layout.tp > 1 and not all_logits:
        runner.step.share = Share(0, model.vocabulary.section, mesh.tp.all_gather)
    runner.step(runner.inputs(dummy_plan(runner, rows, graph=GraphShape(rows))))
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, metavar="FLAGS", help="of `mlaserve serve`, quoted")
    parser.add_argument("--model", choices=DEPLOYMENTS, default="r1-fp8")
    parser.add_argument("--rows", type=int, default=32, help="in each replica")
    parser.add_argument("--all-logits", action="store_true", help="as under top-k, top-p, min-p or logprobs")
    options = parser.parse_args()
    print("| Layout | Collectives | MB | Of which |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(DEPLOYMENTS[options.model][0]))
        for flags in options.layouts:
            messages = count(folder, flags, options.rows, options.all_logits)
            sizes = [size for calls in messages.values() for size in calls]
            parts = ", ".join(f"{len(calls)} {kind}" for kind, calls in messages.items())
            print(f"| `{flags}` | {len(sizes)} | {sum(sizes) / 1e6:.1f} | {parts} |")


if __name__ == "__main__":
    main()
