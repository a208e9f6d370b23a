"""Quantized numbers in plain PyTorch: decoding, rounding of activations, and load-time rearrangements."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mlaserve.kernels.formats import UNQUANTIZED
from mlaserve.kernels.types import NIBBLE_GROUP, Weight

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


def decode(weight: Weight, index: int | Tensor) -> Tensor:
    """Matrix `index` of the stack, exactly, in float32. A vector of indices gives a stack."""
    if weight.kind == "dense":
        return weight.data[index].float()
    assert weight.scale is not None
    data = weight.data.view(torch.uint8)[index]
    scale = _scale_values(weight, weight.scale[index])
    scale = scale.repeat_interleave(weight.row_group, -2)[..., : weight.rows, :]
    if weight.kind != "fp8":
        return _decode_nibbles(weight, data, scale)
    values = data.view(weight.data.dtype).float()
    if not weight.column_group:
        return values.mul_(scale)
    if weight.columns % weight.column_group:
        return values.mul_(scale.repeat_interleave(weight.column_group, -1)[..., : weight.columns])
    return values.unflatten(-1, (-1, weight.column_group)).mul_(scale[..., None]).flatten(-2)


def _decode_nibbles(weight: Weight, data: Tensor, scale: Tensor) -> Tensor:
    """The self-check decodes billions of these, so one look-up gives both numbers of a byte."""
    groups = _byte_table(weight.kind, data.device)[data.int()].view(torch.float32).unflatten(-1, (-1, NIBBLE_GROUP))
    groups = groups.unflatten(-1, (8, 4)).mT if weight.shuffled else groups.unflatten(-1, (4, 8))
    return torch.mul(groups, scale[..., None, None], out=groups.new_empty(groups.shape)).flatten(-3)


@cache
def _byte_table(kind: str, device: torch.device) -> Tensor:
    """int64 [256], whose bits are two float32: the low nibble's value, then the high one's."""
    values = torch.arange(-8.0, 8.0) if kind == "int4" else torch.tensor([*E2M1, *(-value for value in E2M1)])
    return torch.cartesian_prod(values, values).flip(1).view(torch.int64).flatten().to(device)


def decoded(weight: Weight, dtype: torch.dtype) -> Weight:
    """The same matrices, unquantized."""
    if weight.kind == "dense":
        return weight
    data = weight.data.new_empty((weight.stack, weight.rows, weight.columns), dtype=dtype)
    for index in range(0 if data.is_meta else weight.stack):
        data[index] = decode(weight, index)
    return Weight(UNQUANTIZED, data)


def _scale_values(weight: Weight, scale: Tensor) -> Tensor:
    if weight.kind != "mxfp4":
        return scale.float()
    return torch.where(scale == 255, torch.nan, torch.exp2(scale.double() - 127).float())


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def shuffle(data: Tensor, undo: bool = False) -> Tensor:
    """Reorder each group of 32 nibbles so that one shift and mask of a 32-bit word gives two neighbouring columns.

    Column 8i + 2t + h moves to nibble 4h + i of word t. Word t is then exactly what lane t of a
    matrix instruction's quad holds, so the unpacked values need not move between threads.
    """
    groups = _nibbles(data).unflatten(-1, (-1, NIBBLE_GROUP))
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
    if weight.rounding == "none":
        return x
    group = weight.activation_group
    columns = x.shape[-1]
    groups = torch.nn.functional.pad(x, (0, -columns % group)).unflatten(-1, (-1, group))
    amax = groups.abs().amax(-1, keepdim=True)
    if weight.rounding == "mxfp4":
        mantissa, exponent = torch.frexp(amax)  # the mantissa is in [0.5, 1)
        scale = torch.exp2((exponent - 3 + (mantissa >= 0.875)).clamp(min=-126).float())
        size = (groups / scale).abs().clamp(max=6.0)
        step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        rounded = (size / step).round() * step * groups.sign()
    else:
        scale = amax.clamp(min=SMALLEST_AMAX) * (1 / 448)
        if weight.rounding == "fp8_power_of_two":
            mantissa, exponent = torch.frexp(scale)
            scale = torch.exp2((exponent - (mantissa == 0.5).int()).float())
        rounded = (groups * scale.reciprocal()).to(torch.float8_e4m3fn).float()
    return (rounded * scale).flatten(-2)[..., :columns]


def live_experts(gate_up: Weight, down: Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`ExpertWeights.live`, for activations of `dtype`.

    A token whose largest element is x gives hidden values of about gate * up * x ** 2 or more, where gate and up are
    the largest weights, and results of that times down. Below the returned x, either may round to zero.
    """
    if gate_up.data.is_meta or not gate_up.data.numel():
        return gate_up.data.new_full((gate_up.stack,), torch.inf, dtype=torch.float32)
    smallest = _SMALLEST_FLOAT16 if dtype == torch.float16 else _SMALLEST_OTHER
    smallest_hidden = max(smallest, _SMALLEST_FP8) if down.kind == "fp8" else smallest
    gate, up = _magnitudes(gate_up, 2).unbind(1)
    hidden = gate * up
    result = hidden * _magnitudes(down, 1)[:, 0]
    return torch.maximum(smallest_hidden / hidden, smallest / result).sqrt()


def _magnitudes(weight: Weight, parts: int) -> Tensor:
    """[stack, parts]: about the largest weight in each equal part of the rows, without decoding them."""
    data = weight.data.view(weight.stack, parts, -1)
    if weight.scale is None:
        return torch.maximum(data.amax(-1), -data.amin(-1)).float().abs()
    codes = data.view(torch.uint8)
    if weight.kind == "fp8":  # without its sign, a larger byte is a larger number
        level = (codes & 0x7F).amax(-1).view(data.dtype).float()
    else:
        used = codes ^ 0x88 if weight.kind == "int4" else codes & 0x77
        level = 4.0 * (used.amax(-1) > 0)
    scale = _scale_values(weight, weight.scale.abs().amax(2)).repeat_interleave(weight.row_group, 1)
    return level * scale[:, : weight.rows].view(weight.stack, parts, -1).amax(-1)
