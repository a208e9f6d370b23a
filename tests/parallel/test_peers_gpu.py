"""The collectives over peer memory, with all ranks on one GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from mlaserve.kernels.gpu.peers import collectives
from mlaserve.models.mesh import ordered_sum
from mlaserve.server import testmodel
from support.peers import linked
from support.ranks import layout_flags

pytestmark = pytest.mark.gpu

SHAPE = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 256}
SHAPE |= {"hidden_size": 256, "num_attention_heads": 16, "intermediate_size": 512, "moe_intermediate_size": 512}


def test_100_000_rounds_as_streams_with_a_delayed_rank():
    """A graph has an odd number of rounds, so each meets both banks. The data change with every replay."""
    ranks, rounds, replays = 8, 101, 1000
    ends = torch.tensor([1 + turn * 5 % 8 for turn in range(rounds)]).cumsum(0).tolist()
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    source = torch.randn(5, ranks, ends[-1], 7168, device="cuda").bfloat16()
    sums = ordered_sum(source.unbind(1))
    zeros, gain = torch.zeros_like(sums[0]), torch.ones_like(sums[0, 0])
    counts = torch.zeros(ranks, 2, dtype=torch.int64, device="cuda")  # replays, and wrong values

    def job(links):
        which = counts[links.rank, :1] % len(source)
        own = source[:, links.rank].index_select(0, which)[0]
        got = []
        for turn, span in enumerate(spans):
            if turn % 11 == links.rank:
                torch.cuda._sleep(40_000)
            if turn % 3 == 2:
                got.append(collectives.all_reduce_norm(links, own[span], zeros[span], gain, 1e-6, 1.0, None)[1])
            else:
                got.append((collectives.one_shot, collectives.two_shot)[turn % 3](links, own[span]))
            own[span] = torch.nan
        counts[links.rank, 1] += (torch.cat(got) != sums.index_select(0, which)[0]).sum()
        counts[links.rank, 0] += 1

    with linked(ranks, collectives.INBOX_BYTES, programs=16) as rig:
        rig.capture(job)
        counts.zero_()
        rig.restart(patience=5)  # a busy host may launch one rank's graph long after another's
        rig.replay(replays)
        assert not any(rig.stalled) and counts.tolist() == [[replays, 0]] * ranks


@pytest.mark.parametrize(("job", "layout"), [("rounds", "tp2"), ("start", "tp2-a2a"), ("start", "dp2-tp2")])
def test_ranks_as_processes(job, layout, tmp_path):
    """Through IPC handles, after the comparison with NCCL: 1,000 rounds, or a whole start with its self-check."""
    folder = testmodel.FOLDER
    if job == "start":
        from support.stock import stock  # transformers takes seconds to import

        folder, _ = stock("deepseek_v3", num_hidden_layers=2, **SHAPE)
    flags = layout_flags(layout)
    command = [sys.executable, "-P", Path(__file__).with_name("peer_process.py"), job, folder, layout]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = range(flags["tensor_parallel_size"] * flags.get("data_parallel_size", 1))
    processes = [subprocess.Popen([*command, str(rank), tmp_path / "store"], env=environment) for rank in ranks]
    deadline = time.monotonic() + 120
    try:
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            assert not any(codes)
            time.sleep(0.1)
        assert codes == [0] * len(ranks)
    finally:
        for process in processes:
            process.kill()
