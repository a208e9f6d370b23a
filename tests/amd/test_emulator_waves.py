"""The emulator's modifiers, lanes, branches and memories, in assembly, .Lagainst values worked from the CDNA ISA."""

import numpy as np
import pytest
import torch
from emulator.errors import Race, StrayAccess, Unsupported
from emulator.isa import formats
from emulator.snippets import Snippets, make_waves

pytestmark = pytest.mark.amd

ONE = 0x3F800000  # as float32
EVEN_LANES = "s_mov_b32 exec_lo, 0x55555555; s_mov_b32 exec_hi, 0x55555555"
BYTES = "v_mov_b32 v2, 0x84838281"
ALL = "row_mask:0xf bank_mask:0xf"
BUFFER = "s_mov_b64 s[4:5], s[0:1]; s_mov_b32 s6, 0x7ffffffe; s_mov_b32 s7, 0x27000"  # as Triton describes one
FILL_LDS = "v_lshlrev_b32 v2, 2, v0; ds_write_b32 v2, v0"  # word i holds i, and v2 the lane's address


def run(source, waves=1, array=None, arch="gfx950"):
    """Instructions are joined by semicolons. v1 starts as 99; for the other registers, see `make_waves`."""
    source = source.replace("; ", "\n")
    state = make_waves(waves, array)
    state.vgpr[1] = 99
    Snippets([source], arch).run(source, state)
    return state


