"""Prints what steps of many sizes need beyond the variants that `mlaserve compile` found for the same words."""

import json
import random
import sys

from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.plan import GPU_MEMORY
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.engine.preflight import read_model
from mlaserve.server.runner.dummy import dummy_plan
from mlaserve.server.runner.isolation import isolated
from mlaserve.server.tuning.variants import Recorder, meta_runner, most_pages, record


class Watcher(Recorder):
    largest_grid = (0, 0)  # threads on axis 0, and programs on any other

    def launch(self, kernel, grid, tiles, *arguments, **constants):
        sizes = grid[0] * tiles.num_warps * 64, max(grid[1:], default=0)
        self.largest_grid = tuple(map(max, self.largest_grid, sizes))
        super().launch(kernel, grid, tiles, *arguments, **constants)


def steps(limits, draw):
    """Most sizes are large, where tensors pass 2 GiB, or just past a power of two, where the tiles change."""
    most = limits.max_tokens
    sizes = [draw.randint(2, most // share) for share in (1, 1, 2, 4, 64) for _ in range(5)]
    for tokens in [*sizes, *(2**exponent + 1 for exponent in range((most - 1).bit_length()))]:
        rows = draw.choice([0, draw.randrange(min(limits.max_seqs - 4, tokens))])
        start = draw.choice([0, draw.randrange(limits.max_model_len // 4)])
        longest, left = limits.max_model_len - 1 - start, tokens - rows
        yield rows, [(start, min(longest, left - done)) for done in range(0, left, longest)]
    for _ in range(10):
        yield draw.randint(1, limits.max_seqs), []
    for _ in range(40):  # short chunks behind decode rows, where slices start at odd addresses
        chunks = [(draw.choice([0, draw.randrange(60), draw.randrange(500)]), draw.randint(1, 150)) for _ in range(3)]
        yield draw.randrange(limits.max_seqs - 4), chunks[: draw.randint(1, 3)]


if __name__ == "__main__":
    args = parse(["compile", *sys.argv[1:]])[1]
    config, (arch,), memory = engine_config(args), args.arch, int(GPU_MEMORY[args.gpu] * 2**30)
    (folder, model), recorder = read_model(config), Watcher(TARGETS[arch], Tuning(arch))
    known = len(record(config, folder, model, recorder, memory))
    runner, missed = meta_runner(config, folder, config.world_size - 1, recorder), []
    runner.allocate(most_pages(config, model, memory))
    with isolated(runner), recorder.compiling():
        for step in steps(runner.limits, random.Random(0)):
            runner.launch(dummy_plan(runner, *step))
            new = list(recorder.variants.values())[known + len(missed) :]
            missed += [f"{variant.kernel} {variant.choice} in {step}" for variant in new]
    print(json.dumps({"known": known, "missed": missed, "grid": recorder.largest_grid}))
