"""Known faults of the compiler, each recognised in the code that it generated.

No entry asks for Triton's version or for a launch option. So a release that mends a fault lifts its ban, and any other
way into the same fault is caught.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from mlaserve.kernels.tuning import Origin

Code = Mapping[str, str]  # a compiled kernel's stages, such as "ttgir" and "amdgcn"

_WAVE_LANES = 64
_MFMA_LAYOUT = re.compile(r"^(#\w+) = #ttg\.amd_mfma<.*instrShape = \[(\d+), \d+(?:, (\d+))?\]", re.MULTILINE)
_ZERO = re.compile(r"(%\S+) = arith\.constant dense<0\.0+e\+00>")
_DOT = re.compile(
    r"tt\.dot %\S+ %\S+ (?P<accumulator>%[^\s,]+).*? : tensor<[\dx]*?(?P<depth>\d+)x[a-z]\w*, "
    r"#ttg\.dot_op<\{opIdx = 0, parent = (?P<layout>#\w+), kWidth = (?P<k_width>\d+)"
)
_LDS_EVENT = re.compile(r"^\s+(ds_\w+|s_barrier\b|s_waitcnt\b.*lgkmcnt\((\d+)\))", re.MULTILINE)
_SPILL_MOVE = re.compile(r"^\s+v_accvgpr_\w+ ([av]\d+), (\S+)\s*; +Reload Reuse", re.MULTILINE)
_REGISTERS = re.compile(r"\b([av])(?:(\d+)\b|\[(\d+):(\d+)\])")


class MiscompiledError(RuntimeError):
    """A kernel compiled, but to code that is known to be wrong."""


class Miscompile(NamedTuple):
    shows_in: Callable[[Code], bool]
    cause: str
    remedy: str


def _scales_an_accumulator(code: Code) -> bool:
    """A wave holds kWidth columns of an operand in each lane. If the dot has fewer, they are held twice.

    Triton then sums both copies and halves the result, which is right only for an accumulator of zero.
    """
    ir = code["ttgir"]
    layouts = {name: (int(rows), int(depth or 0)) for name, rows, depth in _MFMA_LAYOUT.findall(ir)}
    zeros = set(_ZERO.findall(ir))
    for dot in _DOT.finditer(ir):
        if dot["layout"] in layouts and dot["accumulator"] not in zeros:
            mfma_rows, mfma_depth = layouts[dot["layout"]]
            held = max(int(dot["k_width"]) * _WAVE_LANES // mfma_rows, mfma_depth)
            if held > int(dot["depth"]):
                return True
    return False


def _reads_lds_across_a_barrier(code: Code) -> bool:
    """Under ping-pong, half of the waves run one barrier ahead, and refill the only LDS buffer right after it.

    So the other half's reads have to be complete at each barrier. Asynchronous copies fill another buffer.
    """
    if ".cond_barrier" not in code["ttgir"] or "async_wait" in code["ttgir"]:
        return False
    in_flight: list[str] = []  # LDS instructions complete in order
    for instruction, most_left in _LDS_EVENT.findall(code["amdgcn"]):
        if most_left:
            del in_flight[: max(len(in_flight) - int(most_left), 0)]
        elif instruction != "s_barrier":
            in_flight.append(instruction)
        elif any(name.startswith("ds_read") for name in in_flight):
            return True
    return False


def _loses_part_of_a_spill(code: Code) -> bool:
    """LLVM may spill part of a register tuple to spare registers of the other kind, and the rest to scratch memory.

    Reloading it into a tuple of that other kind, it then fetches only the rest. So nothing reads the spare registers.
    """
    moves = _SPILL_MOVE.findall(code["amdgcn"])
    if not moves:
        return False
    used = {source for _, source in moves}
    for kind, single, first, last in set(_REGISTERS.findall(_SPILL_MOVE.sub("", code["amdgcn"]))):
        used.update(f"{kind}{number}" for number in range(int(single or first), int(single or last) + 1))
    return any(target not in used for target, _ in moves)


KNOWN = (
    Miscompile(
        _scales_an_accumulator,
        "Triton halves the accumulator of a dot that is too shallow for its kpack (compare triton-lang/triton#10290)",
        "remove kpack from the rule's options",
    ),
    Miscompile(
        _reads_lds_across_a_barrier,
        "Triton's ping-pong schedule overwrites LDS that other waves still read (triton-lang/triton#11696)",
        "give the rule four warps, one stage or another tile",
    ),
    Miscompile(
        _loses_part_of_a_spill,
        "LLVM reloads only a part of some spilled registers",
        "give the rule a smaller tile or more warps, so that it does not spill",
    ),
)


def find_miscompiles(code: Code) -> list[Miscompile]:
    return [known for known in KNOWN if known.shows_in(code)] if "amdgcn" in code else []


def explain(found: Miscompile, origin: Origin | None) -> str:
    """The rest of a sentence that begins with the kernel's name."""
    return f"is miscompiled under {origin or 'its fixed tiles'}: {found.cause}. To avoid that, {found.remedy}"
