"""Quantized checkpoints against transformers on weights that another program decoded, and against known answers."""

import json
from pathlib import Path

import pytest
import quantize
import torch
from safetensors.torch import load_file, save_file

from mlaserve.kernels.formats import NumberFormat
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.packing import decode, to_fnuz
from mlaserve.kernels.reference.cache import write_cache
from mlaserve.kernels.types import KVCache
from mlaserve.models.checkpoint import Checkpoint
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import read_config
from mlaserve.models.formats import FORMATS
from mlaserve.models.formats.base import Matrix
from mlaserve.models.quantization import Quantization
from support.checkpoints import errors_against
from support.engines import LocalEngine, ProcessEngine, random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches, stock

VECTORS = json.loads((Path(__file__).parents[1] / "data/quant_vectors.json").read_text())
# A 576-row projection, and experts of three blocks, which two ranks cannot share equally.
RAGGED = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "moe_intermediate_size": 384, "hidden_size": 192}
RAGGED |= {"num_attention_heads": 6, "n_routed_experts": 8, "num_hidden_layers": 2, "intermediate_size": 416}


def work(engine):
    return engine.generate(random_prompts([2, 37]), max_tokens=4, prompt_logprobs=0)


@pytest.mark.parametrize("layout", ["tp1", "tp2", "dp2-tp3", "tp2-a2a"])
@pytest.mark.parametrize("recipe", quantize.RECIPES)
def test_each_recipe_with_partial_last_blocks_and_shards_that_cut_blocks(recipe, layout, poisoned):
    folder, model = stock("deepseek_v3", recipe, **RAGGED)
    assert_matches(model, work(ThreadEngine(folder, layout)))


@pytest.mark.parametrize("recipe", ["int4", "mxfp4-fp8-attention"])
def test_a_quantized_draft_layer_still_foretells(recipe):
    folder, model = stock("deepseek_v3", recipe, draft=True)
    engine = LocalEngine(folder, num_speculative_tokens=1, self_check=False)
    assert_matches(model, engine.generate(random_prompts([9, 30]), max_tokens=20))
    assert engine.stats[0].accepted_tokens > engine.stats[0].draft_tokens / 4


