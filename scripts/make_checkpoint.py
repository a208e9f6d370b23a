"""Write a random-weight checkpoint with a published model's sizes and on-disk layout.

    python scripts/make_checkpoint.py r1-slice /dev/shm/r1-slice --mtp

A slice is what one tensor-parallel rank holds of 12 layers, so one GPU runs the shapes that a node would.
Embeddings have deviation 1 and matrices 1/sqrt(fan-in). Those that write to the residual stream are damped, so that
routing follows the token: routing that collapses onto a few experts makes any server look fast.
"""

import argparse
import itertools
import math
import string
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from presets_kimi import KIMI_PRESETS, is_kimi_linear, kimi_config
from presets_v4 import V4_PRESETS, is_v4, v4_config
from quantize import FORMATS, RECIPES, Recipe, Shards, make_empty_folder, quantization_config, write_json
from safetensors import SafetensorError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor

from mlaserve.models.checkpoint import draw_tensor
from mlaserve.models.families import parse_config
from mlaserve.models.formats.base import ITEM_BYTES, Stored
from mlaserve.models.loader import expected_tensors
from mlaserve.models.token_classes import token_classes

Config = dict[str, Any]
T = TypeVar("T")
BOS = "<|begin|>"
EOS = "<|end|>"
RESIDUAL_GAIN = 0.15
BATCH_ELEMENTS = 2**26  # bounds each thread's float32 temporaries
SHARD_BYTES = 2**29  # bounds each thread's host buffers
BYTES_PER_ELEMENT = {None: 2.0, "fp8_block": 1.0, "fp8_channel": 1.0, "int4": 0.5625, "mxfp4": 0.53125}


def _yarn(theta: float, factor: float, strength: float, beta_fast: float = 32.0) -> Config:
    scaling = {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    scaling |= {"beta_fast": beta_fast, "beta_slow": 1.0, "mscale": strength, "mscale_all_dim": strength}
    return {"rope_theta": theta, "rope_scaling": scaling, "max_position_embeddings": int(4096 * factor)}


def _sizes(hidden: int, heads: int, query_rank: int | None, dense: int, expert: int, vocabulary: int) -> Config:
    attention = {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": query_rank}
    widths = {"hidden_size": hidden, "intermediate_size": dense, "moe_intermediate_size": expert}
    return attention | widths | {"vocab_size": vocabulary}


def _routing(routed: int, shared: int, top_k: int, scaling: float, groups: int = 1, top_groups: int = 1) -> Config:
    counts = {"n_routed_experts": routed, "n_shared_experts": shared, "num_experts_per_tok": top_k}
    return counts | {"routed_scaling_factor": scaling, "n_group": groups, "topk_group": top_groups}


_COMMON: Config = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_V2 = _COMMON | {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"], "num_hidden_layers": 27}
_V2 |= {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}
_V3 = _COMMON | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 12}
_V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "num_nextn_predict_layers": 0}
_R1 = _V3 | _yarn(1e4, 40.0, 1.0) | _routing(256, 1, 8, 2.5, groups=8, top_groups=4)
_KIMI = _V3 | _yarn(5e4, 64.0, 1.0, beta_fast=1.0) | _routing(384, 1, 8, 2.827) | {"rms_norm_eps": 1e-5}
_V2_LITE = _V2 | _yarn(1e4, 40.0, 0.707) | _routing(64, 2, 6, 1.0)
_INDEXER = {"index_head_dim": 128, "index_topk": 2048}
_V32 = _R1 | _INDEXER | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "index_n_heads": 64}
_GLM52 = _V3 | _INDEXER | {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "index_n_heads": 32}
_GLM52 |= _routing(256, 1, 8, 2.5) | {"qk_nope_head_dim": 192, "v_head_dim": 256, "first_k_dense_replace": 3}
_GLM52 |= {"rope_theta": 8e6, "max_position_embeddings": 2**20, "rms_norm_eps": 1e-5, "indexer_rope_interleave": True}
_GLM52 |= {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_share_for_mtp_iteration": True}
_GLM_FLASH = _V3 | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "rms_norm_eps": 1e-5}
_GLM_FLASH |= _routing(64, 1, 4, 1.8) | {"qk_nope_head_dim": 192, "v_head_dim": 256}
_GLM_FLASH |= {"rope_theta": 1e6, "max_position_embeddings": 202752}
_R1_DP = _R1 | _routing(32, 1, 8, 2.5) | {"num_hidden_layers": 8}

