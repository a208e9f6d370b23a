"""config.json in its spellings, and what is refused."""

import json

import pytest
import quantize

from mlaserve.models.errors import ConfigError
from mlaserve.models.families import parse_config, read_config
from support.stock import stock


@pytest.fixture
def new():
    """As transformers saves it today."""
    return json.loads((stock("deepseek_v3")[0] / "config.json").read_text())


def test_the_old_spellings_mean_the_same(new):
    old = {key: value for key, value in new.items() if key not in ("rope_parameters", "dtype", "rope_interleave")}
    scaling = new["rope_parameters"].copy()
    old |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": new["dtype"]}
    old["rope_scaling"] = scaling | {"type": scaling.pop("rope_type")}
    assert parse_config(old) == parse_config(new)
    plain = parse_config(new | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}})
    assert parse_config(old | {"rope_scaling": None}) == plain != parse_config(new)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_byte_order_marks_and_windows_line_ends(encoding, new, tmp_path):
    (tmp_path / "config.json").write_bytes(json.dumps(new, indent=2).replace("\n", "\r\n").encode(encoding))
    assert read_config(tmp_path) == parse_config(new)


def test_numbers_as_other_tools_write_them(new):
    respelled = {"hidden_size": 96.0, "vocab_size": "331", "rms_norm_eps": "1e-06", "eos_token_id": [1]}
    assert parse_config(new | respelled) == parse_config(new)


def test_overrides_reach_nested_keys(new):
    config = read_config(stock("deepseek_v3")[0], {"rope_parameters": {"factor": 80}})
    assert config.max_positions == 80 * 64 and config.layers[0].mixer.rope.theta == 10000


@pytest.mark.parametrize(
    ("text", "message"), [("", "not valid JSON"), ('{"a": 1,}', "not valid JSON.*line 1"), ("[]", "a JSON object")]
)
def test_a_file_that_is_no_json_object(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "'llama' is not supported; these are: deepseek_v2, .*hy_v3, .*granitemoe"),
        ({"model_type": None}, "lacks 'model_type'"),
        ({"kv_lora_rank": None}, "lacks 'kv_lora_rank'"),
        ({"hidden_size": 96.5}, "hidden_size=96.5"),
        ({"q_lora_rank": -1}, "q_lora_rank must be at least 0"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a finite number"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ({"attention_bias": True}, "attention_bias=True is not supported"),
        ({"scoring_func": "softmax"}, "scoring_func='softmax' is not supported"),
        ({"n_group": 5}, "cannot choose 3 of 16 experts"),
        ({"rope_theta": 50000}, "rope_theta differs from the 10000 in rope_parameters"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type 'dynamic' is not supported"),
        ({"rope_scaling": {"factor": 0}}, "factor must be a finite number above 0"),
    ],
)
def test_what_would_change_the_model_is_refused_by_name(changes, message, new):
    with pytest.raises(ConfigError, match=message):
        parse_config(new | changes)


def settings(recipe):
    return quantize.quantization_config(quantize.RECIPES[recipe], [], 3)


@pytest.mark.parametrize(
    ("recipe", "path", "value", "message"),
    [
        ("fp8", "quant_method", "gptq", "'gptq' is not supported"),
        ("fp8", "quant_method", "modelopt", "lacks 'quant_algo'"),
        ("fp8", "weight_block_size", None, "lacks 'weight_block_size'"),
        ("fp8", "weight_block_size", [64, 64], r"weight_block_size=\[64, 64\]"),
        ("fp8", "activation_scheme", "static", "activation_scheme='static'"),
        ("int4", "format", "float-quantized", "format='float-quantized'"),
        ("int4", "config_groups.group_0.weights.group_size", 96, "group_size=96"),
        ("int4", "config_groups.group_0.weights.num_bits", 8, "num_bits=8"),
        ("int4", "config_groups.group_0.weights.actorder", "group", "actorder='group'"),
        ("int4", "config_groups.group_0.input_activations", {"num_bits": 8}, "input_activations="),
        ("int4", "ignore", ["re:("], "bad pattern"),
        ("mxfp4", "global_quant_config.weight.dtype", "int4", "dtype='int4'"),
        ("mxfp4", "global_quant_config.weight.group_size", 16, "group_size=16"),
        ("mxfp4", "global_quant_config.input_tensors.is_dynamic", False, "is_dynamic=False"),
    ],
)
def test_other_quantizations_are_refused_with_the_list_of_ours(recipe, path, value, message, new):
    node = changed = settings(recipe)
    *parents, key = path.split(".")
    for parent in parents:
        node = node[parent]
    node[key] = value
    with pytest.raises(ConfigError, match=f"{message}.*fp8 .*compressed-tensors .*quark"):
        parse_config(new | {"quantization_config": changed})


def test_exclusions_are_names_globs_or_patterns_and_never_prefixes(new):
    excluded = ["model.layers.0.mlp.gate", "*self_attn*", "re:model.layers.61.*"]
    found = parse_config(new | {"quantization_config": settings("mxfp4") | {"exclude": excluded}}).quantization
    modules = "0.mlp.gate", "0.mlp.gate_proj", "5.self_attn.o_proj", "61.mlp.up_proj", "6.mlp.up_proj"
    formats = [found.format_of(f"model.layers.{module}") for module in modules]
    assert formats == ["dense", "mxfp4", "dense", "dense", "mxfp4"]
