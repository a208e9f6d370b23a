"""The flags that all commands with a model share, under vLLM's names."""

import argparse
from typing import Any

from mlaserve.server.cli.foreign import add_foreign_flags
from mlaserve.server.cli.settings import engine_fields
from mlaserve.server.cli.values import json_object, json_or_text, size
from mlaserve.server.config import FIT_MEMORY

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_INT: dict[str, Any] = {"type": int, "metavar": "N"}
_SIZE: dict[str, Any] = {"type": size, "metavar": "N"}
_JSON: dict[str, Any] = {"type": json_object, "metavar": "JSON"}
_FILE: dict[str, Any] = {"metavar": "FILE"}
_NAME: dict[str, Any] = {"metavar": "NAME"}
_FOLDER: dict[str, Any] = {"metavar": "DIR"}
_SECONDS: dict[str, Any] = {"type": float, "metavar": "S"}


def _length(text: str) -> int:
    return FIT_MEMORY if text.lower() in ("auto", "-1") else size(text)


# Each flag's spellings, argparse options and help. Defaults belong to the configuration classes.
Flags = dict[str, list[tuple[str, dict[str, Any], str]]]
ENGINE_FLAGS: Flags = {
    "model": [
        ("--model", _NAME, "a folder or a hub name, in place of MODEL"),
        ("--config", _FILE, "a YAML file of flags; typed ones win"),
        ("--revision", _NAME, "a branch, tag or commit on the hub"),
        ("--download-dir", _FOLDER, "where hub files are kept"),
        ("--hf-overrides", _JSON, "changes to config.json"),
        ("--load-format", _NAME, "dummy for random weights; otherwise safetensors are read"),
        ("--safetensors-load-strategy", _NAME, "lazy, eager or prefetch: how the files are read"),
        ("--quantization -q", _NAME, "must agree with the checkpoint, which decides"),
        ("--device", {"choices": ["auto", "cuda", "rocm", "cpu"]}, "cuda covers ROCm (auto)"),
        ("--dtype", _NAME, "auto, bfloat16, float16 or float32 (auto: the checkpoint's)"),
        ("--seed", _INT, "starts the seeds of requests that bring none (0)"),
    ],
    "memory and batching": [
        ("--max-model-len", {"type": _length, "metavar": "N"}, "prompt plus reply; 100K, or auto to fit memory"),
        ("--max-num-seqs", _SIZE, "running sequences per data-parallel replica"),
        ("--max-num-batched-tokens", _SIZE, "tokens per step and group"),
        ("--gpu-memory-utilization", {"type": float, "metavar": "X"}, "share of each GPU, weights included (0.92)"),
        ("--kv-cache-memory-bytes", _SIZE, "the KV cache's size on each GPU, in place of what that share leaves"),
        ("--kv-cache-dtype", _NAME, "auto, fp8, or the model's dtype by name (auto)"),
        ("--block-size", _INT, "tokens per KV page: 16, 32, 64, 128 or 256 (64)"),
        ("--num-gpu-blocks-override", _INT, "KV pages per group, in place of what memory allows"),
        ("--enable-prefix-caching", _SWITCH, "reuse the KV of shared prefixes (on)"),
        ("--kv-offloading-size", {"type": float, "metavar": "GIB"}, "host memory for evicted KV, per replica (none)"),
        ("--kv-events-config", _JSON, 'tell routers what is cached, with {"enable_kv_cache_events": true}'),
        ("--kv-transfer-config", _JSON, "serve one side of a prefill/decode split: kv_connector, kv_role and more"),
        ("--kv-transfer-peers", {"nargs": "+", "metavar": "NET"}, "addresses of the other side (loopback only)"),
        ("--scheduling-policy", _NAME, "fcfs, or priority to follow the requests' own (fcfs)"),
        ("--long-prefill-token-threshold", _SIZE, "the most tokens of one prompt in a step; 0 for no limit"),
        ("--max-logprobs", _INT, "the most alternatives that a request may ask for; -1 for all (20)"),
    ],
    "execution": [
        ("--enforce-eager", _SWITCH, "capture no graphs"),
        ("--deterministic", _SWITCH, "make a request's result independent of its batch"),
        ("--portable-kernels", _SWITCH, "on NVIDIA, run only the kernels that AMD runs, to measure them"),
        ("--self-check", _SWITCH, "test the kernels against their references at the start (on)"),
        ("--tuning-file", _FILE, "launch parameters saved by `mlaserve tune`"),
        ("--speculative-config -sc", _JSON, 'such as {"method": "mtp", "num_speculative_tokens": 1}'),
        ("--spec-method", _NAME, "short for its method: mtp, eagle3 or dspark"),
        ("--spec-model", _NAME, "short for its model: a draft checkpoint"),
        ("--spec-tokens", _INT, "short for its num_speculative_tokens"),
        ("--profile-dir", _FOLDER, "enable /start_profile and /stop_profile, which write traces here"),
        ("--profiler-config", _JSON, "its torch_profiler_dir is --profile-dir"),
        ("--log-format", _NAME, "text, or json for one object a line (text)"),
        ("--logging-config", _JSON, "its formatter is --log-format"),
    ],
    "parallelism": [
        ("--tensor-parallel-size -tp", _INT, "GPUs per attention replica (1)"),
        ("--data-parallel-size -dp", _INT, "attention replicas; experts are spread over all GPUs (1)"),
        ("--decode-context-parallel-size -dcp", _INT, "GPUs of a replica that share out its MLA cache (1)"),
        ("--enable-expert-parallel -ep", _SWITCH, "give each GPU whole experts"),
        ("--all2all-backend", _NAME, "allgather_reducescatter (the default) or all_to_all"),
        ("--enable-eplb", _SWITCH, "move experts between the GPUs to even out their load"),
        ("--eplb-config", _JSON | {"type": json_or_text}, 'such as {"num_redundant_experts": 32}'),
        ("--disable-custom-all-reduce", _SWITCH, "use only RCCL's or NCCL's collectives, never peer memory"),
        ("--distributed-timeout-seconds", _SECONDS, "how long a step, a process or a start may hang (600)"),
        ("--nnodes -n", _INT, "machines, each with an equal share of the ranks (1)"),
        ("--node-rank -r", _INT, "this machine; the one with 0 serves HTTP"),
        ("--master-addr", {"metavar": "HOST"}, "where the others reach machine 0 (127.0.0.1)"),
        ("--master-port", _INT, "and on which port (29501)"),
        ("--headless", _SWITCH, "run ranks only, and answer only health probes"),
        ("--data-parallel-size-local -dpl", _INT, "replicas on this machine, in place of --nnodes"),
        ("--data-parallel-start-rank -dpr", _INT, "this machine's first replica"),
        ("--data-parallel-address -dpa", {"metavar": "HOST"}, "the same as --master-addr"),
        ("--data-parallel-rpc-port -dpp", _INT, "the same as --master-port"),
    ],
}
SERVING_FLAGS: Flags = {
    "text": [
        ("--tokenizer", _NAME, "a folder or a hub name (the model's)"),
        ("--tokenizer-revision", _NAME, "its revision on the hub"),
        ("--tokenizer-mode", _NAME, "the prompts' format: hf, deepseek_v32, _v4, _v41 or kimi_k3 (the model's)"),
        ("--skip-tokenizer-init", _SWITCH, "take and return token ids only"),
        ("--chat-template", _FILE, "a Jinja file, or the template itself"),
        ("--chat-template-content-format", _NAME, "string joins a message's parts for the template (auto)"),
        ("--default-chat-template-kwargs", _JSON, "template variables, unless a request sets them"),
        ("--tool-call-parser", _NAME, "the markup of tool calls (found from the template)"),
        ("--enable-auto-tool-choice", _SWITCH, "always on; with this flag, a model without tool calls is refused"),
        ("--reasoning-parser", _NAME, "return reasoning apart from content"),
        ("--generation-config", _NAME, "sampling defaults: auto for the model's, vllm for none, or a folder"),
        ("--override-generation-config", _JSON, "changes to those defaults"),
    ],
    "HTTP": [
        ("--host", {}, "the address to listen on (MLASERVE_HOST or 127.0.0.1)"),
        ("--port", _INT, "0 picks a free one (8000)"),
        ("--served-model-name", _NAME | {"nargs": "+"}, "what clients call the model (MODEL)"),
        ("--api-key", {"nargs": "+", "metavar": "KEY"}, "keys to demand (MLASERVE_API_KEY or VLLM_API_KEY)"),
        ("--allowed-origins", {"nargs": "+", "metavar": "URL"}, "web pages that may call the server (none)"),
        ("--ssl-certfile", _FILE, "serve HTTPS with this certificate"),
        ("--ssl-keyfile", _FILE, "its private key"),
        ("--ssl-ca-certs", _FILE, "the authorities for clients' certificates"),
        ("--ssl-cert-reqs", {"type": int, "choices": [0, 1, 2]}, "clients' certificates: unused, optional, required"),
        ("--max-num-queued-reqs", _SIZE, "open sequences, beyond which requests get 429 (16384)"),
        ("--shutdown-timeout", _SECONDS, "how long open requests may take after SIGTERM (600)"),
        ("--enable-tokenizer-info-endpoint", _SWITCH, "serve /tokenizer_info"),
        ("--enable-log-requests", _SWITCH, "log a line for each request, without its text"),
        ("--disable-log-stats", _SWITCH, "log no status line"),
        ("--otlp-traces-endpoint", {"metavar": "URL"}, "send OpenTelemetry traces there"),
    ],
}


def add_engine_flags(parser: argparse.ArgumentParser, serving: bool = False) -> None:
    """Add MODEL and every flag. Unless `serving`, those for text and HTTP are accepted but left out of the help."""
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="a folder or a hub name")
    for title, flags in (ENGINE_FLAGS | SERVING_FLAGS).items():
        group = parser.add_argument_group(title)
        for spellings, options, text in flags:
            shown = serving or title in ENGINE_FLAGS
            group.add_argument(*spellings.split(), **options, help=text if shown else argparse.SUPPRESS)
    add_foreign_flags(parser)
    parser.set_defaults(check=engine_fields)