# What v1 then holds in lane i. Word i of global memory holds 1000 + i.
LANE_BY_LANE = {
    # Operands and modifiers.
    "v_add_f32 v1, -|-2.0|, neg(-1.0)": lambda i: ONE | 2**31,
    "v_add_f32_e64 v1, 1.0, 0.5 clamp": lambda i: ONE,
    "v_sub_u32_e64 v1, v0, 5 clamp": lambda i: max(i - 5, 0),
    "v_mov_b32 v1, 2.0; v_mov_b32 v2, -0.5; v_fmac_f32 v1, 2.0, v2": lambda i: ONE,
    "v_mov_b32 v2, -2.0; v_fmamk_f32 v1, v2, 0xbfc00000, v2": lambda i: ONE,
    "v_mov_b32 v2, -2.0; v_fmaak_f32 v1, v2, v2, 0xc0400000": lambda i: ONE,
    "v_accvgpr_write_b32 a1, v0; v_accvgpr_mov_b32 a2, a1; v_accvgpr_read_b32 v3, a2; v_add_u32 v1, v1, v3": (
        lambda i: 99 + i
    ),
    f"{BYTES}; v_add_u32_sdwa v1, sext(v2), v2 src0_sel:BYTE_1 src1_sel:WORD_1": lambda i: 0x8483 - 0x7E,
    f"{BYTES}; v_mov_b32_sdwa v1, v2 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_3": lambda i: 0x840063,
    f"{BYTES}; v_mov_b32_sdwa v1, v2 dst_sel:WORD_1 dst_unused:UNUSED_PAD": lambda i: 0x82810000,
    f"{BYTES}; v_mad_u16 v1, v2, 1, v0 op_sel:[1,0,0,1]": lambda i: (0x8483 + i) << 16 | 99,
    f"{BYTES}; v_pk_add_u16 v1, v2, v0 op_sel:[1,0] op_sel_hi:[0,0]": lambda i: (0x8281 + i) << 16 | 0x8483 + i,
    "v_mov_b32 v2, 2.0; v_mov_b32 v3, 1.0; v_pk_add_f32 v[0:1], v[2:3], v[2:3] op_sel_hi:[0,1] neg_hi:[0,1]": (
        lambda i: ONE
    ),
    "v_mov_b32 v3, 7; v_pk_mov_b32 v[0:1], v[2:3], v[0:1] op_sel:[1,0]; v_add_u32 v1, v0, v1": lambda i: 7 + i,
    "v_mov_b32 v2, 0x3800c000; v_fma_mix_f32 v1, v2, 4.0, -1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]": lambda i: ONE,
    "v_fma_mixhi_f16 v1, 0.5, 4.0, -1.0": lambda i: 0x3C000063,
    "v_bitop3_b32 v1, v0, v1, 15 bitop3:0xca": lambda i: i & 99 | ~i & 15,
    "v_mov_b32 v2, 0x38000000; v_cvt_f32_fp8_sdwa v1, v2 src0_sel:BYTE_3": lambda i: ONE,
    "v_mov_b32 v2, 0x210000; v_cvt_scalef32_pk_bf16_fp4 v1, v2, 1.0 op_sel:[0,1,0]": lambda i: 0x3F803F00,
    "v_cvt_pk_fp8_f32 v1, 1.0, -2.0 op_sel:[0,0,1]": lambda i: 0xC0380063,
    "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1; v_mov_b32 v2, 1e9; v_cvt_pk_fp8_f32 v1, v2, -v2": (
        lambda i: 0xFE7E
    ),
    "v_swap_b32 v0, v1; v_sub_u32 v1, v0, v1": lambda i: 99 - i,
    # Masks and carries.
    "v_cmp_gt_u32 vcc, 40, v0; v_cndmask_b32 v1, v1, v0, vcc": lambda i: i if i < 40 else 99,
    "v_lshlrev_b32 v2, v0, 1; v_cmp_class_f32 vcc, -1.0, v2; v_cndmask_b32 v1, 0, 1, vcc": lambda i: i % 32 == 3,
    f"{EVEN_LANES}; v_cmp_eq_u32 vcc, v0, v0; s_mov_b64 exec, -1; v_cndmask_b32 v1, 0, 1, vcc": lambda i: i % 2 == 0,
    "v_add_co_u32 v2, vcc, -9, v0; v_addc_co_u32 v1, vcc, 0, v1, vcc": lambda i: 99 + (i >= 9),
    "v_subrev_co_u32 v2, vcc, 9, v0; v_subb_co_u32 v1, vcc, v1, 1, vcc": lambda i: 98 - (i < 9),
    "v_mad_u64_u32 v[0:1], vcc, v0, -1, 5": lambda i: (i * (2**32 - 1) + 5) >> 32,
    "v_mad_i64_i32 v[0:1], vcc, v0, -1, 5": lambda i: (5 - i) >> 32,
    "s_add_u32 s4, -1, 2; s_addc_u32 s5, 5, 1; v_mov_b32 v1, s5": lambda i: 7,
    "s_sub_u32 s4, 1, 2; s_subb_u32 s5, 5, 1; v_mov_b32 v1, s5": lambda i: 3,
    "s_movk_i32 s4, 0xfffe; s_mulk_i32 s4, 3; s_addk_i32 s4, 0xffff; v_mov_b32 v1, s4": lambda i: -7,
    "s_mov_b32 s4, 0; s_cmpk_gt_i32 s4, 0xffff; s_cselect_b32 s4, 3, 4; v_mov_b32 v1, s4": lambda i: 3,
    "s_mov_b32 s4, 9; s_bitset0_b32 s4, 3; s_bitcmp1_b32 s4, 3; s_cselect_b64 exec, 1, 2; v_mov_b32 v1, s4": (
        lambda i: 1 if i == 1 else 99
    ),
    "v_cmp_lt_u32 vcc, 9, v0; s_and_saveexec_b64 s[4:5], vcc; v_mov_b32 v1, 1; s_xor_b64 exec, exec, s[4:5]; "
    "v_mov_b32 v1, 2": lambda i: 1 if i > 9 else 2,
    # Across lanes.
    "v_mbcnt_lo_u32_b32 v2, -1, 0; v_mbcnt_hi_u32_b32 v1, -2, v2": lambda i: i - (i > 32),
    "s_lshl_b64 exec, -1, 7; v_readfirstlane_b32 s4, v0; s_mov_b64 exec, -1; v_mov_b32 v1, s4": lambda i: 7,
    "s_mov_b64 exec, 0; v_readlane_b32 s4, v0, 40; v_writelane_b32 v1, s4, 3": lambda i: 40 if i == 3 else 99,
    f"v_mov_b32_dpp v1, v0 quad_perm:[2,0,3,3] {ALL}": lambda i: i // 4 * 4 + [2, 0, 3, 3][i % 4],
    f"v_mov_b32_dpp v1, v0 row_shr:3 {ALL}": lambda i: i - 3 if i % 16 >= 3 else 99,
    f"v_add_u32_dpp v1, v0, v0 row_shl:3 {ALL} bound_ctrl:1": lambda i: 2 * i + 3 if i % 16 < 13 else i,
    "v_mov_b32_dpp v1, v0 row_ror:1 row_mask:0x1 bank_mask:0x1": lambda i: [15, 0, 1, 2][i] if i < 4 else 99,
    "v_mov_b32_dpp v1, v0 row_bcast:15 row_mask:0xa bank_mask:0xf": lambda i: [99, 15, 99, 47][i // 16],
    "v_mov_b32_dpp v1, v0 row_bcast:31 row_mask:0xc bank_mask:0xf": lambda i: 31 if i >= 32 else 99,
    f"v_mov_b32_dpp v1, v0 row_mirror {ALL}": lambda i: i // 16 * 16 + 15 - i % 16,
    f"v_mov_b32_dpp v1, v0 row_half_mirror {ALL}": lambda i: i // 8 * 8 + 7 - i % 8,
    f"v_mov_b32_dpp v1, v0 row_newbcast:5 {ALL}": lambda i: i // 16 * 16 + 5,
    "v_permlane32_swap_b32 v0, v1": lambda i: i + 32 if i < 32 else 99,
    "v_permlane16_swap_b32 v1, v0": lambda i: i - 16 if i // 16 % 2 else 99,
    # A swizzle's offset is an and, an or and an xor mask of five bits each; or with bit 15, four lanes of a quad.
    **{
        f"ds_swizzle_b32 v1, v0 offset:{keep | put << 5 | flip << 10}": (
            lambda i, keep=keep, put=put, flip=flip: i & 32 | (i & keep | put) ^ flip
        )
        for keep, put, flip in [(31, 0, 16), (31, 0, 7), (24, 3, 0), (13, 2, 9)]
    },
    "ds_swizzle_b32 v1, v0 offset:0x80d2": lambda i: i // 4 * 4 + [2, 0, 1, 3][i % 4],
    "v_lshlrev_b32 v2, 2, v0; ds_bpermute_b32 v1, v2, v0 offset:12": lambda i: (i + 3) % 64,
    "v_lshlrev_b32 v2, 2, v0; ds_permute_b32 v1, v2, v0 offset:12": lambda i: (i - 3) % 64,
    f"v_lshlrev_b32 v2, 2, v0; {EVEN_LANES}; ds_bpermute_b32 v1, v2, v0 offset:4": lambda i: 99 if i % 2 else 0,
    # Memories.
    "s_load_dwordx2 s[4:5], s[0:1], 0x10; v_mov_b32 v1, s5": lambda i: 1005,
    "v_lshl_add_u32 v2, v0, 2, 8; global_load_dword v1, v2, s[0:1] offset:-4": lambda i: 1001 + i,
    "v_mov_b64 v[2:3], s[0:1]; global_load_sbyte v1, v[2:3], off": lambda i: 1000 % 256 - 256,
    "v_mov_b64 v[2:3], s[0:1]; global_load_short_d16_hi v1, v[2:3], off": lambda i: 1000 << 16,
    f"{BUFFER}; v_lshlrev_b32 v2, 31, v0; buffer_load_dword v1, v2, s[4:7], 8 offen offset:4": (
        lambda i: 0 if i % 2 else 1003
    ),
    f"{BUFFER}; v_lshlrev_b32 v2, 2, v0; s_mov_b32 m0, 64; buffer_load_dword v2, s[4:7], 8 offen lds; "
    "ds_read_b32 v1, v2 offset:64": lambda i: 1002 + i,
    "v_mov_b32 v2, 0; global_atomic_add v1, v2, v0, s[0:1] sc0": lambda i: 1000 + i * (i - 1) // 2,
    "scratch_store_dword off, v0, off offset:8; scratch_load_dword v1, off, off offset:8": lambda i: i,
    f"{FILL_LDS}; v_mov_b32 v2, 4; ds_read2_b32 v[0:1], v2 offset0:1 offset1:6": lambda i: 7,
    "v_lshlrev_b32 v2, 2, v0; ds_write2st64_b32 v2, v1, v0 offset1:2; ds_read_b32 v1, v2 offset:512": lambda i: i,
    f"{FILL_LDS}; v_mov_b32 v3, 0; ds_add_u32 v3, v0 offset:4; ds_read_b32 v1, v2": lambda i: 2017 if i == 1 else i,
    "v_lshlrev_b32 v2, 2, v0; v_lshlrev_b32 v3, 16, v0; ds_write_b16_d16_hi v2, v3; ds_read_u16 v1, v2": lambda i: i,
}


@pytest.mark.parametrize("source", LANE_BY_LANE, ids=lambda source: source[-60:])
def test_a_snippet(source):
    waves = run(source, array=np.arange(1000, 1100, dtype=np.uint32))
    assert waves.vgpr[1, 0].tolist() == [LANE_BY_LANE[source](lane) % 2**32 for lane in range(64)]


@pytest.mark.parametrize(("numerator", "denominator"), [(1.0, 3.0), (1e-40, 7.0), (3e38, 1e-38), (1.0, 0.0)])
def test_llvms_sequence_for_a_division_gives_the_ieee_quotient(numerator, denominator):
    operands = np.array([numerator, denominator], np.float32)
    waves = run(
        "v_mov_b32 v0, {}; v_mov_b32 v1, {}; ".format(*operands.view(np.uint32))
        + "v_div_scale_f32 v2, s[4:5], v1, v1, v0; v_rcp_f32 v3, v2; v_div_scale_f32 v4, vcc, v0, v1, v0; "
        "v_fma_f32 v5, -v2, v3, 1.0; v_fmac_f32 v3, v5, v3; v_mul_f32 v5, v4, v3; v_fma_f32 v6, -v2, v5, v4; "
        "v_fmac_f32 v5, v6, v3; v_fma_f32 v2, -v2, v5, v4; v_div_fmas_f32 v2, v2, v3, v5; "
        "v_div_fixup_f32 v1, v2, v1, v0"
    )
    assert (waves.vgpr[1].view(np.float32) == torch.div(*torch.from_numpy(operands)).item()).all()


def test_waves_that_part_keep_their_own_registers_and_meet_at_the_barrier():
    """Wave w writes 1 + ... + w to LDS. After the barrier, each reads its neighbour's."""
    waves = run(
        "s_mov_b32 s4, 0; s_mov_b32 s5, 0; .Lagain: s_cmp_eq_u32 s4, s2; s_cbranch_scc1 .Ldone; s_add_u32 s4, s4, 1; "
        "s_add_u32 s5, s5, s4; s_branch .Lagain; .Ldone: v_lshlrev_b32 v2, 2, s2; v_mov_b32 v3, s5; "
        "ds_write_b32 v2, v3; s_barrier; v_xor_b32 v2, 4, v2; ds_read_b32 v1, v2",
        waves=4,
    )
    assert waves.vgpr[1, :, 0].tolist() == [1, 0, 6, 3]


def test_mfma_takes_and_gives_the_isas_layout():
    """16x16x4: A[i][k] is in lane 16k + i, B[k][j] in lane 16k + j, and D[i][j] in lane 16(i / 4) + j, VGPR i % 4."""
    waves = run("v_cvt_f32_u32 v2, v0; v_mul_f32 v3, v2, v2; v_mfma_f32_16x16x4_f32 v[4:7], v2, v3, 1.0")
    result = waves.vgpr[4:8, 0].view(np.float32)
    for i, j in np.ndindex(16, 16):
        assert result[i % 4, 16 * (i // 4) + j] == 1 + sum((16 * k + i) * (16 * k + j) ** 2 for k in range(4))


OWN_WORD = "v_lshlrev_b32 v2, 2, s2; v_xor_b32 v3, 4, v2; v_mov_b32 v4, s2"  # and in v3 the other wave's
RACES = {
    "read after write": "ds_write_b32 v2, v4; BARRIER; ds_read_b32 v1, v3",
    "write after read": "ds_read_b32 v1, v3; BARRIER; ds_write_b32 v2, v4",
    "write after write": "ds_write_b32 v2, v4; BARRIER; ds_write_b32 v3, v4",
    "one byte": "ds_write_b8 v2, v4 offset:3; BARRIER; ds_read_b32 v1, v3",
    "read after atomic": "ds_add_u32 v2, v4; BARRIER; ds_read_b32 v1, v3",
    "atomic after write": "ds_write_b32 v2, v4; BARRIER; ds_add_u32 v3, v4",
}
HARMLESS = {
    "its own word": "ds_write_b32 v2, v4; ds_read_b32 v1, v2",
    "the same value": "v_mov_b32 v5, 7; ds_write_b32 v2, v5; ds_write_b32 v3, v5",
    "the next byte": "ds_write_b8 v2, v4; ds_read_u8 v1, v3 offset:1",
    "atomics": "ds_add_u32 v2, v4; ds_add_u32 v3, v4",
}


@pytest.mark.parametrize("name", RACES)
def test_a_race_needs_a_barrier_and_nothing_harmless_does(name):
    harmless = "; s_barrier; ".join(HARMLESS.values())
    run(f"{OWN_WORD}; {harmless}; s_barrier; {RACES[name].replace('BARRIER', 's_barrier')}", waves=2)
    with pytest.raises(Race):
        run(f"{OWN_WORD}; {RACES[name].replace('BARRIER', 's_nop 0')}", waves=2)


@pytest.mark.parametrize(
    "source",
    [
        "v_lshlrev_b32 v2, 2, v0; global_load_dword v1, v2, s[0:1] offset:1",
        "v_lshlrev_b32 v2, 2, v0; global_store_byte v2, v1, s[0:1] offset:-1",
        "s_load_dwordx2 s[4:5], s[0:1], 0xfc",
        f"{BUFFER}; v_mov_b32 v2, -4; buffer_store_dword v1, v2, s[4:7], 0 offen",
        "global_load_dword v1, v[2:3], off",  # through registers that nothing has set
        "v_lshlrev_b32 v2, 6, v0; ds_write_b64 v2, v[0:1] offset:60",
        "scratch_load_dword v1, off, off offset:64",
    ],
)
def test_a_stray_access(source):
    with pytest.raises(StrayAccess):
        run(source, array=np.zeros(64, np.uint32))


@pytest.mark.parametrize(
    "source",
    [
        "v_add_f64 v[2:3], v[2:3], v[2:3]",
        "v_add_f32_e64 v1, v0, v0 mul:2",
        "v_mov_b32 v1, src_shared_base",
        "v_mfma_f32_16x16x4_f32 v[4:7], v2, v3, 0 blgp:1",
        "buffer_load_dword v1, v0, s[4:7], 0 idxen",
    ],
)
def test_what_the_emulator_lacks_is_never_ignored(source):
    with pytest.raises(Unsupported):
        run(source, arch="gfx942")


FP8_TYPES = {
    ("gfx942", "fp8"): torch.float8_e4m3fnuz,
    ("gfx942", "bf8"): torch.float8_e5m2fnuz,
    ("gfx950", "fp8"): torch.float8_e4m3fn,
    ("gfx950", "bf8"): torch.float8_e5m2,
}


@pytest.mark.parametrize(("arch", "name"), FP8_TYPES)
def test_every_fp8_code_has_torchs_value(arch, name):
    codes = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(formats.VALUES[arch][name], codes.view(FP8_TYPES[arch, name]).double().numpy())


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_rounding_to_fp8_is_torchs_at_and_beside_every_tie(arch):
    dtype = FP8_TYPES[arch, "fp8"]
    ties = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    x = x[x.abs() <= torch.finfo(dtype).max]
    assert formats.to_fp8(x.numpy(), arch, saturates=False).tolist() == x.to(dtype).view(torch.uint8).tolist()
