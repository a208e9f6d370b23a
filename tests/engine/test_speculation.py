"""Multi-token prediction. Other layouts are in tests/parallel."""

import pytest
import torch

from engine.chi_square import assert_drawn_from
from support.checkpoints import oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches, drafting

NAMES = ["deepseek_v3", "glm4_moe_lite", "hy_v3"]


def tokens_of(replies):
    return [reply.tokens for reply in replies]


def plain(folder, **flags):
    return LocalEngine(folder, self_check=False, **flags)


def acceptance(engine):
    return sum(group.accepted_tokens for group in engine.stats) / sum(group.draft_tokens for group in engine.stats)


@pytest.mark.parametrize(
    ("name", "layout"), [*zip(NAMES, ("dp2-tp2", "tp1", "tp2-a2a"), strict=True), ("deepseek_v32", "tp1")]
)
def test_drafts_are_those_of_the_reference_draft_layer(name, layout, poisoned):
    """With layers at full strength, a draft depends on the state, the positions and the draft layer's own KV."""
    folder, reference = drafting(name, gain=0.7)
    engine = ThreadEngine(folder, layout, num_speculative_tokens=3, max_num_batched_tokens=32)
    engine.overlap = False  # so that the table is as the last output left it
    (text,) = random_prompts([50])
    for prompt in (text, [*text[:32], 7, 8, 9], [*text[:33], 7]):
        request, table = engine.submit(prompt, max_tokens=12), engine.runners[0].table.requests
        while len(engine.replies[request].tokens) < 5:
            engine.advance()
            if tokens := engine.replies[request].tokens:
                (row,) = engine.scheduler.replicas[0].running
                assert table.pending[row].tolist() == [tokens[-1], *reference.drafts(prompt + tokens, 3)]
        engine.wait([request])
    # The draft layer's last entry in a page depends on the token after that page.
    assert [reply.cached_tokens for reply in engine.replies.values()] == [0, 16, 32]


@pytest.mark.parametrize(("name", "drafts"), list(zip(NAMES, (3, 1, 7), strict=True)))
def test_greedy_equals_plain_decoding_through_chunks_prefix_hits_and_preemption(name, drafts, poisoned):
    folder, reference = drafting(name)
    engine = ThreadEngine(
        folder, num_speculative_tokens=drafts, max_num_batched_tokens=64, num_gpu_blocks_override=12, max_model_len=192
    )
    prompts = random_prompts([1, 15, 16, 17, 31, 80])
    replies = engine.generate(prompts, max_tokens=30, prompt_logprobs=0)
    assert engine.stats[0].preemptions and 0.1 < acceptance(engine) < 0.9
    assert tokens_of(replies) == tokens_of(plain(folder).generate(prompts, max_tokens=30))
    turn = [*engine.generate(prompts[-1:], max_tokens=30)[0].tokens, 5]
    replies += engine.generate([prompts[-1] + turn])
    assert replies[-1].cached_tokens == 96  # one of these pages was written by steps that verified drafts
    assert_matches(reference.model, replies)


@pytest.fixture(scope="module")
def always_right():
    """The layers add next to nothing, so the draft layer is the model itself."""
    return drafting("deepseek_v3", gain=1e-4)[0]


def test_nothing_follows_a_stop_token_among_accepted_drafts(always_right):
    (expected,) = tokens_of(plain(always_right).generate([[5, 6]], max_tokens=5))
    assert expected[2] not in expected[:2]
    engine = plain(always_right, num_speculative_tokens=3)
    (reply,) = engine.generate([[5, 6]], max_tokens=20, stop_token_ids=(expected[2],))
    assert (engine.stats[0].drafts, engine.stats[0].accepted_tokens) == (1, 3)
    assert (reply.tokens, reply.finish, len(reply.logprobs)) == (expected[:3], "stop", 3)
    engine.drain()
    assert reply.tokens == expected[:3] and engine.stats[0].kv_usage == 0


@pytest.mark.parametrize("room", [1, 2, 3, 4, 6])
def test_no_position_passes_the_end_of_the_context(room, always_right, poisoned):
    """The rotary table and the pool end with the context, so a position past it would fail."""
    engine = ThreadEngine(always_right, num_speculative_tokens=3, max_model_len=32, num_gpu_blocks_override=2)
    prompts = random_prompts([32 - room])
    (reply,) = engine.generate(prompts, max_tokens=room)
    assert reply.finish == "length" and [reply.tokens] == tokens_of(
        plain(always_right).generate(prompts, max_tokens=room)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_p": 0.9},
        {
            "temperature": 1.0,
            "top_k": 3,
            "frequency_penalty": 0.7,
            "presence_penalty": 0.3,
            "logit_bias": {5: 9.0, 6: 9.0},
        },
        {"repetition_penalty": 1.5, "logit_bias": {5: 6.0, 6: 6.0}},
        {"logit_bias": {1: 100.0}, "stop_token_ids": (1,), "min_tokens": 6},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_with_a_seed_even_sampled_and_penalised_replies_equal_plain_decoding(settings):
    folder, prompts = drafting("deepseek_v3")[0], random_prompts([3, 20, 9])
    engine, settings = plain(folder, num_speculative_tokens=3), settings | {"seed": 3, "max_tokens": 24}
    assert tokens_of(engine.generate(prompts, **settings)) == tokens_of(plain(folder).generate(prompts, **settings))
    assert acceptance(engine) > 0.1


def test_sampled_replies_keep_the_models_distribution():
    """The joint distribution of three tokens, against the product of transformers' conditionals."""
    folder, reference = drafting("hy_v3", gain=0.3, layers=1, first_k_dense_replace=0, mlp_layer_types=("sparse",) * 2)
    engine = plain(folder, num_speculative_tokens=2, max_num_seqs=128, max_model_len=16)
    replies = engine.generate([[5]] * 600, max_tokens=3, temperature=0.6, top_k=3, logprobs=None)
    assert 0.1 < acceptance(engine) < 0.9
    paths = {(): 1.0}
    for _ in range(3):
        best = {path: oracle_logprobs(reference.model, [5, *path])[-1].topk(3) for path in paths}
        paths = {
            (*path, token): paths[path] * chance
            for path, top in best.items()
            for token, chance in zip(top.indices.tolist(), (top.values / 0.6).softmax(0).tolist(), strict=True)
        }
    outcomes = list(paths)
    assert_drawn_from([outcomes.index(tuple(reply.tokens)) for reply in replies], torch.tensor(list(paths.values())))


def test_under_deterministic_bfloat16_gives_the_same_bits_as_plain_decoding():
    folder, flags, prompts = (
        drafting("deepseek_v3")[0],
        {"dtype": "bfloat16", "deterministic": True},
        random_prompts([4, 11]),
    )
    engine = plain(folder, num_speculative_tokens=2, **flags)
    ours, theirs = engine.generate(prompts, max_tokens=12), plain(folder, **flags).generate(prompts, max_tokens=12)
    assert [reply.logprobs for reply in ours] == [reply.logprobs for reply in theirs]
    assert tokens_of(ours) == tokens_of(theirs) and acceptance(engine) > 0.1
