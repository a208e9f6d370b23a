"""What follows from the configs of DeepSeek-V4 and V4.1 alone: sizes, and refusals."""

import json
import re
import shutil

import pytest
import torch
from presets_v4 import V4_FLASH, V4_PRO, V4_PRO_DSPARK, V41_FLASH
from profile_context import layer_launches
from safetensors.torch import load_file, save_file

from mlaserve.models.errors import ConfigError
from mlaserve.models.families import parse_config
from mlaserve.server.cli import plan
from mlaserve.server.cli.main import parse
from mlaserve.server.config import make_config
from mlaserve.server.engine import preflight
from mlaserve.server.memory.sizing import state_layout
from support.checkpoints import edit_config
from support.engines import LocalEngine
from support.v4 import tiny

V41 = V41_FLASH["text_config"] | {"model_type": "deepseek_v41"}


@pytest.mark.parametrize("page", [64, 256])
@pytest.mark.parametrize(("config", "in_vllm"), [(V4_FLASH, 3850), (V4_PRO, 5511), (V41, 1790)])
def test_a_token_takes_no_more_than_in_records_of_584_bytes(config, in_vllm, page):
    layout = state_layout(make_config(model="", block_size=page), parse_config(config), torch.bfloat16, tp=4)
    assert 0.85 * in_vllm < layout.page_bytes / page <= in_vllm


def test_the_heads_primes_add_up_to_the_published_tables():
    memories = [layer.memory for layer in parse_config(V41).layers if layer.memory]
    assert [sum(memory.primes) for memory in memories] == V41["engram_num_embeddings"]


@pytest.mark.parametrize(("preset", "fewest", "most"), [("v4-slice", 20, 24), ("v41-slice", 18, 28)])
def test_a_decode_layer_gains_no_launches(preset, fewest, most):
    launches = layer_launches(preset, 8192)
    assert 0 < min(launches) <= fewest and max(launches) <= most


@pytest.mark.slow
@pytest.mark.parametrize(("config", "layout", "gib"), [(V4_PRO_DSPARK, "-tp 8", 101.9), (V41_FLASH, "-tp 4", 117.3)])
def test_plan(config, layout, gib, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert plan.run(parse(["plan", str(tmp_path), "--gpu", "mi355x"])[1]) == 0
    (found,) = re.findall(rf"^{layout}  +\d+ +([\d.]+) GiB", capsys.readouterr().out, re.MULTILINE)
    assert float(found) == pytest.approx(gib, abs=0.5)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (V4_PRO, {"compress_ratios": [4, 128]}, "compress_ratios needs one of .* for each of 61 layers"),
        (V4_PRO, {"compress_ratios": [8] * 61}, r"compress_ratios needs one of \(0, 4, 128\)"),
        (V4_PRO, {"o_groups": 3}, "3 o_groups do not divide"),
        (V4_PRO, {"hc_mult": 3}, "hc_mult"),
        (V4_PRO, {"scoring_func": "softmax"}, "scoring_func"),
        (V4_PRO_DSPARK, {"dspark_target_layer_ids": [61]}, "dspark_target_layer_ids"),
        (V4_PRO_DSPARK, {"dspark_noise_token_id": 10**6}, "dspark_noise_token_id"),
        (V41, {"kv_source_layer_ids": [8, 14, 20]}, "layer 2 has ratio 2, and no source"),
        (V41, {"index_source_layer_ids": [2, 20]}, "must be in index_source_layer_ids"),
        (V41, {"candidate_source_layer_id": 14}, "candidate_source_layer_id"),
        (V41, {"candidate_topk_blocks": 8}, "fewer entries than index_topk"),
        (V41, {"engram_num_embeddings": [384006167, 384016682]}, "at least 384006168 for layer 1"),
    ],
)
def test_a_config_that_we_cannot_serve_is_refused_by_its_key(config, changes, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(config | changes)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (V4_FLASH, {"tensor_parallel_size": 16}, "8 groups of attention heads"),
        (V4_PRO, {"num_speculative_tokens": 5, "speculative_method": "dspark"}, "drafter is mtp"),
        (V4_PRO_DSPARK, {"num_speculative_tokens": 1, "speculative_method": "mtp"}, "drafter is dspark"),
    ],
)
def test_flags_that_do_not_suit_the_model(config, flags, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=message):
        preflight.read_model(make_config(model=str(tmp_path), **flags))


def test_a_table_of_experts_that_names_one_too_many(tmp_path):
    shutil.copytree(tiny("v4").folder, tmp_path, dirs_exist_ok=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["layers.0.ffn.gate.tid2eid"][7, 1] = 6
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match="tid2eid"):
        LocalEngine(tmp_path)


def test_engram_needs_the_tokenizer_that_it_was_trained_with(tmp_path):
    shutil.copytree(tiny("v41").folder, tmp_path, dirs_exist_ok=True)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, text_config=text | {"engram_compressed_vocab_size": 99})
    with pytest.raises(ConfigError, match="engram_compressed_vocab_size"):
        LocalEngine(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=r"tokenizer\.json"):
        LocalEngine(tmp_path)
