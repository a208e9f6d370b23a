"""The launch parameters that lie one step from given ones."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import Facts, Tiles

_PRODUCTS = ("matmul", "gate_up", "down")


def neighbours(kernel: str, facts: Facts, tiles: Tiles, target: Target) -> list[Tiles]:
    if kernel == "shared_expert":
        return [Tiles(variant="" if tiles.variant else "second_stream")]
    if tiles.variant == "vector":  # timed alone, another variant could seem faster and yet lose the overlap
        rows = [replace(tiles, n=n) for n in (tiles.n // 2, tiles.n * 2) if 1 <= n <= 32]
        return rows + [replace(tiles, warps=warps) for warps in (tiles.warps // 2, tiles.warps * 2) if 1 <= warps <= 8]
    plain = kernel == "expand" or (kernel == "matmul" and facts["kind"] == "dense")
    vector = [Tiles(n=2, k=1024, variant="vector")] * (plain and int(facts["tokens"]) <= 2)
    return _of_tiled(kernel, facts, tiles, target) + vector


def _of_tiled(kernel: str, facts: Facts, tiles: Tiles, target: Target) -> list[Tiles]:
    found: list[Tiles] = []
    if tiles.variant == "library":
        tokens = int(facts["tokens"])
        return [
            Tiles(min(max(tokens, 16), 128), n, 128 if tokens <= 64 else 64, 4, 2 if target.amd else 4, 1)
            for n in (32, 64)
        ]
    if tiles.variant == "hopper":
        return [other for other in _hopper_tiles(kernel, facts, tiles) if other != tiles]
    for change in _changes(kernel, facts, tiles, target):
        other = replace(tiles, **change)
        if other != tiles and other not in found and _plausible(kernel, facts, other, target):
            found.append(other)
    return found + [Tiles(variant="library")] * (
        kernel == "matmul" and facts["kind"] == "dense" and facts["library"] == 1
    )


def _hopper_tiles(kernel: str, facts: Facts, tiles: Tiles) -> Iterator[Tiles]:
    if kernel == "prefill":
        return
    if kernel in _PRODUCTS:
        yield from (replace(tiles, stages=stages) for stages in (tiles.stages - 1, tiles.stages + 1) if stages > 1)
        yield from (replace(tiles, programs=count) for count in (0, 1, 2) if kernel != "down")
        if facts["kind"] in ("dense", "fp8"):
            yield from (replace(tiles, n=n, stages=stages) for n, stages in ((32, 8), (64, 6), (128, 4)))
        else:
            shapes = (16, 256, 4), (32, 256, 4), (64, 256, 3), (128, 128, 4)
            yield from (replace(tiles, m=m, k=k, stages=stages) for m, k, stages in shapes if m / 2 <= tiles.m <= 2 * m)
        return
    yield from (replace(tiles, programs=count) for count in (0, 0.5, 1, 2, 3, 4))
    for m, warps in ((16, 4), (16, 8), (32, 4), (32, 8), (64, 8)):
        if min(int(facts["rows"]), 64) <= 2 * m < 4 * max(int(facts["rows"]), 9):
            yield replace(tiles, m=m, warps=warps)


def _changes(kernel: str, facts: Facts, tiles: Tiles, target: Target) -> Iterator[dict[str, Any]]:
    sizes = [("m",), ("n",), ("warps",), ("n", "warps")]
    sizes += [("m", "warps")] * (kernel in ("paged", "prefill"))
    sizes += [("k",)] * (kernel in (*_PRODUCTS, "absorb", "expand") and facts.get("kind") != "fp8")
    for fields in sizes:
        yield {field: getattr(tiles, field) * 2 for field in fields}
        yield {field: getattr(tiles, field) // 2 for field in fields}
    if kernel == "merge":
        return
    yield from ({"stages": tiles.stages + step} for step in (-1, 1, 2))
    few = int(facts.get("load", facts.get("tokens", 1))) <= (256 if kernel == "matmul" else 2)
    if kernel == "paged" or (kernel in ("matmul", "gate_up") and few):
        yield from ({"programs": count} for count in (0, 0.5, 1, 2, 3, 4, 8))
    if kernel in _PRODUCTS:
        if int(facts["columns"]) <= 2048:
            yield from ({"run": run} for run in (1, 2, 4, 7, 14))
        if int(facts["tokens"]) >= 16:
            yield from ({"grid": grid} for grid in (1, 2, 4, 32))
        if facts["kind"] == "fp8":
            yield from ({"variant": variant} for variant in ("", "round"))
    if target.amd:
        yield from ({"options": tiles.options | {"waves_per_eu": waves}} for waves in (0, 1, 2))
    if target.arch == "gfx942":  # later chips have no kpack
        yield {"options": tiles.options | {"kpack": 1 if tiles.options.get("kpack") == 2 else 2}}


def _plausible(kernel: str, facts: Facts, tiles: Tiles, target: Target) -> bool:
    """Leaves out what cannot compile, or would take long to and then spill."""
    if not (1 <= tiles.warps <= 8 and 1 <= tiles.stages <= 10):
        return False
    threads = tiles.warps * (64 if target.amd else 32)
    if kernel == "merge":
        return tiles.m >= 1 and tiles.n >= 16 and tiles.m * tiles.n <= 128 * threads
    if min(tiles.m, tiles.n) < 16 or tiles.k < 32:
        return False
    if kernel == "paged":
        return (
            tiles.n <= 64
            and tiles.m < 2 * max(int(facts["rows"]), 9)
            and tiles.m * int(facts["width"]) <= 160 * threads
        )
    if kernel == "prefill":
        return tiles.m * (tiles.n + int(facts["width"]) // 3) <= 160 * threads
    rows = tiles.n * (2 if kernel == "gate_up" or facts.get("gated") else 1)
    if tiles.m > max(4 * int(facts["load"]) if "load" in facts else int(facts["tokens"]), 16):
        return False
    if facts.get("kind") in ("int4", "mxfp4", "mxfp4_native") and not 64 <= tiles.k <= 256 * threads // rows:
        return False
    return tiles.m * rows <= 128 * threads and tiles.k <= 512
