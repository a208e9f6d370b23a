"""The prefix cache's tier in host memory: its policy on the simulated device, and its bytes on real ranks."""

import random

import pytest
import torch
from msgspec.structs import replace

from engine import toy
from engine.simulated import VOCABULARY
from engine.test_state_slots import SAMPLED, assert_plain
from engine.world import PAGE, World
from mlaserve.models.cache import StatePools
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import read_config
from mlaserve.models.layout import Layout
from mlaserve.models.state import StateSettings
from mlaserve.server.config import make_config
from mlaserve.server.ipc.wire import Copy
from mlaserve.server.memory.blocks import block_formats
from mlaserve.server.runner import host
from mlaserve.server.runner.copies import run_copies
from mlaserve.server.scheduler.events import BlockRemoved, BlockStored, EventLog
from support import v4
from support.engines import LocalEngine, poison, random_prompts
from support.ranks import CPU, ThreadEngine, Threads
from support.stock import assert_matches, stock

BOTH_KINDS = pytest.mark.parametrize("slots", [0, 4], ids=["pages", "slots"])


def text(seed, pages=4):
    return random.Random(seed).choices(range(1, VOCABULARY), k=pages * PAGE + 2)


def hit(world, prompt, **fields):
    request = world.submit(prompt, **fields)
    world.assert_true_replies()
    return world.cached[request]


def evicted_world(slots, **fields):
    """It has served text(0), of which the device has kept nothing."""
    world = World(pages=6, slots=slots, host=(40, 10))
    hit(world, text(0), **fields)
    for seed in range(1, 5):
        hit(world, text(seed))
    return world


@BOTH_KINDS
def test_an_evicted_prefix_returns_and_counts_as_an_external_hit(slots):
    world = evicted_world(slots)
    assert hit(world, text(0)) == hit(world, text(0)) == 4 * PAGE
    stats = world.scheduler.replicas[0].stats
    assert (stats.external_hits, stats.prefix_hits) == (4 * PAGE, 4 * PAGE)
    assert stats.host_loads == 4 + 2 * bool(slots)  # each hit copies the snapshot


@BOTH_KINDS
def test_salts_and_resets_reach_the_host(slots):
    world = evicted_world(slots, cache_salt="mine")
    assert [hit(world, text(0), cache_salt=salt) for salt in (None, "other", "mine")] == [0, 0, 4 * PAGE]
    world.scheduler.reset_prefix_cache()
    assert hit(world, text(1)) == 0


@BOTH_KINDS
def test_what_the_sentinel_withdraws_leaves_the_host_too(slots):
    world = evicted_world(slots)
    device = world.devices[0]
    device.run = lambda plan, masks, run=device.run: replace(run(plan, masks), faulty=[True] * len(plan.chunks))
    faulty = world.submit(text(0))
    world.drain()
    del device.run
    assert world.ends[faulty] == "error"
    again, other = world.submit(text(0)), world.submit(text(1))
    world.drain()
    assert (world.cached[again], world.cached[other]) == (0, 4 * PAGE)


def test_nothing_is_copied_until_something_is_evicted_nor_twice():
    world = World(pages=10, host=(40, 0))
    pool = world.scheduler.replicas[0].cache.host_pages
    hit(world, text(0))
    hit(world, text(1))
    assert not pool.stores
    for seed in [2, 0, 1] * 3:
        hit(world, text(seed))
    assert 0 < pool.stores <= 12 < pool.loads  # the three texts have 12 pages


def test_a_long_hit_arrives_in_pieces_while_another_reply_goes_on():
    world = World(pages=14, host=(80, 0), step_loads=2)
    for seed in range(4):
        hit(world, text(seed, pages=7))
    world.submit([1], max_tokens=30)
    world.plan()
    request = world.submit(text(0, pages=7))
    plans = []
    for _ in range(4):
        world.finish_step()
        plans += world.plan().replicas
    assert [sum(copy.route == "from_host" for copy in plan.copies) for plan in plans] == [2, 2, 2, 1]
    assert all(plan.decode for plan in plans) and plans[-1].chunks
    world.assert_true_replies()
    assert world.cached[request] == world.scheduler.replicas[0].stats.external_hits == 7 * PAGE


def test_a_replys_passing_snapshots_stay_off_the_host():
    world = World(slots=3, host=(40, 10))
    hit(world, text(0, pages=1), max_tokens=6 * PAGE)
    assert world.scheduler.replicas[0].cache.host_snapshots.stores <= 2


def test_the_events_of_both_media_foretell_every_hit():
    world = World(pages=8, host=(14, 0))
    world.scheduler.replicas[0].cache.report_to(log := EventLog())
    prefixes, held, hits = {None: ()}, set(), []
    draw = random.Random(0)
    for _ in range(150):
        prompt = text(draw.randrange(4), 2)[: 2 * PAGE] + text(draw.randrange(4, 7), draw.randrange(3))
        known = {prefixes[block] for _, block in held}
        foretold = next(end for end in range(0, 999, PAGE) if tuple(prompt[: end + PAGE]) not in known)
        hits.append(hit(world, prompt))
        assert hits[-1] == foretold
        for event in log.events:
            blocks = {(event.medium, block) for block in event.block_hashes}
            held = held - blocks if isinstance(event, BlockRemoved) else held | blocks
            for pages, block in enumerate(event.block_hashes if isinstance(event, BlockStored) else [], 1):
                prefixes[block] = (*prefixes[event.parent_block_hash], *event.token_ids[: pages * PAGE])
        log.events.clear()
    assert len(set(hits)) >= 4 and world.scheduler.replicas[0].stats.external_hits


