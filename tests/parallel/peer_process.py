"""One of several ranks that are processes on one GPU. Usage: peer_process.py JOB FOLDER LAYOUT RANK STORE."""

import functools
import logging
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from mlaserve.models.mesh import connected_mesh, ordered_sum
from mlaserve.server.checks.contests import DeviceClock
from mlaserve.server.config import make_config
from mlaserve.server.worker import peers, startup
from mlaserve.server.worker.devices import choose_ops
from support.peers import Clock
from support.ranks import layout_flags

FLAGS = {"dtype": "float16", "max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 16}
FLAGS |= {"num_gpu_blocks_override": 16, "distributed_timeout_seconds": 20}
ROUNDS = 1000
GPU = torch.device("cuda", 0)


def favourite(function, tokens):
    """The processes take turns on the GPU, so real times would say nothing."""
    return 0.4 if function.__name__ == "two_shot" and tokens > 1 else 0.5


def rounds(config, folder, mesh, agree, link):
    model, _ = startup.load_model(config, folder, GPU, mesh, choose_ops(config, GPU))
    link(model, config, agree)
    group = mesh.tp
    assert group.peers, "the warning above says why the start refused peer memory"
    generator = torch.Generator(GPU).manual_seed(0)
    shape = ROUNDS, group.size, 4, model.config.hidden_size
    parts = torch.randn(shape, generator=generator, device=GPU, dtype=model.dtype)
    wanted = ordered_sum(parts.unbind(1))
    got = []
    for turn, own in enumerate(parts[:, group.index]):
        if turn % 7 == group.index:
            torch.cuda._sleep(10**5)
        sent = own[: 1 + turn % 4].clone()
        got.append(group.peer_kernel("all_reduce", sent)(sent))
        sent.fill_(torch.nan)
        if turn == ROUNDS // 2:
            group.peers._inbox.renew()
    assert all(torch.equal(ours, right[: len(ours)]) for ours, right in zip(got, wanted, strict=True))


def start(config, folder, mesh, agree, link):
    """The self-check compares the layers with the checkpoint, and the graphs with eager steps."""
    peers.link_peers = link
    runner = startup.start(config, folder, GPU, mesh, choose_ops(config, GPU), agree)
    assert runner.limits.buckets and not runner.limits.fallbacks
    assert mesh.tp.peers and (mesh.world.peers if config.layout.all_to_all else mesh.dp.peers or mesh.dp.size == 1)


def main(job, folder, layout, rank, store):
    logging.basicConfig(level=logging.WARNING if int(rank) else logging.INFO, format="%(asctime)s %(message)s")
    os.environ |= {"NCCL_HOSTID": f"node-{rank}", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["NCCL_IB_DISABLE"] = "1"
    config = make_config(model=folder, **layout_flags(layout), **FLAGS)
    timeout = timedelta(seconds=50)
    dist.init_process_group("nccl", f"file://{store}", timeout, config.world_size, int(rank))
    votes = dist.new_group(backend="gloo", timeout=timeout)

    def agree(value):
        least = torch.tensor(value)
        dist.all_reduce(least, dist.ReduceOp.MIN, votes)
        return int(least)

    mesh = connected_mesh(config.layout, False)
    clock = Clock(favourite, DeviceClock() if job == "rounds" else None)
    link = functools.partial(peers.link_peers, trial=peers.Trial(clock=clock, sizes=(1, 16), rounds=20))
    {"rounds": rounds, "start": start}[job](config, Path(folder), mesh, agree, link)
    torch.cuda.synchronize()
    mesh.raise_if_stalled()
    agree(0)
    os._exit(0)  # as a worker does


if __name__ == "__main__":
    main(*sys.argv[1:])
