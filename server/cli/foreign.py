"""vLLM's flags that have no counterpart here: harmless ones are named, others get a warning each, or are refused."""

import argparse
from typing import Any, NamedTuple

from mlaserve.server.cli.findings import Findings

# They pick among vLLM's own kernels, compilers and caches, concern images, or no longer do anything there.
_HARMLESS_SWITCHES = """
    disable-log-requests language-model-only disable-cascade-attn use-tqdm-on-load
    disable-frontend-multiprocessing disable-sliding-window disable-hybrid-kv-cache-manager use-v2-block-manager
    skip-mm-profiling enable-flashinfer-autotune trust-remote-code
"""
_HARMLESS_VALUES = """
    swap-space max-seq-len-to-capture compilation-config,-cc,-O optimization-level attention-backend attention-config
    moe-backend linear-backend kernel-config performance-mode cuda-graph-sizes cudagraph-capture-sizes
    max-cudagraph-capture-size num-scheduler-steps prefix-caching-hash-algo model-loader-extra-config max-log-len
    guided-decoding-backend mm-encoder-tp-mode limit-mm-per-prompt mm-processor-cache-gb mm-processor-cache-type
"""


class _Ignored(NamedTuple):
    instead: str  # what happens here
    same: tuple[bool | str, ...] = ()  # the values that ask for just that; booleans make it a switch


_NO_RAY = "Ray is not used; start each machine yourself, with --nnodes and --node-rank"
_PARTIAL_PREFILLS = "only --long-prefill-token-threshold limits how prompts share a step"
_TURNS = "context-parallel ranks take turns token by token"
_SNAPSHOTS = "the prefix cache keeps a recurrent state at the ends of some pages"
# They change what vLLM does in a way that an operator or a client can see.
_IGNORED = {
    "enable-dbo": _Ignored("a step is one batch, whose expert exchange overlaps with no other's compute", (False,)),
    "async-scheduling": _Ignored("the next step is always planned while one runs", (True,)),
    "enable-chunked-prefill": _Ignored("long prompts are always computed in chunks", (True,)),
    "max-num-partial-prefills": _Ignored(_PARTIAL_PREFILLS),
    "max-long-partial-prefills": _Ignored(_PARTIAL_PREFILLS),
    "calculate-kv-scales": _Ignored("an FP8 KV cache always computes a scale for each token", (True,)),
    "distributed-executor-backend": _Ignored(_NO_RAY, ("mp", "uni")),
    "data-parallel-backend,-dpb": _Ignored(_NO_RAY, ("mp",)),
    "max-parallel-loading-workers": _Ignored("all ranks load their weights at once"),
    "additional-config": _Ignored("there are no platform plug-ins to read it", ("{}",)),
    "config-format": _Ignored("the model is always read from config.json", ("auto", "hf")),
    "code-revision": _Ignored("no checkpoint's code is ever run"),
    "structured-outputs-config": _Ignored("llguidance enforces formats, and only --reasoning-parser names a parser"),
    "api-server-count,-asc": _Ignored("one API process serves all requests", ("1",)),
    "stream-interval": _Ignored("each token is an event of its own", ("1",)),
    "enable-prompt-tokens-details": _Ignored("usage always has prompt_tokens_details", (True,)),
    "enable-request-id-headers": _Ignored("responses always carry X-Request-Id", (True,)),
    "disable-fastapi-docs": _Ignored("/openapi.json is served, behind --api-key; there is no /docs", (False,)),
    "allow-credentials": _Ignored("browsers may not send cookies from another origin", (False,)),
    "allowed-methods": _Ignored("the --allowed-origins may use every route"),
    "allowed-headers": _Ignored("the --allowed-origins may send any header"),
    "enable-mfu-metrics": _Ignored("/metrics has no estimates of FLOPs or bytes moved", (False,)),
    "cp-kv-cache-interleave-size": _Ignored(_TURNS, ("1",)),
    "dcp-kv-cache-interleave-size": _Ignored(_TURNS, ("1",)),
    "dcp-comm-backend": _Ignored("context-parallel ranks merge their results through one all-to-all", ("a2a",)),
    "expert-placement-strategy": _Ignored("each rank starts with neighbouring experts", ("linear",)),
    "mamba-cache-mode": _Ignored(_SNAPSHOTS, ("align",)),
    "mamba-block-size": _Ignored(_SNAPSHOTS),
    "mamba-ssm-cache-dtype": _Ignored("a recurrent state is always float32", ("auto", "float32")),
    "log-level": _Ignored("the log's level is always INFO", ("INFO", "info")),
    "uvicorn-log-level": _Ignored("uvicorn logs only warnings and errors", ("warning",)),
    "disable-uvicorn-access-log": _Ignored("only --enable-log-requests logs requests", (True,)),
}

