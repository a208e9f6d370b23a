"""The prompts and replies of DeepSeek-V3.2, GLM-5 and Hy4, under the flags of their launch lines."""

import json
import shlex

import pytest
from msgspec.structs import asdict, replace

from frontend.families import CALLS, DEEPSEEK_TURNS, DSML, FAMILIES, TOOLS
from frontend.scripted import MODEL, scripted, translator
from frontend.test_histories import ASK, calling, prompt, result
from mlaserve.models.families import parse_config
from mlaserve.server.cli import serve
from mlaserve.server.cli.parser import Parser
from mlaserve.server.cli.settings import text_config
from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.params import Conversation, convert
from mlaserve.server.text.translator import Translator
from support.tokenizers import TEMPLATE, write_tokenizer

BOS, EOS, USER, ASSISTANT = DEEPSEEK_TURNS
THINKING = {"chat_template_kwargs": {"thinking": True}}
# It has the shape of the publisher's file, and words of its own. Running it would fail.
ENCODER = '''raise SystemExit("this file was run")
TOOLS_SYSTEM_TEMPLATE = """Call with {dsml_token}, {{after}} {thinking_start_token}{thinking_end_token}:
{tool_schemas}
"""
'''


def write_v32(folder, encoder=ENCODER, template=None):
    write_tokenizer(folder, [*DEEPSEEK_TURNS, DSML], template)
    if encoder is not None:
        (folder / "encoding").mkdir()
        (folder / "encoding/encoding_dsv32.py").write_text(encoder, encoding="utf-8")


def launch_flags(line):
    parser = Parser("serve")
    serve.add_arguments(parser)
    return asdict(text_config(parser.read(shlex.split(f"model {line}"))))


def as_v32(folder, **flags):
    return Translator(TextConfig(**flags), folder, replace(parse_config(MODEL), prompt_format="deepseek_v32"))


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v32")
    write_v32(folder)
    return as_v32(folder)


