"""The launch parameters that lie one step from given ones."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import KeyFields, Tiles

_GEMMS = ("matmul", "gate_up", "down")


def neighbours(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> list[Tiles]:
    if kernel == "shared_expert":
        return [Tiles(variant="" if tiles.variant else "second_stream")]
    if tiles.variant == "gemv":  # timed alone, another variant could seem faster and yet lose the overlap
        rows = [replace(tiles, block_n=n) for n in (tiles.block_n // 2, tiles.block_n * 2) if 1 <= n <= 32]
        return rows + [
            replace(tiles, num_warps=warps) for warps in (tiles.num_warps // 2, tiles.num_warps * 2) if 1 <= warps <= 8
        ]
    plain = kernel == "expand" or (kernel == "matmul" and key["format"] == "dense")
    vector = [Tiles(block_n=2, block_k=1024, variant="gemv")] * (plain and int(key["tokens"]) <= 2)
    return _of_tiled(kernel, key, tiles, target) + vector


def _of_tiled(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> list[Tiles]:
    found: list[Tiles] = []
    if tiles.variant == "library":
        tokens = int(key["tokens"])
        return [
            Tiles(min(max(tokens, 16), 128), n, 128 if tokens <= 64 else 64, 4, 2 if target.amd else 4, 1)
            for n in (32, 64)
        ]
    if tiles.variant == "hopper":
        return [other for other in _hopper_tiles(kernel, key, tiles) if other != tiles]
    for change in _changes(kernel, key, tiles, target):
        other = replace(tiles, **change)
        if other != tiles and other not in found and _plausible(kernel, key, other, target):
            found.append(other)
    return found + [Tiles(variant="library")] * (
        kernel == "matmul" and key["format"] == "dense" and key["library"] == 1
    )


def _hopper_tiles(kernel: str, key: KeyFields, tiles: Tiles) -> Iterator[Tiles]:
    if kernel == "prefill":
        return
    if kernel in _GEMMS:
        yield from (
            replace(tiles, num_stages=stages) for stages in (tiles.num_stages - 1, tiles.num_stages + 1) if stages > 1
        )
        yield from (replace(tiles, split_programs=count) for count in (0, 1, 2) if kernel != "down")
        if key["format"] in ("dense", "fp8"):
            yield from (replace(tiles, block_n=n, num_stages=stages) for n, stages in ((32, 8), (64, 6), (128, 4)))
        else:
            shapes = (16, 256, 4), (32, 256, 4), (64, 256, 3), (128, 128, 4)
            yield from (
                replace(tiles, block_m=m, block_k=k, num_stages=stages)
                for m, k, stages in shapes
                if m / 2 <= tiles.block_m <= 2 * m
            )
        return
    yield from (replace(tiles, split_programs=count) for count in (0, 0.5, 1, 2, 3, 4))
    for m, warps in ((16, 4), (16, 8), (32, 4), (32, 8), (64, 8)):
        if min(int(key["rows"]), 64) <= 2 * m < 4 * max(int(key["rows"]), 9):
            yield replace(tiles, block_m=m, num_warps=warps)


def _changes(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> Iterator[dict[str, Any]]:
    sizes = [("block_m",), ("block_n",), ("num_warps",), ("block_n", "num_warps")]
    sizes += [("block_m", "num_warps")] * (kernel in ("paged", "prefill"))
    sizes += [("block_k",)] * (kernel in (*_GEMMS, "absorb", "expand") and key.get("format") != "fp8")
    for fields in sizes:
        yield {field: getattr(tiles, field) * 2 for field in fields}
        yield {field: getattr(tiles, field) // 2 for field in fields}
    if kernel == "merge":
        return
    yield from ({"num_stages": tiles.num_stages + step} for step in (-1, 1, 2))
    few = int(key.get("tokens_per_expert", key.get("tokens", 1))) <= (256 if kernel == "matmul" else 2)
    if kernel == "paged" or (kernel in ("matmul", "gate_up") and few):
        yield from ({"split_programs": count} for count in (0, 0.5, 1, 2, 3, 4, 8))
    if kernel in _GEMMS:
        if int(key["columns"]) <= 2048:
            yield from ({"tiles_per_job": run} for run in (1, 2, 4, 7, 14))
        if int(key["tokens"]) >= 16:
            yield from ({"max_programs": grid} for grid in (1, 2, 4, 32))
        if key["format"] == "fp8":
            yield from ({"variant": variant} for variant in ("", "fused_quantize"))
    if target.amd:
        yield from ({"options": tiles.options | {"waves_per_eu": waves}} for waves in (0, 1, 2))
    if target.arch == "gfx942":  # later chips have no kpack
        yield {"options": tiles.options | {"kpack": 1 if tiles.options.get("kpack") == 2 else 2}}


def _plausible(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> bool:
    """Leaves out what cannot compile, or would take long to and then spill."""
    if not (1 <= tiles.num_warps <= 8 and 1 <= tiles.num_stages <= 10):
        return False
    threads = tiles.num_warps * (64 if target.amd else 32)
    if kernel == "merge":
        return tiles.block_m >= 1 and tiles.block_n >= 16 and tiles.block_m * tiles.block_n <= 128 * threads
    if min(tiles.block_m, tiles.block_n) < 16 or tiles.block_k < 32:
        return False
    if kernel == "paged":
        return (
            tiles.block_n <= 64
            and tiles.block_m < 2 * max(int(key["rows"]), 9)
            and tiles.block_m * int(key["width"]) <= 160 * threads
        )
    if kernel == "prefill":
        return tiles.block_m * (tiles.block_n + int(key["width"]) // 3) <= 160 * threads
    rows = tiles.block_n * (2 if kernel == "gate_up" or key.get("gated") else 1)
    if tiles.block_m > max(4 * int(key["tokens_per_expert"]) if "tokens_per_expert" in key else int(key["tokens"]), 16):
        return False
    if key.get("format") in ("int4", "mxfp4", "mxfp4_native") and not 64 <= tiles.block_k <= 256 * threads // rows:
        return False
    return tiles.block_m * rows <= 128 * threads and tiles.block_k <= 512
