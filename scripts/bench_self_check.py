"""How long the self-check takes on a GPU, and how close sound deployments come to its tolerances.

    python scripts/bench_self_check.py v2-lite kimi-slice r1-slice
    python scripts/bench_self_check.py r1-slice --layers 2 --seeds 0 17

Each start is on a new checkpoint of random weights, in shared memory. The check takes one layer of each kind, so two
layers make the same calls as the whole model. A refused start or a fallback ends the script with an error.
"""

import argparse
import gc
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import make_checkpoint
import torch

from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.checks import selfcheck
from mlaserve.server.config import make_config
from mlaserve.server.worker import startup
from mlaserve.server.worker.devices import choose_ops

LIMITS = {"max_model_len": 16384, "max_num_seqs": 256}  # those of the comparison with vLLM


class LastFields(logging.Handler):
    fields: dict[str, Any]

    def emit(self, record: logging.LogRecord) -> None:
        self.fields = getattr(record, "fields", {})


def start(preset: str, layers: int | None, seed: int, settings: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder = Path(name)
        device = torch.device("cuda")
        sizes = make_checkpoint.preset_config(preset, layers, mtp=bool(settings.get("num_speculative_tokens")))
        make_checkpoint.make_checkpoint(folder, sizes, make_checkpoint.PRESETS[preset][1], seed, "cuda", threads=8)
        torch.cuda.empty_cache()
        config = make_config(model=name, **LIMITS | settings)
        runner = startup.start(config, folder, device, unconnected_mesh(), choose_ops(config, device))
    if runner.limits.fallbacks:
        raise SystemExit(f"error: {preset} with seed {seed} fell back from its {' and '.join(runner.limits.fallbacks)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+", choices=make_checkpoint.PRESETS)
    parser.add_argument("--layers", type=int, help="(the preset's)")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 1], metavar=("FIRST", "END"), help="one start each")
    parser.add_argument("--settings", type=json.loads, default={}, help='of the engine, such as {"dtype": "float16"}')
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    logging.basicConfig(level=logging.ERROR)
    selfcheck.logger.addHandler(last := LastFields())
    selfcheck.logger.setLevel(logging.INFO)
    selfcheck.logger.propagate = False
    for preset in args.presets:
        for seed in range(*args.seeds):
            start(preset, args.layers, seed, args.settings)
            gc.unfreeze()  # a start freezes its objects, and the next one needs their memory
            gc.collect()
            seconds = last.fields["seconds"]
            shares = last.fields["share_of_tolerance"]
            parts = ", ".join(f"{part} {value:.2f}" for part, value in seconds.items())
            closest = ", ".join(f"{operation} {share:.0%}" for operation, share in list(shares.items())[:6])
            print(f"{preset}, seed {seed}: {sum(seconds.values()):.1f} s ({parts}); of their tolerance: {closest}")


if __name__ == "__main__":
    main()