# name: (config.json, a key of RECIPES)
PRESETS: dict[str, tuple[Config, str | None]] = {
    "v2-lite": (_V2_LITE | _sizes(2048, 16, None, dense=10944, expert=1408, vocabulary=102400), None),
    "kimi-slice": (_KIMI | _sizes(7168, 16, 1536, dense=4608, expert=512, vocabulary=40960), "int4"),  # of TP4
    "r1-slice": (_R1 | _sizes(7168, 16, 1536, dense=2304, expert=256, vocabulary=16384), "fp8"),  # of TP8
    "mxfp4-slice": (_R1 | _sizes(7168, 32, 1536, dense=4608, expert=512, vocabulary=32768), "mxfp4"),  # of TP4
    "v32-slice": (_V32 | _sizes(7168, 16, 1536, dense=2304, expert=256, vocabulary=16384), "fp8"),  # of TP8
    "glm52-slice": (_GLM52 | _sizes(6144, 8, 2048, dense=1536, expert=256, vocabulary=19456), "fp8"),  # of TP8
    "glm-slice": (_GLM_FLASH | _sizes(2048, 20, 768, dense=10240, expert=1536, vocabulary=154880), None),  # unsplit
    "r1-dp-rank": (_R1_DP | _sizes(7168, 128, 1536, dense=18432, expert=2048, vocabulary=32768), "fp8"),  # of DP8, EP
    **{name: (config, None) for name, config in (V4_PRESETS | KIMI_PRESETS).items()},  # they name their formats
}


def preset_config(preset: str, layers: int | None = None, mtp: bool = False, tiny: bool = False) -> Config:
    """The preset's config.json, less its `quantization_config`. A tiny model keeps the real sizes of one head."""
    config = dict(PRESETS[preset][0])
    if layers is not None and layers < 1:
        raise ValueError(f"a model needs at least one layer, not {layers}")
    if is_v4(config):
        return v4_config(config, layers, mtp, tiny)
    if is_kimi_linear(config):
        return kimi_config(config, layers, mtp, tiny)
    if tiny:
        config |= _sizes(256, 4, config["q_lora_rank"] and 128, dense=512, expert=128, vocabulary=2048)
        config |= {"num_hidden_layers": 2, "n_routed_experts": 32, "first_k_dense_replace": 1}
    if layers is not None:
        config["num_hidden_layers"] = layers
    if mtp:
        if config["model_type"] == "deepseek_v2":
            raise ValueError(f"{preset} is a DeepSeek-V2, which has no MTP layer")
        config["num_nextn_predict_layers"] = 1
    return config


