"""The self-check, `verify`, the sentinel, `tune` and the command on the models with KDA."""

import json
import shutil

import make_checkpoint as maker
import pytest
import torch
from checks.rigs import start_ranks, verified
from checks.test_sentinel import assert_failed
from checks.test_verify import located
from msgspec.structs import replace

from engine.test_kimi import GLM, folder, oracle
from frontend.replies import assert_an_image_is_refused, post
from frontend.test_kimi_k3 import write
from mlaserve.kernels.target import TARGETS
from mlaserve.models.families import kimi_linear
from mlaserve.server.checks import report
from mlaserve.server.config import make_config
from mlaserve.server.tuning.jobs import find_jobs
from mlaserve.server.tuning.streams import LayerCases
from support import glm_next
from support.engines import LocalEngine, random_prompts
from support.interpreter import DEVICE, kernel_ops
from support.ranks import layout_flags
from support.server import serve
from support.stock import assert_matches

SLOW = pytest.mark.slow
SHORT = {"max_model_len": 64, "max_num_batched_tokens": 32}


@pytest.mark.parametrize(
    ("name", "layout", "flags"),
    [
        ("kimi_k31", "tp1", SHORT),
        (GLM, "tp1", SHORT | {"num_speculative_tokens": 1}),
        pytest.param("kimi_linear", "tp2", {"dtype": "bfloat16"}, marks=SLOW),
        pytest.param("kimi_k3", "dp2-tp2-a2a", {"dtype": "bfloat16"}, marks=SLOW),
        pytest.param("kimi_k3", "tp1", {"load_format": "dummy", "dtype": "float16"}, marks=SLOW),
        pytest.param(GLM, "dp2-tp2", {"num_speculative_tokens": 2, "dtype": "bfloat16"}, marks=SLOW),
    ],
)
def test_verify_raises_no_false_alarm(name, layout, flags):
    ranks = verified(folder(name), start_ranks, **flags, **layout_flags(layout))
    assert not report.faults(ranks)
    assert {"attention", "experts", "weights"} <= {check.operation for check in ranks[0].checks}


def test_verify_finds_a_bound_on_the_decay_that_was_not_read(monkeypatch):
    read = kimi_linear.read_delta_attention
    monkeypatch.setattr(kimi_linear, "read_delta_attention", lambda keys: replace(read(keys), lower_bound=None))
    assert located(verified(folder("kimi_k3"), self_check=False, **SHORT)) == ((0, "attention"), {"attention"})


@pytest.mark.parametrize("part", ["ring", "matrices"])
def test_a_nan_in_a_state_ends_its_own_reply_and_no_later_one(part):
    engine = LocalEngine(folder("kimi_k3"), self_check=False)
    (prompt,) = random_prompts([21])
    request = engine.submit(prompt, max_tokens=30)
    while len(engine.replies[request].tokens) < 3:
        engine.advance()
    cache = engine.runner.caches[1]
    (cache.ring if part == "ring" else cache.state.matrices).fill_(torch.nan)
    assert_failed(engine, engine.wait([request]))
    assert_matches(oracle("kimi_k3"), engine.generate([prompt], max_tokens=3))


@pytest.mark.parametrize("name", ["kimi_k3", pytest.param(GLM, marks=SLOW)])
def test_tune_can_build_its_jobs(name):
    config = make_config(model=str(folder(name)), max_num_seqs=1, max_num_batched_tokens=2, max_model_len=64)
    jobs, _ = find_jobs(config, folder(name), TARGETS["gfx950"])
    cases = LayerCases(kernel_ops("gfx950"), DEVICE)
    one_of_each = {job.method: job for job in reversed(jobs)}
    assert {"matmul", "experts", "kda", "shared_expert" if name == "kimi_k3" else "sparse"} <= set(one_of_each)
    for job in one_of_each.values():
        job.build(cases)


@SLOW
def test_k3_is_served_through_the_three_chat_apis_and_refuses_images(tmp_path):
    shutil.copytree(folder("kimi_k3"), tmp_path, dirs_exist_ok=True)
    flags = ["--device", "cpu", "-tp", 2, "--max-model-len", 1024, "--max-num-seqs", 2, "--served-model-name", "m"]
    with serve(write(tmp_path), *flags) as server:
        for route in ("chat/completions", "messages", "responses"):
            limit = "max_output_tokens" if route == "responses" else "max_tokens"
            response = post(server, route, model="m", **{limit: 16})
            assert response.status_code == 200, response.text
            assert json.loads(response.text)["usage"]
            assert_an_image_is_refused(server, route)
        assert server.metric("prefix_cache_hits_total")


@SLOW
@pytest.mark.parametrize("preset", ["linear-slice", "k3-slice"])
def test_a_preset_is_written_and_passes_the_self_check(preset, tmp_path):
    maker.make_checkpoint(tmp_path, maker.preset_config(preset, tiny=True), None)
    (reply,) = LocalEngine(tmp_path, **SHORT).generate(random_prompts([20]), max_tokens=2)
    assert len(reply.tokens) == 2 and reply.values.isfinite().all()


@SLOW
@pytest.mark.parametrize("kept", [r"([qkvb]|[fg]_[ab])_proj", r"(b|[fg]_[ab])_proj"], ids=["kda", "its gates"])
def test_glm_in_block_fp8_with_some_matrices_left_out(kept):
    kept = [rf"re:.*\.{kept}$", r"re:.*\.indexer\."]
    formats = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": kept}
    flags = {"load_format": "dummy", "hf_overrides": {"quantization_config": formats}, "num_speculative_tokens": 1}
    ranks = verified(glm_next.folder(real_heads=True), start_ranks, **flags, **SHORT, **layout_flags("tp2"))
    assert not report.faults(ranks)
