"""DeepSeek-V4 and V4.1 on the Triton kernels, under graphs."""

import make_checkpoint
import pytest
from checks.rigs import verified

from mlaserve.server.checks import report
from support.engines import LocalEngine, random_prompts

pytestmark = pytest.mark.gpu
PRESETS = ["v4-slice", "v4-dspark-slice", "v41-slice"]
FLAGS = {"device": "cuda", "dtype": "bfloat16", "max_num_seqs": 2, "max_num_batched_tokens": 64, "block_size": 64}
FLAGS |= {"max_model_len": 1024, "num_gpu_blocks_override": 64}


def written(folder, preset):
    """With one head's published sizes, every kind of layer, and the drafter."""
    make_checkpoint.make_checkpoint(folder, make_checkpoint.preset_config(preset, mtp=True, tiny=True), None)
    return folder


@pytest.mark.parametrize("preset", PRESETS)
def test_graphs_with_drafts_continue_a_prompt_as_a_prefill_does(preset, tmp_path):
    """The start's self-check has by then compared each kernel with its reference, and each graph with an eager step."""
    engine = LocalEngine(written(tmp_path, preset), **FLAGS, num_speculative_tokens=3, enable_prefix_caching=False)
    assert not engine.runner.limits.fallbacks
    (prompt,) = random_prompts([380])
    (decoded,) = engine.generate([prompt], max_tokens=12)
    (prefilled,) = engine.generate([prompt + decoded.tokens], max_tokens=1, prompt_logprobs=0)
    assert engine.stats[0].graph_steps and engine.stats[0].draft_tokens
    assert (decoded.values - prefilled.values[-13:-1]).abs().median() < 0.15


@pytest.mark.parametrize("preset", ["v4-slice", "v41-slice"])
def test_verify_finds_no_fault(preset, tmp_path):
    assert not report.faults(verified(written(tmp_path, preset), **FLAGS, num_speculative_tokens=3))
