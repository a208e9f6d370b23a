"""What a GPU rank does before it serves: compile every kernel, measure the working memory, capture the graphs."""

import logging
import time

import torch
from msgspec.structs import replace

from mlaserve.models.errors import ConfigError
from mlaserve.server.ipc.wire import Agree
from mlaserve.server.memory.sizing import GIB
from mlaserve.server.runner import dummy
from mlaserve.server.runner.fallback import give_up_graphs
from mlaserve.server.runner.graphs import graph_shapes
from mlaserve.server.runner.inputs import longest_expanded
from mlaserve.server.runner.runner import Runner

logger = logging.getLogger(__name__)

_RESERVE_BYTES = 5 * GIB // 4  # always left free: for steps of other sizes, and for the driver's copies of the graphs
_ABSORBED_PAIRS = 2**26  # (query, key, head): about the attention that costs a layer as much as launching it does


def compile_kernels(runner: Runner) -> None:
    started = time.monotonic()
    with runner.model.ops.compiling():
        for plan in dummy.every_variant(runner):
            runner.launch(plan)
    logger.info("kernels ready in %.1f s", time.monotonic() - started)


def spare_memory(runner: Runner, free_at_start: int) -> int:
    """Bytes left for the KV cache, found by running the largest steps on a cache of one page.

    As in vLLM, the share of the GPU counts a step's tensors. The gaps between them only have to fit the card.
    """
    tensors = []
    with_gaps = []
    mixed = dummy.dummy_plan(runner, 0, graph=graph_shapes(runner.limits)[-1])
    for plan in (dummy.largest_prefill(runner), dummy.largest_decode(runner), *[mixed] * bool(runner.graphs)):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        reserved = torch.cuda.memory_reserved()
        runner.launch(plan)
        torch.cuda.synchronize()
        tensors.append(torch.cuda.max_memory_allocated() - allocated)
        with_gaps.append(max(torch.cuda.max_memory_reserved() - reserved, tensors[-1]))
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()

    def working(peaks: list[int]) -> int:
        return max(peaks) + (max(peaks[1:]) if runner.graphs else 0)  # the graphs have a pool of their own

    logger.info("steps need up to %.2f GiB of working memory", working(tensors) / GIB)
    config = runner.config
    fitting = free - working(with_gaps) - _RESERVE_BYTES
    if config.kv_cache_memory_bytes:
        if config.kv_cache_memory_bytes > fitting and not config.num_gpu_blocks_override:
            raise ConfigError(
                f"--kv-cache-memory-bytes {config.kv_cache_memory_bytes:,} does not fit: beside the weights and the "
                f"steps' working memory, {runner.model.device} has {max(fitting, 0):,} bytes left"
            )
        return config.kv_cache_memory_bytes
    allowed = int(total * config.gpu_memory_utilization) - (free_at_start - free)
    if free < allowed and not config.num_gpu_blocks_override:
        logger.warning("other programs leave only %.1f GiB of the GPU free, so the KV cache is smaller", free / GIB)
    return min(allowed - working(tensors), fitting)


@torch.inference_mode()
def capture_graphs(runner: Runner, agree: Agree) -> None:
    if not runner.graphs:
        return
    started = time.monotonic()
    shapes = graph_shapes(runner.limits)
    model = runner.model
    for shape in reversed(shapes):
        inputs = runner.inputs(dummy.dummy_plan(runner, 0, graph=shape), runner.graphs.inputs)
        captured = True
        try:
            runner.graphs.capture(shape, inputs, runner.step)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            logger.error("capturing the graph for %s failed: %s", shape, error)
            captured = False
        if not agree(int(captured)):
            give_up_graphs(runner)
            return
    torch.cuda.empty_cache()
    rows, tokens = (tuple(shape.size for shape in shapes if shape.mixed == mixed) for mixed in (False, True))
    pairs = 2**62
    if longest_expanded(model):  # otherwise an eager step would attend as the graph does
        pairs = _ABSORBED_PAIRS // max(shape.heads for shape in model.paged_shapes)
    runner.limits = replace(runner.limits, buckets=rows, token_buckets=tokens, graph_pairs=pairs)
    logger.info("%d graphs captured in %.1f s", len(shapes), time.monotonic() - started)
