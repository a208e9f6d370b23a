"""The prompts and replies of DeepSeek-V4 and V4.1. The publisher's `deepseek-recipe` is the oracle."""

import json
import random
import re

import pytest

from frontend.families import CALLS, DEEPSEEK_TURNS, DSML, DSML_V4, DSML_V41, TOOLS, WEATHER
from frontend.replies import NO_CALLS, assert_an_image_is_refused, post, streamed
from frontend.scripted import scripted, translator
from frontend.test_guides import Rig, is_weather, parsed
from frontend.test_histories import ASK, calling, parts, prompt, result
from frontend.test_prompt_formats import launch_flags
from frontend.test_streamed_calls import BODIES, pieces, whole
from mlaserve.models.errors import ConfigError
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, Options, convert
from support.tokenizers import write_tokenizer

BOS, EOS, USER, ASSISTANT = DEEPSEEK_TURNS
SYSTEM = "<｜System｜>"
V4, V41 = MODES = ["deepseek_v4", "deepseek_v41"]
FILES = {V4: "encoding/encoding_dsv4.py", V41: "encoding/encoding.py"}
MARKUP = {V4: DSML_V4, V41: DSML_V41}

# The constants of the publisher's files, in words of our own.
SHARED = {"TOOLS_TEMPLATE": "Call with {dsml_token}: {tool_schemas}", "response_format_template": "Fit {schema}"}
FIRST_RELEASE = SHARED | {"REASONING_EFFORT_MAX": "Hardest. "}
CONSTANTS = {
    V4: SHARED | {"REASONING_EFFORT_PROMPTS": {"low": "", "high": "Hard. ", "max": "Hardest. "}},
    V41: SHARED
    | {
        "TOOLS_TEMPLATE": "Call with {dsml_token}{tc_block_name}: {tool_schemas}",
        "REASONING_EFFORT_TEMPLATE": "Effort {budget}. ",
        "REASONING_EFFORT_MAPPINGS": {"low": 50, "high": 75, "max": 100},
    },
}


def write(folder, mode, constants=None):
    write_tokenizer(folder, [*DEEPSEEK_TURNS, DSML, SYSTEM], None)
    lines = [f"{name}: Any = {value!r}" for name, value in (constants or CONSTANTS[mode]).items()]
    (folder / "encoding").mkdir()
    (folder / FILES[mode]).write_text("\n".join(["raise SystemExit('this file was run')", *lines]), encoding="utf-8")
    return folder


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def folder(mode, tmp_path_factory):
    return write(tmp_path_factory.mktemp(mode), mode)


@pytest.fixture(scope="module")
def text(mode, folder):
    return translator(folder, tokenizer_mode=mode)


@pytest.fixture(scope="module")
def server(mode, folder):
    line = f"--tokenizer-mode {mode} --tool-call-parser {mode} --enable-auto-tool-choice --reasoning-parser {mode}"
    with scripted(folder, **launch_flags(line)) as server:
        yield server


def publishers_prompt(mode, **fields):
    recipe = pytest.importorskip("deepseek_recipe")
    model = {V4: "DeepSeek-V4-Pro", V41: "DeepSeek-V4.1-Flash"}[mode]
    request = recipe.ChatCompletionRequest({"model": model, **fields}).convert(recipe.ConversionOptions())
    encoding = recipe.DeepseekV4Encoding() if mode == V4 else recipe.DeepseekV41Encoding()
    return encoding.render_conversation(request.conversation).prompt


def publishers_constants(mode):
    """Those of a checkpoint's encoder, cut out of the oracle's prompts: the project holds none of these texts."""

    def opening(**fields):
        return re.search(f"{BOS}(?:{SYSTEM})?(.*){USER}", publishers_prompt(mode, messages=[ASK], **fields), re.S)[1]

    tools = opening(tools=TOOLS[:1], reasoning_effort="none").replace(json.dumps(WEATHER), "{tool_schemas}")
    form = opening(response_format=json_format({"type": "null"}), reasoning_effort="none")
    efforts = {level: opening(reasoning_effort=level) for level in ("low", "high", "max")}
    budgets = {level: int(re.search(r"\d+", line)[0]) for level, line in efforts.items() if mode == V41}
    return {
        "TOOLS_TEMPLATE": tools.removeprefix("\n\n"),
        "response_format_template": form.removeprefix("\n\n").replace('{"type": "null"}', "{schema}"),
        "REASONING_EFFORT_PROMPTS": efforts,
        "REASONING_EFFORT_TEMPLATE": efforts["high"].replace(str(budgets.get("high")), "{budget}"),
        "REASONING_EFFORT_MAPPINGS": budgets,
    }


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def random_request(rng, mode):
    def words():
        return "".join(rng.choices(["a", " ", "\n", "é", '"', "{0}", "你", "<b>"], k=rng.randint(1, 4))) + "x"

    def content():
        return rng.choice([words(), parts(words(), words())])

    messages = [{"role": "system", "content": content()} for _ in range(rng.randrange(3))]
    for turn in range(rng.randint(1, 4)):
        if turn:
            messages.append({"role": "assistant", "content": words(), "reasoning_content": words()})
        messages += [{"role": "user", "content": content()} for _ in range(rng.randint(1, 2))]
        for step in range(rng.randrange(3)):
            ids = [f"{turn}-{step}-{index}" for index in range(rng.randint(1, 3))]
            arguments = json.dumps({words(): words(), "n": rng.choice([1, 2.5, None, True, [words()], {"k": {}}])})
            said = {"content": rng.choice([None, words()]), "reasoning_content": words()}
            messages.append(calling(*ids, arguments=arguments) | said)
            messages += [result(id, content()) for id in rng.sample(ids, len(ids))]
        if mode == V41 and rng.random() < 0.3:
            messages.append({"role": "system", "content": words()})
    fields = {"messages": messages}
    if effort := rng.choice([None, "none", "minimal", "low", "medium", "high", "xhigh", "max"]):
        fields["reasoning_effort"] = effort
    if rng.random() < 0.6:
        fields |= {"tools": rng.sample(TOOLS, rng.randint(1, 2)), "tool_choice": rng.choice(["auto", "auto", "none"])}
    return fields


