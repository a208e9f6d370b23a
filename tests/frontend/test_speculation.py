"""Over HTTP, with drafts: structured output beside free requests, and the sentinel."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from frontend.families import FAMILIES, TOOLS, WEATHER
from frontend.scripted import events
from support.checkpoints import oracle_logprobs
from support.drafts import write_drafting_checkpoint
from support.server import serve
from support.tokenizers import write_tokenizer

CORRUPT = 329  # a token whose embedding is NaN
SOUND = {"logit_bias": {CORRUPT: -100}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, kimi = tmp_path_factory.mktemp("drafting"), FAMILIES["kimi_k2"]
    model = write_drafting_checkpoint(folder, "deepseek_v3").model
    tokenizer = write_tokenizer(folder, kimi.markers, kimi.template)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][CORRUPT] = torch.nan
    save_file(tensors, folder / "corrupt")
    (folder / "corrupt").replace(folder / "model.safetensors")
    flags = ["--device", "cpu", "--dtype", "float32", "--reasoning-parser", "kimi_k2", "--speculative-config"]
    with serve(folder, *flags, '{"method": "deepseek_mtp", "num_speculative_tokens": 3}') as server:
        yield server, model, tokenizer


def best_among(model, prompt, tokens, allowed):
    rows = oracle_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
    return [allowed[index] for index in rows[:, allowed].argmax(-1)]


def test_a_constrained_reply_is_greedy_within_its_grammar_while_its_neighbours_accept_drafts(served):
    server, model, tokenizer = served
    prompts, fields = [[20, 30], [40], [50, 60, 70]], {"temperature": 0, "return_token_ids": True} | SOUND
    with ThreadPoolExecutor() as pool:
        free = pool.submit(server.complete, prompts, max_tokens=60, ignore_eos=True, **fields)
        held = server.complete(prompts, structured_outputs={"regex": "[a-m]{12}"}, **fields)
    letters = [tokenizer.token_to_id(letter) for letter in "abcdefghijklm"]
    for prompt, choice in zip(prompts, held["choices"], strict=True):
        assert (len(choice["text"]), choice["finish_reason"]) == (12, "stop")
        assert choice["token_ids"][:12] == best_among(model, prompt, choice["token_ids"][:12], letters)
    sound = [id for id in range(model.config.vocab_size) if id != CORRUPT]
    for prompt, choice in zip(prompts, free.result()["choices"], strict=True):
        assert choice["token_ids"] == best_among(model, prompt, choice["token_ids"], sound)
    assert server.metric("spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.parametrize("forced", [False, True], ids=["schema", "call"])
def test_drafts_run_past_neither_a_reasoning_budget_nor_a_schema(served, forced):
    body = {"messages": [{"role": "user", "content": "Hello"}], "reasoning_effort": "high", "thinking_token_budget": 9}
    body |= {"tools": TOOLS, "tool_choice": TOOLS[0]} if forced else {"guided_json": WEATHER["parameters"]}
    reply = served[0].post("/v1/chat/completions", body | SOUND | {"n": 3, "seed": 0, "temperature": 0.3}).json()
    assert 3 < reply["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 3 * 10
    for message in (choice["message"] for choice in reply["choices"]):
        answer = message["tool_calls"][0]["function"]["arguments"] if forced else message["content"]
        assert list(json.loads(answer)) == ["city", "days"]


def test_a_corrupt_result_is_a_500_and_the_third_turns_health_red(served):
    server, path = served[0], "/v1/completions"
    for stream in (False, True):
        response = server.post(path, {"prompt": [5, CORRUPT, 6], "stream": stream})
        assert response.status_code == 500 and "not finite" in response.json()["error"]["message"]
        assert server.get("/health").status_code == 200
    first, last = events(server.post(path, {"prompt": [5], "logit_bias": {CORRUPT: 100}, "stream": True}))
    assert first["choices"][0]["finish_reason"] is None and last["error"]["code"] == 500
    assert (server.metric("sentinel_hits_total"), server.get("/health").status_code) == (3, 503)
    assert server.complete([5], ignore_eos=True, **SOUND)["usage"]["completion_tokens"] == 16
