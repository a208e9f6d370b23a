"""The self-check, `verify`, the sentinel and `tune` on DeepSeek-V4 and V4.1, and their state in another's hands."""

import json

import make_checkpoint as maker
import pytest
import torch
from checks.rigs import start_ranks, verified
from checks.test_sentinel import assert_failed
from checks.test_verify import located

from engine.test_split_families import assert_pulled, hand_over, sides
from mlaserve.kernels.cases import Cases
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Rule
from mlaserve.models.layers.windowed import Windowed
from mlaserve.server.checks import report
from mlaserve.server.config import make_config
from mlaserve.server.tuning.jobs import find_jobs
from mlaserve.server.tuning.search import Search
from mlaserve.server.tuning.search_space import neighbours
from support.engines import LocalEngine, random_prompts
from support.interpreter import DEVICE, kernel_ops
from support.ranks import layout_flags
from support.server import serve
from support.stock import assert_matches
from support.v4 import oracle, tiny

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "layout", "flags"),
    [
        pytest.param("v4", "tp2", {"num_speculative_tokens": 1, "dtype": "bfloat16"}, marks=SLOW),
        ("v41", "tp1", {}),
        ("v4", "tp1", {"load_format": "dummy", "num_speculative_tokens": 1}),
        ("v4-dspark", "tp2-a2a", {"num_speculative_tokens": 3}),  # the second rank's tokens end in padding
        pytest.param("v4-dspark", "dp2-tp2-a2a", {"num_speculative_tokens": 3}, marks=SLOW),
        pytest.param("v41", "dp2-tp2", {"num_speculative_tokens": 2, "dtype": "bfloat16"}, marks=SLOW),
    ],
)
def test_verify_raises_no_false_alarm(name, layout, flags):
    ranks = verified(tiny(name).folder, start_ranks, **flags, **layout_flags(layout))
    assert not report.faults(ranks)
    assert {"attention", "experts", "weights"} <= {check.operation for check in ranks[0].checks}


def test_verify_finds_sinks_that_are_read_for_other_heads(monkeypatch):
    build = Windowed.__init__

    def rolled(self, *arguments):
        build(self, *arguments)
        self.settings = self.settings._replace(sinks=self.settings.sinks.as_strided((self.heads,), (0,)))

    monkeypatch.setattr(Windowed, "__init__", rolled)
    assert located(verified(tiny("v4").folder, self_check=False)) == ((0, "attention"), {"attention"})


@pytest.mark.parametrize("part", ["window", "pooled_rows"])
def test_a_nan_in_a_ring_ends_its_own_reply_and_no_later_one(part):
    engine = LocalEngine(tiny("v4").folder, self_check=False)
    (prompt,) = random_prompts([21])
    request = engine.submit(prompt, max_tokens=30)
    while len(engine.replies[request].tokens) < 3:
        engine.advance()
    getattr(engine.runner.caches[1], part).fill_(torch.nan)
    assert_failed(engine, engine.wait([request]))
    assert_matches(oracle("v4"), engine.generate([prompt], max_tokens=3))


@pytest.mark.parametrize("name", [pytest.param("v4", marks=SLOW), "v41"])
def test_another_layouts_server_continues_from_the_state(name):
    prefill, decode = sides(tiny(name).folder, ("tp2", "tp1"), num_speculative_tokens=2)
    replies = hand_over(prefill, decode, random_prompts([70, 33]), max_tokens=3)
    assert_pulled(replies)
    assert_matches(oracle(name), replies)


def test_tune_has_jobs_for_windowed_attention():
    folder = tiny("v4").folder
    config = make_config(model=str(folder), max_num_seqs=2, max_num_batched_tokens=32, max_model_len=512)
    jobs, _ = find_jobs(config, folder, TARGETS["gfx950"])
    case = next(job for job in jobs if job.method == "window").build(Cases(kernel_ops("gfx950"), DEVICE))
    assert case.error(*case.expected()) <= 1


def test_tune_times_v41s_gemms_on_blocks_of_their_size_and_tries_the_gemv():
    folder = tiny("v41").folder
    config = make_config(
        model=str(folder), dtype="bfloat16", max_num_seqs=1, max_num_batched_tokens=1, max_model_len=64
    )
    target = TARGETS["gfx950"]
    jobs = [job for job in find_jobs(config, folder, target)[0] if job.method == "matmul" and "fp8" in job.arguments[0]]
    assert {job.build(Cases(kernel_ops(), DEVICE)).operands["weight"].column_group for job in jobs} == {32}

    (finding,) = Search(target, jobs[:1]).findings
    (gemv,) = (
        each for each in neighbours("matmul", dict(finding.key.fields), finding.best, target) if each.variant == "gemv"
    )
    case = jobs[0].build(Cases(kernel_ops("gfx950", rules=[Rule("matmul", gemv)]), DEVICE))
    assert case.error(*case.expected()) <= 1


@SLOW
@pytest.mark.parametrize(
    ("preset", "method"), [("v4-slice", "mtp"), ("v4-dspark-slice", "dspark"), ("v41-slice", "dspark")]
)
def test_a_preset_is_written_and_served(preset, method, tmp_path):
    maker.make_checkpoint(tmp_path, maker.preset_config(preset, mtp=True, tiny=True), None)
    flags = ["--device", "cpu", "-tp", 2, "--max-model-len", 256, "--max-num-seqs", 2, "--max-num-batched-tokens", 64]
    drafts = json.dumps({"method": method, "num_speculative_tokens": 2})
    with serve(tmp_path, *flags, "--speculative-config", drafts) as server:
        chat = {"messages": [{"role": "user", "content": " a" * 140}], "max_tokens": 4, "ignore_eos": True}
        for _ in range(2):
            response = server.post("/v1/chat/completions", chat)
            assert response.status_code == 200, response.text
            assert response.json()["usage"]["completion_tokens"] == 4
        assert server.metric("prefix_cache_hits_total") == 128 and server.metric("spec_decode_num_draft_tokens_total")
