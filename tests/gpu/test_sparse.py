"""Sparse attention at published widths, far past the contexts at which other servers went wrong."""

import make_checkpoint
import pytest
import torch

from mlaserve.kernels.samples import decode_blocks, random_index
from mlaserve.kernels.types import FIRST, PagedPlan
from mlaserve.server.checks.kernels import check_kernels
from support.engines import LocalEngine, random_prompts

pytestmark = pytest.mark.gpu
PAGE = 64
MILLION = 2**20


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Two layers of a rank of GLM-5.2 with an FP8 cache. The start's self-check selects from a million positions."""
    folder = tmp_path_factory.mktemp("glm")
    make_checkpoint.write_config(folder, make_checkpoint.preset_config("glm52-slice", 2), "fp8")
    flags = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "kv_cache_dtype": "fp8"}
    flags |= {"max_model_len": MILLION, "max_num_seqs": 2, "max_num_batched_tokens": 8192}
    started = LocalEngine(folder, **flags, block_size=PAGE, num_gpu_blocks_override=MILLION // PAGE + 8)
    assert not started.runner.limits.fallbacks
    return started


def test_choosing_for_a_chunk_at_the_end_of_a_million_tokens_takes_under_a_gibibyte(engine):
    indexer = engine.runner.model.layers[0].mixer.indexer
    blocks, tokens, device = 128, 16, torch.device("cuda")
    table, rows = decode_blocks([MILLION], tokens, PAGE, MILLION // PAGE, device)
    rows = rows.expand(blocks, -1).clone()
    rows[:, FIRST] = torch.arange(blocks, device=device) * tokens
    queries, cache = random_index(blocks * tokens, 32, 128, (MILLION // PAGE, PAGE), torch.float8_e4m3fn, device)
    lists = rows.new_full((blocks * tokens, indexer.top_k), -1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    indexer._choose(queries, cache, PagedPlan(table, rows, tokens), lists, None)
    assert torch.cuda.max_memory_allocated() - before <= 2**30
    assert (lists.sort().values.diff() > 0).all() and lists.min() >= 0


@pytest.mark.parametrize("start", [20_000, 60_000, 1_000_000])
def test_the_self_check_sees_scores_that_are_wrong_only_far_into_a_context(engine, start, monkeypatch):
    ops = engine.runner.model.backend
    score_index = ops.score_index

    def negated_from_there(*arguments):
        scores = score_index(*arguments)
        scores[:, start:] *= -1
        return scores

    monkeypatch.setattr(ops, "score_index", negated_from_there)
    findings = check_kernels(engine.runner, every_variant=False)
    assert {finding.operation for finding in findings if not finding.deviation.ok} == {"score_index"}


def test_a_prompt_of_140_000_tokens_is_continued_alike_by_a_graph_and_by_a_prefill(engine):
    (prompt,) = random_prompts([140_000])
    (decoded,) = engine.generate([prompt], max_tokens=4, logprobs=20)
    (prefilled,) = engine.generate([prompt + decoded.tokens[:3]], max_tokens=1, logprobs=20)
    ends = decoded.logprobs[3], prefilled.logprobs[0]
    one, other = (dict(zip(entry.top_ids, entry.top_values, strict=True)) for entry in ends)
    gaps = torch.tensor([one[token] - other[token] for token in one.keys() & other.keys()])
    assert engine.stats[0].graph_steps and len(gaps) >= 10 and gaps.abs().mean() < 0.15
