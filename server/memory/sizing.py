"""Settles the dtype, the batch limits and the size of the KV cache."""

import logging
from typing import NamedTuple

import torch

from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import MOST_GATHERED_TOKENS
from mlaserve.models.state import Recurrent, StateLayout, StateSettings
from mlaserve.server.config import FIT_MEMORY, EngineConfig
from mlaserve.server.ipc.wire import Limits

logger = logging.getLogger(__name__)

GIB = 2**30
CPU_KV_BYTES = 4 * GIB
_MOST_KV_SLOTS = 2**31 - 1  # they are int32
_SNAPSHOTS_PER_REQUEST = 3  # at its prompt's end, its latest, and one being taken
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_dtype(config: EngineConfig, model: ModelConfig, gpu: bool) -> torch.dtype:
    name = model.dtype if config.dtype == "auto" else config.dtype
    if name not in _DTYPES:
        raise ConfigError(f"the checkpoint's dtype {name!r} is not supported; pass --dtype {'|'.join(_DTYPES)}")
    if config.dtype == "auto" and name == "float32" and gpu:
        logger.info("the checkpoint is float32; serving it in bfloat16 (--dtype float32 keeps it)")
        return torch.bfloat16
    return _DTYPES[name]


class PoolSizes(NamedTuple):
    pages: int
    state_slots: int


def state_layout(config: EngineConfig, model: ModelConfig, dtype: torch.dtype, tp: int, dcp: int = 1) -> StateLayout:
    model.check_dcp(dcp, drafting=config.num_speculative_tokens > 0)
    settings = StateSettings(
        tp=tp,
        dtype=str(dtype).removeprefix("torch."),
        fp8_cache=config.kv_cache_dtype == "fp8",
        page_size=config.block_size * dcp,
        drafts=config.num_speculative_tokens,
        wide_cache=config.kv_cache_dtype in ("bfloat16", "float16"),
        dcp=dcp,
    )
    layout = model.state_layout(settings)
    if any(isinstance(state, Recurrent) for layer in layout.layers[len(model.layers) :] for state in layer):
        raise ConfigError("this model's drafter keeps a recurrent state, with which speculation is not supported")
    return layout


def batch_limits(config: EngineConfig, model: ModelConfig, gpu: bool) -> Limits:
    """With one page, and the longest context that may be wanted: `fit_context` settles both."""
    drafts = config.num_speculative_tokens
    decode_len = 1 + drafts
    seqs = config.max_num_seqs or (1024 // decode_len if gpu else 256)
    tokens = config.max_num_batched_tokens or max(8192 if gpu else 2048, seqs * decode_len)
    if tokens < decode_len:
        raise ConfigError(f"--max-num-batched-tokens must be at least {decode_len}, to hold one token and its drafts")
    if config.max_num_seqs and seqs * decode_len > tokens:
        logger.warning("--max-num-batched-tokens %d lets only %d sequences run at once", tokens, tokens // decode_len)
    wanted = None if config.max_model_len == FIT_MEMORY else config.max_model_len
    drafter = model.drafter if drafts else None
    return Limits(
        max_model_len=wanted or model.max_positions,
        max_seqs=min(seqs, tokens // decode_len),
        max_tokens=tokens,
        pages=1,
        buckets=(),
        draft_lookahead=drafter.lookahead() if drafter else 0,
        draft_positions=drafter.positions_ahead(drafts) if drafter else 0,
        graph_tokens=MOST_GATHERED_TOKENS if config.decode_context_parallel_size > 1 else 0,
    )


def divide_memory(config: EngineConfig, limits: Limits, state: StateLayout, nbytes: int) -> PoolSizes:
    """State slots get what the running requests and their snapshots could use, up to half. Pages get the rest.

    A context that was asked for by name comes before all slots but one.
    """
    slots = _wanted_slots(config, limits, state)
    if slots:
        for_slots = min(nbytes // 2, nbytes - _least_page_bytes(config, limits, state))
        slots = min(slots, max(for_slots // state.slot_bytes, 1))
    if state.page_bytes:
        pages = max(nbytes - slots * state.slot_bytes, 0) // state.page_bytes
    else:  # pages then only name the prefixes of snapshots
        pages = limits.max_seqs * _pages_per_request(limits, state)
    return PoolSizes(pages, slots)


def settle_pages(config: EngineConfig, pages: int) -> int:
    return min(config.num_gpu_blocks_override or pages, _MOST_KV_SLOTS // config.page_size)


def cpu_memory(config: EngineConfig, limits: Limits, state: StateLayout) -> int:
    """What the flags could use, within the cap; but a context that was asked for by name gets its room."""
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    per_request = _pages_per_request(limits, state) * state.page_bytes
    for_pages = max(min(limits.max_seqs * per_request, CPU_KV_BYTES), _least_page_bytes(config, limits, state))
    for_slots = min(_wanted_slots(config, limits, state) * state.slot_bytes, CPU_KV_BYTES)
    return max(for_pages, for_slots) + for_slots


def _pages_per_request(limits: Limits, state: StateLayout) -> int:
    return -(-limits.max_model_len // state.settings.page_size)


def _least_page_bytes(config: EngineConfig, limits: Limits, state: StateLayout) -> int:
    named = config.max_model_len == limits.max_model_len
    return (_pages_per_request(limits, state) if named else 1) * state.page_bytes


def _wanted_slots(config: EngineConfig, limits: Limits, state: StateLayout) -> int:
    snapshots = _SNAPSHOTS_PER_REQUEST if config.caches_prefixes else 0
    return limits.max_seqs * (1 + snapshots) if state.slot_bytes else 0


def fit_context(config: EngineConfig, limits: Limits, pages: int) -> int:
    """One request of the longest context must fit the pool by itself, or it could never finish."""
    tokens = max(pages, 0) * config.page_size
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
