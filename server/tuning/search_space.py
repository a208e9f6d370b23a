"""The launch parameters that lie one step from given ones."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from mlaserve.kernels.formats import UNQUANTIZED
from mlaserve.kernels.gpu.expert_gemv import has_expert_gemv
from mlaserve.kernels.gpu.gemm import MOST_HELD_STEPS
from mlaserve.kernels.target import Target
from mlaserve.kernels.tuning import KeyFields, Tiles, format_in, padded

_GEMMS = ("matmul", "gate_up", "down")


def neighbours(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> list[Tiles]:
    if kernel == "shared_expert":
        return [Tiles(variant="" if tiles.variant else "second_stream")]
    if kernel.startswith("kda_"):
        return _kda_tiles(kernel, tiles)
    if tiles.variant == "gemv":  # timed alone, another variant could seem faster and yet lose what PDL gains
        return _gemv_tiles(tiles, key)
    if tiles.variant == "library":
        found = _own_first_tiles(int(key["tokens"]), target)
    elif tiles.variant == "hopper":
        found = [other for other in _hopper_tiles(kernel, key, tiles) if other != tiles]
    else:
        found = _portable_tiles(kernel, key, tiles, target)
    if kernel in ("expand", "matmul") and not format_in(key).quantized and int(key["tokens"]) <= 2:
        found.append(Tiles(block_n=2, block_k=1024, variant="gemv"))
    if kernel == "matmul" and format_in(key).bits == 8 and key["tokens"] == 1 and int(key["columns"]) <= 8192:
        found.append(Tiles(block_n=4, block_k=2048 if target.amd else 1024, variant="gemv"))
    if kernel in ("gate_up", "down") and key["tokens"] == 1 and int(key["columns"]) <= 8192:
        found += _first_expert_gemv(key, target)
    return found


def _first_expert_gemv(key: KeyFields, target: Target) -> list[Tiles]:
    """Threads that a row is too short for take further rows."""
    format = format_in(key)
    if str(key["format"]).endswith("_native") or not has_expert_gemv(format, UNQUANTIZED, int(key["bytes"])):
        return []
    block_k = 4 * (64 if target.amd else 32) * (32 if format.bits == 4 else 8)
    rows_at_once = max(block_k // padded(int(key["columns"])), 1)
    return [Tiles(block_n=4 * rows_at_once, block_k=block_k, variant="gemv")]


def _gemv_tiles(tiles: Tiles, key: KeyFields) -> list[Tiles]:
    rows = [replace(tiles, block_n=n) for n in (tiles.block_n // 2, tiles.block_n * 2) if 1 <= n <= 128]
    warps = [replace(tiles, num_warps=n) for n in (tiles.num_warps // 2, tiles.num_warps * 2) if 1 <= n <= 8]
    if format_in(key).quantized:  # a piece keeps its columns for each thread
        warps = [replace(each, block_k=tiles.block_k * each.num_warps // tiles.num_warps) for each in warps]
    return rows + warps


def _kda_tiles(kernel: str, tiles: Tiles) -> list[Tiles]:
    """A prefill's two kernels share `block_m`, so that stays. Decode gives each warp at least four values."""
    field = "block_k" if kernel == "kda_prepare" else "block_n"
    size = getattr(tiles, field)
    least = 4 if kernel == "kda_decode" else 16
    found = [replace(tiles, **{field: n}) for n in (size // 2, size * 2) if least <= n <= 128]
    found += (replace(tiles, num_warps=n) for n in (tiles.num_warps // 2, tiles.num_warps * 2) if 1 <= n <= 8)
    if kernel == "kda_scan":
        found += (replace(tiles, num_stages=n) for n in (tiles.num_stages - 1, tiles.num_stages + 1) if n)
    return [each for each in found if kernel != "kda_decode" or each.block_n >= 4 * each.num_warps]


def _own_first_tiles(tokens: int, target: Target) -> list[Tiles]:
    """Where the portable GEMM starts from, against the library's."""
    tiles = Tiles(
        block_m=min(max(tokens, 16), 128),
        block_k=128 if tokens <= 64 else 64,
        num_stages=2 if target.amd else 4,
        split_programs=1,
    )
    return [replace(tiles, block_n=block_n) for block_n in (32, 64)]


def _hopper_tiles(kernel: str, key: KeyFields, tiles: Tiles) -> Iterator[Tiles]:
    if kernel in _GEMMS:
        yield from _hopper_gemm_tiles(kernel, key, tiles)
    elif kernel == "paged":
        rows = int(key["rows"])
        yield from (replace(tiles, split_programs=count) for count in (0, 0.5, 1, 2, 3, 4))
        for block_m, warps in ((16, 4), (16, 8), (32, 4), (32, 8), (64, 4), (64, 8)):
            if min(rows, 64) <= 2 * block_m < 4 * max(rows, 9):
                yield replace(tiles, block_m=block_m, num_warps=warps)


def _hopper_gemm_tiles(kernel: str, key: KeyFields, tiles: Tiles) -> Iterator[Tiles]:
    for stages in (tiles.num_stages - 1, tiles.num_stages + 1):
        if stages > 1:
            yield replace(tiles, num_stages=stages)
    if kernel != "down":
        yield from (replace(tiles, split_programs=count) for count in (0, 1, 2))
    if format_in(key).bits == 4:
        for block_m, block_k, stages in ((16, 256, 4), (32, 256, 4), (64, 256, 3), (128, 128, 4)):
            if block_m / 2 <= tiles.block_m <= 2 * block_m:
                yield replace(tiles, block_m=block_m, block_k=block_k, num_stages=stages)
    else:
        for block_n, stages in ((32, 8), (64, 6), (128, 4)):
            yield replace(tiles, block_n=block_n, num_stages=stages)


def _portable_tiles(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> list[Tiles]:
    found: list[Tiles] = []
    for change in _changes(kernel, key, tiles, target):
        other = replace(tiles, **change)
        if other != tiles and other not in found and _plausible(kernel, key, other, target):
            found.append(other)
    if kernel == "matmul" and not format_in(key).quantized and key["library"] == 1:
        found.append(Tiles(variant="library"))
    return found


def _changes(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> Iterator[dict[str, Any]]:
    fp8 = format_in(key).bits == 8
    resized = [("block_m",), ("block_n",), ("num_warps",), ("block_n", "num_warps")]
    if kernel in ("paged", "prefill", "sparse"):
        resized.append(("block_m", "num_warps"))
    if kernel in (*_GEMMS, "absorb", "expand") and not fp8:  # whose step is its scale group
        resized.append(("block_k",))
    for fields in resized:
        yield {field: getattr(tiles, field) * 2 for field in fields}
        yield {field: getattr(tiles, field) // 2 for field in fields}
    if kernel == "merge":
        return

    yield from ({"num_stages": tiles.num_stages + step} for step in (-1, 1, 2))
    if kernel == "paged":
        yield from ({"variant": variant} for variant in ("", "keys_left", "split_keys"))
    few_tokens = _tokens_per_matrix(key) <= (256 if kernel == "matmul" else 2)
    if kernel in ("paged", "sparse", "index_scores") or (kernel in ("matmul", "gate_up") and few_tokens):
        yield from ({"split_programs": count} for count in (0, 0.5, 1, 2, 3, 4, 8))
    if kernel in _GEMMS:
        if int(key["columns"]) <= 2048:
            yield from ({"tiles_per_job": count} for count in (1, 2, 4, 7, 14, 28))
            yield {"variant": "" if tiles.variant else "hold_tokens", "tiles_per_job": max(tiles.tiles_per_job, 4)}
        if int(key["tokens"]) >= 16:
            yield from ({"max_programs": count} for count in (1, 2, 4, 32))
        if format_in(key).element == "uint" and key["bytes"] == 2:
            least_tokens = 16 // _groups_in_a_step(key, tiles)
            yield {"variant": "scale_sums", "block_m": max(least_tokens, 1)}
            yield {"variant": "", "block_m": max(tiles.block_m, 16)}
        if fp8:
            yield from ({"variant": variant} for variant in ("", "fused_quantize"))
    if target.amd:
        yield from ({"options": tiles.options | {"waves_per_eu": waves}} for waves in (0, 1, 2))
    if target.arch == "gfx942":  # later chips have no kpack
        yield {"options": tiles.options | {"kpack": 1 if tiles.options.get("kpack") == 2 else 2}}


def _tokens_per_matrix(key: KeyFields) -> int:
    return int(key.get("tokens_per_expert", key.get("tokens", 1)))


def _groups_in_a_step(key: KeyFields, tiles: Tiles) -> int:
    return max(min(tiles.block_k, padded(int(key["columns"]), 128)) // format_in(key).group, 1)


def _plausible(kernel: str, key: KeyFields, tiles: Tiles, target: Target) -> bool:
    """Leaves out what cannot compile, or would take long to and then spill."""
    if not (1 <= tiles.num_warps <= 8 and 1 <= tiles.num_stages <= 10):
        return False
    threads = tiles.num_warps * (64 if target.amd else 32)
    if kernel == "merge":
        return tiles.block_m >= 1 and tiles.block_n >= 16 and tiles.block_m * tiles.block_n <= 128 * threads
    columns_per_token = _groups_in_a_step(key, tiles) if tiles.variant == "scale_sums" else 1
    if min(tiles.block_m * columns_per_token, tiles.block_n) < 16 or tiles.block_k < 32:
        return False
    if kernel == "paged":
        half_full = tiles.block_m < 2 * max(int(key["rows"]), 9)
        return tiles.block_n <= 64 and half_full and tiles.block_m * int(key["width"]) <= 160 * threads
    if kernel == "sparse":
        return tiles.block_n <= 64 and tiles.block_m < 2 * max(int(key["heads"]), 9) and tiles.block_m <= threads // 4
    if kernel == "index_scores":
        whole_tokens = int(key["heads"]) <= tiles.block_m  # a wider tile than `columns` is cut to that
        return whole_tokens and min(tiles.block_m, int(key["columns"])) * tiles.block_n <= 128 * threads
    if kernel == "prefill":
        return tiles.block_m * (tiles.block_n + int(key["width"]) // 3) <= 160 * threads

    step = format_in(key).group if format_in(key).bits == 8 else tiles.block_k
    if tiles.variant == "hold_tokens" and (tiles.split_programs or int(key["columns"]) > MOST_HELD_STEPS * step):
        return False
    weight_rows = tiles.block_n * (2 if kernel == "gate_up" or key.get("gated") else 1)
    most_tokens = _tokens_per_matrix(key) * (4 if "tokens_per_expert" in key else 1)  # experts' loads vary
    if tiles.block_m > max(most_tokens, 16):
        return False
    if format_in(key).bits == 4 and not 64 <= tiles.block_k <= 256 * threads // weight_rows:
        return False
    return tiles.block_m * columns_per_token * weight_rows <= 128 * threads and tiles.block_k <= 512
