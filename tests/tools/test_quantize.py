"""The fixture quantizers against vectors from the publishers' own packers."""

import json
from pathlib import Path

import pytest
import quantize
import torch
from safetensors.torch import load_file, save_file

from mlaserve.models.keys import Keys
from mlaserve.models.quantization import read_quantization

VECTORS = json.loads((Path(__file__).parents[1] / "data/quant_vectors.json").read_text())


def test_int4_matches_compressed_tensors_both_ways():
    known = VECTORS["int4_pack_quantized"]
    scale = torch.tensor(known["weight_scale"], dtype=torch.bfloat16)
    packed = torch.tensor(known["weight_packed_int32"], dtype=torch.int32)
    assert quantize.decode_int4({"weight_packed": packed, "weight_scale": scale}).tolist() == known["decoded_f32"]
    stored = quantize.encode_int4(torch.tensor(known["decoded_f32"]), scale)
    assert [row.numpy().tobytes().hex() for row in stored["weight_packed"]] == known["weight_packed_hex"]
    assert stored["weight_shape"].tolist() == known["weight_shape"]


def test_mxfp4_matches_quark_both_ways():
    known = VECTORS["mxfp4_quark"]
    stored = quantize.encode_mxfp4(torch.tensor(known["input_bf16"], dtype=torch.bfloat16))
    assert stored["weight"].tolist() == known["weight_uint8"]
    assert stored["weight_scale"].tolist() == known["weight_scale_uint8"]
    assert quantize.decode_mxfp4(stored).tolist() == known["decoded_f32"]


def test_fp8_matches_the_known_bytes_both_ways():
    known = VECTORS["fp8_fn_vs_fnuz"]
    stored = quantize.encode_fp8_block(torch.tensor([known["as_e4m3fn"]]) * 4)
    assert stored["weight"].view(torch.uint8).tolist() == [known["bytes"]]
    assert stored["weight_scale_inv"].tolist() == [[4.0]]
    assert (quantize.decode_fp8_block(stored) / 4).tolist() == [known["as_e4m3fn"]]


def test_ragged_fp8_blocks_keep_128_rows_and_columns():
    weight = torch.empty(192, 160)
    weight[:128, :128], weight[:128, 128:], weight[128:, :128], weight[128:, 128:] = 448, 896, 224, 112
    stored = quantize.encode_fp8_block(weight)
    assert stored["weight_scale_inv"].tolist() == [[1, 2], [0.5, 0.25]]
    assert torch.equal(quantize.decode_fp8_block(stored), weight)


@pytest.mark.parametrize(
    ("name", "bound"), [("fp8_block", 0.03), ("fp8_channel", 0.03), ("int4", 0.1), ("mxfp4", 0.12)]
)
def test_a_batch_is_encoded_like_its_matrices_and_stays_close(name, bound):
    weights = torch.randn(3, 192, 160, generator=torch.Generator().manual_seed(0))
    weights[2] = 0
    form = quantize.FORMATS[name]
    batch = form.encode(weights)
    for index, weight in enumerate(weights):
        for key, tensor in form.encode(weight).items():
            assert torch.equal(batch[key][index].view(torch.uint8), tensor.view(torch.uint8))
    assert (form.decode(batch) - weights).norm() / weights.norm() < bound
    assert not form.decode(batch)[2].any()


def test_a_width_that_does_not_fill_its_groups_is_refused():
    with pytest.raises(ValueError, match="48, is not a multiple of 32"):
        quantize.encode_mxfp4(torch.ones(4, 48))


def read_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A DeepSeek-V3 with one dense layer, one sparse layer and an MTP layer."""
    folder = tmp_path_factory.mktemp("source")
    modules = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate_proj", "model.layers.2.eh_proj"]
    for layer in (1, 2):
        parts = ("self_attn.kv_b_proj", "mlp.gate", "mlp.experts.0.up_proj", "mlp.shared_experts.down_proj")
        modules += [f"model.layers.{layer}.{part}" for part in parts]
    tensors = {f"{module}.weight": torch.randn(160, 64).bfloat16() for module in modules}
    save_file(tensors | {"model.norm.weight": torch.ones(64)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"num_hidden_layers": 2}')
    (folder / "tokenizer.json").write_text("{}")
    return folder


ATTENTION, ROUTED, SHARED = "self_attn.kv_b_proj", "mlp.experts.0.up_proj", "mlp.shared_experts.down_proj"
MLPS = ["0.mlp.gate_proj", f"1.{ROUTED}", f"1.{SHARED}"]
DRAFT_MLPS, ATTENTIONS = [f"2.{ROUTED}", f"2.{SHARED}"], [f"1.{ATTENTION}", f"2.{ATTENTION}"]
EXPECTED = {
    "fp8": dict.fromkeys(MLPS + DRAFT_MLPS + ATTENTIONS, "fp8_block"),
    "int4": dict.fromkeys([f"1.{ROUTED}", f"2.{ROUTED}"], "int4"),
    "mxfp4": dict.fromkeys(MLPS, "mxfp4"),
    "mxfp4-attention": dict.fromkeys([*MLPS, f"1.{ATTENTION}"], "mxfp4"),
    "mxfp4-fp8-attention": dict.fromkeys(MLPS + DRAFT_MLPS, "mxfp4") | dict.fromkeys(ATTENTIONS, "fp8_channel"),
}


@pytest.mark.parametrize("recipe", quantize.RECIPES)
def test_a_recipe_converts_the_publishers_modules_and_the_twin_decodes_them(source, tmp_path, recipe):
    quantize.quantize_checkpoint(source, tmp_path / "packed", recipe, tmp_path / "twin")
    original, packed, twin = map(read_tensors, (source, tmp_path / "packed", tmp_path / "twin"))
    declared = read_quantization(Keys(json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]))
    assert twin.keys() == original.keys()
    for name, weight in original.items():
        module = name.removesuffix(".weight")
        format_name = EXPECTED[recipe].get(module.removeprefix("model.layers."))
        if format_name:
            stored = {key.rpartition(".")[2]: value for key, value in packed.items() if key.startswith(f"{module}.")}
            assert torch.equal(quantize.FORMATS[format_name].decode(stored), twin[name])
            assert 0 < (twin[name] - weight).norm() / weight.norm() < 0.13
        else:
            assert torch.equal(packed[name], weight)
            assert torch.equal(twin[name], weight)
        if module.endswith((ATTENTION, "gate_proj", ROUTED, SHARED)):
            assert declared.format_of(module) == (format_name or "dense")
    assert json.loads((tmp_path / "packed" / quantize.INDEX).read_text())["weight_map"].keys() == packed.keys()
    assert (tmp_path / "twin/tokenizer.json").exists()

    with pytest.raises(ValueError, match="quantized already"):
        quantize.quantize_checkpoint(tmp_path / "packed", tmp_path / "again", recipe)
    with pytest.raises(ValueError, match="not an empty folder"):
        quantize.quantize_checkpoint(source, tmp_path / "packed", recipe)
