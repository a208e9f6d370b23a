"""What every layout has to get right."""

import torch

from support.engines import LocalEngine, random_prompts
from support.stock import assert_matches


def mixed_work(engine):
    """Ragged prompts in chunks; a lone request, which leaves other groups idle; a prefix hit beside a sampled reply."""
    prompts = random_prompts([1, 2, 17, 40, 90])
    ragged = [engine.submit(prompt, max_tokens=3 + len(prompt) % 5, prompt_logprobs=0) for prompt in prompts]
    replies = engine.wait(ragged) + engine.generate(random_prompts([9], seed=1), max_tokens=4)
    hit, sampled = engine.submit([*prompts[-1], 5, 6], max_tokens=4), engine.submit([3, 4], temperature=1.0, seed=7)
    replies += engine.wait([hit, sampled])
    assert replies[-2].cached_tokens == 80, "the request did not go to the group that holds its prefix"
    return replies


def assert_agrees(engine, folder, model):
    """With one rank that does not speculate, and with transformers."""
    replies, alone = mixed_work(engine), mixed_work(LocalEngine(folder, self_check=False))
    assert_matches(model, replies)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in alone]
    assert torch.cat([ours.values - one.values for ours, one in zip(replies, alone, strict=True)]).abs().mean() < 1e-4
    if engine_drafts := sum(group.draft_tokens for group in engine.stats):
        assert 0 < sum(group.accepted_tokens for group in engine.stats) < engine_drafts


KIMI_SHAPE = {
    "num_attention_heads": 64,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
KIMI_FLAGS = {"max_num_seqs": 16, "max_num_batched_tokens": 1024}


def hits_among_fresh_prompts(engine):
    """32 requests at once. Tails of over 128 tokens share a prefill launch with the prompts that have no context."""
    prefixes = random_prompts([64, 48])
    engine.generate([[*prefix, 2] for prefix in prefixes], max_tokens=1)
    prompts = random_prompts([3, 25, 131, 9, 1, 14, 6, 18] * 4, seed=1)
    for index in range(0, 32, 2):
        prompts[index] = prefixes[index // 8 % 2] + prompts[index]
    replies = engine.generate(prompts, max_tokens=3)
    assert all(reply.cached_tokens >= 48 for reply in replies[::2])
    assert not any(reply.cached_tokens for reply in replies[1::2])
    return replies
