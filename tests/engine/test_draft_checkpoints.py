"""Drafters with checkpoints of their own. A wrong one changes no reply, so their logits are compared too."""

import pytest
import torch
from safetensors.torch import save_file

from engine.test_speculation import acceptance, plain, tokens_of
from engine.test_split_families import Side, assert_pulled, hand_over
from support.checkpoints import edit_config
from support.engines import random_prompts
from support.plain_drafters import KINDS, PlainDrafter, pair
from support.ranks import ThreadEngine
from support.stock import assert_matches

# Random drafts are never right. With two likely tokens, and the noise that will verify them, many are.
TWO_TOKENS = {"logit_bias": {4: 30.0, 6: 30.0}, "temperature": 1.0, "seed": 5}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def watch_logits(engine):
    """A list that grows by the logits of each draft of the first replica."""
    seen = []
    hooks = engine.runners[0].model.hooks
    hooks.watcher = lambda _, point, tensor: seen.append(tensor[0].clone()) if point == "logits" else None
    for runner in engine.runners[1:]:  # all ranks must gather logits alike
        runner.model.hooks.watcher = lambda *_: None
    return seen


def assert_drafts_follow(engine, drafter, prompt, steps=3):
    """After each of some greedy steps. Returns the reply so far."""
    drafts = engine.config.num_speculative_tokens
    engine.overlap = False  # so that the table is as the last output left it
    seen, request = watch_logits(engine), engine.submit(prompt, max_tokens=steps + 2 * drafts + 1)
    reply = engine.replies[request]
    while len(reply.tokens) < steps:
        engine.advance()
        if reply.tokens:
            wanted = drafter.logits(prompt + reply.tokens, drafts)
            served = torch.stack(seen[-drafts:])
            torch.testing.assert_close(served.where(served > -1e4, -torch.inf), wanted, atol=2e-4, rtol=0)
            (row,) = engine.scheduler.replicas[0].running
            assert engine.runners[0].table.requests.pending[row].tolist() == [
                reply.tokens[-1],
                *wanted.argmax(1).tolist(),
            ]
    engine.scheduler.abort([request])
    while engine.flying:
        engine.advance()
    return reply


@pytest.mark.parametrize(
    ("kind", "layout", "drafts"),
    [
        *(("llama", "tp2", 3), ("mla", "tp1", 3), ("speculators", "tp1", 2)),
        *(("dspark@kimi_k3", "tp2", 7), ("dspark-causal", "tp1", 3)),
        *(slow("dspark-causal@kimi_k31", "dp2-tp2", 5), slow("mla@kimi_k3", "tp1", 2)),
        *(slow(kind, layout, drafts) for kind in KINDS for layout, drafts in (("dp2-tp2-a2a", 4), ("tp4", 1))),
    ],
)
def test_drafts_are_those_of_the_plain_drafter(kind, layout, drafts, poisoned):
    both = pair(kind)
    engine = ThreadEngine(both.folder, layout, max_num_batched_tokens=32, **both.flags(drafts))
    (text,) = random_prompts([45])
    prompts = text, [*text[:32], 7, 8], text[:1]  # in chunks, with drafts across a page's end; from a prefix hit
    replies = [assert_drafts_follow(engine, both.drafter, prompt) for prompt in prompts]
    # EAGLE's last keys in a page depend on the token after that page.
    assert replies[1].cached_tokens == (32 if "dspark" in kind else 0 if "@" in kind else 16)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("llama", "tp1"), slow("dspark", "tp1"), *(slow(kind, "dp2-tp2") for kind in KINDS)],
)
def test_partly_accepted_drafts_change_nothing_through_chunks_preemption_and_host_memory(kind, layout, poisoned):
    both = pair(kind)
    limits = {"max_num_batched_tokens": 48, "num_gpu_blocks_override": 7, "max_model_len": 112}
    engine = ThreadEngine(both.folder, layout, kv_offloading_size=0.01, **limits, **both.flags())
    prompts = random_prompts([1, 15, 16, 17, 31, 60])
    replies = engine.generate(prompts, max_tokens=20, **TWO_TOKENS)
    assert any(stats.preemptions for stats in engine.stats) and 0.1 < acceptance(engine) < 0.9
    assert tokens_of(replies) == tokens_of(plain(both.folder).generate(prompts, max_tokens=20, **TWO_TOKENS))
    assert_matches(both.model, replies)

    if layout == "tp1":  # pages that steps with drafts wrote come back from the host, the drafter's among them
        engine.generate(random_prompts([110], seed=1), max_tokens=1)
        turn = prompts[4] + replies[4].tokens
        assert assert_drafts_follow(engine, both.drafter, turn, steps=1).cached_tokens == 48