@dataclass(frozen=True)
class Batch:
    """Tensors of one shape and format, drawn together."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    copy_of: str | None = None  # holds the same values as this tensor

    @property
    def module(self) -> str:
        return self.names[0].removesuffix(".weight")


def _layer_batches(config: Config, layer: int) -> Iterator[Batch]:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    kv_rank = config["kv_lora_rank"]
    nope = config["qk_nope_head_dim"]
    rope = config["qk_rope_head_dim"]
    value = config["v_head_dim"]
    prefix = f"model.layers.{layer}."
    is_draft = layer >= config["num_hidden_layers"]

    def mlp(name: str, width: int) -> dict[str, tuple[int, ...]]:
        return {
            f"{name}gate_proj": (width, hidden),
            f"{name}up_proj": (width, hidden),
            f"{name}down_proj": (hidden, width),
        }

    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.kv_a_proj_with_mqa": (kv_rank + rope, hidden),
        "self_attn.kv_a_layernorm": (kv_rank,),
        "self_attn.kv_b_proj": (heads * (nope + value), kv_rank),
        "self_attn.o_proj": (hidden, heads * value),
    }
    if rank := config["q_lora_rank"]:
        shapes |= {"self_attn.q_a_proj": (rank, hidden), "self_attn.q_a_layernorm": (rank,)}
    shapes[f"self_attn.{'q_b_proj' if rank else 'q_proj'}"] = (heads * (nope + rope), rank or hidden)
    shares_indexer = max(layer - config.get("index_skip_topk_offset", 2) + 1, 0) % config.get("index_topk_freq", 1)
    if "index_topk" in config and (is_draft or not shares_indexer):
        index_heads = config["index_n_heads"]
        dim = config["index_head_dim"]
        indexer = {"wq_b": (index_heads * dim, rank), "wk": (dim, hidden), "weights_proj": (index_heads, hidden)}
        shapes |= {f"self_attn.indexer.{name}": shape for name, shape in (indexer | {"k_norm": (dim,)}).items()}
        yield Batch((f"{prefix}self_attn.indexer.k_norm.bias",), (dim,))

    if layer < config["first_k_dense_replace"] and not is_draft:
        shapes |= mlp("mlp.", config["intermediate_size"])
    else:
        experts = config["n_routed_experts"]
        width = config["moe_intermediate_size"]
        shapes |= {"mlp.gate": (experts, hidden)} | mlp("mlp.shared_experts.", width * config["n_shared_experts"])
        if config["topk_method"] == "noaux_tc":
            yield Batch((f"{prefix}mlp.gate.e_score_correction_bias",), (experts,))
        step = max(1, BATCH_ELEMENTS // (width * hidden))
        for first, (name, shape) in itertools.product(range(0, experts, step), mlp("", width).items()):
            chosen = range(first, min(first + step, experts))
            yield Batch(tuple(f"{prefix}mlp.experts.{expert}.{name}.weight" for expert in chosen), shape)
    if is_draft:
        shapes |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,)) | {"eh_proj": (hidden, 2 * hidden)}
        for name, original in (("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")):
            yield Batch((f"{prefix}{name}.weight",), (config["vocab_size"], hidden), f"{original}.weight")
    yield from (Batch((f"{prefix}{name}.weight",), shape) for name, shape in shapes.items())


def list_batches(config: Config) -> list[Batch]:
    table = (config["vocab_size"], config["hidden_size"])
    batches = [Batch(("model.embed_tokens.weight",), table), Batch(("lm_head.weight",), table)]
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        batches += _layer_batches(config, layer)
    return [*batches, Batch(("model.norm.weight",), table[1:])]


def _draw(batch: Batch, format_name: str | None, seed: int, device: str) -> dict[str, Tensor]:
    """The batch's tensors on the host. From a GPU they are in flight until the next synchronisation."""
    if len(batch.shape) == 1:
        is_bias = batch.module.endswith("bias")
        return {batch.names[0]: torch.zeros(batch.shape) if is_bias else torch.ones(batch.shape).bfloat16()}
    deviation = 1.0 if batch.module.endswith("embed_tokens") else batch.shape[1] ** -0.5
    if batch.module.endswith(("o_proj", "down_proj")):
        deviation *= RESIDUAL_GAIN
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {batch.copy_of or batch.names[0]}".encode()))
    weights = torch.empty(len(batch.names), *batch.shape, device=device).normal_(0, deviation, generator=generator)
    stored = FORMATS[format_name].encode(weights) if format_name else {"weight": weights.bfloat16()}
    return {
        name.removesuffix("weight") + key: tensor
        for key, stacked in stored.items()
        for name, tensor in zip(batch.names, stacked.to("cpu", non_blocking=True), strict=True)  # into pinned memory
    }


def _write_shards(
    folder: Path, sized: list[tuple[T, float]], draw: Callable[[list[T]], dict[str, Tensor]], device: str, threads: int
) -> int:
    """Returns the bytes written. `draw` gives one file's tensors on the host, where they may still be in flight."""
    plans: list[list[T]] = []
    room = 0.0
    for item, size in sized:
        if size > room:
            plans.append([])
            room = SHARD_BYTES
        plans[-1].append(item)
        room -= size
    shards = Shards(folder)

    def write(index: int) -> None:
        tensors = draw(plans[index])
        if device == "cuda":
            torch.cuda.synchronize()
        shards.write(f"model-{index + 1:05}-of-{len(plans):05}.safetensors", tensors)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, range(len(plans))))
    shards.write_index()
    return sum(size for _, size in shards.tensors.values())


def write_weights(folder: Path, config: Config, recipe: Recipe | None, seed: int, device: str, threads: int) -> int:
    """Returns the bytes written. The values depend on the seed and the device, not on the threads."""

    def format_of(batch: Batch) -> str | None:
        return recipe.format_of(batch.module, config["num_hidden_layers"]) if recipe else None

    def size(batch: Batch) -> float:
        return len(batch.names) * math.prod(batch.shape) * BYTES_PER_ELEMENT[format_of(batch)]

    def draw(batches: list[Batch]) -> dict[str, Tensor]:
        return dict(item for batch in batches for item in _draw(batch, format_of(batch), seed, device).items())

    return _write_shards(folder, [(batch, size(batch)) for batch in list_batches(config)], draw, device, threads)


