"""Tests that need a process of their own, with EMULATE set. tests/amd/test_emulated.py starts those processes."""

import pytest
import torch

from support.interpreter import EMULATED

collect_ignore_glob = [] if EMULATED else ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