def test_v32_shows_reasoning_only_when_thinking_and_after_the_last_user_message(v32):
    said = {"role": "assistant", "content": "No.", "reasoning_content": "Old."}
    call = calling("a", "b", arguments='{"s": "1", "n": ["é"]}') | {"content": "Wait.", "reasoning_content": "New."}
    history = [{"role": "system", "content": "Be brief."}, ASK, said, ASK, call, result("b", "B"), result("a", "A")]
    invoke = (
        f'<{DSML}invoke name="f">\n<{DSML}parameter name="s" string="true">1</{DSML}parameter>\n'
        f'<{DSML}parameter name="n" string="false">["é"]</{DSML}parameter>\n</{DSML}invoke>\n'
    )
    expected = (
        f"{BOS}Be brief.{USER}Rain?{ASSISTANT}</think>No.{EOS}{USER}Rain?{ASSISTANT}%s</think>Wait.\n\n"
        f"<{DSML}function_calls>\n{invoke}{invoke}</{DSML}function_calls>{EOS}"
        "\n\n<function_results>\n<result>A</result>\n<result>B</result>\n</function_results>\n\n%s"
    )
    assert prompt(v32, history) == expected % ("", "</think>")
    for thinking in (THINKING, {"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "low"}):
        assert prompt(v32, history, **thinking) == expected % ("<think>New.", "<think>")


def test_v32_takes_its_instructions_from_the_checkpoint(v32):
    functions = "".join(json.dumps(tool["function"]) + "\n" for tool in TOOLS)
    instructions = f"Call with {DSML}, {{after}} <think></think>:\n{functions}"
    assert prompt(v32, [ASK], tools=TOOLS) == f"{BOS}\n\n{instructions}{USER}Rain?{ASSISTANT}</think>"


def test_v32_continues_a_message_or_opens_none(v32):
    prefill = [ASK, {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}]
    expected = f"{BOS}{USER}Rain?{ASSISTANT}<think>Hm.</think>It is"
    assert prompt(v32, prefill, continue_final_message=True, **THINKING) == expected
    assert prompt(v32, [ASK], add_generation_prompt=False) == f"{BOS}{USER}Rain?"


@pytest.mark.parametrize("words", [EOS, USER, f"</{DSML}parameter>", "<think>", "{tool_schemas} {0}"])
def test_a_callers_text_stays_text_under_v32(v32, words):
    def ids(said):
        call = calling("a", name=said, arguments=json.dumps({said: said, "list": [said]})) | {"reasoning": said}
        messages = [{"role": role, "content": said} for role in ("system", "user")] + [call, result("a", said)]
        fields = {"messages": messages, "tools": [{"function": {"name": "f", "description": said}}], **THINKING}
        return v32.encode_chat(convert(fields, Conversation))

    added = set(v32.tokenizer.added.values())
    assert [id for id in ids(words) if id in added] == [id for id in ids("@") if id in added]
    assert v32.tokenizer.decode(ids(words)) == v32.tokenizer.decode(ids("@")).replace("@", words)


@pytest.mark.parametrize(
    ("encoder", "logged"),
    [
        (None, "has no encoding/encoding_dsv32.py"),
        ("def (", "is not a Python file"),
        ("TOOLS_SYSTEM_TEMPLATE = input()", "assigns no plain text to TOOLS_SYSTEM_TEMPLATE"),
        ("TOOLS_SYSTEM_TEMPLATE = '{tool_schemas.__class__}'", "has the fields"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_v32_without_its_encoder_chats_and_says_what_tools_need(tmp_path, caplog, encoder, logged):
    write_v32(tmp_path, encoder)
    text = as_v32(tmp_path)
    assert logged in caplog.text and prompt(text, [ASK]) == f"{BOS}{USER}Rain?{ASSISTANT}</think>"
    with pytest.raises(RequestError, match=r"encoding/encoding_dsv32\.py"):
        prompt(text, [ASK], tools=TOOLS)


@pytest.mark.parametrize(
    ("encoder", "flags", "start"),
    [
        (ENCODER, {}, BOS),
        (ENCODER, {"tokenizer_mode": "hf"}, "<|bos|>"),
        (ENCODER, {"chat_template": "own {{ messages[0].content }}"}, "own"),
        (None, {}, "<|bos|>"),  # as DeepSeek-V3.2-Exp
        (None, {"tokenizer_mode": "deepseek_v32"}, BOS),
    ],
    ids=["default", "hf", "template", "no encoder", "named"],
)
def test_the_flags_and_then_the_files_choose_the_format(tmp_path, encoder, flags, start):
    write_v32(tmp_path, encoder, TEMPLATE)
    assert prompt(as_v32(tmp_path, **flags), [ASK]).startswith(start)


def test_an_unknown_tokenizer_mode_gets_a_warning(tmp_path, caplog):
    write_tokenizer(tmp_path)
    assert prompt(translator(tmp_path, tokenizer_mode="mistral"), [ASK]).startswith("<|bos|>")
    assert "--tokenizer-mode mistral is ignored" in caplog.text


def with_effort(family, effort, opening):
    """The family's template, which first writes the Jinja `effort`, and opens a reply with `opening`."""
    template = FAMILIES[family].template.replace("{{- bos_token -}}", effort + "|")
    return template + "{%- if add_generation_prompt and thinking is not defined %}" + opening + "{% endif -%}"


GLM_52 = with_effort("glm47", "{{ 'high' if reasoning_effort == 'high' else 'max' }}", "<think>")
GLM_53 = with_effort("glm47", "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}", "<think>")
HY_4 = with_effort(
    "hy_v4",
    "{% set effort = reasoning_effort | default('high') %}"
    "{{ effort if effort in ['high', 'no_think'] else raise_exception('unknown effort') }}",
    "{{ '<think{}>'.format(':opensource') }}",
)


@pytest.mark.parametrize(
    ("template", "levels"),
    [
        (GLM_52, {None: "max", "low": "high", "high": "high", "xhigh": "max"}),
        (GLM_53, {None: "max", "none": "low", "minimal": "low", "medium": "high", "max": "max"}),
        (HY_4, {None: "high", "none": "no_think", "low": "high", "max": "high"}),
    ],
    ids=["GLM-5.2", "GLM-5.3", "Hy4"],
)
def test_an_effort_becomes_the_next_level_that_the_template_knows(tmp_path, template, levels):
    write_tokenizer(tmp_path, template=template)
    text = translator(tmp_path)
    assert {asked: prompt(text, [ASK], reasoning_effort=asked).partition("|")[0] for asked in levels} == levels


@pytest.mark.parametrize(
    ("family", "template", "end_tag", "line"),
    [
        (
            "deepseek_v32",
            None,
            "</think>",
            "--tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3 "
            """--default-chat-template-kwargs '{"thinking": true}'""",
        ),
        ("glm47", GLM_52, "</think>", "--tool-call-parser glm47 --reasoning-parser glm45"),
        ("glm47", GLM_53, "</think>", "--reasoning-parser glm47 --chat-template-content-format=string"),
        ("hy_v4", HY_4, "</think:opensource>", "--tool-call-parser hy_v4 --reasoning-parser hy_v4"),
        ("hy_v4", HY_4, "</think:opensource>", "--tokenizer-mode hy_v4 --reasoning-parser hy_v4"),
    ],
    ids=["V3.2", "GLM-5.2", "GLM-5.3", "Hy4", "Hy4 unnamed"],
)
def test_a_launch_lines_flags_give_reasoning_and_calls(tmp_path, family, template, end_tag, line):
    if template:
        write_tokenizer(tmp_path, [*FAMILIES[family].markers, end_tag, end_tag.replace("/", "")], template)
    else:
        write_v32(tmp_path)
    with scripted(tmp_path, **launch_flags(f"--enable-auto-tool-choice {line}")) as server:
        server.say(f"Hm.{end_tag}Wait.\n\n{FAMILIES[family].markup}")
        message = server.client.chat.completions.create(model="tiny", messages=[ASK], tools=TOOLS).choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (message.reasoning, message.content, calls) == ("Hm.", "Wait.", CALLS)
