"""From a folder to a model that is ready to run."""

import re
from pathlib import Path

import torch

from mlaserve.kernels.ops import Ops
from mlaserve.models.builder import Builder
from mlaserve.models.checkpoint import Checkpoint, Header, Progress, draw_pieces
from mlaserve.models.config import DRAFT_PREFIX, ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.formats.base import ITEM_BYTES, Piece, Stored
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.models.model import Model
from mlaserve.models.storage import Strategy

META = torch.device("meta")
_ONLY_LAYER = r"^midlayer\."  # as most EAGLE-3 checkpoints name it


def expected_tensors(config: ModelConfig, draft: bool, headers: dict[str, Header] | None = None) -> dict[str, Stored]:
    """What a checkpoint must hold: whatever the whole model asks for when it is built."""
    build = Builder(config, unconnected_mesh(), Ops(), META, torch.bfloat16, headers)
    Model(build, draft)
    return {piece.stored.name: piece.stored for piece in build.pieces()}


def open_checkpoint(folder: Path, config: ModelConfig, draft: bool, draft_folder: Path | None = None) -> Checkpoint:
    """Raises `ConfigError` unless every file and tensor is as it should be. It takes in those of a `draft_folder`."""
    checkpoint = Checkpoint(folder, config.names.prefix, config.names.foreign, config.names.bare)
    if draft_folder:
        return _with_draft_checkpoint(checkpoint, Checkpoint(draft_folder), config)
    drafts = [f"{module}." for module in config.drafter.modules(config)] if config.drafter else []
    if draft and not any(name.startswith(drafts[0]) for name in checkpoint.headers):
        raise ConfigError(f"speculation needs the draft layer {drafts[0]}*, which {folder} does not hold")
    unused = drafts[1:] if draft else drafts
    checkpoint.check(expected_tensors(config, draft, checkpoint.headers), unused=tuple(unused))
    return checkpoint


def _with_draft_checkpoint(checkpoint: Checkpoint, draft: Checkpoint, config: ModelConfig) -> Checkpoint:
    """Each is checked alone, so that a fault names its own folder."""
    draft.headers = {re.sub(_ONLY_LAYER, "layers.0.", name): header for name, header in draft.headers.items()}
    headers = checkpoint.headers | {DRAFT_PREFIX + name: header for name, header in draft.headers.items()}
    expected = expected_tensors(config, True, headers)
    of_draft = [name for name in expected if name.startswith(DRAFT_PREFIX)]
    draft.check({name.removeprefix(DRAFT_PREFIX): expected.pop(name) for name in of_draft}, unused=())
    checkpoint.check(expected, unused=())
    checkpoint.headers = headers
    return checkpoint


def fill(
    build: Builder,
    checkpoint: Checkpoint | None,
    progress: Progress = lambda done, total: None,
    strategy: Strategy | None = None,
) -> int:
    """Fill the weights of what was built, and return the stored bytes that this took.

    Without a checkpoint they are random, as a publisher would store them; on the meta device they stay empty.
    """
    pieces = [] if build.device == META else [piece for piece in build.pieces() if piece.put]
    if checkpoint:
        checkpoint.read(pieces, progress, to_gpu=build.device.type == "cuda", strategy=strategy)
    else:
        draw_pieces(pieces, build.device, progress)
    build.finish()
    return stored_bytes(build, pieces)


def stored_bytes(build: Builder, pieces: list[Piece]) -> int:
    dtypes = (build.stored_dtype(piece.stored.name) or piece.stored.dtypes[0] for piece in pieces)
    return sum(piece.elements * ITEM_BYTES[dtype] for piece, dtype in zip(pieces, dtypes, strict=True))
