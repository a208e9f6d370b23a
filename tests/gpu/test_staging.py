"""Weights on their way to a GPU, through the readers' pinned buffers."""

import pytest
import torch
from safetensors.torch import save_file

from mlaserve.models import checkpoint as source
from mlaserve.models.formats.base import Piece, Stored

DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int32]
ALL = slice(None)
REGIONS = [(ALL, ALL, ALL), (1, ALL, ALL), (2, slice(5, 300), ALL), (0, ALL, slice(3, 70)), (1, ALL, slice(7, 7))]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_byte_arrives_whether_or_not_a_piece_fits_the_buffer(device, tmp_path, monkeypatch):
    random, tensors = torch.Generator().manual_seed(0), {}
    for file in range(12):
        shape = 3, 512, 1024
        shard = {f"{file} {t}": torch.randint(256, shape, generator=random, dtype=torch.uint8).view(t) for t in DTYPES}
        save_file(shard, tmp_path / f"{file}.safetensors")
        tensors |= shard
    monkeypatch.setattr(source, "_STAGING_BYTES", 512 * 1024)  # exactly one of a tensor's three matrices
    if device == "cpu":  # which cannot pin
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **more: empty(*size, **more))
    wanted = [(name, region, tensor[region]) for name, tensor in tensors.items() for region in REGIONS]
    copies = [torch.zeros(values.shape, dtype=values.dtype, device=device) for _, _, values in wanted]
    pieces = [
        Piece(Stored(name, (), (), torch.clone), region, copy.copy_)
        for (name, region, _), copy in zip(wanted, copies, strict=True)
    ]
    source.Checkpoint(tmp_path).read(pieces, lambda done, total: None, to_gpu=True)
    for (name, region, values), copy in zip(wanted, copies, strict=True):
        assert not values.numel() or torch.equal(copy.cpu().view(torch.uint8), values.view(torch.uint8)), (name, region)
