"""Experts that move between ranks while requests run, and the faults that a move invites."""

import json
import shutil

import msgspec
import numpy as np
import pytest
import torch
from checks import faults
from checks.rigs import ALIGNED, start_ranks, verified
from safetensors.torch import load_file, save_file

from mlaserve.kernels.packing import decode
from mlaserve.kernels.samples import FORMS, random_weight
from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import Move
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.checks import report
from mlaserve.server.checks.selfcheck import SelfCheckFailed, recheck_graph
from mlaserve.server.ipc.wire import Plan
from mlaserve.server.process.child import EngineDied
from mlaserve.server.runner.balancing import ExpertMover
from support import kimi, v4
from support.engines import LocalEngine, random_prompts
from support.interpreter import kernel_ops
from support.ranks import Crew, ThreadEngine, layout_flags
from support.server import serve
from support.stock import assert_matches, stock

CPU = torch.device("cpu")


def balanced(redundant=3, **settings):
    settings = {"window_size": 4, "step_interval": 4, "num_redundant_experts": redundant} | settings
    return {"enable_eplb": True, "eplb_config": settings}


def moves_of(engine):
    return [move for plan in engine.plans if plan.balancing for move in plan.balancing.moves]


def addresses(engine):
    parts = [layer.feed_forward for runner in engine.runners for layer in runner.model.layers]
    parts = [part for part in parts if getattr(part, "slots", None)]
    tensors = ((part.held.down.data, part.held.live, *part.slots.on_device[1:]) for part in parts)
    return [tensor.data_ptr() for own in tensors for tensor in own]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "name", "recipe", "drafts", "redundant"),
    [
        ("dp3-ep", "deepseek_v3", "fp8", 0, 4),  # 20 slots on three ranks
        ("dp2-tp2-a2a", "deepseek_v3", None, 2, 4),
        slow("tp2-ep", "deepseek_v3", "int4", 1, 2),
        slow("dp2-tp2-ep", "glm_moe_dsa", "mxfp4", 0, 4),
        slow("tp3-a2a", "granitemoe", None, 0, 4),  # all experts in one tensor
        slow("dp2-a2a", "hy_v3", None, 0, 0),
        slow("dp5-tp2-a2a", "deepseek_v2_lite", None, 0, 1),  # more ranks than slots
    ],
)
def test_replies_stay_while_experts_move(layout, name, recipe, drafts, redundant, poisoned):
    folder, model = stock(name, recipe, draft=drafts > 0)
    flags = balanced(redundant) | {"num_speculative_tokens": drafts}
    engine = ThreadEngine(folder, layout, lambda rank: faults.PackedOps(), **flags)
    before = addresses(engine)
    prompts = random_prompts([1, 30, 7])
    replies = engine.generate(prompts, max_tokens=14, prompt_logprobs=0)
    assert_matches(model, replies)
    alone = LocalEngine(folder, self_check=False).generate(prompts, max_tokens=14)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in alone]

    assert any(plan.graph and plan.balancing and plan.balancing.moves for plan in engine.plans)
    assert addresses(engine) == before, "a graph would go on reading the old tensors"
    assert all(msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=Plan) == plan for plan in engine.plans)
    metrics = Metrics("m", len(engine.stats))
    metrics.update(engine.stats, 0.0)
    sent = sum(1 + move.swap for move in moves_of(engine))
    assert f'mlaserve:expert_moves_total{{engine="0",model_name="m"}} {sent}.0' in metrics.render().decode()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name", "drafts"), [(kimi, "kimi_k3", 0), (v4, "v4", 1), (v4, "v41", 2)])
@pytest.mark.parametrize("layout", ["dp2-ep", "tp2-a2a"])
def test_latent_experts_hashed_routing_and_a_drafter_with_fewer_experts(layout, family, name, drafts):
    folder = family.tiny(name).folder
    engine = ThreadEngine(folder, layout, **balanced(2), num_speculative_tokens=drafts)
    prompts = random_prompts([20, 3], vocabulary=200)
    replies = engine.generate(prompts, max_tokens=10)
    for ours, alone in zip(
        replies, LocalEngine(folder, self_check=False).generate(prompts, max_tokens=10), strict=True
    ):
        assert ours.tokens == alone.tokens and (ours.values - alone.values).abs().max() < 1e-3
    assert len({move.layer for move in moves_of(engine)}) > 1


