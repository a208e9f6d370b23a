"""From parsed flags to the configuration of the engine and of the text layer."""

import argparse
import logging
from typing import Any

from msgspec import Struct

from mlaserve.models.errors import ConfigError
from mlaserve.models.files import locate, read_json
from mlaserve.server.cli.foreign import check_foreign_flags
from mlaserve.server.config import EngineConfig, make_config
from mlaserve.server.text.config import TextConfig

logger = logging.getLogger(__name__)

_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_DTYPES |= {name: name for name in ("auto", "bfloat16", "float16", "float32")}
_KV_DTYPES = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}
_SAFETENSORS_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "instanttensor")
_QUANTIZATIONS = {"fp8": "fp8", "compressed-tensors": "compressed-tensors", "quark": "quark", "mxfp4": "quark"}
_ALL_TO_ALL = ("mori", "deepep", "pplx", "flashinfer", "nixl")


def given(args: argparse.Namespace, kind: type[Struct]) -> dict[str, Any]:
    """The typed flags that are fields of `kind`."""
    return {name: value for name in kind.__struct_fields__ if (value := getattr(args, name, None)) is not None}


def model_argument(args: argparse.Namespace) -> str | None:
    if args.model_name and args.model not in (None, args.model_name):
        raise ConfigError(f"two models are named: {args.model_name} and {args.model}")
    return args.model_name or args.model


def engine_config(args: argparse.Namespace, default_model: str | None = None) -> EngineConfig:
    """Logs what it changes or ignores, so call it once."""
    check_foreign_flags(args)
    model = model_argument(args) or default_model
    if model is None:
        raise ConfigError("name a model: a folder, or a name on the Hugging Face hub")
    fields = given(args, EngineConfig) | {"model": model} | _ranks(args)
    if args.device == "rocm":
        fields["device"] = "cuda"
    if args.dtype:
        fields["dtype"] = _choose("--dtype", args.dtype, _DTYPES)
    if args.kv_cache_dtype:
        fields["kv_cache_dtype"] = _choose("--kv-cache-dtype", args.kv_cache_dtype, _KV_DTYPES)
    if args.load_format:
        formats = {"dummy": "dummy"} | dict.fromkeys(_SAFETENSORS_LOADERS, "auto")
        fields["load_format"] = _choose("--load-format", args.load_format, formats)
        if fields["load_format"] != args.load_format:
            logger.warning("--load-format %s has no effect: safetensors are always read in parallel", args.load_format)
    if args.block_size not in (None, 16, 32, 64, 128, 256):
        logger.warning("--block-size %d becomes 64: a page holds 16, 32, 64, 128 or 256 tokens", args.block_size)
        fields["block_size"] = 64
    if args.all2all_backend:
        fields["all2all_backend"] = _all2all_backend(args.all2all_backend, args.enable_expert_parallel)
    if args.speculative_config:
        fields["num_speculative_tokens"] = _draft_tokens(args.speculative_config, model)
    if args.profiler_config:
        if args.profiler_config.get("profiler", "torch") != "torch" or "torch_profiler_dir" not in args.profiler_config:
            raise ConfigError("--profiler-config supports the torch profiler only, and needs torch_profiler_dir")
        fields["profile_dir"] = args.profiler_config["torch_profiler_dir"]
    config = make_config(**fields)
    if args.quantization and args.quantization.lower() != "none":
        _check_quantization(args.quantization, config)
    return config


def text_config(args: argparse.Namespace) -> TextConfig:
    fields = given(args, TextConfig)
    if (args.tokenizer or args.tokenizer_revision) and not args.skip_tokenizer_init:
        source = args.tokenizer or args.model_name or args.model
        fields["tokenizer"] = str(locate(source, args.tokenizer_revision, args.download_dir))
    return TextConfig(**fields)


def _choose(flag: str, value: str, meanings: dict[str, str]) -> str:
    if value not in meanings:
        raise ConfigError(f"{flag} {value} is not supported; these are: {', '.join(sorted(meanings))}")
    return meanings[value]


