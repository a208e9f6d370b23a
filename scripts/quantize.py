"""Convert an unquantized checkpoint to a publisher's quantized layout, and optionally write its decoded twin.

    python scripts/quantize.py SOURCE TARGET --recipe int4 --twin DECODED

The twin holds the same values unquantized, so transformers can serve as the oracle. Nothing here is shared with
the server's own formats, which the tests compare with it. Rounding is to nearest, without calibration.
"""

import argparse
import json
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

Stored = dict[str, Tensor]  # one module's tensors, by the last part of their names
BLOCK = 128
GROUP = 32
FP8_MAX = 448.0
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
INDEX = "model.safetensors.index.json"

# Every encoder takes [..., N, K] and every decoder gives it back in float32. Leading dimensions are a batch.


def _groups(weight: Tensor) -> Tensor:
    if weight.shape[-1] % GROUP:
        raise ValueError(f"its input width, {weight.shape[-1]}, is not a multiple of {GROUP}")
    return weight.float().unflatten(-1, (-1, GROUP))


def _scale(peak: Tensor, largest: float) -> Tensor:
    return torch.where(peak > 0, peak / largest, 1.0)


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def _pack(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def encode_fp8_block(weight: Tensor) -> Stored:
    rows, columns = weight.shape[-2:]
    padded = F.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scale = _scale(blocks.abs().amax((-3, -1)), FP8_MAX)
    scaled = (blocks / scale[..., :, None, :, None]).reshape(padded.shape)
    return {"weight": _to_fp8(scaled[..., :rows, :columns]).contiguous(), "weight_scale_inv": scale}


def decode_fp8_block(stored: Stored) -> Tensor:
    weight = stored["weight"].float()
    rows, columns = (torch.arange(size, device=weight.device) // BLOCK for size in weight.shape[-2:])
    return weight * stored["weight_scale_inv"][..., rows, :][..., columns]


def encode_fp8_channel(weight: Tensor) -> Stored:
    scale = _scale(weight.float().abs().amax(-1), FP8_MAX)
    return {"weight": _to_fp8(weight.float() / scale[..., None]), "weight_scale": scale}


def decode_fp8_channel(stored: Stored) -> Tensor:
    return stored["weight"].float() * stored["weight_scale"].float()[..., None]


def encode_int4(weight: Tensor, scale: Tensor | None = None) -> Stored:
    """`scale`, [..., N, K/32] in bf16, replaces the one that spreads each group over the 16 levels."""
    groups = _groups(weight)
    if scale is None:
        scale = _scale(groups.abs().amax(-1), 7.5).bfloat16()
    levels = (groups / scale.float()[..., None]).round_().clamp_(-8, 7).add_(8).to(torch.uint8).flatten(-2)
    return {
        "weight_packed": _pack(levels).view(torch.int32),
        "weight_scale": scale,
        "weight_shape": torch.tensor(weight.shape[-2:], dtype=torch.int32).repeat(*weight.shape[:-2], 1),
    }


def decode_int4(stored: Stored) -> Tensor:
    words = stored["weight_packed"]
    levels = torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], -1).flatten(-2) - 8
    return levels * stored["weight_scale"].float().repeat_interleave(GROUP, -1)


def encode_mxfp4(weight: Tensor) -> Stored:
    groups = _groups(weight)
    # Adding a quarter to the mantissa carries into the exponent from 1.75 on, which is how Quark rounds it.
    exponent = (((groups.abs().amax(-1).view(torch.int32) + (1 << 21)) >> 23) - 2).clamp(1, 254)
    size = groups.abs().div_((exponent << 23).view(torch.float32)[..., None])
    # The grid's step is 0.5 up to 2, 1 up to 4 and then 2, so the code is the least of three lines.
    code = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).round_().clamp_(max=7).to(torch.uint8)
    code |= ((groups < 0) & (code > 0)).to(torch.uint8) << 3
    return {"weight": _pack(code.flatten(-2)), "weight_scale": exponent.to(torch.uint8)}


