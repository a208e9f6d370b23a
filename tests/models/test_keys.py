"""No key of config.json is passed over in silence."""

import json
import subprocess

import pytest
import quantize
import transformers

from mlaserve.models.errors import ConfigError
from mlaserve.models.families import inspect_config, parse_config
from mlaserve.models.loader import expected_tensors
from support.checkpoints import COMMON, MODELS
from support.server import COMMAND, serve
from support.stock import stock


def saved(name):
    """As transformers writes it."""
    model_type, settings = MODELS[name]
    settings = {"num_key_value_heads": 12} | COMMON | settings
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    return json.loads(config.to_json_string(use_diff=False))


def multimodal(**outer):
    return {"model_type": "kimi_k25", "text_config": saved("kimi_k2"), "vision_config": {"depth": 2}} | outer


def quantized(recipe):
    return quantize.quantization_config(quantize.RECIPES[recipe], [], 3)


@pytest.fixture
def inspect(tmp_path):
    def run(values, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return inspect_config(tmp_path, overrides)

    return run


@pytest.mark.parametrize("name", MODELS)
def test_every_key_that_transformers_writes_is_known(name, inspect):
    assert inspect(saved(name))[1] == []


@pytest.mark.parametrize("recipe", quantize.RECIPES)
def test_every_key_of_our_formats_is_known(recipe, inspect):
    assert inspect(saved("deepseek_v3") | {"quantization_config": quantized(recipe)})[1] == []


@pytest.mark.parametrize("name", ["deepseek_v3", "hy_v3", "granitemoe", "kimi_k25"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sliding_window", 128),
        ("layer_types", ["full_attention", "sliding_attention", "full_attention"]),
        ("index_topk", 2048),
        ("swiglu_limit", 10.0),
        ("attn_logit_softcapping", 50.0),
        ("final_logit_softcapping", 30.0),
        ("attention_chunk_size", 64),
        ("hc_mult", 4),
        ("use_qk_norm", True),
        ("is_causal", False),
        ("linear_attn_config", {"kda_layers": [1]}),
        ("quantization", {"bits": 4}),
    ],
)
def test_a_key_that_changes_the_model_stops_the_start_by_name(name, key, value, inspect):
    if name == "kimi_k25":
        values, change = multimodal(), {"text_config": {key: value}}
        with pytest.raises(ConfigError, match=key):
            inspect(values, {key: value})
    else:
        values, change = saved(name), {key: value}
    with pytest.raises(ConfigError, match=key):
        inspect(values, change)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": None, "index_topk": None, "attn_logit_softcapping": None, "mystery": None},
        {"sliding_window": 128, "use_sliding_window": False, "max_window_layers": 3},
        {"sliding_window": 128, "layer_types": ["full_attention"] * 3},
        {"sliding_window": COMMON["max_position_embeddings"]},
        {"swiglu_limit": 0.0, "hc_mult": 1, "use_qk_norm": False, "logits_scaling": 1.0, "mlp_only_layers": []},
    ],
)
def test_a_value_that_asks_for_nothing_is_accepted(changes, inspect):
    assert inspect(saved("deepseek_v3") | changes) == inspect(saved("deepseek_v3"))


def test_a_key_of_one_architecture_is_refused_in_another(inspect):
    assert inspect(saved("granitemoe"), {"logits_scaling": 4.0})[0].logit_scale == 0.25
    with pytest.raises(ConfigError, match=r"logits_scaling=4\.0"):
        inspect(saved("deepseek_v3"), {"logits_scaling": 4.0})
    with pytest.raises(ConfigError, match="rope_interleave=True"):
        inspect(saved("hy_v3"), {"rope_interleave": True})


