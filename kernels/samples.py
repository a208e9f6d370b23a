"""Random operands in the kernels' layouts, for tests and benchmarks. On the meta device they only have shapes."""

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.formats import FP8, FP8_POWER_OF_TWO, NUMBER_FORMATS, UNQUANTIZED, NumberFormat
from mlaserve.kernels.packing import FP8_MAX
from mlaserve.kernels.types import IndexCache, IndexQueries, KVCache, Weight

# A weight's form is the name of its number format, or for FP8 blocks that of its activations, or one of these:
FP8_BY_ROW = "fp8_channel"
FP8_SMALL_BLOCKS = "fp8_g32"  # with scales that are powers of two
FORMS = (*NUMBER_FORMATS, FP8_BY_ROW, FP8_SMALL_BLOCKS)
_FP8_FORMS = {FP8_BY_ROW: FP8, FP8_SMALL_BLOCKS: FP8_POWER_OF_TWO}
_SMALL_BLOCK = 32
_FP8_DEVIATION = 50


def form_of(weight: Weight) -> str:
    if weight.format.bits != 8:
        return weight.format.name
    if weight.column_group == _SMALL_BLOCK and weight.activations == FP8_POWER_OF_TWO:
        return FP8_SMALL_BLOCKS
    return weight.activations.name if weight.column_group else FP8_BY_ROW


def random_weight(form: str, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Weight:
    """As stored, so still to go through `Ops.prepare`. A GEMM with it about keeps its input's size."""
    stack, rows, columns = shape
    size = columns**-0.5
    format = _FP8_FORMS.get(form) or NUMBER_FORMATS[form]
    if not format.quantized:
        return Weight(format, _normal(shape, size, dtype, device))
    if format.bits == 4:
        return _random_nibbles(format, shape, dtype, device)
    if form == FP8_BY_ROW:
        data = _normal(shape, _FP8_DEVIATION, torch.float8_e4m3fn, device)
        return Weight(FP8, data, _around(size / _FP8_DEVIATION, (stack, rows, 1), device), activations=FP8)
    block = _SMALL_BLOCK if form == FP8_SMALL_BLOCKS else format.group
    scale = _around(size / _FP8_DEVIATION, (stack, -(-rows // block), -(-columns // block)), device)
    return Weight(FP8, _normal(shape, _FP8_DEVIATION, torch.float8_e4m3fn, device), scale, block, block, format)


def _random_nibbles(
    format: NumberFormat, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> Weight:
    stack, rows, columns = shape
    typical_scale = columns**-0.5 / 4
    data = torch.empty(stack, rows, columns // 2, dtype=torch.uint8, device=device).random_(0, 256)
    scale = _around(typical_scale, (stack, rows, -(-columns // format.group)), device)
    activations = UNQUANTIZED
    zero_points = None
    global_scales = None
    if format.group_zero_points:
        zero_points = torch.empty_like(scale, dtype=torch.uint8).random_(0, 16)
    if format.global_scale:
        global_scales = _around(typical_scale / 100, (stack, rows), device)
        scale.div_(typical_scale / 100)
    if format.scale == "e8m0":
        scale = scale.log2_().round_().add_(127).to(torch.uint8)
        activations = format
    elif format.scale == "e4m3":
        scale = scale.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        scale = scale.to(dtype)
    return Weight(format, data, scale, 1, format.group, activations, False, zero_points, global_scales)


def _around(typical: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(0.5, 1.5).mul_(typical)


def _normal(shape: tuple[int, int, int], deviation: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix at a time, which bounds the float32 copy."""
    data = torch.empty(shape, dtype=dtype, device=device)
    for matrix in () if data.is_meta else data:
        matrix.copy_(torch.randn(matrix.shape, device=device).mul_(deviation))
    return data


def random_cache(
    shape: tuple[int, int, int],
    value: int,
    key: int,
    latent: bool,
    dtype: torch.dtype,
    stored: torch.dtype,
    device: torch.device,
) -> KVCache:
    """`shape` is (pages, page size, heads). Entries are about standard normal."""
    data = torch.randn(*shape, value + key, dtype=dtype, device=device)
    if stored not in FP8_MAX:
        return KVCache(data, None, value, latent, dtype)
    scales = torch.empty(*shape, 2, device=device).uniform_(0.5 / 32, 1.5 / 32)
    return KVCache(data.mul_(32).to(stored), scales, value, latent, dtype)


def decode_blocks(
    lengths: list[int], tokens: int, page_size: int, pages: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A page table in random order, and a block for the last `tokens` of each length. Length 0 is padding."""
    counts = [-(-length // page_size) for length in lengths]
    table = torch.full((len(lengths), max(*counts, 1)), 2**30, dtype=torch.int32, device="cpu")
    blocks = table.new_zeros(len(lengths), t.BLOCK_FIELDS)
    for row, own in enumerate(torch.randperm(pages, device="cpu")[: sum(counts)].split(counts)):
        table[row, : len(own)] = own
        entry = row, row * tokens, tokens * bool(lengths[row]), max(lengths[row] - tokens, 0), lengths[row]
        blocks[row, : t.START] = table.new_tensor(entry)
    return table.to(device), blocks.to(device)


def random_index(
    tokens: int, heads: int, dim: int, pool: tuple[int, int], stored: torch.dtype, device: torch.device
) -> tuple[IndexQueries, IndexCache]:
    """`pool` is (pages, page size). Keys are about standard normal, and the heads' weights have both signs."""
    size = 32 if stored in FP8_MAX else 1
    values = torch.randn(tokens, heads, dim, device=device).mul_(size).to(stored)
    queries = IndexQueries(values, torch.randn(tokens, heads, device=device) / size)
    keys = torch.randn(*pool, dim, device=device).mul_(size).to(stored)
    scales = torch.empty(*pool, 1, device=device).uniform_(0.5 / size, 1.5 / size)
    return queries, IndexCache(keys, scales if stored in FP8_MAX else None)
