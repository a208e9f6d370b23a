"""Which ranks this machine runs, from either of vLLM's two spellings."""

import argparse
from typing import Any

from mlaserve.models.errors import ConfigError

_FLAGS = ("--tensor-parallel", "--data-parallel", "--nnodes", "--node-rank", "--headless", "--config")


def rank_fields(args: argparse.Namespace) -> dict[str, Any]:
    if any(flag.startswith(_FLAGS) for flag in args.unread):  # what follows would blame the flags that are right
        return {}
    tensor = max(args.tensor_parallel_size or 1, 1)
    data = max(args.data_parallel_size or 1, 1)
    nodes = 1 if args.nnodes is None else args.nnodes
    node = args.node_rank or 0
    if not 0 <= node < nodes:
        raise ConfigError(f"--node-rank {node} does not lie between 0 and --nnodes {nodes} minus 1")
    if tensor * data % nodes:
        raise ConfigError(f"--nnodes {nodes} does not divide the {tensor * data} ranks of -tp {tensor} -dp {data}")
    local = tensor * data // nodes
    first = node * local
    replicas = args.data_parallel_size_local
    start = args.data_parallel_start_rank
    if nodes > 1:
        if replicas not in (None, max(local // tensor, 1)) or start not in (None, first // tensor):
            raise ConfigError("--data-parallel-size-local and -start-rank contradict --nnodes and --node-rank")
    elif replicas is not None or start:
        start = start or 0
        if not replicas or replicas < 0:
            raise ConfigError("--data-parallel-size-local must be at least 1: every machine runs ranks")
        if not 0 <= start <= data - replicas:
            raise ConfigError(f"replicas {start} to {start + replicas - 1} do not fit --data-parallel-size {data}")
        if start and not args.headless:
            raise ConfigError("--data-parallel-start-rank needs --headless: only the first machine serves HTTP")
        first = start * tensor
        local = replicas * tensor
    if args.headless and not first:
        raise ConfigError("--headless needs a --node-rank or --data-parallel-start-rank above 0: rank 0 serves HTTP")
    return {"first_rank": first, "local_ranks": local} if local < tensor * data else {}


def master_fields(args: argparse.Namespace) -> dict[str, Any]:
    fields = {}
    for field, synonym in (("master_addr", "data_parallel_address"), ("master_port", "data_parallel_rpc_port")):
        values = {getattr(args, field), getattr(args, synonym)} - {None}
        if len(values) > 1:
            raise ConfigError(f"--{field} and --{synonym} are one setting, but differ".replace("_", "-"))
        if values:
            fields[field] = values.pop()
    return fields
