"""Sampling through the whole engine, against transformers' logits processors."""

from collections import Counter

import pytest
import torch
import transformers

from engine.chi_square import assert_drawn_from
from support.checkpoints import oracle_logprobs
from support.engines import LocalEngine, random_prompts
from support.stock import stock


@pytest.fixture(scope="module")
def model():
    return stock("hy_v3", num_hidden_layers=1)[1]


@pytest.fixture(scope="module")
def engine():
    return LocalEngine(stock("hy_v3", num_hidden_layers=1)[0], max_num_seqs=128, max_model_len=64, self_check=False)


@torch.inference_mode()
def processed(model, prompt, generated, **settings):
    """The scores of the next token, in vLLM's order of steps. OpenAI's two penalties count only generated tokens."""
    ids = torch.tensor([prompt + generated])
    scores = model(ids).logits[:, -1]
    if bias := settings.get("logit_bias"):
        scores = transformers.SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()})(
            ids, scores
        )
    scores = transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))(ids, scores)
    for token, count in Counter(generated).items():
        scores[0, token] -= count * settings.get("frequency_penalty", 0) + settings.get("presence_penalty", 0)
    if least := settings.get("min_tokens"):
        stops = list(settings["stop_token_ids"])
        scores = transformers.MinNewTokensLengthLogitsProcessor(len(prompt), least, stops)(ids, scores)
    for name, warper in [
        ("temperature", transformers.TemperatureLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
    ]:
        scores = warper(settings[name])(ids, scores) if name in settings else scores
    return scores[0]


FAVOURED = {5: 5.0, 6: 4.5, 330: 4.0, 7: -100.0}
GREEDY = [
    {"logit_bias": FAVOURED},
    {"logit_bias": FAVOURED, "repetition_penalty": 1.7},
    {"repetition_penalty": 0.3},
    {"logit_bias": FAVOURED, "frequency_penalty": 0.6},
    {"logit_bias": FAVOURED, "presence_penalty": 1.9},
    {"frequency_penalty": -1.0, "presence_penalty": -0.5, "repetition_penalty": 1.1},
    {"logit_bias": {1: 100.0}, "stop_token_ids": (1, 9), "min_tokens": 7},
]


def test_penalties_bias_and_min_tokens_in_one_batch(engine, model):
    prompt = [5, 9, 5, 40, 41]
    for _ in range(2):  # the second round inherits the first one's rows, in another order
        plain, *replies = engine.wait([engine.submit(prompt, max_tokens=20, **each) for each in [{}, *GREEDY]])
        for settings, reply in zip([{}, *GREEDY], [plain, *replies], strict=True):
            steps = range(len(reply.tokens))
            assert reply.tokens == [processed(model, prompt, reply.tokens[:i], **settings).argmax() for i in steps]
        assert len({tuple(reply.tokens) for reply in [plain, *replies]}) == 1 + len(GREEDY)
        assert (replies[-1].finish, len(replies[-1].tokens)) == ("stop", 8)
    raw = oracle_logprobs(model, prompt)[-1, replies[0].tokens[0]].item()
    assert replies[0].logprobs[0].value == pytest.approx(raw, abs=1e-4)  # logprobs are the model's own


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"temperature": 1.0, "top_k": 7},
        {"temperature": 0.4, "top_p": 0.6},
        {"temperature": 0.8, "min_p": 0.3},
        {
            "temperature": 0.7,
            "min_p": 0.05,
            "top_k": 20,
            "top_p": 0.8,
            "repetition_penalty": 2.0,
            "logit_bias": {5: 4.0},
        },
    ],
    ids=lambda settings: "-".join(settings),
)
def test_draws_follow_the_processed_distribution(settings, engine, model):
    replies = engine.generate([[5]] * 1200, max_tokens=1, logprobs=None, **settings)
    assert_drawn_from([reply.tokens[0] for reply in replies], processed(model, [5], [], **settings).softmax(0))


def test_the_statistical_test_notices_a_wrong_temperature(engine, model):
    replies = engine.generate([[5]] * 1200, max_tokens=1, logprobs=None, temperature=0.62)
    with pytest.raises(AssertionError, match="chi-square"):
        assert_drawn_from([reply.tokens[0] for reply in replies], processed(model, [5], [], temperature=0.5).softmax(0))


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-12}, {"temperature": 1.0, "top_k": 1}, {"temperature": 2.0, "top_p": 1e-9}]
)
def test_extreme_settings_are_greedy(settings, engine):
    (greedy,), (extreme,) = engine.generate([[3, 4]]), engine.generate([[3, 4]], **settings)
    assert extreme.tokens == greedy.tokens and extreme.values.isfinite().all()


def test_a_seed_gives_the_same_reply_alone_and_in_company(engine):
    def sampled(seed):
        return engine.submit([3, 4], temperature=1.0, seed=seed, max_tokens=12)

    (alone,) = engine.wait([sampled(42)])
    for prompt in random_prompts([9, 20]):
        engine.submit(prompt, temperature=1.0)
    unseeded, crowded, *others = engine.wait([sampled(seed) for seed in (None, 42, None, 43, -42, 42 + 2**32)])
    assert crowded.tokens == alone.tokens
    assert len({tuple(reply.tokens) for reply in (alone, unseeded, *others)}) == 6


@pytest.mark.parametrize("deterministic", [False, True])
def test_any_number_of_alternatives_up_to_the_vocabulary_beside_few(deterministic):
    folder, model = stock("deepseek_v3")
    engine = LocalEngine(folder, self_check=False, max_logprobs=-1, deterministic=deterministic)
    tops, (prompt,) = [331, 2, 50, 0], random_prompts([9])
    replies = engine.wait([engine.submit(prompt, max_tokens=3, logprobs=top, prompt_logprobs=top) for top in tops])
    for top, reply in zip(tops, replies, strict=True):
        expected = oracle_logprobs(model, prompt + reply.tokens)[:-1]
        for row, entry in zip(expected, reply.prompt_logprobs + reply.logprobs, strict=True):
            assert len(set(entry.top_ids)) == top
            assert entry.top_values == pytest.approx(row.topk(top).values.tolist(), abs=1e-4)
            assert entry.top_values == pytest.approx(row[entry.top_ids].tolist(), abs=1e-4)
