"""The trained test model: that it is worth its name, and what the server scores on it."""

import importlib
import json
import re
import subprocess

import accuracy_matrix
import pytest
from checks import faults
from quantize import quantize_checkpoint
from testmodel import scoring
from tokenizers import Tokenizer

from mlaserve.kernels.ops import Ops
from mlaserve.server.testmodel import FOLDER
from mlaserve.server.testmodel.problems import LONGEST_EXCHANGE, MAX_REPLY_TOKENS, make_problems
from support.engines import LocalEngine
from support.server import COMMAND, serve

PROBLEMS = make_problems(16)
TOKENIZER = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))


def test_it_is_small_and_its_prompts_span_pages():
    assert sum(path.stat().st_size for path in FOLDER.iterdir() if path.is_file()) < 10**7
    lengths = [len(TOKENIZER.encode(problem.prompt)) for problem in PROBLEMS]
    assert min(lengths) > 2 * scoring.PAGE and max(lengths) + MAX_REPLY_TOKENS == LONGEST_EXCHANGE


def test_under_transformers_it_needs_its_pages_and_its_routed_experts():
    """Page 0 names the month. These problems have their price on page 1."""

    def page_of_price(problem):
        cost = re.search(r" The \w+ costs \d+", problem.reply)[0]
        return (len(TOKENIZER.encode(problem.prompt[: problem.prompt.index(cost)] + cost)) - 1) // scoring.PAGE

    chosen = [problem for problem in make_problems(100, seed=1) if page_of_price(problem) == 1][:12]
    scores = scoring.ablations(FOLDER, "cpu", chosen)
    assert scores.pop("whole") >= 0.9 and max(scores.values()) < 0.5, scores


@pytest.mark.parametrize("name", ["bf16-mtp2", "int4-kv8", "tp2-a2a-fp8"])
def test_a_cell_of_the_matrix_through_lm_eval(name, tmp_path, monkeypatch):
    lm_eval, cell = pytest.importorskip("lm_eval"), accuracy_matrix.Cell(name)
    monkeypatch.setattr(importlib.import_module("datasets").config, "HF_HUB_OFFLINE", True)
    served, decoded = (accuracy_matrix.checkpoint(tmp_path, cell.format, twin) for twin in (False, True))
    if cell.format != "bf16":
        quantize_checkpoint(FOLDER, served, cell.format, decoded)
    wanted = scoring.exact_match(scoring.load(decoded, "cpu"), FOLDER, PROBLEMS)
    tasks = importlib.import_module("lm_eval.tasks").TaskManager(include_path=str(FOLDER), include_defaults=False)
    with serve(served, *cell.flags, "--device", "cpu", "--max-model-len", 512, "--served-model-name", "test") as server:
        client = f"model=test,base_url={server.url}/v1/completions,tokenizer_backend=None,num_concurrent=16"
        results = lm_eval.simple_evaluate(
            "local-completions",
            f"{client},tokenized_requests=False",
            ["mlaserve_word_problems"],
            task_manager=tasks,
            limit=len(PROBLEMS),
            bootstrap_iters=0,
        )
        message = {"role": "user", "content": PROBLEMS[0].question}
        chat = server.post("/v1/chat/completions", {"messages": [message], "temperature": 0, "max_tokens": 40}).json()
    score = results["results"]["mlaserve_word_problems"]["exact_match,answer"]
    assert score >= 0.9 and round(abs(score - wanted), 6) <= 0.02
    (choice,) = chat["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (PROBLEMS[0].reply, "stop")


def test_the_matrix_fails_a_fault_that_costs_no_answer(tmp_path):
    problems = PROBLEMS[:6]
    wanted = accuracy_matrix.oracle_replies(tmp_path, {"bf16"}, problems, "cpu")["bf16"]

    def judged(gain):
        ops = faults.wrap(Ops(), "experts", lambda run, *arguments: run(*arguments) * gain)
        replies = LocalEngine(FOLDER, ops, dtype="bfloat16", self_check=False).generate(
            [TOKENIZER.encode(problem.prompt).ids for problem in problems],
            max_tokens=MAX_REPLY_TOKENS,
            stop_token_ids=(json.loads((FOLDER / "config.json").read_text())["eos_token_id"],),
            logprobs=accuracy_matrix.CANDIDATES,
        )
        allowed = accuracy_matrix.Cell("bf16").allowed_distance("cpu")
        return accuracy_matrix.judge([as_choice(reply) for reply in replies], wanted, problems, allowed)

    def as_choice(reply):
        best = [{f"token_id:{i}": v for i, v in zip(e.top_ids, e.top_values, strict=True)} for e in reply.logprobs]
        return {"text": TOKENIZER.decode(reply.tokens), "token_ids": reply.tokens, "logprobs": {"top_logprobs": best}}

    sound, faulty = judged(1.0), judged(1.12)
    assert sound["ok"] and faulty["mlaserve"] == 100 and not faulty["ok"]


@pytest.mark.parametrize(("changes", "status"), [({}, 0), pytest.param({"rope_theta": 3.0}, 1, marks=pytest.mark.slow)])
def test_verify_without_a_model_scores_it(changes, status, tmp_path):
    """The reference follows an override too, so only the score can tell that this one ruins the model."""
    words = ["verify", "--device", "cpu", "--num-problems", "10", "--hf-overrides", json.dumps(changes)]
    result = subprocess.run([*COMMAND, *words], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    written = json.loads((tmp_path / "mlaserve-verify.json").read_text())
    assert written["first_fault"] is None and (written["test_model"]["solved"] >= 9) == (status == 0)
