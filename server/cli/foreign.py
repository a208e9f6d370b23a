"""vLLM's flags that have no counterpart here: harmless ones are logged, and the others refused."""

import argparse
import logging

from mlaserve.models.errors import ConfigError

logger = logging.getLogger(__name__)

_IGNORED_SWITCHES = """
    trust-remote-code async-scheduling disable-log-requests language-model-only enable-chunked-prefill
    disable-custom-all-reduce disable-uvicorn-access-log enable-prompt-tokens-details enable-request-id-headers
    disable-cascade-attn disable-fastapi-docs calculate-kv-scales enable-eplb enable-dbo use-tqdm-on-load
    disable-frontend-multiprocessing allow-credentials disable-sliding-window enable-mfu-metrics
    disable-hybrid-kv-cache-manager use-v2-block-manager skip-mm-profiling enable-flashinfer-autotune
"""
_IGNORED_VALUES = """
    swap-space max-seq-len-to-capture compilation-config,-cc,-O distributed-executor-backend attention-backend
    attention-config moe-backend additional-config tokenizer-mode uvicorn-log-level max-log-len
    api-server-count,-asc cuda-graph-sizes cudagraph-capture-sizes max-cudagraph-capture-size num-scheduler-steps
    stream-interval max-num-partial-prefills max-long-partial-prefills
    prefix-caching-hash-algo model-loader-extra-config max-parallel-loading-workers
    config-format eplb-config guided-decoding-backend structured-outputs-config chat-template-content-format
    mm-encoder-tp-mode limit-mm-per-prompt mm-processor-cache-gb mm-processor-cache-type data-parallel-backend,-dpb
    optimization-level allowed-methods allowed-headers kernel-config performance-mode code-revision
"""
_REFUSED_SWITCHES = """
    enable-lora enable-prompt-embeds enable-sleep-mode data-parallel-hybrid-lb data-parallel-external-lb
    return-tokens-as-token-ids enable-force-include-usage trust-request-chat-template
    exclude-tools-when-tool-choice-none
"""
# With the values that ask for nothing.
_REFUSED_VALUES: dict[str, tuple[str, ...]] = {
    "pipeline-parallel-size,-pp": ("1",),
    "decode-context-parallel-size,-dcp": ("1",),
    "prefill-context-parallel-size,-pcp": ("1",),
    "cpu-offload-gb": ("0", "0.0"),
    "logprobs-mode": ("raw_logprobs",),
    "response-role": ("assistant",),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "model-impl": ("auto", "vllm"),
    **dict.fromkeys(["kv-transfer-config", "kv-events-config", "data-parallel-rank"], ()),
    **dict.fromkeys(["lora-modules", "max-loras", "max-lora-rank", "logits-processors", "rope-scaling"], ()),
    **dict.fromkeys(["middleware", "tool-parser-plugin", "uds", "root-path", "speculative-model", "hf-token"], ()),
}


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    for entry in (_IGNORED_SWITCHES + _REFUSED_SWITCHES).split():
        parser.add_argument(f"--{entry}", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for entry in [*_IGNORED_VALUES.split(), *_REFUSED_VALUES]:
        several = entry in ("cuda-graph-sizes", "cudagraph-capture-sizes", "lora-modules", "logits-processors")
        parser.add_argument(*f"--{entry}".split(","), nargs="+" if several else None, help=argparse.SUPPRESS)


def check_foreign_flags(args: argparse.Namespace) -> None:
    def given(entry: str) -> tuple[str, object]:
        name = entry.partition(",")[0]
        return name, getattr(args, name.replace("-", "_"), None)

    for entry, harmless in (_REFUSED_VALUES | dict.fromkeys(_REFUSED_SWITCHES.split(), ())).items():
        name, value = given(entry)
        if value and value not in harmless:
            raise ConfigError(f"--{name} is not supported" + (f", except as {harmless[0]}" if harmless else ""))
    ignored = [given(entry) for entry in (_IGNORED_SWITCHES + _IGNORED_VALUES).split()]
    if typed := [f"--{'no-' if value is False else ''}{name}" for name, value in ignored if value is not None]:
        logger.warning("These flags have no effect here: %s", ", ".join(typed))
