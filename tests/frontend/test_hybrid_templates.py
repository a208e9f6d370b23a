"""Kimi Linear and GLM-5.3-Flash have chat templates, and the markups of Kimi K2 and GLM-4.7. These are stand-ins."""

import pytest

from frontend.families import CALLS, FAMILIES, KIMI, PAIRS
from frontend.replies import NO_CALLS, assert_an_image_is_refused, post, streamed
from frontend.scripted import scripted
from frontend.test_histories import ASK
from frontend.test_prompt_formats import launch_flags
from frontend.test_streamed_calls import BODIES
from support.tokenizers import write_tiktoken, write_tokenizer

KIMI_LINEAR = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_{{ m.role.replace('tool', 'system') }}|>{{ m.role }}<|im_middle|>"
    "{{ m.tool_call_id }}{{ m.content }}{% for call in m.tool_calls %}"
    f"{KIMI[1]}{{{{ call.id }}}}{KIMI[2]}{{{{ call.function.arguments }}}}{KIMI[3]}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_assistant|>assistant<|im_middle|>"
)
GLM_FLASH = (
    "<|system|>{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}{{ (tools or '') | tojson }}"
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}"
    "<think>{{ '' if clear_thinking else m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    f"{{% for call in m.tool_calls %}}{{% set f = call.function %}}<tool_call>{{{{ f.name }}}}{PAIRS}</tool_call>"
    "{% endfor %}{% endfor %}<|assistant|><think>"
)


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    write_tiktoken(folder, KIMI, KIMI_LINEAR)
    with scripted(folder, **launch_flags("--enable-auto-tool-choice --tool-call-parser kimi_k2")) as server:
        yield server


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    write_tokenizer(folder, FAMILIES["glm47"].markers, GLM_FLASH)
    with scripted(folder, **launch_flags("--tool-call-parser glm47 --reasoning-parser glm45")) as server:
        yield server


@pytest.mark.parametrize("route", BODIES)
def test_kimi_linear_in_every_api(kimi, route):
    kimi.say(f"Wait.{FAMILIES['kimi_k2'].markup}<|im_end|>", end=())
    assert streamed(kimi, route) == ("", "Wait.", CALLS)
    assert streamed(kimi, route, tool_choice=NO_CALLS[route]) == ("", "Wait.", [])
    assert_an_image_is_refused(kimi, route)


@pytest.mark.parametrize("route", BODIES)
def test_glm_flash_reasons_in_every_api_even_when_asked_not_to(glm, route):
    no_reasoning = {
        "chat/completions": {"reasoning_effort": "none"},
        "messages": {"thinking": {"type": "disabled"}},
        "responses": {"reasoning": {"effort": "none"}},
    }
    glm.say(f"Hm.</think>Wait.{FAMILIES['glm47'].markup}")
    for fields, effort in (({}, "max"), (no_reasoning[route], "low")):
        assert streamed(glm, route, **fields) == ("Hm.", "Wait.", CALLS)
        assert glm.prompt.startswith(f"<|system|>{effort}")
    assert_an_image_is_refused(glm, route)


def test_glm_flash_keeps_earlier_reasoning_unless_told_to_clear_it(glm):
    glm.say("</think>")
    history = [ASK, {"role": "assistant", "content": "No.", "reasoning": "Old."}, ASK]
    for variables, shown in (({}, "Old."), ({"clear_thinking": True}, "")):
        post(glm, "chat/completions", messages=history, chat_template_kwargs=variables)
        assert f"<think>{shown}</think>No." in glm.prompt
