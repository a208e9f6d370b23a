"""Several NCCL ranks that share one GPU, with graphs on. Each rank is a "node" of its own.

Without a GPU, the smallest case runs on gloo, so that the rig itself stays tested.
"""

import functools

import pytest
import torch

from support.checkpoints import errors_against
from support.engines import ProcessEngine, random_prompts
from support.nodes import cluster, equal_nodes
from support.ranks import layout_flags
from support.stock import stock

GPU = torch.cuda.is_available()
SHAPE = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 256}
SHAPE |= {"hidden_size": 256, "num_attention_heads": 16, "intermediate_size": 512, "moe_intermediate_size": 512}
# A collective costs about 60 ms here and warm-up runs every size of step, so the limits are tiny. In float16, rounding
# stays far below what one wrong expert or head would add.
FLAGS = {"device": "cuda" if GPU else "cpu", "dtype": "float16", "block_size": 64, "max_model_len": 128}
FLAGS |= {"max_num_seqs": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16, "self_check": False}
FLAGS |= {"distributed_timeout_seconds": 50}
MEAN_ERROR = 3e-3


@pytest.fixture(scope="module")
def tiny():
    return stock("deepseek_v3", draft=True, gain=0.25, **SHAPE)


@pytest.fixture(scope="module")
def one_rank(tiny):
    """Starts beside the first layout."""
    engine = ProcessEngine(tiny[0], **FLAGS)
    yield functools.cache(engine.__enter__)
    engine.engine.close()


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("layout", "drafts"),
    [
        pytest.param("tp2", 2, marks=pytest.mark.gpu if GPU else pytest.mark.slow),
        pytest.param("tp2-dcp2", 2, marks=pytest.mark.gpu if GPU else pytest.mark.slow),
        pytest.param("dp2-tp2-a2a", 0, marks=pytest.mark.gpu),
        pytest.param("dp2-tp4", 0, marks=pytest.mark.gpu),
    ],
)
def test_agrees_with_one_rank(layout, drafts, tiny, one_rank):
    (folder, model), flags = tiny, FLAGS | layout_flags(layout)
    flags["self_check"] = "a2a" in layout  # one layout also checks its collectives and graphs, as any real start does
    if drafts:
        flags["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
    ranks = flags["tensor_parallel_size"] * flags.get("data_parallel_size", 1)
    with cluster(folder, flags, equal_nodes(ranks)) as (engine, _), engine:
        # The groups get three rows and two, which end at different times: every bucket, padding, and an idle group.
        prompts, lengths = random_prompts([3, 19, 1, 2, 5]), [12, 4, 7, 3, 5]
        replies = engine.wait([engine.submit(p, max_tokens=n) for p, n in zip(prompts, lengths, strict=True)])
    stats = engine.stats[0]

    scored = one_rank().generate([reply.prompt + reply.tokens for reply in replies], max_tokens=1, prompt_logprobs=0)
    gaps = [ours.values - one.values[len(ours.prompt) - 1 : -1] for ours, one in zip(replies, scored, strict=True)]
    # But for the worst token: rounding may tip one choice of expert.
    gap, error = (x.abs().sort().values[:-1].mean() for x in (torch.cat(gaps), errors_against(model, replies)))
    print(f"{layout}: mean gap to one rank {gap:.1e}, to transformers in float32 {error:.1e}; {stats}")
    assert gap < MEAN_ERROR and error < MEAN_ERROR
    # The scheduler names a graph only if every rank captured it, and a rank that is told one replays it or fails.
    assert stats.graph_steps >= 4 if GPU else stats.graph_steps == 0
    assert (stats.accepted_tokens > 0) == (drafts > 0)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("dp2-a2a", marks=pytest.mark.gpu if GPU else pytest.mark.slow),
        pytest.param("tp2-ep", marks=pytest.mark.gpu),
    ],
)
def test_experts_move_under_graphs(layout, tiny):
    """The self-check compares moved experts with the checkpoint, and the choice of slots with its reference."""
    folder, model = tiny
    flags = FLAGS | layout_flags(layout) | {"self_check": True, "enable_eplb": True}
    flags["eplb_config"] = {"window_size": 4, "step_interval": 4, "num_redundant_experts": 2}
    with cluster(folder, flags, equal_nodes(2)) as (engine, _), engine:
        replies = engine.generate(random_prompts([3, 7, 1]), max_tokens=16)
    stats = engine.stats[0]
    error = errors_against(model, replies).sort().values[:-1].mean()
    print(f"{layout}: mean gap to transformers in float32 {error:.1e}; {stats}")
    assert error < MEAN_ERROR and stats.expert_moves > 0
    assert stats.graph_steps == (stats.steps if GPU else 0)