_REFUSED_SWITCHES = """
    enable-lora enable-prompt-embeds enable-sleep-mode data-parallel-hybrid-lb data-parallel-external-lb
    return-tokens-as-token-ids enable-force-include-usage trust-request-chat-template
    exclude-tools-when-tool-choice-none
"""
# With the values that ask for nothing.
_REFUSED_VALUES: dict[str, tuple[str, ...]] = {
    "pipeline-parallel-size,-pp": ("1",),
    "prefill-context-parallel-size,-pcp": ("1",),
    "cpu-offload-gb": ("0", "0.0"),
    "kv-offloading-backend": ("native",),
    "logprobs-mode": ("raw_logprobs",),
    "response-role": ("assistant",),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "model-impl": ("auto", "vllm"),
    "data-parallel-rank": (),
    **dict.fromkeys(["lora-modules", "max-loras", "max-lora-rank", "logits-processors", "rope-scaling"], ()),
    **dict.fromkeys(["middleware", "tool-parser-plugin", "uds", "root-path", "hf-token"], ()),
}
_LISTS = ("cuda-graph-sizes", "cudagraph-capture-sizes", "lora-modules", "logits-processors")


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    switches = (_HARMLESS_SWITCHES + _REFUSED_SWITCHES).split()
    values = [*_HARMLESS_VALUES.split(), *_REFUSED_VALUES]
    for entry, ignored in _IGNORED.items():
        (switches if ignored.same in ((True,), (False,)) else values).append(entry)
    for entry in switches:
        parser.add_argument(f"--{entry}", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for entry in values:
        shape: dict[str, Any] = {"nargs": "+"} if entry in _LISTS else {"metavar": "JSON"}  # which lets a file nest it
        parser.add_argument(*f"--{entry}".split(","), **shape, help=argparse.SUPPRESS)


def check_foreign_flags(args: argparse.Namespace, findings: Findings) -> None:
    for entry, allowed in (_REFUSED_VALUES | dict.fromkeys(_REFUSED_SWITCHES.split(), ())).items():
        flag, value = _as_typed(args, entry)
        if value and value not in allowed:
            findings.faults.append(f"{flag} is not supported" + (f", except as {allowed[0]}" if allowed else ""))
    harmless = []
    for entry in [*(_HARMLESS_SWITCHES + _HARMLESS_VALUES).split(), *_IGNORED]:
        flag, value = _as_typed(args, entry)
        if value is None:
            continue
        if entry in _IGNORED and value not in _IGNORED[entry].same:
            findings.warnings.append(f"{flag} is ignored: {_IGNORED[entry].instead}")
        else:
            harmless.append(flag)
    if harmless:
        findings.warnings.append(f"These flags have no effect here: {', '.join(harmless)}")


def _as_typed(args: argparse.Namespace, entry: str) -> tuple[str, Any]:
    name = entry.partition(",")[0]
    value = getattr(args, name.replace("-", "_"), None)
    return f"--no-{name}" if value is False else f"--{name}", value
