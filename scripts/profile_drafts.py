"""What a step with a draft checkpoint's drafts costs on one GPU, beside a plain step. Both have random weights.

    python scripts/profile_drafts.py kimi-slice eagle3-mla eagle3-llama [--drafts 3] [--decode 1 32] [--kernels]

Random drafts are never accepted, so this gives no speed-up. Drafts pay where a step yields more tokens than its ratio.
A slice has few of the model's layers and all of the drafter's, so the whole model's ratio is lower.
"""

import argparse
import gc
import tempfile
from pathlib import Path
from typing import Any

import make_checkpoint
import torch
from presets_drafts import DRAFTERS, sliced, write_drafter
from profile_step import CONTEXT, decode_step, kernel_times, milliseconds, start

PAGE = 64
ROW_PAGES = CONTEXT // PAGE + 4


def step_times(args: argparse.Namespace, **flags: Any) -> list[float]:
    """Milliseconds, for each number of rows."""
    rows = max(args.decode)
    limits = {
        "max_model_len": ROW_PAGES * PAGE,
        "max_num_seqs": rows,
        "max_num_batched_tokens": 2048,
        "block_size": PAGE,
    }
    runner = start(args.preset, num_gpu_blocks_override=rows * ROW_PAGES, **limits, **flags)
    times = []
    for count in args.decode:
        step = decode_step(runner, count)
        times.append(milliseconds(step, 50)[0])
        if args.kernels:
            print(*kernel_times(step), sep="\n")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=make_checkpoint.PRESETS)
    parser.add_argument("drafters", nargs="+", choices=DRAFTERS)
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--decode", type=int, nargs="+", default=[1, 32], metavar="ROWS")
    parser.add_argument("--kernels", action="store_true", help="list each step's kernels too")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    plain = step_times(args)
    model = make_checkpoint.preset_config(args.preset)
    for name in args.drafters:
        gc.unfreeze()  # a start freezes what it has built
        gc.collect()
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            draft = write_drafter(Path(folder), sliced(name, model.get("text_config", model)))
            drafted = step_times(args, speculative_model=draft, num_speculative_tokens=args.drafts)
        for rows, without, with_drafts in zip(args.decode, plain, drafted, strict=True):
            print(
                f"{name}, {args.drafts} drafts, {rows} rows: {with_drafts:.3f} ms a step, "
                f"{with_drafts / without:.2f} times the plain step's {without:.3f} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
