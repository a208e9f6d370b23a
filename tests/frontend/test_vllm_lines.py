"""vLLM's command lines serve a small checkpoint of their format, with all their ranks, on a CPU."""

import shlex

import openai
import pytest
import quantize
import torch
import transformers

from frontend.families import KIMI as KIMI_MARKERS
from frontend.vllm_lines import KIMI, R1
from support.checkpoints import build_model, edit_config, oracle_logprobs
from support.server import serve
from support.tokenizers import write_tiktoken, write_tokenizer

SIZES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 2}
KIMI_TEMPLATE = (
    "{% for message in messages %}<|im_user|>{{ message.role }}<|im_middle|>{{ message.content }}<|im_end|>{% endfor %}"
    "<|im_assistant|>assistant<|im_middle|>"
)


@pytest.mark.parametrize(
    ("line", "folder", "family", "recipe", "name", "context"),
    [
        (KIMI, "Kimi-K2-Thinking", "kimi_k2", "int4", "kimi-k2", 102_400),
        (R1, R1.split()[0], "deepseek_v3", "mxfp4", R1.split()[0], 70_000),
    ],
    ids=["kimi", "r1"],
)
def test_the_line_as_typed(tmp_path, monkeypatch, line, folder, family, recipe, name, context):
    monkeypatch.chdir(tmp_path)
    source, folder, twin = tmp_path / "source", tmp_path / folder, tmp_path / "twin"
    build_model(family, max_position_embeddings=163_840, **SIZES).bfloat16().save_pretrained(source)
    quantize.quantize_checkpoint(source, folder, recipe, twin)
    if family == "kimi_k2":
        edit_config(folder, model_type=family)
        write_tiktoken(folder, KIMI_MARKERS, KIMI_TEMPLATE)
    else:
        write_tokenizer(folder)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)

    with serve(*shlex.split(line), "--port", 0, command=()) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [(name, context)]
        prompts = [list(range(10, 90)), list(range(200, 150, -1))]  # one for each replica
        body = server.complete(prompts, model=name, echo=True, logprobs=0, ignore_eos=True, return_token_ids=True)
        chat = client.chat.completions.create(model=name, messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
        assert chat.usage.completion_tokens and "Traceback" not in server.log

    for prompt, choice in zip(prompts, body["choices"], strict=True):
        tokens = prompt + choice["token_ids"]
        expected = oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]
        errors = (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - expected).abs()
        assert errors.mean() < 0.05  # bfloat16 and an FP8 cache against float32; other weights would give about 1
