"""The models with KDA on the Triton kernels, under graphs."""

import make_checkpoint
import pytest
from presets_kimi import K31
from quantize import write_json

from support import glm_next
from support.engines import LocalEngine, random_prompts

pytestmark = pytest.mark.gpu
FLAGS = {"device": "cuda", "dtype": "bfloat16", "max_num_seqs": 2, "max_num_batched_tokens": 128, "block_size": 64}
FLAGS |= {"max_model_len": 1024, "num_gpu_blocks_override": 64, "enable_prefix_caching": False}


@pytest.mark.parametrize("name", ["linear-slice", "k3-slice", "kimi_k31", "glm5_next"])
def test_graphs_continue_a_prompt_as_a_prefill_does(name, tmp_path):
    """The start's self-check has by then compared each kernel with its reference, and each graph with an eager step."""
    if name == "glm5_next":
        engine = LocalEngine(glm_next.folder(real_heads=True, index_topk=256), **FLAGS, num_speculative_tokens=3)
    elif name == "kimi_k31":
        indexer = K31["text_config"]["dsa_config"] | {"dsa_layers": [2], "index_topk": 256}
        text = make_checkpoint.preset_config("k3-slice", tiny=True) | {"dsa_config": indexer}
        write_json(tmp_path / "config.json", K31 | {"text_config": text})
        engine = LocalEngine(tmp_path, **FLAGS, load_format="dummy")
    else:
        make_checkpoint.make_checkpoint(tmp_path, make_checkpoint.preset_config(name, tiny=True), None)
        engine = LocalEngine(tmp_path, **FLAGS)
    assert not engine.runner.limits.fallbacks
    (prompt,) = random_prompts([380])
    (decoded,) = engine.generate([prompt], max_tokens=12)
    (prefilled,) = engine.generate([prompt + decoded.tokens], max_tokens=1, prompt_logprobs=0)
    assert engine.stats[0].graph_steps
    assert (decoded.values - prefilled.values[-13:-1]).abs().median() < 0.15