@pytest.mark.parametrize(
    ("recipe", "path", "value"),
    [
        (None, "rope_parameters.mrope_section", [2, 3, 3]),
        (None, "rope_scaling.attn_factor", 0.8),
        (None, "rope_parameters.llama_4_scaling_beta", 0.1),
        (None, "original_max_position_embeddings", 128),
        ("fp8", "quantization_config.moe_quant_algo", "NVFP4"),
        ("int4", "quantization_config.kv_cache_scheme", {"num_bits": 8}),
        ("int4", "quantization_config.sparsity_config.format", "sparse-24-bitmask"),
        ("int4", "quantization_config.config_groups.group_0.format", "mxfp4-pack-quantized"),
        ("int4", "quantization_config.config_groups.group_0.weights.strategy", "tensor_group"),
        ("mxfp4", "quantization_config.algo_config", [{"name": "rotation", "online_r1_rotation": True}]),
        ("mxfp4", "quantization_config.export.weight_format", "fake_quantized"),
        ("mxfp4", "quantization_config.global_quant_config.output_tensors", {"dtype": "fp8_e4m3"}),
        ("mxfp4", "quantization_config.global_quant_config.input_tensors.scale_calculation_mode", "floor"),
    ],
)
def test_nested_keys_are_refused_too(recipe, path, value, inspect):
    for key in reversed(path.split(".")):
        value = {key: value}
    with pytest.raises(ConfigError, match=path.split(".")[-1]):
        inspect(saved("deepseek_v3") | {"quantization_config": recipe and quantized(recipe)}, value)


def test_unknown_keys_are_named_with_their_path(inspect):
    text = {"mystery": 1, "rope_parameters": {"twist": 2}, "quantization_config": quantized("fp8") | {"grain": 3}}
    assert sorted(inspect(multimodal(outer=0), {"text_config": text})[1]) == [
        "outer",
        "text_config.mystery",
        "text_config.quantization_config.grain",
        "text_config.rope_parameters.twist",
    ]
    assert inspect(saved("moonlight"), {"rope_scaling": {"factor": 4}})[1] == ["rope_scaling.factor"]  # without a type


def test_a_text_setting_at_the_top_of_a_multimodal_config_is_not_lost(inspect):
    assert inspect(multimodal(), {"num_hidden_layers": 3}) == inspect(multimodal())
    with pytest.raises(ConfigError, match="num_hidden_layers has no effect at the top level"):
        inspect(multimodal(), {"num_hidden_layers": 2})
    with pytest.raises(ConfigError, match="contradicts itself"):
        inspect(
            multimodal(quantization_config=quantized("fp8")),
            {"text_config": {"quantization_config": quantized("int4")}},
        )


def test_serve_and_plan_warn_once_however_many_processes_read_the_config():
    words = stock("deepseek_v3")[0], "--hf-overrides", '{"mystery": 1, "rope_parameters": {"twist": 2}}'
    planned = subprocess.run([*COMMAND, "plan", *words, "--gpu", "h100"], capture_output=True, text=True, check=True)
    with serve(*words, "-tp", 2, "--device", "cpu", "--skip-tokenizer-init") as server:
        for log in (planned.stderr, server.log):
            (line,) = (line for line in log.splitlines() if "mystery" in line and "WARNING" in line)
            assert "unknown keys" in line and "rope_parameters.twist" in line


@pytest.mark.parametrize(("recipe", "key"), [("mxfp4", "exclude"), ("int4", "ignore"), ("fp8", "ignored_layers")])
@pytest.mark.parametrize(
    "pattern",
    [
        "language_model.model.layers.1.self_attn.q_b_proj",
        "language_model.model.layers.1.*.q_b_proj",
        r"re:language_model\.model\.layers\.1\.self_attn\.q_b",
        "model.language_model.layers.1.self_attn.q_b_proj",
        "model.layers.1.self_attn.q_b_proj",
    ],
)
def test_exclusions_match_under_a_multimodal_models_prefix(recipe, key, pattern):
    def tensors(*excluded):
        config = parse_config(multimodal(quantization_config=quantized(recipe) | {key: list(excluded)}))
        return {stored[:3] for stored in expected_tensors(config, draft=False).values()}

    ((name, _, dtypes),) = tensors(pattern) - tensors()
    assert (name, dtypes[0]) == ("model.layers.1.self_attn.q_b_proj.weight", "BF16")


def test_a_scheme_for_some_layers_matches_under_the_prefix():
    fp8 = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}
    settings = quantized("mxfp4") | {"layer_quant_config": {"language_model.model.layers.*.self_attn.*": fp8}}
    found = parse_config(multimodal(quantization_config=settings)).quantization
    assert found.format_of("model.layers.0.self_attn.o_proj") == "fp8_channel"
    assert found.format_of("model.layers.0.mlp.up_proj") == "mxfp4"
