"""Trained weights give transformers' greedy text over HTTP."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
import transformers

from support.server import serve

pytestmark = pytest.mark.hub
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONVERTER = Path(__file__).parents[3] / "shared" / "tools" / "smollm_as_mla.py"
FLAGS = ["--device", "cpu", "--dtype", "float32", "--max-model-len", 1024, "--served-model-name", "trained"]
PROMPT, MESSAGES = "The three largest planets are", [{"role": "user", "content": "Why is the sky blue? Be brief."}]


def expected_texts(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    for inputs in (tokenizer(PROMPT, return_tensors="pt"), chat):
        tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def served_texts(client):
    fields = {"model": "trained", "temperature": 0, "max_tokens": 16}
    yield client.completions.create(prompt=PROMPT, **fields).choices[0].text
    chunks = client.chat.completions.create(messages=MESSAGES, stream=True, **fields)
    yield "".join(chunk.choices[0].delta.content for chunk in chunks)


def streamed_calls(client, tool_choice):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The current weather in a city", "parameters": schema}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        model="trained",
        messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
        tools=[{"type": "function", "function": tool}],
        tool_choice=tool_choice,
        temperature=0,
        max_tokens=48,
        stream=True,
    ):
        state.handle_chunk(chunk)
    (choice,) = state.current_completion_snapshot.choices
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.mark.slow
def test_granite():
    expected = list(expected_texts(GRANITE))
    with serve(GRANITE, *FLAGS) as server:
        assert list(served_texts(connect(server))) == expected
        for tool_choice in ("auto", "required"):
            assert streamed_calls(connect(server), tool_choice) == [("get_weather", {"city": "Oslo"})]


@pytest.mark.skipif(not CONVERTER.exists(), reason="the tool that rewrites SmolLM2 as an MLA model is not here")
def test_smollm_as_mla(tmp_path):
    subprocess.run([sys.executable, CONVERTER, tmp_path], check=True)
    expected = list(expected_texts(tmp_path))
    with serve(tmp_path, *FLAGS) as server:
        assert list(served_texts(connect(server))) == expected
