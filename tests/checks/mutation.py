"""The rig of the mutation test: small deployments, one workload, and how far a fault moves its output."""

import functools
import math
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from checks.faults import ChipLikeOps
from checks.rigs import start_ranks

from mlaserve.server.checks import report
from mlaserve.server.checks.selfcheck import SelfCheckFailed
from mlaserve.server.scheduler.scheduler import Scheduler
from support import glm_next, kimi
from support.checkpoints import VOCAB
from support.engines import Driver, random_prompts
from support.ranks import Crew, ThreadEngine, layout_flags
from support.stock import stock
from support.v4 import MODELS as WINDOWED
from support.v4 import tiny

SHAPE = {"hidden_size": 128, "num_attention_heads": 4}
EIGHT_OF_SIXTEEN = {"num_experts_per_tok": 8, "topk_group": 3}
DEPLOYMENTS = {  # name: (model, recipe, flags)
    "bf16": ("deepseek_v3", None, {}),
    "float32": ("deepseek_v3", None, {"dtype": "float32"}),
    "long": ("deepseek_v3", None, {"max_model_len": 2400}),
    "fp8": ("deepseek_v3", "fp8", {}),
    "int4": ("deepseek_v3", "int4", {}),
    "mxfp4": ("deepseek_v3", "mxfp4", {"kv_cache_dtype": "fp8"}),
    "drafts": ("deepseek_v3", None, {"num_speculative_tokens": 2}),
    "sparse": ("deepseek_v32", None, {"max_model_len": 400}),
    "streams": ("hy_v4", None, {}),
    "v4": ("v4", None, {}),
    "v41": ("v41", None, {}),
    "kimi_k3": ("kimi_k3", None, {}),
    "glm5_next": ("glm5_next", None, {"num_speculative_tokens": 2}),
    "gqa": ("hy_v3", None, {"num_gpu_blocks_override": 16}),
    "balanced": ("deepseek_v3", None, layout_flags("dp2-ep") | {"enable_eplb": True}),
    "tp2-dcp2": ("deepseek_v3", None, layout_flags("tp2-dcp2")),
    "gqa-tp2": ("hy_v3", None, layout_flags("tp2")),
    **{name: ("deepseek_v3", None, layout_flags(name)) for name in ("tp2", "tp2-ep", "dp2", "dp2-a2a", "dp2-tp2")},
}
# Each setting decides tokens of this workload.
_PENALIZED = {"temperature": 0.0, "logit_bias": {5: 30.0, 6: 28.0, 7: 26.0}}
_SAMPLINGS = [
    {"temperature": 0.3},
    {"top_k": 3},
    {"top_p": 0.2},
    {"min_p": 0.5},
    _PENALIZED | {"repetition_penalty": 2.0},
    _PENALIZED | {"presence_penalty": 20.0},
    _PENALIZED | {"frequency_penalty": 20.0},
    _PENALIZED | {"min_tokens": 6, "stop_token_ids": (5,)},
]


class Verdict(NamedTuple):
    moved: float  # the output, as a share
    self_check: bool  # refused to start
    verify: bool


def deployment(name):
    """(folder, flags)."""
    model, recipe, flags = DEPLOYMENTS[name]
    flags = {"dtype": "bfloat16", "max_model_len": 256} | flags
    if model in WINDOWED:
        return tiny(model).folder, flags
    if model in kimi.MODELS or model == "glm5_next":
        return kimi.tiny(model).folder if model in kimi.MODELS else glm_next.folder(), flags
    shape = SHAPE | (EIGHT_OF_SIXTEEN if model == "deepseek_v3" else {})
    depth = {"draft": True} if "num_speculative_tokens" in flags else {"num_hidden_layers": 2}
    return stock(model, recipe, **depth, **shape)[0], flags


class _Engine(ThreadEngine):
    """Over ranks that have started already."""

    def __init__(self, runners):
        Driver.__init__(self)
        self.runners, self.threads = runners, Crew(len(runners))
        self.scheduler = Scheduler(runners[0].config, runners[0].limits)
        self.flying, self.plans, self.overlap = deque(), [], True

    def wait(self, ids):
        """A fault may keep a reply from ever ending."""
        for _ in range(40):
            if not all(self.replies[i].finish for i in ids):
                self.advance()
        return [self.replies[i] for i in ids]


def _workload(runners):
    """Replies whose tokens a bias forces, so that their logprobs stay comparable; then replies that are sampled."""
    engine, longest = _Engine(runners), runners[0].limits.max_model_len
    prompts = [*random_prompts([1, 150]), [VOCAB - 1] * 3, *random_prompts([longest - 12], seed=1)]
    forced = {"logit_bias": {9: 100.0}, "prompt_logprobs": 0, "logprobs": 10}
    scored = [reply for prompt in prompts for reply in engine.generate([prompt], **forced)]
    scored += engine.generate(
        [prompts[1][:70] + random_prompts([140], seed=2)[0]], **forced | {"prompt_logprobs": None}
    )
    sampled = [engine.submit([3, 4], **{"temperature": 1.0, "seed": 7, "max_tokens": 6} | own) for own in _SAMPLINGS]
    return scored, engine.wait(sampled)


def _moved(replies, clean):
    """The largest change of any reply: of its logprobs as a share of their spread, or in its share of tokens."""

    def distance(one, other):
        one, other = np.ravel(one), np.ravel(other)
        return float(np.linalg.norm(one - other) / np.linalg.norm(other - other.mean()))

    shares = []
    for one, other in zip(replies[0], clean[0], strict=True):
        if one.tokens != other.tokens:
            return math.inf
        shares.append(distance(*([entry.top_values for entry in reply.logprobs] for reply in (one, other))))
        if len(other.prompt_logprobs or ()) > 1:
            shares.append(distance(one.values, other.values))
    for one, other in zip(replies[1], clean[1], strict=True):
        shares.append(1 - sum(a == b for a, b in zip(one.tokens, other.tokens, strict=False)) / len(other.tokens))
    return max(shares)


def _run(name, sabotage):
    """(whether the self-check refused, whether `verify` failed, the replies)."""
    folder, flags = deployment(name)
    start = functools.partial(start_ranks, folder, sabotage, make_ops=ChipLikeOps, **flags)
    try:
        start()
        refused = False
    except SelfCheckFailed:
        refused = True
    with tempfile.TemporaryDirectory() as reports:
        runners = start(verify=True, report_dir=reports)
        ranks = msgspec.json.decode(Path(reports, report.RANKS_FILE).read_bytes(), type=list[report.RankReport])
    with torch.inference_mode():
        return refused, bool(report.faults(ranks)), _workload(runners)


@functools.cache
def clean_replies(name):
    refused, failed, replies = _run(name, lambda rank, mesh, ops: None)
    assert not refused and not failed, f"a false alarm in {name}"
    return replies


def judge(name, sabotage=lambda rank, mesh, ops: None):
    """Call `clean_replies(name)` before anything is patched."""
    refused, failed, replies = _run(name, sabotage)
    return Verdict(_moved(replies, clean_replies(name)), refused, failed)