def write_expected_weights(folder: Path, config: Config, seed: int, device: str, threads: int) -> int:
    """As `write_weights`, for the server's own list of tensors, drawn as under `--load-format dummy`."""

    def size(stored: Stored) -> int:
        return -(-math.prod(stored.shape) * ITEM_BYTES[stored.dtypes[0]] // 8) * 8  # keeps the next one aligned

    def draw(plan: list[Stored]) -> dict[str, Tensor]:
        # One buffer for all, since pinning memory or waiting for a GPU takes longer than drawing a small tensor.
        sizes = [size(stored) for stored in plan]
        places = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device == "cuda").split(sizes)
        tensors = {}
        for stored, place in zip(plan, places, strict=True):
            drawn = draw_tensor(stored._replace(name=f"{seed} {stored.name}"), torch.device(device))
            place = place[: drawn.nbytes].copy_(drawn.flatten().view(torch.uint8), non_blocking=True)
            tensors[stored.name] = place.view(drawn.dtype).view(drawn.shape)
        return tensors

    model = parse_config(config)
    expected = expected_tensors(model, draft=bool(model.drafter)).values()
    return _write_shards(folder, [(stored, size(stored)) for stored in expected], draw, device, threads)


def save_tokenizer(folder: Path, tokenizer: Tokenizer, chat_template: str, max_length: int) -> None:
    """Finish a byte-level tokenizer whose ids 0 and 1 are BOS and EOS. Like DeepSeek's, it opens raw text with BOS."""
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS, "pad_token": EOS}
    lengths = {"model_max_length": max_length, "clean_up_tokenization_spaces": False}
    write_json(folder / "tokenizer_config.json", settings | lengths | {"chat_template": chat_template})


def write_tokenizer(folder: Path, config: Config) -> None:
    """Every id decodes: after the 256 bytes come " a" to " z", " aa" to " zz" and so on."""
    tokens = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    letters = itertools.islice(itertools.chain.from_iterable(spellings), config["vocab_size"] - len(tokens))
    words = ["Ġ" + "".join(word) for word in letters]
    vocabulary = {token: index for index, token in enumerate(tokens + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    template = (
        "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    save_tokenizer(folder, tokenizer, template, config["max_position_embeddings"])


def write_config(folder: Path, config: Config, recipe_name: str | None) -> None:
    if recipe_name:
        names = (name for batch in list_batches(config) if len(batch.shape) == 2 for name in batch.names)
        modules = (name.removesuffix(".weight") for name in names)
        settings = quantization_config(RECIPES[recipe_name], modules, config["num_hidden_layers"])
        config = config | {"quantization_config": settings}
    write_json(folder / "config.json", config)


def make_checkpoint(
    folder: Path, config: Config, recipe_name: str | None, seed: int = 0, device: str = "cpu", threads: int = 1
) -> int:
    """Returns the bytes of weights. config.json comes last, so a folder that has it is whole."""
    as_published = is_v4(config) or is_kimi_linear(config)
    if as_published and recipe_name:
        raise ValueError(f"{config['model_type']} is written only in its makers' formats")
    make_empty_folder(folder)
    write_tokenizer(folder, config)
    if "engram_layer_ids" in config:
        config = config | {"engram_compressed_vocab_size": max(token_classes(folder, config["vocab_size"])) + 1}
    if as_published:
        size = write_expected_weights(folder, config, seed, device, threads)
    else:
        size = write_weights(folder, config, RECIPES[recipe_name] if recipe_name else None, seed, device, threads)
    write_json(folder / "generation_config.json", {key: config[key] for key in ("bos_token_id", "eos_token_id")})
    write_config(folder, config, recipe_name)
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=PRESETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="default: the preset's")
    parser.add_argument("--mtp", action="store_true", help="add the draft layers")
    parser.add_argument("--tiny", action="store_true", help="shrink to a few MB, keeping the layout")
    parser.add_argument("--recipe", choices=["bf16", *RECIPES], help="default: the preset's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=12, help="shards written at once (12)")
    args = parser.parse_args()
    recipe = None if args.recipe == "bf16" else args.recipe or PRESETS[args.preset][1]
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    started = time.perf_counter()
    try:
        config = preset_config(args.preset, args.layers, args.mtp, args.tiny)
        size = make_checkpoint(args.folder, config, recipe, args.seed, args.device, args.threads)
    except (ValueError, OSError, SafetensorError) as error:
        raise SystemExit(f"error: {error}") from error
    print(f"{args.folder}: {size / 2**30:.2f} GiB in {time.perf_counter() - started:.1f} s on the {args.device} device")


if __name__ == "__main__":
    main()