def decode_mxfp4(stored: Stored) -> Tensor:
    packed = stored["weight"].long()
    exponent = stored["weight_scale"].long()
    values = torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)], device=packed.device)
    scales = torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), torch.nan], device=packed.device)
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(-2)
    return values[codes] * scales[exponent].repeat_interleave(GROUP, -1)


@dataclass(frozen=True)
class Format:
    encode: Callable[[Tensor], Stored]
    decode: Callable[[Stored], Tensor]


FORMATS = {
    "fp8_block": Format(encode_fp8_block, decode_fp8_block),
    "fp8_channel": Format(encode_fp8_channel, decode_fp8_channel),
    "int4": Format(encode_int4, decode_int4),
    "mxfp4": Format(encode_mxfp4, decode_mxfp4),
}

_PROJECTION = re.compile(
    r"(?:language_model\.)?model\.layers\.(?P<layer>\d+)\.(?:"
    r"(?P<attention>self_attn\.(?:[qkvo]_proj|q_[ab]_proj|kv_a_proj_with_mqa|kv_b_proj|indexer\.w(?:q_b|k)))"
    r"|mlp\.(?:(?P<routed>experts\.\d+\.)|shared_experts\.|shared_mlp\.)?(?:gate|up|down)_proj)"
)


@dataclass(frozen=True)
class Recipe:
    """A key of FORMATS for each kind of projection; None leaves it alone, like routers, embeddings and heads."""

    method: str  # the `quant_method` of config.json
    routed: str
    mlp: str | None = None  # dense MLPs and shared experts
    attention: str | None = None
    draft: bool = True  # MTP layers are treated like the others

    def format_of(self, module: str, layers: int) -> str | None:
        """`layers` is `num_hidden_layers`: the MTP layers come after them."""
        match = _PROJECTION.fullmatch(module)
        if not match or (int(match["layer"]) >= layers and not self.draft):
            return None
        return self.attention if match["attention"] else self.routed if match["routed"] else self.mlp


RECIPES = {
    "fp8": Recipe("fp8", "fp8_block", "fp8_block", "fp8_block"),  # DeepSeek-V3 and R1
    "int4": Recipe("compressed-tensors", "int4"),  # Kimi-K2-Thinking
    "mxfp4": Recipe("quark", "mxfp4", "mxfp4", draft=False),  # AMD's R1-0528, and its two siblings:
    "mxfp4-fp8-attention": Recipe("quark", "mxfp4", "mxfp4", "fp8_channel"),
    "mxfp4-attention": Recipe("quark", "mxfp4", "mxfp4", "mxfp4", draft=False),
}


def quantization_config(recipe: Recipe, modules: Iterable[str], layers: int) -> dict[str, Any]:
    """`modules` names the checkpoint's matrices, without `.weight`: Quark lists those that it leaves alone."""
    if recipe.method == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    if recipe.method == "compressed-tensors":
        return _compressed_tensors_config()
    exclude = set()
    for module in modules:
        if recipe.format_of(module, layers) is None and not module.endswith("model.embed_tokens"):
            layer = re.match(r".*?layers\.(\d+)\.", module)
            is_draft = layer and int(layer[1]) >= layers
            exclude.add(f"re:{re.escape(layer[0])}.*" if layer and is_draft and not recipe.draft else module)
    own_attention = recipe.attention not in (None, recipe.routed)
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": _quark_scheme(recipe.routed),
        "layer_quant_config": {"*self_attn*": _quark_scheme(recipe.attention)} if own_attention else {},
        "layer_type_quant_config": {},
        "exclude": sorted(exclude),
        "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    }


def _compressed_tensors_config() -> dict[str, Any]:
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "output_activations": None}
    kept = ["self_attn", "shared_experts", "shared_mlp", "eh_proj", "shared_head", r"mlp\.(gate|up|gate_up|down)_proj"]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *(f"re:.*{part}.*" for part in kept)],  # like Kimi's list, it omits the router
        "kv_cache_scheme": None,
    }


