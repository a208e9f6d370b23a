"""One rank of eight under context parallelism, with R1's heads, on the chip's own kernels."""

import pytest
import torch

from support.engines import LocalEngine, random_prompts
from support.ranks import layout_flags
from support.stock import stock

pytestmark = pytest.mark.gpu
SHAPE = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 128}
SHAPE |= {"hidden_size": 128, "num_attention_heads": 128, "num_hidden_layers": 1, "first_k_dense_replace": 1}
FLAGS = {"device": "cuda", "dtype": "bfloat16", "block_size": 64, "max_model_len": 2048, "load_format": "dummy"}
FLAGS |= {"max_num_batched_tokens": 512, "max_num_seqs": 4, "num_gpu_blocks_override": 32}


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_self_check_passes_and_nothing_compiles_later(cache, monkeypatch):
    """The start compares every kernel call with the reference, and graphs with eager steps."""
    import triton

    engine = LocalEngine(stock("deepseek_v3", **SHAPE)[0], **FLAGS, **layout_flags("tp8-dcp8"), kv_cache_dtype=cache)
    assert not engine.runner.limits.fallbacks and engine.runner.limits.token_buckets[-1] == 256
    for allocation in engine.runner.pools.allocations("pages"):  # it takes its own entries for the absent ranks'
        allocation.raw.zero_()
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    (prefix,) = random_prompts([700])
    replies = engine.generate([prefix, [1]], max_tokens=3)
    replies += engine.generate([prefix[:512] + tail for tail in random_prompts([90, 100, 110], seed=1)], max_tokens=3)
    assert all(torch.isfinite(reply.values).all() and not reply.error for reply in replies)
    assert engine.stats[0].graph_steps and not compiled
