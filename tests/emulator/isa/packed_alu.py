"""Vector instructions on pairs: two 16-bit values in a register, or two 32-bit values in two registers.

`op_sel` says which half of each source makes the low result, and `op_sel_hi` which makes the high one.
"""

import numpy as np

from emulator.errors import Unsupported
from emulator.isa.instruction import any_of, decodes
from emulator.isa.operands import DTYPES, WORDS, reader, register, vector_writer, width
from emulator.isa.vector_alu import OPERATIONS, fma
from emulator.waves import FIRST_AGPR, LANES

_NAMES = ["add_f32", "mul_f32", "fma_f32", "add_f16", "mul_f16", "fma_f16", "min_f16", "max_f16"]
_NAMES += ["add_u16", "sub_u16", "mul_lo_u16", "mad_u16", "min_u16", "max_u16", "min_i16", "max_i16"]
_NAMES += ["lshlrev_b16", "lshrrev_b16", "ashrrev_i16"]
_COMPUTE = {name: OPERATIONS[name].compute for name in _NAMES} | {"add_i16": np.add, "sub_i16": np.subtract}


def _half_reader(text, kind, high, negated=False):
    source = register(text)
    if width(kind) == 16:
        read = reader(text, kind, WORDS[high])
    elif not high or text == "0":
        read = reader(text, kind)
    elif source is None:
        raise Unsupported(f"the upper half of the constant {text}")
    elif source.vector:
        assert source.first < FIRST_AGPR
        read = reader(f"v{source.first + 1}", kind)
    else:
        read = reader(f"s{source.first + 1}", kind)
    return (lambda waves: -read(waves)) if negated else read


def _pair_writer(text, kind):
    first = register(text).first

    def write(waves, low, high):
        pair = np.empty((len(waves), LANES, 2), DTYPES[kind])
        pair[..., 0] = low
        pair[..., 1] = high
        waves.set_vgprs(first, pair.view(np.uint32).transpose(2, 0, 1))

    return write


@decodes("v_pk_" + any_of(_COMPUTE))
def _packed(instruction, name):
    kind = name[-3:]
    compute = _COMPUTE[name]
    result_text, *texts = instruction.operands

    def sources(selection, default, negation):
        halves = instruction.modifiers.pop(selection, [default] * len(texts))
        signs = instruction.modifiers.pop(negation, [0] * len(texts))
        return [_half_reader(text, kind, half, sign) for text, half, sign in zip(texts, halves, signs, strict=True)]

    for_low = sources("op_sel", 0, "neg_lo")
    for_high = sources("op_sel_hi", 1, "neg_hi")
    write = _pair_writer(result_text, kind)

    def execute(waves):
        low = compute(*[read(waves) for read in for_low])
        high = compute(*[read(waves) for read in for_high])
        write(waves, low, high)

    return execute


@decodes(r"v_pk_mov_b32")
def _packed_move(instruction):
    """The first source gives the low result, and the second the high one."""
    result_text, low_text, high_text = instruction.operands
    halves = instruction.modifiers.pop("op_sel", [0, 0])
    low = _half_reader(low_text, "b32", halves[0])
    high = _half_reader(high_text, "b32", halves[1])
    write = _pair_writer(result_text, "b32")
    return lambda waves: write(waves, low(waves), high(waves))


@decodes(r"v_fma_mix(_f32|lo_f16|hi_f16)")
def _mixed_fma(instruction, result):
    """Here `op_sel_hi` says which sources are float16, and `op_sel` in which half."""
    result_text, *texts = instruction.operands
    halves = instruction.modifiers.pop("op_sel", [0, 0, 0])
    narrow = instruction.modifiers.pop("op_sel_hi", [0, 0, 0])
    sources = [
        reader(text, "f16", WORDS[half]) if is_narrow else reader(text, "f32")
        for text, half, is_narrow in zip(texts, halves, narrow, strict=True)
    ]
    if result == "_f32":
        write = vector_writer(result_text, "f32")
    else:
        write = vector_writer(result_text, "f16", WORDS[result == "hi_f16"], preserve=True)
    return lambda waves: write(waves, fma(*[read(waves) for read in sources]).astype(np.float32))