@pytest.mark.parametrize(("heads", "kv_heads", "tp"), [(12, 2, 3), (12, 2, 4), (8, 4, 2), (4, 1, 4)])
def test_a_block_holds_each_kv_head_once_whatever_the_layout(heads, kv_heads, tp, monkeypatch):
    """With 12 heads on three ranks, each rank has two KV heads, like the model, but not the same two."""
    monkeypatch.setattr(host, "BATCH_BYTES", 2**14)
    model = read_config(stock("hy_v3")[0])
    mixer = replace(model.layers[0].mixer, heads=heads, kv_heads=kv_heads)
    model = replace(model, layers=(replace(model.layers[0], mixer=mixer),) * 2)
    settings = StateSettings(tp, "bfloat16", True, PAGE, 0)

    def pools(settings):
        return StatePools(model.state_layout(settings), 9, 0, CPU, torch.float8_e4m3fn)

    whole = [each.raw.random_() for each in pools(settings._replace(tp=1)).allocations("pages")]
    threads = Threads(Layout(tp))

    def through_the_host(rank):
        own_heads = range(rank * heads // tp, (rank + 1) * heads // tp, mixer.heads_per_kv_copy(tp))
        expected = [tensor[:, :, [head // (heads // kv_heads) for head in own_heads]] for tensor in whole]
        before, after = pools(settings), pools(settings)
        for allocation, values in zip(before.allocations("pages"), expected, strict=True):
            allocation.raw.copy_(values)
        memory = host.HostMemory(block_formats(model, settings), threads.meshes[rank].tp, CPU)
        memory.allocate({"pages": 9})
        run_copies([Copy("pages", page, page, "to_host") for page in range(9)], before, CPU, memory)
        run_copies([Copy("pages", 8 - page, page, "from_host") for page in range(9)], after, CPU, memory)
        assert all(map(torch.equal, (each.raw.flip(0) for each in after.allocations("pages")), expected))
        return memory.stripes["pages"]

    blocks = torch.cat([tensor.flatten(1) for tensor in whole], 1)
    stripes = torch.cat(threads.each(through_the_host), 1)
    assert torch.equal(stripes[:, : blocks.shape[1]], blocks) and stripes.shape[1] < blocks.shape[1] + 64 * tp


def evict_and_return(engine, runners, prompts, **sampling):
    """The replies to the prompts, and to the same again once the devices have lost them."""
    first = engine.generate(prompts, **sampling)
    vocabulary = runners[0].model.config.vocab_size
    engine.generate(random_prompts([60] * 4 * engine.config.data_parallel_size, vocabulary, seed=9), max_tokens=1)
    for runner in runners:
        poison(runner, "pages", slice(None))
        poison(runner, "state_slots", slice(None))
    again = engine.generate(prompts, **sampling)
    assert [reply.cached_tokens for reply in again] == [(len(prompt) - 1) // PAGE * PAGE for prompt in prompts]
    assert sum(stats.external_hits for stats in engine.stats) == sum(reply.cached_tokens for reply in again)
    return first + again


SMALL_DEVICE = {"kv_offloading_size": 0.01, "num_gpu_blocks_override": 6, "max_model_len": 96, "max_num_seqs": 1}


@pytest.mark.parametrize(
    ("name", "layout"), [("deepseek_v3", "tp2"), ("deepseek_v32", "tp1"), ("hy_v3", "dp2-tp2"), ("granitemoe", "tp1")]
)
def test_replies_from_host_memory_match_transformers(name, layout):
    folder, model = stock(name)
    engine = ThreadEngine(folder, layout, **SMALL_DEVICE)
    assert_matches(model, evict_and_return(engine, engine.runners, random_prompts([70, 33]), max_tokens=3))


@pytest.mark.parametrize(
    ("mixers", "layout"), [(("window", "attention", "recurrent"), "tp2"), (("recurrent", "window"), "tp1")]
)
def test_snapshots_and_the_drafters_state_return_too(mixers, layout, tmp_path, monkeypatch):
    toy.register(monkeypatch)
    model = toy.Toy(tmp_path, mixers)
    engine = ThreadEngine(tmp_path, layout, num_speculative_tokens=2, **SMALL_DEVICE)
    prompts = random_prompts([70, 33], toy.VOCABULARY)
    assert_plain(model, evict_and_return(engine, engine.runners, prompts, **SAMPLED))


@pytest.mark.parametrize(("name", "layout"), [pytest.param("v4", "dp2", marks=pytest.mark.slow), ("v41", "tp2")])
def test_deepseek_v4s_windows_and_compressors_return(name, layout):
    engine = ThreadEngine(v4.tiny(name).folder, layout, num_speculative_tokens=1, **SMALL_DEVICE)
    assert_matches(v4.oracle(name), evict_and_return(engine, engine.runners, random_prompts([70, 33]), max_tokens=2))


@pytest.mark.parametrize(("size", "message"), [(1e-6, "is in GiB, and too small"), (2**19, "GiB are free")])
def test_a_size_that_cannot_be_had_stops_the_start(size, message):
    with pytest.raises(ConfigError, match=message):
        LocalEngine(stock("deepseek_v3")[0], kv_offloading_size=size, self_check=False)


def test_offloading_needs_the_prefix_cache():
    with pytest.raises(ConfigError, match="extends the prefix cache"):
        make_config(model="m", kv_offloading_size=1, enable_prefix_caching=False)
