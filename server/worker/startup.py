"""From a configuration to a rank that is ready to serve."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress as Bar

from mlaserve.kernels.ops import Ops
from mlaserve.models.builder import Builder
from mlaserve.models.checkpoint import Progress
from mlaserve.models.errors import ConfigError
from mlaserve.models.loader import fill, open_checkpoint
from mlaserve.models.mesh import Mesh
from mlaserve.models.model import Model
from mlaserve.server.checks.selfcheck import SelfCheck
from mlaserve.server.checks.verify import hand_in
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.wire import Agree, Limits
from mlaserve.server.memory import sizing
from mlaserve.server.memory.blocks import block_formats
from mlaserve.server.memory.capacity import Planner
from mlaserve.server.memory.host import check_host_memory, host_blocks
from mlaserve.server.memory.sizing import GIB
from mlaserve.server.process.checkpoints import draft_folder, served_model
from mlaserve.server.runner import warmup
from mlaserve.server.runner.fallback import fall_back
from mlaserve.server.runner.graphs import Graphs
from mlaserve.server.runner.host import HostMemory
from mlaserve.server.runner.isolation import isolated
from mlaserve.server.runner.runner import Runner
from mlaserve.server.worker.shares import sample_from_shares

logger = logging.getLogger(__name__)

Announce = Callable[[str], object]  # names the phase that a rank enters, or has made progress in
_LOG_SECONDS = 10  # between two lines about a long phase


def load_model(
    config: EngineConfig, folder: Path, device: torch.device, mesh: Mesh, ops: Ops, announce: Announce = str
) -> tuple[Model, Limits]:
    """Whatever can be refused without reading a weight is refused first."""
    spec = served_model(config, folder)
    gpu = device.type != "cpu"
    draft = config.num_speculative_tokens > 0
    dtype = sizing.choose_dtype(config, spec, gpu)
    limits = sizing.batch_limits(config, spec, gpu)
    if device.type == "cuda":
        Planner(config, spec, dtype, limits, torch.cuda.get_device_properties(device).total_memory).check()
    real = config.load_format != "dummy" and device.type != "meta"
    checkpoint = open_checkpoint(folder, spec, draft, draft_folder(config)) if real else None
    started = time.monotonic()
    allocated = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    headers = checkpoint.headers if checkpoint else None
    build = Builder(spec, mesh, ops, device, dtype, headers, limits.max_model_len, limits.max_tokens)
    model = Model(build, draft)
    with _progress(announce, shown=mesh.world.index == config.first_rank) as progress:
        stored = fill(build, checkpoint, progress, config.safetensors_load_strategy)
    # A GPU's own count, which takes in the rotary table and the dispatch buffers too.
    held = torch.cuda.memory_allocated(device) - allocated if device.type == "cuda" else build.nbytes
    if stored:
        logger.info(
            "%s: %s bytes (%.2f GiB) on %s for %s bytes of %s weights (%+.1f%%), loaded in %.1f s",
            *(spec.model_type, f"{held:,}", held / GIB, device, f"{stored:,}", "stored" if real else "random"),
            *(100 * (held / stored - 1), time.monotonic() - started),
        )
    return model, limits


def start(
    config: EngineConfig,
    folder: Path,
    device: torch.device,
    mesh: Mesh,
    ops: Ops,
    agree: Agree = int,
    announce: Announce = str,
) -> Runner:
    gpu = device.type == "cuda"
    free_at_start = torch.cuda.mem_get_info(device)[0] if gpu else 0
    if config.kv_offloading_size and device.type != "meta":
        check_host_memory(config, int(config.kv_offloading_size * GIB) // config.tensor_parallel_size)
    try:
        if gpu:
            mesh.open_communicators(device)
        announce("loading weights")
        model, limits = load_model(config, folder, device, mesh, ops, announce)
        agree(0)  # loading may take one rank far longer than a collective would wait
        if gpu and mesh.world.handle is not None:
            from mlaserve.server.worker.peers import link_peers  # which needs Triton

            announce("trying the collectives over peer memory")
            link_peers(model, config, agree)
        runner = Runner(model, config, limits)
        if gpu and not config.enforce_eager:
            runner.graphs = Graphs(model, limits, runner.decode_len)  # before the KV cache takes what is left
        if config.uses_host_memory and device.type != "meta":
            runner.host = HostMemory(block_formats(model.config, runner.state_layout.settings), mesh.tp, device)
        _compile(runner, agree, announce)
        announce("sizing the KV cache")
        _allocate_cache(runner, agree, free_at_start)
        if runner.host:
            announce("allocating host memory")
            _allocate_host(runner, runner.host, agree)
        if torch.version.hip:  # there a kernel depends on whether its tensors pass 2 GiB, as the cache now may
            _compile(runner, agree, announce)
        _check_and_capture(runner, folder, agree, announce)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"{device} ran out of memory while starting. Lower --max-num-batched-tokens, --max-num-seqs or "
            f"--gpu-memory-utilization, or stop what else is using it. {error}"
        ) from error
    if runner.experts:
        runner.experts.forget_load()  # of made-up steps
    gc.collect()
    gc.freeze()
    return runner


def _allocate_cache(runner: Runner, agree: Agree, free_at_start: int) -> None:
    config = runner.config
    limits = runner.limits
    state = runner.state_layout
    if runner.model.device.type == "cuda":
        nbytes = warmup.spare_memory(runner, free_at_start)
    else:
        nbytes = sizing.cpu_memory(config, limits, state)
    sizes = sizing.divide_memory(config, limits, state, nbytes)
    pages = agree(sizing.settle_pages(config, sizes.pages))
    slots = agree(sizes.state_slots)
    max_model_len = sizing.fit_context(config, limits, pages)
    runner.limits = replace(limits, pages=pages, state_slots=slots, max_model_len=max_model_len)
    runner.allocate(pages, slots)
    logger.info("KV cache: %s tokens, %.2f GiB", f"{pages * config.page_size:,}", pages * state.page_bytes / GIB)
    if slots:
        logger.info("state slots: %d, %.2f GiB", slots, slots * state.slot_bytes / GIB)


def _allocate_host(runner: Runner, host: HostMemory, agree: Agree) -> None:
    config = runner.config
    blocks = host_blocks(config, runner.limits, host.formats)
    nbytes = sum(count * host.formats[pool].stripe_bytes for pool, count in blocks.items())
    check_host_memory(config, nbytes)
    agree(0)
    host.allocate(blocks)
    agree(0)  # pinning may take one rank far longer than a collective would wait
    runner.limits = replace(
        runner.limits, host_pages=blocks["pages"], host_snapshots=blocks["state_slots"], step_loads=host.staged_pages
    )
    logger.info(
        "KV cache in host memory: %s tokens%s, %.2f GiB for each replica",
        f"{blocks['pages'] * config.page_size:,}",
        f" and {blocks['state_slots']} snapshots" if blocks["state_slots"] else "",
        nbytes * config.tensor_parallel_size / GIB,
    )


def _compile(runner: Runner, agree: Agree, announce: Announce) -> None:
    """On a GPU. A kernel that cannot be built or loaded on any rank sends all of them to the generic ones."""
    if runner.model.device.type != "cuda":
        return
    announce("compiling kernels")
    failure = None
    try:
        with isolated(runner):
            warmup.compile_kernels(runner)
    except (torch.OutOfMemoryError, ConfigError):
        raise
    except Exception as error:
        failure = error
    if not agree(int(failure is None)):
        if fall_back(runner, f"a kernel cannot be built: {failure!r}" if failure else "another rank's kernel failed"):
            _compile(runner, agree, announce)
        elif failure:
            raise failure
        else:
            agree(0)  # the failing rank ends the engine


def _check_and_capture(runner: Runner, folder: Path, agree: Agree, announce: Announce) -> None:
    config = runner.config
    check = SelfCheck(runner, agree)
    layers = []
    checked = (config.self_check or config.verify) and runner.model.device.type != "meta"
    if checked:
        announce("checking the kernels")
        check.kernels(lambda: _compile(runner, agree, announce))
        announce("checking the collectives")
        check.collectives()
        announce("comparing with the checkpoint")
        with runner.experts.displaced() if runner.experts else nullcontext():
            if config.verify:
                layers = check.whole_model(folder, _layer_progress(announce, len(runner.model.layers)))
            else:
                check.checkpoint()
    announce("capturing graphs")
    sample_from_shares(runner, agree)
    warmup.capture_graphs(runner, agree)
    if checked:
        announce("checking the graphs")
        check.graphs()
        check.log()
    if config.verify:
        hand_in(runner, agree, check.findings, layers)
    runtime = getattr(runner.model.ops, "runtime", None)
    if runtime and runtime.tuning.untuned and not runtime.tuning.generic:
        logger.info(
            "%d of %d kernel shapes run on default launch parameters; `mlaserve tune` with the same flags tunes them",
            *(runtime.tuning.untuned, len(runtime.tuning.picked)),
        )
        for line in runtime.tuning.slow_paths():
            logger.warning("slow path: %s", line)


def _layer_progress(announce: Announce, layers: int) -> Callable[[int], None]:
    logged = time.monotonic()

    def report(layer: int) -> None:
        nonlocal logged
        announce("comparing with the checkpoint")
        if time.monotonic() > logged + _LOG_SECONDS:
            logger.info("compared layer %d of %d", layer, layers)
            logged = time.monotonic()

    return report


@contextmanager
def _progress(announce: Announce, shown: bool) -> Iterator[Progress]:
    """A bar on a terminal; elsewhere, a line now and then."""
    console = Console(stderr=True)
    with Bar(console=console, disable=not (shown and console.is_terminal), transient=True) as bar:
        task = bar.add_task("Loading weights", total=None)
        logged = time.monotonic()

        def report(done: int, total: int) -> None:
            nonlocal logged
            bar.update(task, completed=done, total=total)
            if time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                announce("loading weights")
                if not console.is_terminal:
                    logger.info("loading weights: %d%%", 100 * done // total)

        yield report