def _quark_scheme(name: str | None) -> dict[str, Any]:
    def spec(dynamic: bool) -> dict[str, Any]:
        common = {"is_dynamic": dynamic, "round_method": "half_even", "scale_type": "float"}
        if name == "fp8_channel":
            return common | {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": int(dynamic), "symmetric": True}
        scales = {"scale_format": "e8m0", "scale_calculation_mode": "even"}
        return common | scales | {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": GROUP}

    return {"weight": spec(False), "input_tensors": spec(True), "output_tensors": None, "bias": None}


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def make_empty_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists and is not an empty folder")
    folder.mkdir(parents=True, exist_ok=True)


class Shards:
    """The safetensors files of one checkpoint. Several threads may write at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, tuple[str, int]] = {}  # name -> (file, bytes)

    def write(self, file: str, tensors: dict[str, Tensor]) -> None:
        save_file(tensors, self.folder / file, metadata={"format": "pt"})
        self.tensors.update({name: (file, tensor.nbytes) for name, tensor in tensors.items()})

    def write_index(self) -> None:
        total = sum(size for _, size in self.tensors.values())
        files = {name: file for name, (file, _) in sorted(self.tensors.items())}
        write_json(self.folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def _shard_names(folder: Path) -> list[str]:
    if (folder / INDEX).is_file():
        return sorted(set(json.loads((folder / INDEX).read_text())["weight_map"].values()))
    if not (folder / "model.safetensors").is_file():
        raise ValueError(f"{folder} holds neither model.safetensors nor {INDEX}")
    return ["model.safetensors"]


def _with_text_keys(config: dict[str, Any], **keys: Any) -> dict[str, Any]:
    """A multimodal checkpoint keeps the language model's settings one level down."""
    return config | ({"text_config": config["text_config"] | keys} if "text_config" in config else keys)


def quantize_checkpoint(source: Path, target: Path, recipe: str, twin: Path | None = None) -> None:
    """Write `source` to `target` under one of RECIPES, and what that decodes to, in float32, to `twin`."""
    if recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; these exist: {', '.join(RECIPES)}")
    config = json.loads((source / "config.json").read_text())
    text_config = config.get("text_config", config)
    if text_config.get("quantization_config"):
        raise ValueError(f"{source} is quantized already")
    layers = text_config["num_hidden_layers"]
    files = _shard_names(source)
    outputs = [Shards(folder) for folder in (target, twin) if folder]
    for output in outputs:
        make_empty_folder(output.folder)

    matrices: list[str] = []
    for file in files:
        encoded = load_file(source / file)
        decoded = {}
        for name, weight in list(encoded.items()):
            module = name.removesuffix(".weight")
            if weight.ndim > 2 and "layers." in name and "vision" not in name:
                raise ValueError(f"{name} stacks its experts, and no quantized layout does")
            decoded[name] = weight
            if weight.ndim == 2:
                matrices.append(module)
            if format_name := RECIPES[recipe].format_of(module, layers):
                try:
                    stored = FORMATS[format_name].encode(encoded.pop(name))
                except ValueError as error:
                    raise ValueError(f"{module} cannot be stored as {format_name}: {error}") from error
                encoded |= {f"{module}.{key}": tensor for key, tensor in stored.items()}
                if twin:
                    decoded[name] = FORMATS[format_name].decode(stored)
        for output, tensors in zip(outputs, (encoded, decoded), strict=False):
            output.write(file, tensors)

    configs = (
        _with_text_keys(config, quantization_config=quantization_config(RECIPES[recipe], matrices, layers)),
        _with_text_keys(config, **{"torch_dtype" if "torch_dtype" in text_config else "dtype": "float32"}),
    )
    for output, values in zip(outputs, configs, strict=False):
        for path in source.iterdir():
            if path.is_file() and path.suffix != ".safetensors":
                shutil.copyfile(path, output.folder / path.name)
        output.write_index()
        write_json(output.folder / "config.json", values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a bf16, fp16 or float32 checkpoint folder")
    parser.add_argument("target", type=Path)
    parser.add_argument("--recipe", required=True, choices=RECIPES)
    parser.add_argument("--twin", type=Path, help="also write the decoded values to this folder")
    args = parser.parse_args()
    try:
        quantize_checkpoint(args.source, args.target, args.recipe, args.twin)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
