"""Settles the dtype, the batch limits and the size of the KV cache."""

import logging

import torch

from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.server.config import FIT_MEMORY, EngineConfig
from mlaserve.server.ipc.wire import Limits

logger = logging.getLogger(__name__)

GIB = 2**30
CPU_KV_BYTES = 4 * GIB
MOST_SLOTS = 2**31 - 1  # slots are int32
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_dtype(config: EngineConfig, model: ModelConfig, gpu: bool) -> torch.dtype:
    name = model.dtype if config.dtype == "auto" else config.dtype
    if name not in _DTYPES:
        raise ConfigError(f"the checkpoint's dtype {name!r} is not supported; pass --dtype {'|'.join(_DTYPES)}")
    if config.dtype == "auto" and name == "float32" and gpu:
        logger.info("the checkpoint is float32; serving it in bfloat16 (--dtype float32 keeps it)")
        return torch.bfloat16
    return _DTYPES[name]


def batch_limits(config: EngineConfig, model: ModelConfig, gpu: bool) -> Limits:
    """With one page, and the longest context that may be wanted: `fit_context` settles both."""
    width = 1 + config.num_speculative_tokens
    seqs = config.max_num_seqs or (1024 // width if gpu else 256)
    tokens = config.max_num_batched_tokens or max(8192 if gpu else 2048, seqs * width)
    if tokens < width:
        raise ConfigError(f"--max-num-batched-tokens must be at least {width}, to hold one token and its drafts")
    if config.max_num_seqs and seqs * width > tokens:
        logger.warning("--max-num-batched-tokens %d lets only %d sequences run at once", tokens, tokens // width)
    wanted = None if config.max_model_len == FIT_MEMORY else config.max_model_len
    return Limits(wanted or model.max_positions, min(seqs, tokens // width), tokens, pages=1, buckets=())


def cpu_pages(config: EngineConfig, limits: Limits, bytes_per_token: int) -> int:
    """What the flags could use, within the cap; but a context that was asked for by name gets its room."""
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes // (bytes_per_token * config.block_size)
    per_request = -(-limits.max_model_len // config.block_size)
    pages = min(limits.max_seqs * per_request, CPU_KV_BYTES // (bytes_per_token * config.block_size))
    return max(pages, per_request if config.max_model_len == limits.max_model_len else 1)


def fit_context(config: EngineConfig, limits: Limits, pages: int) -> int:
    """One request of the longest context must fit the pool by itself, or it could never finish."""
    tokens = max(pages, 0) * config.block_size
    if tokens >= limits.max_model_len:
        return limits.max_model_len
    if not tokens or config.max_model_len == limits.max_model_len:
        more = "--kv-cache-memory-bytes" if config.kv_cache_memory_bytes else "--gpu-memory-utilization"
        raise ConfigError(
            f"the KV cache holds {tokens:,} tokens, too few for a context of {limits.max_model_len:,}. Lower "
            f"--max-model-len or --max-num-batched-tokens, raise {more}, or use --kv-cache-dtype fp8"
        )
    level = logging.INFO if config.max_model_len == FIT_MEMORY else logging.WARNING
    logger.log(
        level,
        "the context is limited to the KV cache's %s tokens, of the model's %s",
        f"{tokens:,}",
        f"{limits.max_model_len:,}",
    )
    return tokens
