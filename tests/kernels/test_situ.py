"""SiTU, in each kernel that ends in SwiGLU."""

import pytest
import torch

from mlaserve.kernels.formats import UNQUANTIZED, Situ
from mlaserve.kernels.ops import Ops
from mlaserve.kernels.tuning import Rule, Tiles
from mlaserve.kernels.types import Activations, Weight
from support.compare import BF16, assert_rows_close, on_gpu
from support.interpreter import kernel_ops

PATHS = {
    "fused": Tiles(block_n=32),
    "split-K": Tiles(block_n=32, split_programs=8),
    "gemv": Tiles(block_n=8, variant="gemv"),
    "library": Tiles(variant="library"),
    "hopper": Tiles(block_m=128, block_n=128, block_k=64, num_stages=4, variant="hopper"),
}


@pytest.mark.parametrize("path", ["reference", "fused", "split-K", "gemv", "library", on_gpu("hopper")])
def test_situ_from_tiny_values_to_those_at_its_bounds(path):
    dtype, width = (BF16, 128) if path == "hopper" else (torch.float32, 32)
    x = (torch.randn(4, 256) * torch.tensor([1e-6, 0.3, 3, 100])[:, None]).to(dtype)
    weight = Weight(UNQUANTIZED, (torch.randn(1, 2 * width, 256) / 16).to(dtype))
    gate, up = (x.double() @ weight.data[0].double().T).chunk(2, 1)
    expected = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    ops = Ops if path == "reference" else kernel_ops(rules=[Rule("matmul", PATHS[path])])
    if path == "hopper" and not ops.runtime.hopper:
        pytest.skip("needs a Hopper GPU")
    assert_rows_close(ops.matmul(Activations(x), weight, True, False, Situ(4.0, 25.0)), expected)
