"""Copies to and from pinned memory on their own streams, while steps run under graphs."""

import random

import pytest
import torch

from mlaserve.models.cache import StatePools
from mlaserve.models.families import read_config
from mlaserve.models.mesh import RankGroup
from mlaserve.models.state import StateSettings
from mlaserve.server.ipc.wire import Copy
from mlaserve.server.memory.blocks import block_formats
from mlaserve.server.runner import host
from mlaserve.server.runner.copies import run_copies
from support.engines import LocalEngine, random_prompts
from support.stock import assert_matches, stock

pytestmark = pytest.mark.gpu


def test_copies_take_effect_in_order_although_any_stream_may_lag(monkeypatch):
    monkeypatch.setattr(host, "BATCH_BYTES", 2**20)
    monkeypatch.setattr(host, "STAGING_BYTES", 2**22)
    device = torch.device("cuda")
    model = read_config(stock("deepseek_v32")[0])
    settings = StateSettings(1, "bfloat16", True, 256, 0)
    pools = StatePools(model.state_layout(settings), 40, 0, device, torch.float8_e4m3fn)
    memory = host.HostMemory(block_formats(model, settings), RankGroup(), device)
    memory.allocate({"pages": 30})
    assert memory.stripes["pages"].is_pinned()
    tensors = [allocation.raw.random_() for allocation in pools.allocations("pages")]
    originals = [tensor.clone() for tensor in tensors]
    pages, blocks, seen = list(range(40)), {}, []  # which original each holds
    draw = random.Random(0)
    for _ in range(300):
        with torch.cuda.stream(draw.choice([None, memory._inward.stream, memory._outward.stream])):
            torch.cuda._sleep(draw.choice([0, 10**7]))
        if not blocks or draw.random() < 0.5:
            copies = [Copy("pages", draw.randrange(40), draw.randrange(30), "to_host") for _ in range(12)]
            blocks |= {copy.target: pages[copy.source] for copy in copies}
        else:
            copies = [Copy("pages", draw.choice(list(blocks)), draw.randrange(40), "from_host") for _ in range(12)]
            for copy in copies:
                pages[copy.target] = blocks[copy.source]
        run_copies(copies, pools, device, memory)
        page = draw.randrange(40)  # as a step would write it
        pages[page] = draw.randrange(40)
        for tensor, original in zip(tensors, originals, strict=True):
            tensor[page] = original[pages[page]]
        seen.append((list(pages), [tensor.clone() for tensor in tensors[:2]]))
    for held, copies in [*seen, (pages, tensors)]:
        assert all(torch.equal(got, original[held]) for got, original in zip(copies, originals, strict=False))


def test_conversations_that_overflow_the_gpu_match_transformers():
    folder, model = stock("deepseek_v3")
    flags = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "num_gpu_blocks_override": 32}
    engine = LocalEngine(folder, device="cuda", kv_offloading_size=0.05, self_check=False, **flags)
    replies = engine.generate(random_prompts([100] * 12), max_tokens=20)
    for turn in (1, 2):
        known = [reply.prompt + reply.tokens for reply in replies]
        replies = engine.generate([tokens + [turn + 5] * 7 for tokens in known], max_tokens=20)
        assert [reply.cached_tokens for reply in replies] == [(len(tokens) - 1) // 16 * 16 for tokens in known]
        assert_matches(model, replies)
    assert engine.stats[0].external_hits > engine.stats[0].prefix_hits and engine.stats[0].graph_steps
