"""Random operands in the kernels' layouts, for tests and benchmarks. On the meta device they only have shapes."""

import torch
from torch import Tensor

from mlaserve.kernels import types as t
from mlaserve.kernels.formats import FP8, FP8_POWER_OF_TWO, INT4, MXFP4, UNQUANTIZED
from mlaserve.kernels.packing import FP8_MAX
from mlaserve.kernels.types import FP8_GROUP, NIBBLE_GROUP, KVCache, Weight

FORMS = ("dense", "fp8", "fp8_power_of_two", "fp8_channel", "int4", "mxfp4")


def random_weight(form: str, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Weight:
    """As stored, so still to go through `Ops.prepare`. A GEMM with it about keeps its input's size."""
    stack, rows, columns = shape
    size = columns**-0.5

    def spread(*sizes: int) -> Tensor:
        return torch.empty(sizes, device=device).uniform_(0.5, 1.5)

    def normal(deviation: float, to: torch.dtype) -> Tensor:
        data = torch.empty(shape, dtype=to, device=device)
        for matrix in () if data.is_meta else data:
            matrix.copy_(torch.randn(rows, columns, device=device).mul_(deviation))
        return data

    if form == "dense":
        return Weight(UNQUANTIZED, normal(size, dtype))
    if form == "fp8_channel":
        return Weight(FP8, normal(50, torch.float8_e4m3fn), spread(stack, rows, 1).mul_(size / 50), activations=FP8)
    if form in ("fp8", "fp8_power_of_two"):
        scale = spread(stack, -(-rows // FP8_GROUP), -(-columns // FP8_GROUP)).mul_(size / 50)
        rounding = FP8 if form == "fp8" else FP8_POWER_OF_TWO
        return Weight(FP8, normal(50, torch.float8_e4m3fn), scale, FP8_GROUP, FP8_GROUP, rounding)
    data = torch.empty(stack, rows, columns // 2, dtype=torch.uint8, device=device).random_(0, 256)
    scale = spread(stack, rows, columns // NIBBLE_GROUP).mul_(size / 4)
    if form == "int4":
        return Weight(INT4, data, scale.to(dtype), 1, NIBBLE_GROUP)
    return Weight(MXFP4, data, scale.log2_().round_().add_(127).to(torch.uint8), 1, NIBBLE_GROUP, MXFP4)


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
