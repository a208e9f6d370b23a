"""The scheduler and a runner solve one of the test model's problems on the emulated chip."""

import pytest
from emulator.observers import Counts
from quantize import quantize_checkpoint
from tokenizers import Tokenizer

from mlaserve.server.testmodel import FOLDER
from mlaserve.server.testmodel.problems import MAX_REPLY_TOKENS, make_problems
from support.engines import LocalEngine
from support.interpreter import kernel_ops

TOKENIZER = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
FLAGS = {"dtype": "bfloat16", "block_size": 64, "max_model_len": 256, "max_num_seqs": 1, "self_check": False}


def solve(folder, problem, ops=None, **flags):
    engine = LocalEngine(folder, ops, **FLAGS, **flags)
    stops = engine.runner.model.config.eos_token_ids
    prompt = TOKENIZER.encode(problem.prompt).ids
    (reply,) = engine.generate([prompt], max_tokens=MAX_REPLY_TOKENS, stop_token_ids=stops)
    assert reply.finish == "stop", reply.error
    return reply.tokens


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        pytest.param(None, {}, id="bf16"),
        pytest.param("fp8", {"kv_cache_dtype": "fp8", "num_speculative_tokens": 2}, id="fp8-kv8-mtp2"),
        pytest.param("int4", {"max_num_batched_tokens": 64}, id="int4-chunked"),
        pytest.param("mxfp4", {}, id="mxfp4"),
    ],
)
def test_a_problem_is_solved_with_the_tokens_of_the_cpu_path(recipe, flags, driver, tmp_path, monkeypatch, poisoned):
    folder = FOLDER
    if recipe:
        folder = tmp_path / recipe
        quantize_checkpoint(FOLDER, folder, recipe)
    (problem,) = make_problems(1)
    counts = Counts()
    monkeypatch.setattr(driver, "observers", [*driver.observers, counts])
    tokens = solve(folder, problem, kernel_ops(), **flags)
    assert TOKENIZER.decode(tokens) == problem.reply
    assert tokens == solve(folder, problem, **flags)
    assert {"_attend_pages", "_gemm", "_combine", "_choose"} <= set(counts.launches)
