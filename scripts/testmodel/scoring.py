"""What stock transformers scores on a checkpoint, whole or damaged."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import DeepseekV3ForCausalLM, DynamicCache

from mlaserve.server.testmodel.problems import MAX_REPLY_TOKENS, Problem

PAGE = 64


def load(folder: Path, device: str) -> Any:
    model: Any = DeepseekV3ForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return model.to(device).eval()


@torch.no_grad()
def greedy_replies(model: Any, tokenizer: Tokenizer, prompts: list[str], lost_page: int | None = None) -> list[str]:
    """`lost_page` is hidden from every token after the prompt, as by a decode kernel that skips it."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch(prompts)]
    width = max(map(len, rows))
    end = model.config.eos_token_id
    ids = torch.tensor([[end] * (width - len(row)) + row for row in rows], device=model.device)
    positions = torch.tensor([range(len(row) - width, len(row)) for row in rows], device=model.device)
    mask = positions >= 0
    cache = DynamicCache(config=model.config)
    steps = []
    for step in range(MAX_REPLY_TOKENS):
        output = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        if step == 0 and lost_page is not None:
            mask = mask & (positions // PAGE != lost_page)
        ids = output.logits.argmax(-1)
        positions = positions[:, -1:] + 1
        mask = torch.cat([mask, mask.new_ones(len(rows), 1)], 1)
        steps.append(ids)
    return [tokenizer.decode(row[: [*row, end].index(end)]) for row in torch.cat(steps, 1).tolist()]


def exact_match(model: Any, folder: Path, problems: list[Problem], lost_page: int | None = None) -> float:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    replies = greedy_replies(model, tokenizer, [problem.prompt for problem in problems], lost_page)
    return sum(map(Problem.is_solved_by, problems, replies)) / len(problems)


def ablations(folder: Path, device: str, problems: list[Problem]) -> dict[str, float]:
    model = load(folder, device)
    scores = {"whole": exact_match(model, folder, problems)}
    scores |= {f"without page {page}": exact_match(model, folder, problems, page) for page in (0, 1)}
    for name, weight in model.named_parameters():
        if name.endswith("mlp.experts.down_proj"):
            weight.detach().zero_()
    return scores | {"without routed experts": exact_match(model, folder, problems)}
