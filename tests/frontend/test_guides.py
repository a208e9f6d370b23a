"""Random walks through the masks: whatever they allow must be a valid reply."""

import json
import random
import re

import pytest

from frontend.families import FAMILIES, TOOLS, WEATHER
from frontend.scripted import translator
from mlaserve.server.ipc.messages import Constraint, Output, Sampling
from mlaserve.server.scheduler.guides import Guides
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, Options, convert
from mlaserve.server.text.parser import join_calls
from support.tokenizers import END_OF_TURN, EOS, write_tiktoken, write_tokenizer

VOCAB = 331
SCHEMA = {"structured_outputs": {"json": WEATHER["parameters"]}}


class Rig:
    def __init__(self, folder, vocab=VOCAB, **flags):
        self.text = translator(folder, {"vocab_size": vocab}, **flags)
        self.guides, self.vocab = Guides(folder, vocab), vocab

    def conversation(self, **fields):
        return convert(fields | {"messages": [{"role": "user", "content": "?"}]}, Conversation)

    def choices(self, **fields):
        options = convert(fields | {"max_tokens": 4000}, Options)
        return self.text.chat(self.conversation(**fields), options, logprobs=None)

    def start(self, **fields):
        (choice,) = self.choices(**fields)
        return choice, self.guides.start(choice.sampling).result()

    def allowed(self, guide):
        mask = guide.mask()
        if mask is None:
            return list(range(self.vocab))
        assert len(mask) == 4 * -(-self.vocab // 32)
        return [id for id in range(len(mask) * 8) if mask[id // 8] >> id % 8 & 1]

    def say(self, text, end=True, **fields):
        """The choice whose reply is this text or these ids; None if the masks forbid it."""
        choice, guide = self.start(**fields)
        ids = self.text.tokenizer.encode(text) if isinstance(text, str) else text
        for token in [*ids, *[END_OF_TURN] * end]:
            if (mask := guide.mask()) and not mask[token // 8] >> token % 8 & 1:
                return None
            step(choice, guide, token)
        return choice

    def generate(self, pick, lead, **fields):
        """The choice whose reply starts with `lead`, and goes on with what `pick` takes from the allowed ids."""
        choice, guide = self.start(**fields)
        given = self.text.tokenizer.encode(lead)
        while not choice.finish:
            allowed = self.allowed(guide)
            token = given.pop(0) if given else pick(allowed)
            assert token in allowed and len(choice.tokens) < 2000
            step(choice, guide, token)
        return choice

    def walk(self, seed, lead="", **fields):
        """Reasoning, content and calls of a reply that starts with `lead` and goes on at random."""
        draw = random.Random(seed)

        def pick(allowed):
            return draw.choice([id for id in allowed if self.text.tokenizer.piece(id).strip(b" \t\r")] or allowed)

        return parsed(self.generate(pick, lead, **fields))

    def prefer(self, liked, lead="", **fields):
        """The choice of a model that writes one of the `liked` characters wherever it may, and else tries to end."""
        favorites = [*(self.text.tokenizer.encode(character)[0] for character in liked), END_OF_TURN]
        favorites += self.text.tokenizer.encode('}],1"')
        return self.generate(lambda ids: next((id for id in favorites if id in ids), ids[-1]), lead, **fields)


def step(choice, guide, token):
    guide.advance(token)
    choice.take(Output(0, [token], "stop" if token in choice.sampling.stop_token_ids else None))


def parsed(choice):
    """Its reasoning, content and calls."""
    if not choice.parser:
        return "", "".join(choice.texts), []
    delta = choice.parser.feed("".join(choice.texts), last=True)
    return delta.reasoning, delta.content, [(call.name, json.loads(call.arguments)) for call in join_calls(delta.calls)]


def is_weather(value):
    return list(value) == ["city", "days"] and len(value["city"]) <= 4 and value["days"] in (1, 2, 3)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides")
    write_tokenizer(folder, FAMILIES["kimi_k2"].markers, FAMILIES["kimi_k2"].template)
    return Rig(folder, reasoning_parser="kimi_k2")


@pytest.mark.parametrize("name", [*FAMILIES, None])
def test_forced_calls_are_valid_in_every_family(tmp_path, name):
    write_tokenizer(tmp_path, *((FAMILIES[name].markers, FAMILIES[name].template) if name else ()))
    rig, counts = Rig(tmp_path), set()
    for seed in range(12):
        _, content, calls = rig.walk(seed, tools=TOOLS, tool_choice="required")
        assert content == "" and all(is_weather(value) if tool == "weather" else value == {} for tool, value in calls)
        counts.add(len(calls))
        _, content, [(tool, value)] = rig.walk(seed, tools=TOOLS, tool_choice=TOOLS[0])
        assert (content, tool, is_weather(value)) == ("", "weather", True)
    assert min(counts) == 1 < max(counts)


@pytest.mark.parametrize("seed", range(8))
def test_a_schema_holds_after_free_reasoning(rig, seed):
    for lead, fields in [("<think>no {json}</think>", {}), ("no {json}</think>", {"reasoning_effort": "high"})]:
        reasoning, content, _ = rig.walk(seed, lead, **SCHEMA, **fields)
        assert reasoning == "no {json}" and is_weather(json.loads(content))
    assert is_weather(json.loads(rig.walk(seed, "{", **SCHEMA)[1]))


def test_a_format_leaves_room_for_tool_calls(rig):
    replies = [rig.walk(seed, tools=TOOLS, reasoning_effort="none", **SCHEMA) for seed in range(12)]
    assert all(not content if calls else is_weather(json.loads(content)) for _, content, calls in replies)
    assert {bool(calls) for *_, calls in replies} == {False, True}


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]"}, r"\d{2}/[a-c]"),
        ({"choice": ["yes", 'n"o\n', "🙂"]}, 'yes|n"o\n|🙂'),
        ({"grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
        ({"grammar": 'root ::= "a" [bc]'}, "a[bc]"),
    ],
)
def test_other_kinds_of_structured_output(rig, wanted, pattern):
    for seed in range(6):
        assert re.fullmatch(pattern, rig.walk(seed, structured_outputs=wanted, reasoning_effort="none")[1])


def test_a_finished_grammar_allows_every_stop_id_and_nothing_else(rig):
    _, guide = rig.start(structured_outputs={"choice": ["a"]}, reasoning_effort="none")
    guide.advance(*rig.allowed(guide))
    assert rig.allowed(guide) == [EOS, END_OF_TURN]


def test_a_reply_cannot_end_while_its_answer_is_owed(rig):
    _, guide = rig.start(tools=TOOLS, tool_choice="required", reasoning_effort="high")
    barred = set(range(VOCAB)) - set(rig.allowed(guide))
    assert barred == {EOS, END_OF_TURN}


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize("opened", [False, True])
def test_a_budget_forces_the_end_tag_and_then_lets_go(rig, budget, opened):
    _, guide = rig.start(thinking_token_budget=budget, reasoning_effort="high" if opened else None)
    for token in rig.text.tokenizer.encode(("" if opened else "\n<think>") + "x" * budget):
        assert guide.active and guide.mask() is None
        guide.advance(token)
    assert rig.allowed(guide) == rig.text.tokenizer.encode("</think>")
    guide.advance(*rig.allowed(guide))
    assert not guide.active and guide.mask() is None


def test_a_budget_lets_go_of_a_reply_that_does_not_reason(rig):
    _, guide = rig.start(thinking_token_budget=5)
    guide.advance(*rig.text.tokenizer.encode("x"))
    assert not guide.active


def test_tags_of_several_tokens_and_kimis_tokenizer(tmp_path):
    write_tiktoken(tmp_path, template="<|im_user|>{{ messages[0].content }}<|im_assistant|>")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(path.read_text().replace("think>", "other>"))
    rig = Rig(tmp_path, vocab=320, reasoning_parser="deepseek_r1")
    reasoning, content, _ = rig.walk(0, "<think>abc", thinking_token_budget=3, **SCHEMA)
    assert reasoning == "abc" and is_weather(json.loads(content))


def test_an_answer_that_starts_inside_the_end_tags_last_token_is_held_too(tmp_path):
    write_tokenizer(tmp_path, [">a"])
    rig = Rig(tmp_path, reasoning_parser="deepseek_r1")
    _, guide = rig.start(structured_outputs={"choice": ["ab"]})
    for token in rig.text.tokenizer.encode("<think>Hm.</think") + rig.text.tokenizer.encode(">a"):
        guide.advance(token)
    assert rig.allowed(guide) == rig.text.tokenizer.encode("b")


def test_failures_stay_with_their_request(rig):
    with pytest.raises(ValueError, match="missing"):
        rig.guides.start(Sampling(max_tokens=1, constraint=Constraint(grammar="start: missing"))).result()
    for token in (EOS, *rig.text.tokenizer.encode("x")):
        _, guide = rig.start(**SCHEMA)
        with pytest.raises(ValueError, match="cannot continue"):
            guide.advance(token)


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"json": "{"}, "cannot read"),
        ({"json": {"description": "x" * 2**20}}, "larger than the limit"),
        ({"regex": "("}, "cannot be enforced"),
        ({"regex": r"[^\s\S]"}, "cannot be enforced"),
        ({"grammar": "start: <[331]>"}, "too large"),
        ({"grammar": "start: <|nothing|>"}, "token"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_engine(rig, wanted, cause):
    with pytest.raises(RequestError, match=cause):
        rig.start(structured_outputs=wanted)
