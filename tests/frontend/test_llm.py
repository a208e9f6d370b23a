"""The `LLM` class."""

import subprocess
import sys

import numpy as np
import pytest

from mlaserve import LLM, SamplingParams
from support.checkpoints import oracle_logprobs


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny[0], device="cpu", dtype="float", max_model_len="1K", trust_remote_code=True) as llm:
        yield llm
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_results_match_transformers(llm, tiny):
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    results = llm.generate(["a the", [5, 6, 7], {"prompt_token_ids": np.array([8])}], params)
    assert [result.prompt for result in results] == ["a the", None, None]
    for result in results:
        (output,) = result.outputs
        tokens = result.prompt_token_ids + output.token_ids
        expected = oracle_logprobs(tiny[1], tokens)
        scores = [*result.prompt_logprobs, *output.logprobs]
        assert scores[0] is None and output.finish_reason == "length"
        for row, token, score in zip(expected[:-1], tokens[1:], scores[1:], strict=True):
            assert score[token].logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert score[token].rank == (row > row[token]).sum() + 1
        assert [score[token].rank for token, score in zip(output.token_ids, output.logprobs, strict=True)] == [1] * 5


def test_chat_stop_strings_and_parameters_per_prompt(llm):
    forced = {"choice": ["one, two"]}
    params = [SamplingParams(structured_outputs=forced, n=2), SamplingParams(structured_outputs=forced, stop=[","])]
    results = llm.chat([[{"role": "user", "content": "Count"}]] * 2, params)
    assert [[output.text for output in result.outputs] for result in results] == [["one, two"] * 2, ["one"]]
    assert len(llm.generate([5, 6], SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16


def test_a_reply_that_fails_its_schema_says_so(llm):
    pair = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    _, one = llm.generate("1", SamplingParams(max_tokens=1))[0].prompt_token_ids
    params = SamplingParams(structured_outputs={"json": pair}, logit_bias={one: 100}, max_tokens=200)
    (output,) = llm.generate("a", params)[0].outputs
    assert output.finish_reason == "error" and "unique" in output.schema_error


def test_bad_input_raises_value_error(llm, tiny):
    with pytest.raises(ValueError, match="temperature"):
        llm.generate("a", SamplingParams(temperature=-1))
    with pytest.raises(ValueError, match="context length is 1024"):
        llm.generate([[5], [5] * 1024])
    with pytest.raises(ValueError, match="did you mean --max-model-len"):
        LLM(tiny[0], max_model_length=5)


def test_a_script_needs_no_main_guard_and_no_close(tiny, tmp_path):
    (tmp_path / "script.py").write_text(
        "from mlaserve import LLM, SamplingParams\n"
        f"llm = LLM({str(tiny[0])!r}, device='cpu')\n"
        "print(llm.generate('a', SamplingParams(max_tokens=2, logit_bias={9: 100}))[0].outputs[0].token_ids)\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, timeout=120) == "[9, 9]\n"


def test_choices_share_their_prompts_scores_and_pages_and_match_a_run_of_their_own(llm):
    prompt, fields = [5, 6, 7] * 100, {"temperature": 0, "max_tokens": 3, "prompt_logprobs": 2}
    (many,) = llm.generate(prompt, SamplingParams(n=3, **fields))
    (one,) = llm.generate(prompt, SamplingParams(**fields))
    assert many.prompt_logprobs == one.prompt_logprobs and len(one.prompt_logprobs) == 300
    assert [output.token_ids for output in many.outputs] == [one.outputs[0].token_ids] * 3


def test_a_salt_keeps_a_prompt_from_the_pages_of_others(llm):
    prompts = [{"prompt_token_ids": [9] * 70, "cache_salt": salt} for salt in ("a", "b", "a")]
    assert [result.num_cached_tokens for result in llm.generate(prompts, SamplingParams(max_tokens=1))] == [0, 0, 64]


def test_requests_past_a_limit_raise_value_error(llm):
    with pytest.raises(ValueError, match="--max-logprobs is 20"):
        llm.generate("a", SamplingParams(logprobs=21))
    with pytest.raises(ValueError, match="--scheduling-policy"):
        llm.generate(["a"], priority=[1])