def _all2all_backend(name: str, expert_parallel: bool | None) -> str:
    ours = {"allgather_reducescatter": "allgather_reducescatter", "all_to_all": "all_to_all"}
    backend = (
        "all_to_all" if name.startswith(_ALL_TO_ALL) or name == "naive" else _choose("--all2all-backend", name, ours)
    )
    if not expert_parallel:
        logger.warning("--all2all-backend has no effect without --enable-expert-parallel")
    elif backend != name:
        logger.warning("--all2all-backend %s becomes %s", name, backend)
    return backend


def _draft_tokens(config: dict[str, Any], model: str) -> Any:
    config = {key.replace("-", "_"): value for key, value in config.items() if value is not None}
    method = str(config.pop("method", "mtp"))
    if method != "mtp" and not method.endswith("_mtp"):
        raise ConfigError(f"--speculative-config: the method {method} is not supported, only mtp")
    if config.pop("model", model) != model:
        raise ConfigError("--speculative-config: drafts come from the model's own MTP layer, not from another model")
    count = config.pop("num_speculative_tokens", 1)
    if config:
        logger.warning("These keys of --speculative-config have no effect here: %s", ", ".join(config))
    return count


def _check_quantization(name: str, config: EngineConfig) -> None:
    """vLLM would quantize an unquantized checkpoint while loading it; serving it as it is would be a silent change."""
    wanted = _choose("--quantization", name.replace("_", "-"), _QUANTIZATIONS)
    values = read_json(locate(config.model, config.revision, config.download_dir) / "config.json") | config.hf_overrides
    stored = (values.get("text_config") or {}).get("quantization_config") or values.get("quantization_config") or {}
    if stored.get("quant_method") != wanted:
        held = stored.get("quant_method") or "unquantized"
        raise ConfigError(f"--quantization {name}, but the checkpoint is {held}; weights are served as they are stored")


def _ranks(args: argparse.Namespace) -> dict[str, Any]:
    """Which ranks this machine runs, from either of vLLM's two spellings."""
    tensor, data = args.tensor_parallel_size or 1, args.data_parallel_size or 1
    nodes, node = 1 if args.nnodes is None else args.nnodes, args.node_rank or 0
    if not 0 <= node < nodes:
        raise ConfigError(f"--node-rank {node} does not lie between 0 and --nnodes {nodes} minus 1")
    if tensor * data % nodes:
        raise ConfigError(f"--nnodes {nodes} does not divide the {tensor * data} ranks of -tp {tensor} -dp {data}")
    local = tensor * data // nodes
    first = node * local
    replicas, start = args.data_parallel_size_local, args.data_parallel_start_rank
    if nodes > 1:
        if replicas not in (None, max(local // tensor, 1)) or start not in (None, first // tensor):
            raise ConfigError("--data-parallel-size-local and -start-rank contradict --nnodes and --node-rank")
    elif replicas is not None or start:
        start = start or 0
        if not replicas or replicas < 0:
            raise ConfigError("--data-parallel-size-local must be at least 1: every machine runs ranks")
        if not 0 <= start <= data - replicas:
            raise ConfigError(f"replicas {start} to {start + replicas - 1} do not fit --data-parallel-size {data}")
        if start and not args.headless:
            raise ConfigError("--data-parallel-start-rank needs --headless: only the first machine serves HTTP")
        first, local = start * tensor, replicas * tensor
    if args.headless and not first:
        raise ConfigError("--headless needs a --node-rank or --data-parallel-start-rank above 0: rank 0 serves HTTP")

    fields: dict[str, Any] = {"first_rank": first, "local_ranks": local} if local < tensor * data else {}
    for field, synonym in (("master_addr", "data_parallel_address"), ("master_port", "data_parallel_rpc_port")):
        values = {getattr(args, field), getattr(args, synonym)} - {None}
        if len(values) > 1:
            raise ConfigError(f"--{field} and --{synonym} are one setting, but differ".replace("_", "-"))
        if values:
            fields[field] = values.pop()
    return fields
