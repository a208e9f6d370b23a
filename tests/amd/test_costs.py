"""The emulator's counts of bank conflicts and residency, against cases worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
from emulator.costs import lds_cycles, residency
from emulator.observers import Access

LANE = np.arange(64)[None]


@pytest.mark.parametrize(
    ("arch", "action", "size", "addresses", "expected"),
    [
        ("gfx942", "load", 4, 4 * LANE, (2, 2)),
        ("gfx942", "load", 4, 0 * LANE, (2, 2)),  # one word, broadcast
        ("gfx942", "load", 4, 128 * LANE, (64, 2)),  # one bank
        ("gfx942", "store", 2, 2 * LANE, (2, 2)),  # neighbours share a word
        ("gfx942", "store", 16, 16 * LANE, (8, 8)),
        ("gfx942", "load", 16, 16 * LANE, (8, 8)),
        ("gfx942", "load", 16, LANE % 16 * 128 + LANE // 16 * 16, (32, 8)),  # an MFMA operand in rows of 128 bytes
        ("gfx950", "load", 16, 16 * LANE, (4, 4)),
        ("gfx950", "load", 8, 16 * LANE, (4, 2)),
        ("gfx950", "store", 8, 8 * LANE, (4, 4)),
    ],
)
def test_lds_cycles(arch, action, size, addresses, expected):
    assert lds_cycles(Access("lds", action, addresses, np.ones((1, 64), bool), size), arch) == expected


@pytest.mark.parametrize(
    ("registers", "waves", "lds_kib", "programs"),
    [(328, 4, 32, 1), (256, 4, 32, 2), (256, 4, 33, 1), (408, 1, 16, 4), (24, 4, 0, 8)],
)
def test_residency_on_gfx942(registers, waves, lds_kib, programs):
    descriptor = SimpleNamespace(vgprs=registers, agprs=0, lds_bytes=0, scratch_bytes=0)
    launch = SimpleNamespace(lds_bytes=1024 * lds_kib, waves_per_program=waves)
    assert residency(SimpleNamespace(descriptor=descriptor, arch="gfx942"), launch).programs == programs
