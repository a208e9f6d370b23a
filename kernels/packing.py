"""Quantized numbers in plain PyTorch: decoding, quantization of activations, and load-time rearrangements."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mlaserve.kernels.formats import UNQUANTIZED, NumberFormat
from mlaserve.kernels.types import Weight

SHUFFLE_COLUMNS = 32  # `shuffle` reorders runs of this many, so every 4-bit row has a multiple
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# e4m3fnuz could reach 240, but 224 makes its rounding that of e4m3fn exactly, at half the scale.
FP8_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
SMALLEST_AMAX = 1e-4
SMALLEST_KV_AMAX = 1e-30
# With a margin of 16, the smallest values that survive: rounding to float16, and quantization to FP8 under the
# smallest scale. Wider types have the last, far above their own limits.
_SMALLEST_FLOAT16 = 16 * 2.0**-24
_SMALLEST_FP8 = 16 * 2.0**-9 * SMALLEST_AMAX / 448
_SMALLEST_OTHER = 1e-12
_DECODED_AT_ONCE = 2**26  # weights


def decode(weight: Weight, index: int | Tensor) -> Tensor:
    """Matrix `index` of the stack, in float32: exactly, but for a global scale. A vector of indices gives a stack."""
    if not weight.format.quantized:
        return weight.data[index].float()
    assert weight.scale is not None
    data = weight.data.view(torch.uint8)[index]
    values = _decode_nibbles(weight, data) if weight.format.bits == 4 else data.view(weight.data.dtype).float()
    if weight.zero_points is not None:
        _by_group(Tensor.sub_, values, weight.zero_points[index], weight.column_group)
    scale = _scale_values(weight.format, weight.scale[index])
    scale = scale.repeat_interleave(weight.row_group, -2)[..., : weight.rows, :]
    _by_group(Tensor.mul_, values, scale, weight.column_group)
    if weight.global_scales is not None:
        values.mul_(weight.global_scales[index][..., None])
    return values


def _by_group(update: Callable[[Tensor, Tensor], Tensor], values: Tensor, operand: Tensor, group: int) -> None:
    """`update` in place, with a column of `operand` for each `group` columns; 0: for all."""
    columns = values.shape[-1]
    if not group:
        update(values, operand)
    elif columns % group:
        update(values, operand.repeat_interleave(group, -1)[..., :columns])
    else:
        update(values.unflatten(-1, (columns // group, group)), operand[..., None])


def _decode_nibbles(weight: Weight, data: Tensor) -> Tensor:
    """The self-check decodes billions of these, so one look-up gives both numbers of a byte."""
    values = _byte_table(weight.format, data.device)[data.int()].view(torch.float32)
    if weight.shuffled:
        values = values.unflatten(-1, (-1, 8, 4)).mT.flatten(-3)
    return values


@cache
def _byte_table(format: NumberFormat, device: torch.device) -> Tensor:
    """int64 [256], whose bits are two float32: the low nibble's value, then the high one's."""
    if format.element == "uint":
        values = torch.arange(16.0) - format.zero_point
    else:
        values = torch.tensor([*E2M1, *(-value for value in E2M1)])
    return torch.cartesian_prod(values, values).flip(1).view(torch.int64).flatten().to(device)


def row_span(weight: Weight, start: int, stop: int) -> Weight:
    """A view of these rows of every matrix. `start` is a multiple of the row group."""
    return _with_rows(weight, lambda tensor, group: tensor[:, start // group : -(-stop // group)])


def gather_rows(weight: Weight, matrices: Tensor, rows: Tensor, device: torch.device) -> Weight:
    """One matrix on `device`, whose row i is row rows[i] of matrix matrices[i]."""
    as_bytes = replace(weight, data=weight.data.view(torch.uint8))  # FP8 cannot be indexed everywhere
    picked = _with_rows(as_bytes, lambda tensor, group: tensor[matrices, rows // group].to(device)[None])
    return replace(picked, data=picked.data.view(weight.data.dtype), row_group=1)


def _with_rows(weight: Weight, pick: Callable[[Tensor, int], Tensor]) -> Weight:
    """`pick` gets each of the weight's tensors, and how many rows share an entry of its axis 1."""

    def of(tensor: Tensor | None, group: int) -> Tensor | None:
        return None if tensor is None else pick(tensor, group)

    return replace(
        weight,
        data=pick(weight.data, 1),
        scale=of(weight.scale, weight.row_group),
        zero_points=of(weight.zero_points, weight.row_group),
        global_scales=of(weight.global_scales, 1),
    )


def decoded(weight: Weight, dtype: torch.dtype) -> Weight:
    """The same matrices, unquantized."""
    if not weight.format.quantized:
        return weight
    data = weight.data.new_empty((weight.stack, weight.rows, weight.columns), dtype=dtype)
    for index in range(0 if data.is_meta else weight.stack):
        data[index] = decode(weight, index)
    return Weight(UNQUANTIZED, data)


