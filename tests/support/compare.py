import pytest
import torch

BF16 = torch.bfloat16
# Of a row's length. Rounding a result to bfloat16 alone gives 0.002.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, BF16: 1e-2}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def slow_on_cpu(*values):
    return pytest.param(*values, marks=[] if torch.cuda.is_available() else pytest.mark.slow)


def assert_rows_close(actual, expected, tolerance=None):
    """Row by row, so that one wrong row among many right ones shows. NaN never passes."""
    tolerance = tolerance or TOLERANCE[actual.dtype]
    assert actual.shape == expected.shape
    error, size = (actual.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
    assert (error <= tolerance * size).all(), (
        f"relative error {(error / size).nan_to_num(torch.inf, torch.inf)[error != 0].max()}"
    )


def ints(values):
    return torch.tensor(values, dtype=torch.int32)