def test_a_move_carries_every_tensor_of_every_format():
    """As each chip holds them: with transposed or padded scales, shuffled nibbles, or in fnuz."""
    engine = ThreadEngine(stock("deepseek_v3")[0], "dp2-ep", **balanced(2))
    parts = [runner.model.layers[1].feed_forward for runner in engine.runners]

    def contents():
        linears = [(part.gate_up.weight, part.down.weight, part.held.live) for part in parts]
        slots = [(*own, index) for own in linears for index in range(9)]
        return [
            torch.cat([decode(up, at).ravel(), decode(down, at).ravel(), live[[at]]]) for up, down, live, at in slots
        ]

    def move(rank):
        moves = [Move(0, target=2, source=12, swap=True), Move(0, target=17, source=5, swap=False)]
        mover = ExpertMover(engine.runners[rank].model)
        placement = mover.slots[0].placement
        first = placement.held.copy()
        mover.move(moves)
        placement.held[:] = first
        mover.checked(mover.read())

    for form in FORMS:
        for arch in ("sm90", "gfx942"):
            ops = kernel_ops(arch)
            ops.runtime.hopper = arch == "sm90"
            for part in parts:
                part.gate_up.weight = ops.prepare(
                    random_weight(form, (9, 16, 256), torch.bfloat16, CPU), torch.bfloat16
                )
                part.down.weight = ops.prepare(random_weight(form, (9, 5, 96), torch.bfloat16, CPU), torch.bfloat16)
                part.held.live.uniform_()
            wanted = contents()
            wanted[2], wanted[12], wanted[17] = wanted[12], wanted[2], wanted[5]
            engine.threads.each(move)
            assert all(map(torch.equal, contents(), wanted)), (form, arch)


@pytest.mark.parametrize("layout", ["dp2-tp2-ep", "dp2-tp2-a2a"])
def test_padding_and_idle_replicas_add_no_load(layout, poisoned):
    engine = ThreadEngine(stock("deepseek_v3")[0], layout, **balanced(step_interval=1000))
    engine.generate(random_prompts([5]), max_tokens=4)  # 8 tokens, of 3 choices
    assert all(plan.graph for plan in engine.plans)
    readings = engine.threads.each(lambda rank: engine.runners[rank].experts.read())
    load = np.frombuffer(engine.runners[0].experts.checked(readings[0]), np.int64).reshape(2, 16 + 19)
    assert load[:, :16].sum(1).tolist() == load[:, 16:].sum(1).tolist() == [24, 24]


def test_the_checks_pass_with_moved_experts_and_add_no_load(monkeypatch):
    faults.use_eager_graphs(monkeypatch)
    folder, _ = stock("deepseek_v3", "fp8", num_hidden_layers=2, **ALIGNED)
    flags = layout_flags("dp2-a2a") | balanced() | {"max_model_len": 64, "max_num_seqs": 2}
    runners = start_ranks(folder, make_ops=faults.ChipLikeOps, dtype="bfloat16", **flags)
    loads = [runner.experts.slots[0].on_device.load for runner in runners]
    assert not any(load.any() for load in loads)
    with torch.inference_mode():
        loads[0] += 7
    Crew(2).each(lambda rank: recheck_graph(runners[rank], 0))
    assert [load.unique().tolist() for load in loads] == [[7], [0]]
    assert runners[1].experts.slots[0].placement.held.tolist() == [*range(10), *range(8, 16), 0]