def test_the_text_part_of_kimi_k25(tmp_path):
    folder, model = stock("kimi_k2", "int4")
    tensors = {f"language_model.{name}": tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {"vision_tower.patch_embed.weight": torch.ones(2, 3, 4), "mm_projector.0.weight": torch.ones(3, 3)}
    tensors |= {name: tensor.long() for name, tensor in tensors.items() if name.endswith("weight_shape")}
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    assert_matches(model, work(ThreadEngine(tmp_path, "tp2")))


def test_the_tensors_decide_where_the_list_of_exclusions_is_incomplete(tmp_path):
    folder, model = stock("deepseek_v3", "mxfp4")
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["exclude"] = []
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(model, work(ThreadEngine(tmp_path)))


def test_a_cut_inside_a_group_of_32_is_refused_naming_the_layouts_that_work():
    folder, _ = stock("deepseek_v3", "fp8", v_head_dim=16, num_hidden_layers=1)
    with pytest.raises(ConfigError, match=r"size 4 is impossible.*every 48 columns.*work: 1, 2, 3, 6,"):
        ProcessEngine(folder, tensor_parallel_size=4)


def load(folder, form, shape, stored, **kept):
    """One matrix, by the loader's own way from a file."""
    save_file({f"m.{name}": tensor for name, tensor in stored.items()}, folder / "model.safetensors")
    matrix, checkpoint = Matrix("m", *shape, **kept), Checkpoint(folder)
    weight = FORMATS[form].allocate(1, [matrix], torch.device("cpu"), torch.bfloat16, Quantization())
    pieces = list(FORMATS[form].pieces(matrix, weight, 0, range(weight.rows)))
    checkpoint.check({piece.stored.name: piece.stored for piece in pieces}, unused=())
    checkpoint.read([piece for piece in pieces if piece.put], lambda done, total: None)
    return weight


def from_hex(rows, dtype):
    return torch.stack([torch.frombuffer(bytearray.fromhex(row), dtype=dtype) for row in rows])


def known_nibbles(form):
    if form == "int4":
        known = VECTORS["int4_pack_quantized"]
        stored = {"weight_packed": from_hex(known["weight_packed_hex"], torch.int32)}
        stored["weight_scale"] = from_hex(known["weight_scale_bf16_hex"], torch.bfloat16)
        stored["weight_shape"] = torch.tensor(known["weight_shape"])
    else:
        known = VECTORS["mxfp4_quark"]
        stored = {"weight": from_hex(known["weight_hex"], torch.uint8)}
        stored["weight_scale"] = torch.tensor(known["weight_scale_uint8"], dtype=torch.uint8)
    return stored, torch.tensor(known["decoded_f32"])


@pytest.mark.parametrize("form", ["int4", "mxfp4"])
def test_known_answers_whole_and_cut(form, tmp_path):
    stored, expected = known_nibbles(form)
    assert torch.equal(decode(load(tmp_path, form, expected.shape, stored), 0), expected)
    part = load(tmp_path, form, expected.shape, stored, own_rows=range(1, 3), own_columns=range(32, 64))
    assert torch.equal(decode(part, 0), expected[1:3, 32:])


def test_an_mxfp4_scale_that_means_nan_is_refused(tmp_path):
    stored, expected = known_nibbles("mxfp4")
    stored["weight_scale"][1, 1] = 255
    with pytest.raises(ConfigError, match=r"m\.weight_scale holds the byte 255"):
        load(tmp_path, "mxfp4", expected.shape, stored)


def test_fp8_keeps_448_negative_zero_and_tiny_negatives_under_both_encodings(tmp_path):
    known = VECTORS["fp8_fn_vs_fnuz"]
    data = torch.tensor([known["bytes"]], dtype=torch.uint8).view(torch.float8_e4m3fn)
    weight = load(tmp_path, "fp8_block", data.shape, {"weight": data, "weight_scale_inv": torch.ones(1, 1)})
    assert decode(weight, 0).tolist() == [known["as_e4m3fn"]]
    weight = to_fnuz(weight)
    assert weight.data.dtype == torch.float8_e4m3fnuz and weight.scale.item() == 2
    assert weight.data.view(torch.uint8).flatten().tolist() == known["bytes_after_fixup"]
    assert decode(weight, 0).tolist() == [known["as_e4m3fnuz_after_fixup_times_2"]]


@pytest.mark.parametrize("encoding", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_kv_gives_back_448_negative_zero_and_tiny_negatives(encoding):
    values = torch.tensor([[[448.0, -448.0, -0.0, -1e-9, -(2.0**-9), 1.0]]])
    cache = KVCache(torch.empty(1, 1, 1, 12, dtype=encoding), torch.empty(1, 1, 1, 2), 6, True, torch.float32)
    write_cache(cache, slots := torch.tensor([0]), values, values * 2**-20)
    expected = torch.tensor([448.0, -448.0, 0.0, 0.0, -(2.0**-9), 1.0])
    assert torch.equal(Ops.read_cache(cache, slots, torch.float32).flatten(), torch.cat([expected, expected * 2**-20]))


@pytest.mark.parametrize("rows", [range(576), range(96, 288), range(500, 576), range(131, 140)])
@pytest.mark.parametrize("columns", [range(416), range(128, 416), range(96, 192), range(320, 416)])
def test_every_cut_of_fp8_blocks_keeps_its_own_scales(rows, columns, tmp_path):
    generator = torch.Generator().manual_seed(0)
    stored = quantize.encode_fp8_block(torch.randn(576, 416, generator=generator))
    stored["weight_scale_inv"] = 2.0 ** torch.arange(20.0).view(5, 4)
    weight = load(tmp_path, "fp8_block", (576, 416), stored, own_rows=rows, own_columns=columns)
    expected = quantize.decode_fp8_block(stored)[rows.start : rows.stop, columns.start : columns.stop]
    assert torch.equal(decode(weight, 0), expected)


@pytest.mark.parametrize("encoding", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("name", ["deepseek_v3", "hy_v3"])
def test_fp8_kv_stays_close_through_chunks_and_prefix_hits(name, encoding):
    """e4m3 rounds by up to 1/16, so the error is far above float32's, and far below that of a lost scale."""
    (folder, model), ops = stock(name, draft=True, gain=0.5), Ops()
    ops.fp8_dtype = encoding
    engine = LocalEngine(folder, ops, kv_cache_dtype="fp8", max_num_batched_tokens=140, self_check=False)
    prompts = random_prompts([5, 300])
    replies = engine.generate(prompts, prompt_logprobs=0) + engine.generate(prompts)
    assert replies[-1].cached_tokens == 288 and engine.runner.caches[0].data.dtype == encoding
    assert 1e-4 < errors_against(model, replies).mean() < 0.03


@pytest.mark.parametrize("recipe", [None, *quantize.RECIPES])
def test_dummy_weights_need_no_file_and_are_the_same_model_in_any_layout(recipe, tmp_path):
    (tmp_path / "config.json").write_bytes((stock("deepseek_v3", recipe, draft=True)[0] / "config.json").read_bytes())
    assert len(read_config(tmp_path).quantization.formats) > bool(recipe)
    one, two = (work(ThreadEngine(tmp_path, layout, load_format="dummy")) for layout in ("tp1", "tp2-ep"))
    assert one[1].values.std() > 0.5 and one[1].tokens == two[1].tokens
    torch.testing.assert_close(one[1].values, two[1].values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("numbers", [{"element": "uint", "bits": 8}, {"element": "e4m3", "bits": 8, "zero_point": 1}])
def test_numbers_that_no_kernel_decodes_cannot_be_described(numbers):
    with pytest.raises(NotImplementedError, match="no kernel decodes"):
        NumberFormat("new", scale="float", **numbers)
