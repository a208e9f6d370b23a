"""Under --deterministic, a request's tokens and logprobs are the same bits whatever happens around it."""

import random

import msgspec
import pytest

from support.engines import LocalEngine, random_prompts
from support.ranks import ThreadEngine, layout_flags
from support.stock import stock

(PROMPT,) = random_prompts([45], seed=5)
SAMPLED = {"max_tokens": 22, "temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.3, "seed": 42, "logprobs": 3}


def bits(reply):
    assert reply.finish == "length", reply.error
    return reply.tokens, msgspec.msgpack.encode(reply.logprobs)


def amid_traffic(engine, draw, count):
    """The request comes last, so it is the one that yields when pages run out."""
    others = random_prompts([draw.randint(1, 20) for _ in range(count)], seed=draw.randrange(100))
    ids = [engine.submit(prompt, max_tokens=28, temperature=1.0, logprobs=draw.choice([None, 7])) for prompt in others]
    return engine.wait([*ids, engine.submit(PROMPT, **SAMPLED)])[-1]


@pytest.mark.parametrize(
    ("name", "layout", "flags"),
    [
        ("deepseek_v3", "tp1", {"dtype": "float32", "num_speculative_tokens": 2}),
        ("hy_v3", "tp1", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
        ("deepseek_v3", "tp3-a2a", {"dtype": "float32"}),
    ],
)
def test_batches_chunks_prefix_hits_and_preemption(name, layout, flags):
    folder = stock(name, draft=True)[0]
    flags = flags | layout_flags(layout) | {"deterministic": True}
    alone = ThreadEngine(folder, **flags)
    (first,), (again,) = (alone.generate([PROMPT], **SAMPLED) for _ in range(2))
    assert again.cached_tokens == 32 and bits(again) == bits(first)

    crowded = ThreadEngine(folder, **flags, max_num_batched_tokens=13, num_gpu_blocks_override=9, max_model_len=128)
    assert bits(amid_traffic(crowded, random.Random(0), 2)) == bits(first)
    assert crowded.stats[0].preemptions > 0


@pytest.mark.parametrize("layout", ["dp3", "dp3-ep", "dp3-a2a"])
def test_whichever_data_parallel_group_serves_it(layout):
    flags = layout_flags(layout) | {"deterministic": True, "enable_prefix_caching": False}
    replies = ThreadEngine(stock("deepseek_v3", draft=True)[0], **flags).generate(
        [PROMPT[:9]] * 4, **SAMPLED | {"max_tokens": 5}
    )
    assert all(bits(reply) == bits(replies[0]) for reply in replies)


def test_drafts_and_prompt_logprobs_change_no_bit():
    folder, wanted = stock("deepseek_v3", draft=True)[0], SAMPLED | {"prompt_logprobs": 2, "temperature": 0.2}
    (plain,) = LocalEngine(folder, deterministic=True, self_check=False).generate([PROMPT], **wanted)
    engine = LocalEngine(folder, deterministic=True, num_speculative_tokens=3, max_num_batched_tokens=7)
    (drafted,) = engine.generate([PROMPT], **wanted)
    assert engine.stats[0].accepted_tokens > 0
    assert bits(drafted) == bits(plain) and drafted.prompt_logprobs == plain.prompt_logprobs


def test_without_the_flag_the_same_traffic_does_change_the_bits():
    """Or the tests above would show nothing."""
    folder = stock("deepseek_v3", draft=True)[0]
    (alone,) = LocalEngine(folder).generate([PROMPT], **SAMPLED)
    assert bits(amid_traffic(LocalEngine(folder, max_num_batched_tokens=13), random.Random(0), 2)) != bits(alone)