def _scale_values(format: NumberFormat, scale: Tensor) -> Tensor:
    if format.scale == "e8m0":
        return torch.where(scale == 255, torch.nan, torch.exp2(scale.double() - 127).float())
    if format.scale == "e4m3":
        return scale.view(torch.float8_e4m3fn).float()
    return scale.float()


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def shuffle(data: Tensor, undo: bool = False) -> Tensor:
    """Reorder each run of 32 nibbles so that one shift and mask of a 32-bit word gives two neighbouring columns.

    Column 8i + 2t + h moves to nibble 4h + i of word t. Word t is then exactly what lane t of a
    matrix instruction's quad holds, so the unpacked values need not move between threads.
    """
    groups = _nibbles(data).unflatten(-1, (-1, SHUFFLE_COLUMNS))
    moved = groups.unflatten(-1, (8, 4) if undo else (4, 8)).transpose(-1, -2).reshape(*data.shape, 2)
    return moved[..., 0] | moved[..., 1] << 4


def to_fnuz(weight: Weight) -> Weight:
    """The same values in e4m3fnuz, in place: a byte means half as much there, and negative zero's byte is NaN."""
    assert weight.scale is not None
    data = weight.data.view(torch.uint8)
    data.masked_fill_(data == 0x80, 0)
    return replace(weight, data=data.view(torch.float8_e4m3fnuz), scale=weight.scale.mul_(2))


def fake_quantize(x: Tensor, weight: Weight) -> Tensor:
    """`x` in float32, after the quantization that a GEMM with `weight` applies."""
    x = x.float()
    if not weight.activations.quantized:
        return x
    group = weight.activation_group
    columns = x.shape[-1]
    groups = torch.nn.functional.pad(x, (0, -columns % group)).unflatten(-1, (-1, group))
    amax = groups.abs().amax(-1, keepdim=True)
    if weight.activations.element == "e2m1":
        mantissa, exponent = torch.frexp(amax)  # the mantissa is in [0.5, 1)
        scale = torch.exp2((exponent - 3 + (mantissa >= 0.875)).clamp(min=-126).float())
        size = (groups / scale).abs().clamp(max=6.0)
        step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        elements = (size / step).round() * step * groups.sign()
    else:
        scale = amax.clamp(min=SMALLEST_AMAX) * (1 / 448)
        if weight.activations.scale == "power_of_two":
            mantissa, exponent = torch.frexp(scale)
            scale = torch.exp2((exponent - (mantissa == 0.5).int()).float())
        elements = (groups * scale.reciprocal()).to(torch.float8_e4m3fn).float()
    return (elements * scale).flatten(-2)[..., :columns]


def live_experts(gate_up: Weight, down: Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`ExpertWeights.live`, for activations of `dtype`.

    A token whose largest element is x gives hidden values of about gate * up * x ** 2 or more, where gate and up are
    the largest weights, and results of that times down. Below the returned x, either may round to zero.
    """
    if gate_up.data.is_meta or not gate_up.data.numel():
        return gate_up.data.new_full((gate_up.stack,), torch.inf, dtype=torch.float32)
    smallest = _SMALLEST_FLOAT16 if dtype == torch.float16 else _SMALLEST_OTHER
    smallest_hidden = max(smallest, _SMALLEST_FP8) if down.activations.element == "e4m3" else smallest
    gate, up = _magnitudes(gate_up, 2).unbind(1)
    hidden = gate * up
    result = hidden * _magnitudes(down, 1)[:, 0]
    return torch.maximum(smallest_hidden / hidden, smallest / result).sqrt()


def _magnitudes(weight: Weight, parts: int) -> Tensor:
    """[stack, parts]: about the largest weight in each equal part of the rows, if possible without decoding them."""
    if weight.format.group_zero_points:  # an element alone does not say whether it is zero
        matrices = torch.arange(weight.stack, device=weight.data.device)
        batches = matrices.split(max(_DECODED_AT_ONCE // (weight.rows * weight.columns), 1))
        return torch.cat([decode(weight, batch).abs_().view(len(batch), parts, -1).amax(-1) for batch in batches])
    data = weight.data.view(weight.stack, parts, -1)
    if weight.scale is None:
        return torch.maximum(data.amax(-1), -data.amin(-1)).float().abs()

    codes = data.view(torch.uint8)
    if weight.format.bits == 8:  # without its sign, a larger byte is a larger number
        level = (codes & 0x7F).amax(-1).view(data.dtype).float()
    elif weight.format.element == "uint":
        level = 4.0 * ((codes ^ 0x11 * weight.format.zero_point).amax(-1) > 0)
    else:
        level = 4.0 * ((codes & 0x77).amax(-1) > 0)
    scale = _scale_values(weight.format, weight.scale.abs().amax(2))
    scale = scale.repeat_interleave(weight.row_group, 1)[:, : weight.rows]
    if weight.global_scales is not None:
        scale = scale * weight.global_scales.abs()
    return level * scale.view(weight.stack, parts, -1).amax(-1)