def test_prompts_equal_the_publishers(mode, tmp_path):
    text = translator(write(tmp_path, mode, publishers_constants(mode)), tokenizer_mode=mode)
    rng = random.Random(0)
    for _ in range(200):
        fields = random_request(rng, mode)
        assert prompt(text, **fields) == publishers_prompt(mode, **fields), fields

    schema = WEATHER["parameters"]
    options = convert({"structured_outputs": {"json": schema}}, Options)
    (choice,) = text.chat(convert({"messages": [ASK], "tools": TOOLS}, Conversation), options, logprobs=None)
    expected = publishers_prompt(mode, messages=[ASK], tools=TOOLS, response_format=json_format(schema))
    assert text.tokenizer.decode(choice.prompt.ids) == expected

    for said in ({"content": "It is"}, {"content": "It is", "reasoning_content": "Hm."}):
        messages = [ASK, {"role": "assistant", "prefix": True, **said}]
        assert prompt(text, messages, continue_final_message=True) == publishers_prompt(mode, messages=messages)


@pytest.mark.parametrize(
    ("mode", "constants", "openings"),
    [
        (V4, FIRST_RELEASE, {None: "", "low": "", "high": "", "max": "Hardest. "}),
        (V4, None, {None: "Hard. ", "minimal": "", "medium": "Hard. ", "xhigh": "Hard. ", "max": "Hardest. "}),
        (V41, None, {None: f"{SYSTEM}Effort 75. ", "low": f"{SYSTEM}Effort 50. ", 7: f"{SYSTEM}Effort 7. "}),
    ],
    ids=["V4", "V4 with DSpark", "V4.1"],
)
def test_each_release_has_its_own_efforts(tmp_path, mode, constants, openings):
    text = translator(write(tmp_path, mode, constants), tokenizer_mode=mode)
    for effort, opening in openings.items():
        shown = prompt(text, [ASK], chat_template_kwargs={"reasoning_effort": effort})
        assert shown == f"{BOS}{opening}{USER}Rain?{ASSISTANT}<think>"
    assert prompt(text, [ASK], chat_template_kwargs={"thinking": False}) == f"{BOS}{USER}Rain?{ASSISTANT}</think>"
    with pytest.raises(RequestError, match="thinking must be true or false"):
        prompt(text, [ASK], chat_template_kwargs={"enable_thinking": "false"})
    for effort in ("huge", 101, 0, True, ["low"]):
        with pytest.raises(RequestError, match="reasoning_effort must be"):
            prompt(text, [ASK], chat_template_kwargs={"reasoning_effort": effort})


def test_a_later_turn_extends_the_earlier_prompt_and_tokenizes_only_what_is_new(text, monkeypatch):
    first = [{"role": "system", "content": "Be brief."}, ASK]
    later = [*first, calling("a") | {"reasoning": "Hm."}, result("a", "dry"), {"role": "system", "content": "Hurry."}]
    before = prompt(text, first, tools=TOOLS)
    encode, encoded = text.tokenizer.encode_plain_batch, []
    monkeypatch.setattr(text.tokenizer, "encode_plain_batch", lambda texts: encoded.extend(texts) or encode(texts))
    after = prompt(text, later, tools=TOOLS)
    assert after.startswith(before + "Hm.</think>") and "Hurry." in after
    assert "Hm." in encoded and not re.search("brief|Rain|forecast", "".join(encoded))


def test_earlier_reasoning_is_kept_on_request(text):
    history = [ASK, {"role": "assistant", "content": "No.", "reasoning": "Old."}, ASK]
    assert f"{ASSISTANT}</think>No." in prompt(text, history)
    assert f"{ASSISTANT}<think>Old.</think>No." in prompt(text, history, chat_template_kwargs={"drop_thinking": False})