@pytest.mark.parametrize("verify", [False, slow(True)])
def test_the_checks_find_a_move_that_leaves_the_scales_behind(verify, monkeypatch):
    stacks = ExpertMover._stacks
    monkeypatch.setattr(ExpertMover, "_stacks", lambda *arguments: stacks(*arguments)[:-1])
    folder, _ = stock("deepseek_v3", "fp8", num_hidden_layers=2, **ALIGNED)
    flags = layout_flags("tp2-ep") | balanced() | {"max_model_len": 64, "make_ops": faults.PackedOps}
    if verify:
        assert "down_proj" in str(report.faults(verified(folder, start_ranks, **flags)))
        monkeypatch.undo()
        assert not report.faults(verified(folder, start_ranks, **flags))
        return
    with pytest.raises(SelfCheckFailed, match=r"experts\.\d+\.down_proj"):
        start_ranks(folder, **flags)


@pytest.mark.parametrize("fault", ["zeros", "stale", "one bit", "another expert"])
def test_an_expert_that_arrives_wrong_ends_the_engine_before_any_token(fault):
    engine = ThreadEngine(stock("deepseek_v3")[0], "tp2-ep", **balanced())
    runner = engine.runners[1]  # which sends no results itself

    def faulty(run, x, sizes, out, out_sizes):
        before = out.clone()
        run(x, sizes, out, out_sizes)
        if fault == "one bit":
            out[-1:] ^= 1
        else:
            out.copy_(before * (fault == "stale"))

    if fault == "another expert":  # the ranks disagree on what lies where
        for slots in runner.experts.slots:
            slots.placement.held[:] = (slots.placement.held + 1) % 16
    else:
        faults.wrap(runner.model.mesh.world, "send_sections", faulty)
    with pytest.raises(EngineDied, match="arrived damaged"):
        engine.generate(random_prompts([9]), max_tokens=20)
    first = next(step for step, plan in enumerate(engine.plans) if plan.balancing and plan.balancing.moves)
    assert len(engine.replies[0].tokens) == first


def test_the_sentinel_follows_an_expert_to_its_new_rank():
    engine = ThreadEngine(stock("deepseek_v3")[0], "tp2-ep", **balanced(0, step_interval=1000))
    part = engine.runners[0].model.layers[1].feed_forward
    favourite = int(part.bias[:8].argmax())
    engine.runners[1].model.layers[1].feed_forward.held.live[0] = torch.inf  # as for an expert that is all zeros
    part.held.down.data[favourite] = 0
    engine.threads.each(lambda rank: engine.runners[rank].experts.move([Move(0, 8, favourite, swap=True)]))
    (reply,) = engine.generate(random_prompts([100]))
    assert reply.finish == "error" and engine.stats[0].sentinel_hits == 1


def test_a_layer_whose_experts_differ_in_format_is_refused(tmp_path):
    shutil.copytree(stock("deepseek_v3", "fp8")[0], tmp_path, dirs_exist_ok=True)
    module = "model.layers.1.mlp.experts.13.up_proj"
    for path in tmp_path.glob("*.safetensors"):
        tensors = load_file(path)
        if tensors.pop(f"{module}.weight_scale_inv", None) is not None:
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"].bfloat16()
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    (tmp_path / "model.safetensors.index.json").unlink(missing_ok=True)
    with pytest.raises(ConfigError, match=f"one format, but {module} is dense, not fp8_block"):
        ThreadEngine(tmp_path, "dp2-ep", **balanced())


@pytest.mark.slow
def test_a_server_balances_and_says_so():
    settings = {"window_size": 20, "step_interval": 40, "num_redundant_experts": 2, "log_balancedness": True}
    flags = ["-dp", 2, "-ep", "--enable-eplb", "--eplb-config", json.dumps(settings), "--skip-tokenizer-init"]
    with serve(stock("deepseek_v3")[0], *flags, "--device", "cpu", "--dtype", "float32") as server:
        request = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        first, second = (server.complete([5, 6, 7], **request)["choices"][0]["token_ids"] for _ in range(2))
        assert first == second and len(first) == 60
        assert server.metric("expert_moves_total") > 0 and 1 <= server.metric("expert_imbalance") < 2
        assert "balancedness=" in server.log
