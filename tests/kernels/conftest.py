import warnings

import pytest
import torch

from support.interpreter import ARCHES, DEVICE, kernel_ops

with DEVICE:
    torch.empty(0)  # torch now lists the functions that take a default device, before the poison replaces them


@pytest.fixture(autouse=True)
def seeded_and_poisoned(poisoned):
    torch.manual_seed(0)
    with DEVICE, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about the poison in masked lanes
        yield


@pytest.fixture(params=ARCHES)
def each_chip(request):
    """For the kernels whose tiles or number formats depend on the chip."""
    return kernel_ops(request.param)


@pytest.fixture
def ops():
    return kernel_ops()
