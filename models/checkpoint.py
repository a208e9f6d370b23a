"""Where weights come from: a folder of safetensors files, or random numbers."""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load

from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json, refuse_lfs_pointer
from mlaserve.models.formats.base import Piece, Stored
from mlaserve.models.storage import Strategy, choose_strategy, prefetch

Progress = Callable[[int, int], None]  # (done, total)
_READERS = 4
_BYTES_PER_MAPPING = 2**30  # a reader unmaps its file after this much, which bounds the host memory in use
_STAGING_BYTES = 2**26  # a reader's pinned buffer
_LONGEST_HEADER = 100 * 2**20
_DRAWN_ROWS = 2**18  # of random weights at once: more than any vocabulary has


class Header(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    name: str  # in the file


def _read_headers(path: Path) -> dict[str, Header]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(64)
            refuse_lfs_pointer(path, head)
            length = int.from_bytes(head[:8], "little")
            if size < 8 or length > min(size - 8, _LONGEST_HEADER):
                raise ConfigError(f"{path} is cut short, or is not a safetensors file")
            file.seek(8)
            data = file.read(length)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    try:
        entries = {name: entry for name, entry in json.loads(data).items() if name != "__metadata__"}
        headers = {
            name: Header(
                path, entry["dtype"], tuple(entry["shape"]), entry["data_offsets"][1] - entry["data_offsets"][0], name
            )
            for name, entry in entries.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise ConfigError(f"{path} has a damaged safetensors header: {error!r}") from error
    promised = 8 + length + sum(header.nbytes for header in headers.values())
    if size != promised:
        raise ConfigError(f"{path} has {size:,} bytes where its header promises {promised:,}; download it again")
    return headers


def _staged(values: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    """`values` in a reader's pinned `buffer`, if they fit, so that the page faults happen outside the GPU's driver."""
    if not 0 < values.nbytes <= len(buffer):
        return values
    raw = torch.atleast_1d(values).view(torch.uint8)
    return buffer[: values.nbytes].view(raw.shape).copy_(raw).view(values.dtype)


class Checkpoint:
    """Opening reads every file's header and no weight.

    Names are given without `prefix`, and with ".weight" after those that end in one of `bare`.
    """

    def __init__(
        self, folder: Path, prefix: str = "", foreign: tuple[str, ...] = (), bare: tuple[str, ...] = ()
    ) -> None:
        self.folder = folder
        self.prefix = prefix
        index = folder / "model.safetensors.index.json"
        if index.exists():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
                raise ConfigError(f"{index} has no weight_map from tensor names to file names")
            paths = [folder / file for file in sorted(set(files.values()))]
        else:
            paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
        if not paths:
            raise ConfigError(f"{folder} holds no .safetensors file; --load-format dummy serves random weights")
        self.headers: dict[str, Header] = {}
        with ThreadPoolExecutor(16) as pool:
            for headers in pool.map(_read_headers, paths):
                for name, header in headers.items():
                    if name.startswith(foreign) or name.endswith("rotary_emb.inv_freq"):
                        continue
                    if not name.startswith(prefix):
                        raise ConfigError(f"{header.path} holds the unexpected tensor {name}")
                    name = name.removeprefix(prefix) + ".weight" * name.endswith(bare)
                    if twin := self.headers.get(name):
                        raise ConfigError(f"the tensor {header.name} is in both {twin.path} and {header.path}")
                    self.headers[name] = header

    def check(self, expected: dict[str, Stored], unused: tuple[str, ...]) -> None:
        """Tensors whose names start with one of `unused` may be there without being expected."""
        faults = []
        for name, stored in expected.items():
            header = self.headers.get(name)
            if header is None:
                faults.append(f"{self.prefix}{name} is missing")
            elif header.shape not in (stored.shape, *stored.other_shapes) or header.dtype not in stored.dtypes:
                faults.append(
                    f"{header.name} in {header.path.name} is {header.dtype} {list(header.shape)}, "
                    f"not {' or '.join(stored.dtypes)} {list(stored.shape)}"
                )
        faults += (
            f"{header.name} in {header.path.name} is unexpected"
            for name, header in self.headers.items()
            if name not in expected and not name.startswith(unused)
        )
        if faults:
            more = f"; and {len(faults) - 5:,} more" if len(faults) > 5 else ""
            raise ConfigError(f"{self.folder} does not match its config.json: {'; '.join(faults[:5])}{more}")

    def read(
        self, pieces: Iterable[Piece], progress: Progress, to_gpu: bool = False, strategy: Strategy | None = None
    ) -> None:
        """A `put` must copy, and wait."""
        by_file: dict[Path, list[Piece]] = defaultdict(list)
        for piece in pieces:
            by_file[self.headers[piece.stored.name].path].append(piece)
        strategy = choose_strategy(strategy, by_file)
        jobs = sorted(by_file.items())  # every rank takes the files in this order
        if strategy == "lazy":  # several readers can then share a file
            jobs = [(path, batch) for path, own in jobs for batch in self._batches(own)]

        done = 0
        total = sum(map(len, by_file.values()))
        pool = ThreadPoolExecutor(1 if strategy == "eager" else _READERS)
        try:
            for count in pool.map(lambda job: self._read_job(job[0], job[1], to_gpu, strategy), jobs):
                done += count
                progress(done, total)
        finally:
            pool.shutdown(cancel_futures=True)

    def _batches(self, pieces: list[Piece]) -> list[list[Piece]]:
        """One file's pieces, in a list for each mapping."""
        batches: dict[int, list[Piece]] = defaultdict(list)
        queued = 0
        for piece in pieces:
            batches[queued // _BYTES_PER_MAPPING].append(piece)
            queued += self.headers[piece.stored.name].nbytes
        return list(batches.values())

    def _read_job(self, path: Path, pieces: list[Piece], to_gpu: bool, strategy: Strategy) -> int:
        buffer = torch.empty(_STAGING_BYTES * to_gpu, dtype=torch.uint8, pin_memory=to_gpu)

        def copy(batch: list[Piece], tensor_named: Callable[[str], Any]) -> None:
            for stored, region, put in batch:
                assert put is not None
                put(_staged(tensor_named(self.headers[stored.name].name)[region], buffer))

        try:
            if strategy == "eager":
                copy(pieces, load(path.read_bytes()).__getitem__)
                return len(pieces)
            if strategy == "prefetch":
                prefetch(path)
            for batch in self._batches(pieces) if strategy == "prefetch" else [pieces]:
                with safe_open(path, "pt") as file:  # maps it, so only the pages under a region are touched
                    copy(batch, file.get_slice)
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error
        return len(pieces)


def draw_tensor(stored: Stored, device: torch.device) -> torch.Tensor:
    """A random tensor that depends only on its name, so that all ranks and layouts hold the same model."""
    if is_tall(stored):
        return draw_rows(stored, device, slice(None))
    return _draw(stored, stored.name, stored.shape, device)


def is_tall(stored: Stored) -> bool:
    """Such a tensor is drawn in blocks of rows, since a whole n-gram table would not fit a device."""
    return len(stored.shape) > 1 and stored.shape[0] > _DRAWN_ROWS


def draw_rows(stored: Stored, device: torch.device, rows: slice | torch.Tensor) -> torch.Tensor:
    """Of a tall tensor. Only the blocks that hold them are drawn."""
    height, *rest = stored.shape
    wanted = torch.arange(*rows.indices(height), device=device) if isinstance(rows, slice) else rows.to(device)
    blocks = wanted // _DRAWN_ROWS
    out = stored.draw(torch.zeros(1, *rest, device=device))
    out = out.new_empty(*wanted.shape, *rest)
    for block in blocks.unique().tolist():
        drawn = _draw(stored, f"{stored.name} {block}", (_DRAWN_ROWS, *rest), device)
        here = blocks == block
        out.view(torch.uint8)[here] = drawn.view(torch.uint8)[wanted[here] % _DRAWN_ROWS]  # FP8 cannot be indexed
    return out


def _draw(stored: Stored, seed: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed.encode()))
    return stored.draw(torch.randn(math.prod(shape), generator=generator, device=device).view(shape))


def draw_pieces(pieces: list[Piece], device: torch.device, progress: Progress) -> None:
    name = ""
    whole = torch.empty(0)
    for done, (stored, region, put) in enumerate(sorted(pieces, key=lambda piece: piece.stored.name), 1):
        assert put is not None
        if is_tall(stored) and region and isinstance(region[0], slice):
            put(draw_rows(stored, device, region[0])[:, *region[1:]])
        else:
            if stored.name != name:
                name = stored.name
                whole = draw_tensor(stored, device)
            put(whole[region])
        progress(done, len(pieces))
