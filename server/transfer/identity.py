"""What two servers must have in common for one to go on from the other's state. Their layouts are no part of it."""

import hashlib
import itertools
from operator import attrgetter

import msgspec
import torch
from safetensors import safe_open

from mlaserve.models.checkpoint import Header
from mlaserve.models.config import DRAFT_PREFIX
from mlaserve.server.runner.runner import Runner

_SAMPLED_TENSORS = 2048
_SAMPLED_BYTES = 4096


def identity(runner: Runner) -> dict[str, str]:
    """The keys are written for the message that names a difference."""
    config = runner.config
    model = runner.model
    assert config.kv_transfer_config
    layout = model.config.state_layout(runner.state_layout.settings._replace(tp=1, dcp=1))
    buffers = [(layout.unit_shape(state, each), each.dtype) for state in layout.owned() for each in state.buffers]
    has_fp8 = any(dtype == "fp8" for _, dtype in buffers)
    headers = model.headers or {}
    of_draft = {name: header for name, header in headers.items() if name.startswith(DRAFT_PREFIX)}
    own = {name: header for name, header in headers.items() if name not in of_draft}
    return {
        "kv_connector": config.kv_transfer_config.kv_connector,
        "the digest of config.json": _digest(msgspec.json.encode(model.config)),
        "the digest of the weights": _weights_digest(own) if own else "none: they are random",
        "the digest of the draft checkpoint's weights": _weights_digest(of_draft) if of_draft else "none",
        "--dtype": layout.settings.dtype,
        "--kv-cache-dtype": "fp8" if layout.settings.fp8_cache else "auto" if has_fp8 else layout.settings.dtype,
        "the chip's kind of FP8": str(model.ops.fp8_dtype) if has_fp8 else "unused",
        "--block-size times -dcp": str(config.page_size),
        "speculation": "on" if layout.settings.drafts else "off",
        "the digest of the state's shapes": _digest(msgspec.json.encode(buffers)),
    }


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _weights_digest(headers: dict[str, Header]) -> str:
    """Of a sample, which tells two releases of one model apart: a piece of many tensors, experts' and others'."""
    chosen: list[Header] = []
    for of_experts in (False, True):
        names = sorted(name for name in headers if (".experts." in name) == of_experts)
        chosen += (headers[name] for name in names[:: len(names) // _SAMPLED_TENSORS + 1])
    pieces = {}
    for path, group in itertools.groupby(sorted(chosen, key=attrgetter("path")), attrgetter("path")):
        with safe_open(path, "pt") as file:
            for header in group:
                raw = file.get_tensor(header.name).flatten().view(torch.uint8)
                pieces[header.name] = raw[len(raw) // 2 :][:_SAMPLED_BYTES].numpy().tobytes()
    return _digest(b"".join(pieces[name] for name in sorted(pieces)))
