"""What ranks must agree on."""

from collections import namedtuple

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from mlaserve.kernels.ops import Ops
from mlaserve.models.errors import ConfigError
from mlaserve.server.ipc.wire import GraphShape
from mlaserve.server.memory import node
from parallel.workloads import assert_agrees
from support.checkpoints import write_checkpoint
from support.engines import random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches, stock


@pytest.fixture(scope="module")
def only_shared_experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    model, path = write_checkpoint(folder, "moonlight", num_hidden_layers=2), folder / "model.safetensors"
    for tensors in (model.state_dict(), stored := load_file(path)):
        for name in (name for name in tensors if ".experts." in name):
            tensors[name] = tensors[name].zero_().clone()
    save_file({name: tensor.clone() for name, tensor in stored.items()}, path)
    return folder, model


@pytest.mark.parametrize("experts", ["", "-ep", "-a2a"])
@pytest.mark.parametrize("layout", ["tp1", "tp2", "dp2-tp2"])
def test_the_shared_expert_counts_once(layout, experts, only_shared_experts):
    folder, model = only_shared_experts
    engine = ThreadEngine(folder, layout + experts)
    assert_matches(model, engine.generate(random_prompts([9, 4]), max_tokens=2, prompt_logprobs=0))


@pytest.mark.parametrize("layout", ["dp2-tp2", "dp2-tp2-a2a"])
def test_an_idle_replica_joins_the_collectives_and_touches_nothing(layout, poisoned):
    folder, model = stock("deepseek_v3", draft=True)
    engine = ThreadEngine(folder, layout, num_speculative_tokens=2)
    assert_matches(model, engine.generate(random_prompts([21]), prompt_logprobs=0))
    assert all(plan.tokens[1] == plan.sequences[1] == 0 for plan in engine.plans)
    assert {plan.graph for plan in engine.plans} == {GraphShape(64, mixed=True), GraphShape(1)}
    for runner in engine.runners[2:]:
        assert all(cache.data.isnan().all() for cache in runner.caches)
        assert not runner.table.requests.length.any()


@pytest.mark.parametrize("mixed", [None, GraphShape(33, mixed=True)])
@pytest.mark.parametrize("layout", ["dp2-tp2", "dp2-a2a"])
def test_a_full_prefill_beside_one_decoding_token_and_then_two_full_ones(layout, mixed, poisoned):
    folder, model = stock("deepseek_v3")
    engine, (short, long, *both) = (
        ThreadEngine(folder, layout, max_num_batched_tokens=33),
        random_prompts([2, 70, 40, 40]),
    )
    if not mixed:
        engine.scheduler.limits = replace(engine.scheduler.limits, token_buckets=())
    first = engine.submit(short)
    engine.advance()
    assert_matches(model, engine.wait([first, engine.submit(long, max_tokens=2)]) + engine.generate(both, max_tokens=2))
    steps = [(plan.tokens, plan.graph) for plan in engine.plans]
    assert ([1, 33], mixed) in steps and ([33, 33], mixed) in steps and ([1, 1], GraphShape(1)) in steps


def test_the_first_ranks_samples_and_drafts_bind_the_others():
    class Wayward(Ops):
        def sample(self, logits, *request):
            if len(request) > 3:  # from a share
                return Ops.sample(logits, *request)
            return torch.randint_like(Ops.sample(logits, *request), 331)

    folder, model = stock("deepseek_v3", draft=True)
    engine = ThreadEngine(folder, "tp2", lambda rank: Wayward() if rank else Ops(), num_speculative_tokens=2)
    assert_agrees(engine, folder, model)
    assert torch.equal(*(runner.table.requests.pending for runner in engine.runners))


def test_a_containers_default_shared_memory_is_refused_naming_the_flag(monkeypatch):
    usage = namedtuple("usage", "total")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(node.shutil, "disk_usage", lambda folder: usage(64 << 20))
    node.check_node(1)
    with pytest.raises(ConfigError, match=r"64 MiB.*--shm-size"):
        node.check_node(2)
    with pytest.raises(ConfigError, match=r"4 rank\(s\).*2 GPU\(s\) are visible"):
        node.check_node(4)
