"""From parsed flags to the configuration of the engine and of the text layer."""

import argparse
import logging
from pathlib import Path
from typing import Any

from msgspec import Struct

from mlaserve.models.config import DrafterSpec
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import read_config
from mlaserve.models.files import locate
from mlaserve.server.cli.findings import Findings
from mlaserve.server.cli.foreign import check_foreign_flags
from mlaserve.server.cli.placement import master_fields, rank_fields
from mlaserve.server.config import EngineConfig, make_config
from mlaserve.server.text.config import TextConfig

logger = logging.getLogger(__name__)

_HALVES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float16": "float16", "fp16": "float16", "half": "float16"}
_SAFETENSORS_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "instanttensor")
# For each field, the values that its flag takes and what they become.
_SPELLINGS = {
    "device": {"auto": "auto", "cuda": "cuda", "rocm": "cuda", "cpu": "cpu"},
    "dtype": {"auto": "auto", "float32": "float32", "fp32": "float32", "float": "float32"} | _HALVES,
    "kv_cache_dtype": {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"} | _HALVES,
    "load_format": {"dummy": "dummy"} | dict.fromkeys(_SAFETENSORS_LOADERS, "auto"),
}
_QUANTIZATIONS = {"fp8": "fp8", "compressed-tensors": "compressed-tensors", "quark": "quark", "mxfp4": "quark"}
_QUANTIZATIONS |= {"awq": "awq", "awq-marlin": "awq", "modelopt": "modelopt", "modelopt-fp4": "modelopt"}
_ALL_TO_ALL = ("mori", "deepep", "pplx", "flashinfer", "nixl")
# Keys of vLLM's --kv-transfer-config. State always travels by way of host memory, and a ticket names its server.
_UNUSED_TRANSFER_KEYS = ("engine_id", "kv_buffer_device", "kv_buffer_size", "kv_rank", "kv_parallel_size")
_UNUSED_CONNECTOR_KEYS = ("num_threads", "num_workers", "enforce_handshake_compat")  # two servers are always compared
_SPECULATIVE_SHORTCUTS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


def given(args: argparse.Namespace, kind: type[Struct]) -> dict[str, Any]:
    """The typed flags that are fields of `kind`."""
    return {name: value for name in kind.__struct_fields__ if (value := getattr(args, name, None)) is not None}


def model_argument(args: argparse.Namespace) -> str | None:
    if args.model_name and args.model not in (None, args.model_name):
        raise ConfigError(f"two models are named: {args.model_name} and {args.model}")
    return args.model_name or args.model


def require_model(args: argparse.Namespace, default: str | None = None) -> str:
    model = model_argument(args) or default
    if model is None:
        raise ConfigError("name a model: a folder, or a name on the Hugging Face hub")
    return model


def engine_config(args: argparse.Namespace, default_model: str | None = None) -> EngineConfig:
    """Logs what it changes or ignores, so call it once."""
    findings = Findings(warnings=list(args.warnings))
    fields = engine_fields(args, findings)
    findings.raise_faults()
    for warning in findings.warnings:
        logger.warning("%s", warning)
    config = make_config(**fields | {"model": require_model(args, default_model)})
    if wanted := _quantization(args):
        _check_quantization(args.quantization, wanted, config)
    return config


def engine_fields(args: argparse.Namespace, findings: Findings) -> dict[str, Any]:
    """The valid fields of `EngineConfig`. Reads no file, and logs nothing."""
    check_foreign_flags(args, findings)
    fields = given(args, EngineConfig)
    for name, meanings in _SPELLINGS.items():
        if name in fields:
            with findings.noting():
                fields[name] = _choose(f"--{name.replace('_', '-')}", fields.pop(name), meanings)
    if fields.get("load_format") not in (None, args.load_format):
        findings.warnings.append(f"--load-format {args.load_format} has no effect: safetensors are read in parallel")
    if (strategy := args.safetensors_load_strategy) in ("torchao", "None"):  # vLLM takes these too
        findings.warnings.append(f"--safetensors-load-strategy {strategy} is ignored: the file system decides")
        del fields["safetensors_load_strategy"]
    if args.block_size not in (None, 16, 32, 64, 128, 256):
        findings.warnings.append(
            f"--block-size {args.block_size} becomes 64: a page holds 16, 32, 64, 128 or 256 tokens"
        )
        fields["block_size"] = 64
    if (content_format := args.chat_template_content_format) not in (None, "auto", "string"):
        findings.warnings.append(
            f"--chat-template-content-format {content_format} is ignored: a template gets parts only if it joins them"
        )
    if args.kv_events_config:
        events = fields["kv_events_config"] = _settings_of(args.kv_events_config)
        findings.warnings += _kv_events_warnings(events, caching=args.enable_prefix_caching is not False)
    if args.kv_transfer_config:
        with findings.noting():
            fields["kv_transfer_config"] = _kv_transfer(fields.pop("kv_transfer_config"), findings)
    if args.max_model_len in (0, 1):
        findings.faults.append("--max-model-len must be at least 2")
    if args.all2all_backend:
        with findings.noting():
            fields["all2all_backend"] = _all2all_backend(fields.pop("all2all_backend"), args, findings)
    fields.pop("eplb_config", None)
    with findings.noting():
        fields |= _eplb_fields(args, findings)
    with findings.noting():
        fields |= _speculative_fields(args, findings)
    for more in (rank_fields, master_fields, _profiler_fields, _logging_fields):
        with findings.noting():
            fields |= more(args)
    with findings.noting():
        _quantization(args)
    return findings.keep_valid(fields, EngineConfig)


def text_config(args: argparse.Namespace) -> TextConfig:
    fields = given(args, TextConfig)
    if (args.tokenizer or args.tokenizer_revision) and not args.skip_tokenizer_init:
        model = args.model_name or args.model
        source = args.tokenizer or model
        revision = args.tokenizer_revision or (args.revision if source == model else None)
        fields["tokenizer"] = str(locate(source, revision, args.download_dir))
    return TextConfig(**fields)


def check_parsers(args: argparse.Namespace, findings: Findings) -> None:
    if args.tool_call_parser or args.reasoning_parser:
        from mlaserve.server.text.chat import REASONING_PARSERS  # imports the tokenizer libraries
        from mlaserve.server.text.markups import MARKUPS

        for flag, name, known in (
            ("--tool-call-parser", args.tool_call_parser, MARKUPS),
            ("--reasoning-parser", args.reasoning_parser, REASONING_PARSERS),
        ):
            if name and name not in known:
                findings.faults.append(f"{flag} {name} is not supported; these are: {', '.join(known)}")


def log_format(args: argparse.Namespace) -> str:
    """From either spelling. Also takes the flags of a command that has none for it, or of a line with faults."""
    return getattr(args, "log_format", None) or (getattr(args, "logging_config", None) or {}).get("formatter", "text")


def _choose(flag: str, value: str, meanings: dict[str, str]) -> str:
    if value not in meanings:
        raise ConfigError(f"{flag} {value} is not supported; these are: {', '.join(sorted(meanings))}")
    return meanings[value]


def _settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """Of a JSON flag, whose keys may be spelled with dashes. A null asks for the default."""
    return {key.replace("-", "_"): value for key, value in config.items() if value is not None}


def _all2all_backend(name: str, args: argparse.Namespace, findings: Findings) -> str:
    ours = {"allgather_reducescatter": "allgather_reducescatter", "all_to_all": "all_to_all"}
    backend = (
        "all_to_all" if name.startswith(_ALL_TO_ALL) or name == "naive" else _choose("--all2all-backend", name, ours)
    )
    if not args.enable_expert_parallel:
        findings.warnings.append("--all2all-backend has no effect without --enable-expert-parallel")
    elif backend != name:
        findings.warnings.append(f"--all2all-backend {name} becomes {backend}")
    return backend


def _eplb_fields(args: argparse.Namespace, findings: Findings) -> dict[str, Any]:
    config = args.eplb_config
    if not args.enable_eplb:
        if config is not None:
            findings.warnings.append("--eplb-config is ignored without --enable-eplb")
        return {}
    sizes = [size for size in (args.tensor_parallel_size, args.data_parallel_size) if size is not None]
    has_one_rank = set(sizes) <= {1} and (sizes or not hasattr(args, "gpu"))  # `plan` tries other layouts
    if not args.enable_expert_parallel or has_one_rank:
        findings.warnings.append("--enable-eplb is ignored: it needs --enable-expert-parallel on several GPUs")
    elif args.deterministic:
        findings.warnings.append("--enable-eplb is ignored under --deterministic: a move changes the last bits of sums")
    if config is None:
        return {}
    if not isinstance(config, dict):
        raise ConfigError(f"--eplb-config: {config!r} is not a JSON object")
    config = _settings_of(config)
    if (communicator := config.pop("communicator", "torch_nccl")) != "torch_nccl":
        findings.warnings.append(f"--eplb-config: the communicator {communicator} is ignored, for torch_nccl")
    return {"eplb_config": config}


def _kv_events_warnings(events: dict[str, Any], caching: bool) -> list[str]:
    if not events.get("enable_kv_cache_events") or not caching:
        return ["--kv-events-config has no effect without enable_kv_cache_events and the prefix cache"]
    if "max_queue_size" in events:
        return ["--kv-events-config: max_queue_size has no effect, since only hwm limits what waits"]
    return []


def _kv_transfer(given: dict[str, Any], findings: Findings) -> dict[str, Any]:
    config = _settings_of(given)
    if config.get("kv_connector") not in ("NixlConnector", "MooncakeConnector"):
        raise ConfigError(
            f"--kv-transfer-config: the kv_connector {config.get('kv_connector')} is not supported, only NixlConnector "
            "and MooncakeConnector. For host memory, there is --kv-offloading-size"
        )
    unused = [key for key in _UNUSED_TRANSFER_KEYS if config.pop(key, None) is not None]
    if isinstance(extra := config.get("kv_connector_extra_config"), dict):
        extra = config["kv_connector_extra_config"] = _settings_of(extra)
        unused += [key for key in _UNUSED_CONNECTOR_KEYS if extra.pop(key, None) is not None]
    if unused:
        findings.warnings.append(f"These keys of --kv-transfer-config have no effect here: {', '.join(unused)}")
    if config["kv_connector"] == "MooncakeConnector":
        findings.warnings.append("Mooncake listens on every interface, and asks for no key: keep this network private")
    return config


def _speculative_fields(args: argparse.Namespace, findings: Findings) -> dict[str, Any]:
    config = _settings_of(args.speculative_config or {})
    for name, key in _SPECULATIVE_SHORTCUTS.items():
        if (value := getattr(args, name)) is not None and config.setdefault(key, value) != value:
            raise ConfigError(f"--{name.replace('_', '-')} {value} contradicts the {key} of --speculative-config")
    if not config:
        return {}
    if config.get("model") == "":
        raise ConfigError("--speculative-config: the model is empty; leave it out for the checkpoint's own drafter")
    method = config.pop("method", "ngram" if config.get("model") in ("ngram", "[ngram]") else None)
    if str(method).endswith("_mtp"):
        method = "mtp"
    methods = DrafterSpec.methods()
    if method not in (None, *methods):
        raise ConfigError(f"--speculative-config: the method {method} is not supported, only {', '.join(methods)}")
    fields = {"num_speculative_tokens": config.pop("num_speculative_tokens", 1), "speculative_method": method}
    if (model := config.pop("model", None)) is not None and not _is_same_model(model, args.model_name or args.model):
        fields |= {"speculative_model": model, "speculative_revision": config.pop("revision", None)}
    if config:
        findings.warnings.append(f"These keys of --speculative-config have no effect here: {', '.join(config)}")
    return fields


def _is_same_model(one: object, other: str | None) -> bool:
    """A folder has many spellings."""
    if not isinstance(one, str) or other is None:
        return False
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _profiler_fields(args: argparse.Namespace) -> dict[str, Any]:
    if not (config := args.profiler_config):
        return {}
    if config.get("profiler", "torch") != "torch" or "torch_profiler_dir" not in config:
        raise ConfigError("--profiler-config supports the torch profiler only, and needs torch_profiler_dir")
    return {"profile_dir": config["torch_profiler_dir"]}


def _logging_fields(args: argparse.Namespace) -> dict[str, Any]:
    if others := (args.logging_config or {}).keys() - {"formatter"}:
        raise ConfigError(f"--logging-config supports only formatter, not {', '.join(sorted(others))}")
    return {"log_format": log_format(args)}


def _quantization(args: argparse.Namespace) -> str | None:
    """The `quant_method` that the flag asks for."""
    if not args.quantization or args.quantization.lower() == "none":
        return None
    return _choose("--quantization", args.quantization.replace("_", "-"), _QUANTIZATIONS)


def _check_quantization(name: str, wanted: str, config: EngineConfig) -> None:
    """vLLM would quantize an unquantized checkpoint while loading it; serving it as it is would be a silent change."""
    folder = locate(config.model, config.revision, config.download_dir)
    held = read_config(folder, config.hf_overrides).quantization.method or "unquantized"
    if held != wanted:
        raise ConfigError(f"--quantization {name}, but the checkpoint is {held}; weights are served as they are stored")