@pytest.mark.parametrize("words", [EOS, SYSTEM, f"</{DSML} parameter>", "<think>", "{tool_schemas} {schema} {0}"])
def test_a_callers_text_stays_text(text, words):
    def ids(said):
        call = calling("a", name=said, arguments=json.dumps({said: said, "list": [said]})) | {"reasoning": said}
        messages = [{"role": role, "content": said} for role in ("system", "user")] + [call, result("a", said)]
        fields = {"messages": [*messages, messages[0]], "tools": [{"function": {"name": "f", "description": said}}]}
        options = convert({"structured_outputs": {"json": {"title": said}}}, Options)
        return text.chat(convert(fields, Conversation), options, logprobs=None)[0].prompt.ids

    added = set(text.tokenizer.added.values())
    assert [id for id in ids(words) if id in added] == [id for id in ids("@") if id in added]
    assert text.tokenizer.decode(ids(words)) == text.tokenizer.decode(ids("@")).replace("@", words)


def test_without_the_encoder_only_what_needs_its_texts_is_refused(mode, tmp_path, caplog):
    (write(tmp_path, mode) / FILES[mode]).unlink()
    text = translator(tmp_path, tokenizer_mode=mode)
    assert f"has no {FILES[mode]}" in caplog.text
    assert prompt(text, [ASK], reasoning_effort="none") == f"{BOS}{USER}Rain?{ASSISTANT}</think>"
    for fields in ({}, {"tools": TOOLS, "reasoning_effort": "none"}):
        with pytest.raises(RequestError, match=re.escape(FILES[mode])):
            prompt(text, [ASK], **fields)


def test_the_parser_of_another_generation_is_refused(mode, folder):
    with pytest.raises(ConfigError, match=f"use {mode}$"):
        translator(folder, tokenizer_mode=mode, tool_call_parser="deepseek_v32")


@pytest.mark.parametrize("route", BODIES)
def test_every_api_gives_reasoning_content_and_calls(mode, server, route):
    server.say(f"Hm.</think>Wait.\n\n{MARKUP[mode]}")
    assert streamed(server, route) == ("Hm.", "Wait.", CALLS)
    assert whole(post(server, route).json()) == CALLS
    assert_an_image_is_refused(server, route)


@pytest.mark.parametrize("route", BODIES)
def test_every_api_asks_for_an_effort(mode, server, route):
    server.say("Hm.</think>No.")
    for level, openings in (("max", {V4: "Hardest. ", V41: "Effort 100. "}), ("low", {V4: "\n", V41: "Effort 50. "})):
        fields = {
            "chat/completions": {"reasoning_effort": level},
            "messages": {"output_config": {"effort": level}},
            "responses": {"reasoning": {"effort": level}},
        }
        assert post(server, route, **fields[route]).status_code == 200
        shown = server.tokenizer.decode(server.engine.submits[-1].prompt)
        assert shown.removeprefix(BOS).removeprefix(SYSTEM).startswith(openings[mode])


@pytest.mark.parametrize("route", BODIES)
def test_a_half_received_closing_tag_never_reaches_the_arguments(mode, server, route):
    """As in vllm-project/vllm#53227. The reply is cut off at each token of the tag that closes the first value."""
    markup = "</think>" + MARKUP[mode]
    start = markup.index("75") + 2
    server.say(markup)
    limits = [len(server.tokenizer.encode(markup[:end])) for end in (start, markup.index(">", start))]
    for limit in range(limits[0], limits[1] + 1):
        field = "max_output_tokens" if route == "responses" else "max_tokens"
        lines = post(server, route, stream=True, **{field: limit}).text.split("\n")
        assert "".join(piece for kind, piece in pieces(lines) if kind == "arguments") == '{"city": "75'


@pytest.mark.parametrize("route", BODIES)
def test_no_markup_comes_back_under_tool_choice_none(mode, server, route):
    """As in sgl-project/sglang#35736."""
    server.say(f"Hm.</think>Wait.\n\n{MARKUP[mode]}")
    assert streamed(server, route, tool_choice=NO_CALLS[route]) == ("Hm.", "Wait.", [])
    assert "DSML" not in post(server, route, tool_choice=NO_CALLS[route]).text


def test_grammars_hold_the_calls_in_the_models_own_markup(mode, folder):
    rig = Rig(folder, tokenizer_mode=mode, reasoning_parser=mode)
    strict = [{"function": WEATHER | {"strict": True}}, TOOLS[1]]
    for lead in ("Hm.</think>\n\n", "Hm."):
        for choice in ("auto", "required"):
            assert parsed(rig.say(lead + MARKUP[mode], tools=strict, tool_choice=choice)) == ("Hm.", "", CALLS)
            assert rig.say(lead + MARKUP[mode].replace(">2<", ">4<"), tools=strict, tool_choice=choice) is None
    for seed in range(4):
        _, content, [(name, arguments)] = rig.walk(seed, "Hm.</think>", tools=TOOLS, tool_choice=TOOLS[0])
        assert (content, name, is_weather(arguments)) == ("", "weather", True)
