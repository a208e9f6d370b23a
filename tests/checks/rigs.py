import random
import tempfile
import threading
from pathlib import Path

import msgspec
import torch

from mlaserve.server.checks.report import RANKS_FILE, RankReport
from mlaserve.server.config import make_config
from mlaserve.server.worker import startup
from mlaserve.server.worker.devices import choose_ops
from support.checkpoints import MODELS
from support.engines import SMALL, LocalEngine
from support.ranks import Threads
from support.stock import stock

CPU = torch.device("cpu")
ALIGNED = {"hidden_size": 128}  # for the quantized formats


def start_ranks(folder, sabotage=lambda rank, mesh, ops: None, make_ops=None, **flags):
    """All ranks start at once, as threads. The first to fail ends the others' wait, and its error is raised."""
    config = make_config(model=str(folder), **SMALL | flags)
    threads, votes, barrier, errors = Threads(config.layout), {}, threading.Barrier(config.world_size), []

    def start(rank):
        def agree(value):
            votes[rank] = value
            barrier.wait(60)
            least = min(votes.values())
            barrier.wait(60)
            return least

        ops = make_ops() if make_ops else choose_ops(config, CPU)
        sabotage(rank, threads.meshes[rank], ops)
        try:
            return startup.start(config, Path(folder), CPU, threads.meshes[rank], ops, agree)
        except Exception as error:
            errors.append(error)
            barrier.abort()

    runners = threads.each(start)
    if errors:
        raise errors[0]
    return runners


def verified(folder, start=LocalEngine, **flags):
    """Each rank's report."""
    with tempfile.TemporaryDirectory() as reports:
        start(folder, verify=True, report_dir=reports, **flags)
        return msgspec.json.decode(Path(reports, RANKS_FILE).read_bytes(), type=list[RankReport])


def random_deployment(seed):
    """(folder, flags): an architecture, a format and limits, with weights of its own."""
    draw, name = random.Random(seed), list(MODELS)[seed % len(MODELS)]
    recipe = (
        None
        if name in ("granitemoe", "hy_v4")
        else draw.choice([None, None, "fp8", "int4", "mxfp4", "mxfp4-fp8-attention"])
    )
    shape = {
        "hidden_size": draw.choice([64, 96, 160]),
        "num_hidden_layers": 2,
        "num_experts_per_tok": draw.randint(1, 4),
    }
    if name not in ("granitemoe", "hy_v3"):
        shape |= {"num_attention_heads": draw.choice([1, 4, 16]), "kv_lora_rank": draw.choice([32, 96])}
    flags = {
        "dtype": draw.choice(["float32", "bfloat16", "float16"]),
        "kv_cache_dtype": draw.choice(["auto", "fp8"]),
        "block_size": draw.choice([16, 64, 256]),
        "max_model_len": draw.choice([2, 40, 300, 512]),
        "max_num_seqs": draw.choice([1, 4, 16]),
        "max_num_batched_tokens": draw.choice([33, 150, 2048]),
    }
    return stock(name, recipe, seed=seed, **shape)[0], flags
