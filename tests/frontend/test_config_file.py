"""`--config` files as people type and save them."""

import subprocess

import pytest

from mlaserve.models.errors import ConfigError
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.serve import http_config
from mlaserve.server.cli.settings import engine_config
from support.server import COMMAND


@pytest.fixture
def read(tmp_path):
    def read(text, *words, encoding="utf-8"):
        (tmp_path / "flags.yaml").write_bytes(text.encode(encoding))
        return parse(["--config", str(tmp_path / "flags.yaml"), *(words or ["m"])])[1]

    return read


@pytest.mark.parametrize(
    "typed",
    ["01234567", "3.10", "1_000", "0x1F", "12:30", "1e3", "2026-01-02", "no", "off", "True", "-x", "a#b", ".inf"],
)
def test_text_stays_as_typed(read, typed):
    args = read(f"api-key: {typed}\nserved-model-name: [a, {typed}]\nrevision: {typed}\n")
    http = http_config(args, "m")
    assert (http.api_key, http.served_model_name, args.revision) == ([typed], ["a", typed], typed)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        *[(f"enforce-eager: {typed}", True) for typed in ("true", '"true"', "'True'", "yes", "ON", "1")],
        *[(f"enforce_eager: {typed}", False) for typed in ("false", '"false"', "no", "off", "0")],
        ("no-enforce-eager: true", False),
        ("no-enforce-eager: false", True),
    ],
)
def test_switches(read, line, value):
    assert read(line).enforce_eager is value


def test_an_object_holds_jsons_types_and_otherwise_text(read):
    args = read(
        "default-chat-template-kwargs:\n"
        "  date: 2026-01-02\n  time: 12:30\n  zip: 01234\n  quoted: '7'\n  no: a_b\n"
        "  thinking: False\n  nested: {count: 7, none: null, list: [0.5, x]}\n"
        "hf-overrides: {rms_norm_eps: 1e-6}\n"
        "speculative-config.num_speculative_tokens: 2\n"
        "compilation-config: {level: 3}\n"
    )
    assert args.default_chat_template_kwargs == {
        "date": "2026-01-02",
        "time": "12:30",
        "zip": "01234",
        "quoted": "7",
        "no": "a_b",
        "thinking": False,
        "nested": {"count": 7, "none": None, "list": [0.5, "x"]},
    }
    assert args.hf_overrides == {"rms_norm_eps": 1e-6} and not args.warnings
    assert engine_config(args).num_speculative_tokens == 2


def test_a_template_variable_that_may_be_text_is_not_changed_in_silence(read):
    args = read("default-chat-template-kwargs:\n  thinking: off\n  version: 3.10\n")
    assert args.default_chat_template_kwargs == {"thinking": False, "version": 3.1}
    assert [warning.partition(", ")[2] for warning in args.warnings] == [
        "line 2: off in --default-chat-template-kwargs is read as false; quote it if it is text",
        "line 3: 3.10 in --default-chat-template-kwargs is read as 3.1; quote it if it is text",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[
            (f"api-key:{typed}", "line 1: --api-key has no value")
            for typed in ("", " #Xy7", " ~", " null", " []", " &Xy7")
        ],
        *[(f"api-key: {typed}", "takes plain text") for typed in ("!Xy7", "{Xy7}", "[[a]]")],
        ("api-key: ''", "--api-key is empty"),
        ("api-key:\n  - a\n  - #Xy7", "line 3: an item of --api-key has no value"),
        ("port: 1\nssl-certfile:", "line 2: --ssl-certfile has no value"),
        ("enforce-eager:", "has no value"),
        ("hf-overrides:\n  rope_theta:", "line 2: an item of --hf-overrides has no value"),
        ("enforce-eager: maybe", "must be true or false"),
        ("host: [a, b]", "takes one value"),
        ("api-key: a\napi_key: b", "line 2: api-key is already set on line 1"),
        ("enforce-eager: true\nno-enforce-eager: true", "already set on line 1"),
        ("hf-overrides: {a: 1, a: 2}", "a is already set"),
        ("hf-overrides: &a {b: *a}", "contains itself"),
        ("config: other.yaml", "cannot name another"),
        ("port: 1\n---\nport: 2", "single document"),
        ("port:\xa08000\nseed: 1", "no-break space"),
        ("port:8000", "must map flag names to values"),
        ("port: 1\n\tseed: 2", "line 2 is not valid YAML"),
        ("api-key: @Xy7", "line 1 is not valid YAML"),
        ("api-kye: Xy7", "unknown flag --api-kye; did you mean --api-key"),
    ],
)
def test_a_fault_is_named_and_no_key_is_shown(read, text, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        read(text)
    assert "Xy7" not in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_from_another_system(read, encoding, newline):
    args = read(f"served-model-name: modèle{newline}port: 1{newline}", encoding=encoding)
    assert (args.served_model_name, args.port) == (["modèle"], 1)


def test_typed_flags_win_and_a_later_file_wins_over_an_earlier_one(read, tmp_path):
    text = "model: saved\nport: 1\nseed: 4\nserved-model-name: [a, b]\nhf-overrides: {<<: {a: 1, b: 1}, b: 2}\n"
    assert engine_config(read(text, "--port", "2")).model == "saved"
    (tmp_path / "later.yaml").write_text("seed: 5\n")
    args = read(
        text, "m", "--port=2", "--served-model-name", "c", f"--config={tmp_path}/later.yaml", "--hf-overrides.c=3"
    )
    engine = engine_config(args)
    assert (engine.model, engine.seed, engine.hf_overrides) == ("m", 5, {"a": 1, "b": 2, "c": 3})
    assert (args.port, args.served_model_name) == (2, ["c"])


def test_the_command_exits_with_2_and_lists_the_faults_of_the_file_and_of_the_line(tmp_path):
    (tmp_path / "flags.yaml").write_text("api-key: #Xy7\nport: http\n")
    line = [*COMMAND, str(tmp_path), "--config", "flags.yaml", "--enable-lora"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.startswith("mlaserve: error: 3 faults in the flags:\n")
