"""The real lm-eval against the real server, with transformers as the oracle for both."""

import importlib
import json
import random

import pytest
import transformers

from support.checkpoints import oracle_logprobs
from support.tokenizers import END_OF_TURN, EOS

lm_eval = pytest.importorskip("lm_eval")
UNTIL = ["e", "at"]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(tiny[0] / "tokenizer.json"), eos_token="<|eos|>")


def evaluate(folder, client, arguments, count, task, **options):
    draw = random.Random(0)
    sums = [(draw.randrange(1000), draw.randrange(1000)) for _ in range(count)]
    rows = [{"question": f"{a} and {b} is", "answers": [str(a + b), "the end", "7"]} for a, b in sums]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    task |= {"task": "sums", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    (folder / "sums.yaml").write_text(json.dumps(task | {"doc_to_text": "{{question}}"}))
    manager = importlib.import_module("lm_eval.tasks").TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(client, arguments, ["sums"], task_manager=manager, bootstrap_iters=0, **options)
    assert len(results["samples"]["sums"]) == count
    return results["samples"]["sums"]


def generation():
    return {
        "output_type": "generate_until",
        "doc_to_target": "{{answers[0]}}",
        "generation_kwargs": {"until": UNTIL, "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }


def greedy(model, tokenizer, prompt):
    tokens = []
    while len(tokens) < 8 and (token := oracle_logprobs(model, prompt + tokens)[-1].argmax().item()) not in (
        EOS,
        END_OF_TURN,
    ):
        tokens.append(token)
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return text[: min((text.index(stop) for stop in UNTIL if stop in text), default=len(text))]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_HUB_OFFLINE", True)


def test_generation_with_256_connections(live, tiny, tokenizer, tmp_path):
    arguments = f"model=tiny,base_url={live.url}/v1/completions"
    arguments += ",tokenized_requests=False,tokenizer_backend=None,num_concurrent=256"
    samples = evaluate(tmp_path, "local-completions", arguments, 256, generation())[::8]
    expected = [greedy(tiny[1], tokenizer, tokenizer.encode(sample["doc"]["question"])) for sample in samples]
    assert [sample["resps"][0][0] for sample in samples] == expected


def test_loglikelihood(live, tiny, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    arguments = f"model=tiny,base_url={live.url}/v1/completions,tokenizer={tmp_path}/tokenizer,num_concurrent=4"
    task = {"output_type": "multiple_choice", "doc_to_choice": "answers", "doc_to_target": 0}
    task["metric_list"] = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
    for sample in evaluate(tmp_path, "local-completions", arguments, 6, task, batch_size=3):
        for (context, ending), [(score, is_greedy)] in zip(sample["arguments"], sample["resps"], strict=True):
            start, tokens = (tokenizer.encode(text, add_special_tokens=False) for text in (context, context + ending))
            rows = oracle_logprobs(tiny[1], tokens)[len(start) - 1 : -1]
            assert score == pytest.approx(rows[range(len(rows)), tokens[len(start) :]].sum().item(), abs=1e-4)
            assert is_greedy == (rows.argmax(-1).tolist() == tokens[len(start) :])


def test_chat(live, tiny, tokenizer, tmp_path):
    arguments = f"model=tiny,base_url={live.url}/v1/chat/completions,num_concurrent=4"
    for sample in evaluate(tmp_path, "local-chat-completions", arguments, 6, generation(), apply_chat_template=True):
        prompt = tokenizer.encode(f"<|user|>{sample['doc']['question']}<|end|><|assistant|>")
        assert sample["resps"][0][0] == greedy(tiny[1], tokenizer, prompt)