@pytest.mark.parametrize(
    ("kind", "layout", "drafts"),
    [("dspark@kimi_k3", "tp1", 7), slow("dspark@kimi_k3", "dp2-tp2-a2a", 3), slow("dspark-causal@kimi_k31", "tp4", 5)],
)
def test_k3s_recurrent_layers_end_with_the_state_of_plain_decoding(kind, layout, drafts, poisoned):
    """Every logprob rests on that state, and the next turn resumes from a snapshot that rejected drafts ran past."""
    both = pair(kind)
    engine = ThreadEngine(both.folder, layout, max_num_batched_tokens=40, **both.flags(drafts))
    prompts = random_prompts([13, 14, 47])
    replies = engine.generate(prompts, max_tokens=24, **TWO_TOKENS)
    accepted = engine.stats[0].accepted_by_position
    assert 0 < accepted[2] < accepted[0] < engine.stats[0].drafts
    assert tokens_of(replies) == tokens_of(plain(both.folder).generate(prompts, max_tokens=24, **TWO_TOKENS))
    replies += engine.generate([prompts[0] + replies[0].tokens + [9]], max_tokens=4)
    assert replies[-1].cached_tokens == 32
    assert_matches(both.model, replies)


@pytest.mark.parametrize("kind", [slow("mla"), slow("llama")])
def test_a_drafter_in_quarks_fp8_beside_an_unquantized_model(kind):
    both = pair(kind)
    drafter = PlainDrafter(kind, both.drafter.target)
    folder = drafter.save()
    stored = dict(drafter.tensors)
    for name in [name for name in stored if "_proj" in name]:
        scale = stored[name].abs().max() / 448
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        stored |= {f"{name}_scale": scale, name.replace(".weight", ".input_scale"): torch.tensor(0.1)}
        drafter.tensors[name] = stored[name].float() * scale
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    quark = {"global_quant_config": {"weight": fp8, "input_tensors": fp8}, "exclude": ["fc", "lm_head"]}
    edit_config(folder, quantization_config=quark | {"quant_method": "quark"})
    engine = ThreadEngine(both.folder, self_check=True, speculative_model=str(folder), num_speculative_tokens=2)
    assert_drafts_follow(engine, drafter, random_prompts([20])[0])


@pytest.mark.parametrize("kind", ["mla", "dspark", slow("llama"), slow("dspark-causal")])
def test_no_draft_passes_the_end_of_the_context(kind, poisoned):
    """The rotary table and the pool end with the context."""
    both = pair(kind)
    engine = ThreadEngine(both.folder, max_model_len=32, num_gpu_blocks_override=2, **both.flags())
    for room in (1, 2, 6):
        replies = engine.generate(random_prompts([32 - room], seed=room), max_tokens=room, **TWO_TOKENS)
        assert len(replies[0].tokens) == room
        assert_matches(both.model, replies)


@pytest.mark.parametrize("kind", ["llama", slow("mla"), slow("dspark"), slow("dspark@kimi_k3")])
def test_a_decode_server_drafts_from_the_pulled_state_unless_its_drafter_is_another(kind):
    both = pair(kind)
    prefill = Side(both.folder, "tp2", "kv_producer", **both.flags())
    decode = Side(both.folder, "tp1", "kv_consumer", **both.flags())
    seen, prompts = watch_logits(decode), random_prompts([40])
    (reply,) = hand_over(prefill, decode, prompts, max_tokens=8)
    assert_pulled([reply])
    wanted = both.drafter.logits(prompts[0] + reply.tokens[:1], 3)[0]
    assert any(torch.allclose(logits.where(logits > -1e4, -torch.inf), wanted, atol=2e-4) for logits in seen)

    other = Side(both.folder, "tp1", "kv_consumer", **pair(kind, seed=1).flags())
    (reply,) = hand_over(prefill, other, random_prompts([40], seed=1), max_tokens=1)
    assert "the digest of the draft checkpoint's weights" in reply.error


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "dspark"])
def test_deterministic_bfloat16_ignores_the_drafter(kind):
    both, prompts = pair(kind), random_prompts([3, 30])
    flags = {"deterministic": True, "dtype": "bfloat16"}
    alone = plain(both.folder, **flags).generate(prompts, **TWO_TOKENS)
    drafted = plain(both.folder, **flags, **both.flags()).generate(prompts, **TWO_TOKENS)
    assert [reply.logprobs for reply in drafted] == [reply.logprobs for reply in alone]
