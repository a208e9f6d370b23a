"""Random-weight checkpoints: the publishers' layouts, and files that transformers and the server both accept."""

import json
import math

import make_checkpoint as maker
import pytest
import quantize
import torch
import transformers
from safetensors.torch import load_file

from mlaserve.models.checkpoint import draw_tensor
from mlaserve.models.families import read_config
from mlaserve.models.loader import expected_tensors


def read_tensors(folder):
    files = json.loads((folder / quantize.INDEX).read_text())["weight_map"]
    shards = {file: load_file(folder / file) for file in set(files.values())}
    return {name: shards[file][name] for name, file in files.items()}


def test_v2_lite_has_the_published_tensor_count_and_size():
    batches = maker.list_batches(maker.preset_config("v2-lite"))
    assert sum(len(batch.names) for batch in batches) == 5291
    assert round(sum(2 * len(batch.names) * math.prod(batch.shape) for batch in batches) / 2**30, 2) == 29.26


@pytest.mark.parametrize(("recipe", "published"), [("fp8", 91991), ("mxfp4", 90910)])
def test_the_whole_r1_has_the_published_tensor_count(recipe, published):
    config = maker.preset_config("r1-slice", layers=61, mtp=True) | {"first_k_dense_replace": 3}
    format_of = quantize.RECIPES[recipe].format_of
    assert sum(len(b.names) * (2 if format_of(b.module, 61) else 1) for b in maker.list_batches(config)) == published


@pytest.mark.parametrize(("preset", "scale"), [("v2-lite", 0.114721), ("kimi-slice", 0.144680), ("r1-slice", 0.135234)])
def test_transformers_and_the_server_read_a_preset(tmp_path, preset, scale):
    maker.make_checkpoint(tmp_path, maker.preset_config(preset, tiny=True), None)
    model, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    assert read_config(tmp_path).layers[0].mixer.softmax_scale == pytest.approx(scale, abs=1e-6)
    attention = model.model.layers[1].self_attn
    deviations = [
        w.weight.float().std().item() for w in (model.model.embed_tokens, attention.kv_b_proj, attention.o_proj)
    ]
    assert deviations == pytest.approx([1, 512**-0.5, 0.15 * 512**-0.5], rel=0.02)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == model.config.vocab_size
    assert all(tokenizer.batch_decode([[token] for token in range(len(tokenizer))]))
    text = "Grüße , an 世界\n"
    assert tokenizer.decode(tokenizer.encode(text)) == maker.BOS + text
    assert text in tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False)


@pytest.mark.parametrize("preset", ["kimi-slice", "r1-slice", "mxfp4-slice"])
def test_a_quantized_preset_has_the_layout_of_a_converted_checkpoint(tmp_path, monkeypatch, preset):
    monkeypatch.setattr(maker, "SHARD_BYTES", 2**21)
    monkeypatch.setattr(maker, "BATCH_ELEMENTS", 5 * 128 * 256)  # does not divide the experts
    config, recipe = maker.preset_config(preset, mtp=True, tiny=True), maker.PRESETS[preset][1]
    maker.make_checkpoint(tmp_path / "direct", config, recipe, threads=3)
    maker.make_checkpoint(tmp_path / "plain", config, None)
    quantize.quantize_checkpoint(tmp_path / "plain", tmp_path / "converted", recipe)
    assert read_config(tmp_path / "direct") == read_config(tmp_path / "converted")
    direct, converted, plain = (read_tensors(tmp_path / name) for name in ("direct", "converted", "plain"))
    assert {k: (v.dtype, v.shape) for k, v in direct.items()} == {k: (v.dtype, v.shape) for k, v in converted.items()}
    assert torch.equal(direct["model.layers.2.embed_tokens.weight"], direct["model.embed_tokens.weight"])
    assert torch.equal(direct["model.layers.2.shared_head.head.weight"], direct["lm_head.weight"])
    for expert in range(32):
        module = f"model.layers.1.mlp.experts.{expert}.down_proj."
        stored = {name.removeprefix(module): tensor for name, tensor in direct.items() if name.startswith(module)}
        decoded, original = quantize.FORMATS[quantize.RECIPES[recipe].routed].decode(stored), plain[f"{module}weight"]
        assert (decoded - original).norm() / original.norm() < 0.13
    assert len({plain[f"model.layers.1.mlp.experts.{e}.up_proj.weight"].double().sum().item() for e in range(32)}) == 32


@pytest.mark.parametrize("preset", ["v4-slice", "linear-slice"])
def test_threads_write_the_tensors_that_the_server_lists(tmp_path, monkeypatch, preset):
    monkeypatch.setattr(maker, "SHARD_BYTES", 2**20)
    maker.make_checkpoint(tmp_path, maker.preset_config(preset, tiny=True), None, seed=7, threads=3)
    written, expected = read_tensors(tmp_path), expected_tensors(read_config(tmp_path), draft=False)
    assert written.keys() == expected.keys()
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    for name, stored in expected.items():
        drawn = draw_tensor(stored._replace(name=f"7 {name}"), torch.device("cpu"))
        assert written[name].dtype == drawn.dtype
        assert torch.equal(written[name].view(torch.uint8), drawn.view(torch.uint8))
