"""`mlaserve plan`, and the same check in `serve`."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from mlaserve.models.errors import ConfigError
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.cli import plan
from mlaserve.server.cli.main import parse
from mlaserve.server.config import make_config
from mlaserve.server.engine import preflight
from mlaserve.server.worker.startup import load_model
from support.checkpoints import edit_config
from support.stock import stock

# DeepSeek-V3's dimensions. Its 671 billion parameters take 627 GiB in FP8.
V3 = {"hidden_size": 7168, "num_hidden_layers": 61, "first_k_dense_replace": 3, "intermediate_size": 18432}
V3 |= {"num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "vocab_size": 129280}
V3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "max_position_embeddings": 163840}
V3 |= {"n_routed_experts": 256, "moe_intermediate_size": 2048, "num_experts_per_tok": 8, "dtype": "bfloat16"}


@pytest.fixture
def folder(tmp_path):
    config = json.loads((stock("deepseek_v3", "fp8")[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | V3))
    return tmp_path


@pytest.fixture
def table(folder, capsys):
    def rows(*words):
        assert plan.run(parse(["plan", str(folder), *words])[1]) == 0
        found = re.findall(r"^(-tp.*?)  +(\d+) +([\d.]+) GiB +([\d,]+) ", capsys.readouterr().out, re.MULTILINE)
        return {flags: (int(gpus), float(gib), int(tokens.replace(",", ""))) for flags, gpus, gib, tokens in found}

    return rows


def test_layouts_weights_and_kv_tokens(table):
    rows = table("--gpu", "MI300X")
    assert next(iter(rows)) == "-tp 4" and {"-tp 8", "-tp 4 -dp 2", "-tp 8 -dp 2 -ep"} < set(rows)
    gpus, weights, tokens = rows["-tp 8"]
    assert gpus == 8 and 627 / 8 < weights < 627 / 8 + 2
    assert 0.85 < tokens * 61 * 576 * 2 / 2**30 / (192 * 0.92 - weights) < 1
    assert table("--gpu", "mi300x", "--kv-cache-dtype", "fp8")["-tp 8"][2] >= 1.7 * tokens
    assert min(gpus for gpus, *_ in table("--gpu", "h100").values()) == 16


def test_redundant_experts_count(table):
    plain = table("--gpu", "mi300x", "-ep")
    balanced = table("--gpu", "mi300x", "-ep", "--enable-eplb", "--eplb-config.num_redundant_experts", "32")
    four_copies = 58 * 4 * 3 * 7168 * 2048 / 2**30
    assert balanced["-tp 8 -ep"][1] - plain["-tp 8 -ep"][1] == pytest.approx(four_copies, abs=0.1)
    assert balanced["-tp 8 -ep"][2] < plain["-tp 8 -ep"][2]


def test_layouts_with_too_few_ranks_for_the_copies_are_left_out(table, folder):
    edit_config(folder, num_hidden_layers=4)
    flags = "--gpu", "mi300x", "-ep", "--enable-eplb", "--eplb-config.num_redundant_experts", "512"
    assert {gpus for gpus, *_ in table(*flags, "-dp", "8").values()} == {1, 4, 8}
    with pytest.raises(ConfigError, match="2 ranks have room for 256 copies"):
        table(*flags, "-dp", "2")


def test_the_flags_count(table):
    assert "-tp 4" not in table("--gpu", "mi300x", "--max-model-len", "160K", "--gpu-memory-utilization", "0.88")
    assert "-tp 2 -dp 3" in table("--gpu", "mi300x", "-tp", "2", "-dp", "3")
    with pytest.raises(ConfigError, match=r"size 2, each GPU needs 31\d\.\d GiB.*would fit: --tensor-parallel-size 4"):
        table("--gpu", "mi300x", "-tp", "2")
    with pytest.raises(ConfigError, match="no layout holds"):
        table("--gpu", "h100", "--gpu-memory-utilization", "0.05")
    with pytest.raises(ConfigError, match=r"invalid choice: 'a100'.*mi300x"):
        table("--gpu", "a100")


def test_a_fixed_kv_cache_takes_the_place_of_the_share_of_memory(table):
    cache = "--gpu", "mi300x", "--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes"
    rows = table(*cache, str(60 * 2**30))
    assert "-tp 4" not in rows  # 157 GiB of weights leave no 60
    assert rows["-tp 8"][2] == 60 * 2**30 // (61 * 576 * 2) // 64 * 64
    assert rows["-tp 8 -dcp 8"][2] == 8 * rows["-tp 8"][2]
    with pytest.raises(ConfigError, match=r"60\.0 GiB for --kv-cache-memory-bytes, but it has 191\.9 GiB.*size 8"):
        table(*cache, str(60 * 2**30), "-tp", "4")
    with pytest.raises(ConfigError, match="context of 8,192 tokens in --kv-cache-memory-bytes 10,000,000"):
        table(*cache, "10000000", "--max-model-len", "8192")


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size=32 is not"),
        ("hf_quant_config.json", {"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ' is not"),
        ("hf_quant_config.json", {"quantization": {"kv_cache_quant_algo": "FP8"}}, "kv_cache_quant_algo='FP8'"),
        ("quantize_config.json", {"bits": 4}, "GPTQ is not"),
        ("quant_config.json", {"w_bit": 4}, "AWQ is not"),
    ],
)
def test_a_format_that_only_another_file_declares_is_refused(file, values, message, folder, table):
    edit_config(folder, quantization_config=None)
    (folder / file).write_text(json.dumps(values))
    with pytest.raises(ConfigError, match=f"{file}.*{message}"):
        table("--gpu", "mi300x")


def test_another_file_may_repeat_the_configs_format_but_not_contradict_it(folder, table):
    alone, path = table("--gpu", "mi355x"), folder / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": "FP8_BLOCK_SCALES"}}))
    assert table("--gpu", "mi355x") == alone
    path.write_text(json.dumps({"quantization": {"quant_algo": "MIXED_PRECISION"}}))
    with pytest.raises(ConfigError, match="MIXED_PRECISION"):
        table("--gpu", "mi355x")


@pytest.fixture
def one_h200(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=140 * 2**30))


def test_a_rank_refuses_before_it_looks_for_weights(folder, one_h200):
    with pytest.raises(ConfigError, match=r"This would fit: --tensor-parallel-size 8 \("):
        load_model(make_config(model=str(folder)), folder, torch.device("cuda"), unconnected_mesh(), None)


def test_a_rank_refuses_a_fixed_kv_cache_that_cannot_hold_the_context(folder, one_h200):
    config = make_config(model=str(folder), kv_cache_memory_bytes=10**8, max_model_len=8192)
    with pytest.raises(ConfigError, match=f"100,000,000 is less than the {8192 * 61 * 576 * 2:,} bytes"):
        load_model(config, folder, torch.device("cuda"), unconnected_mesh(), None)


def test_a_launch_that_cannot_fit_downloads_no_weights(folder, one_h200, monkeypatch):
    def locate(*_, weights=False):
        assert not weights
        return folder

    monkeypatch.setattr(preflight, "locate", locate)
    config = make_config(model="someone/model", device="cuda")
    with pytest.raises(ConfigError, match="This would fit"):
        preflight.fetch_weights(config, *preflight.read_model(config))
