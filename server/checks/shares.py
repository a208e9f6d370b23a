"""Sampling from the ranks' shares of the vocabulary, against sampling from all of it. Each rank plays all ranks."""

import numpy as np
import torch
from torch import Tensor

from mlaserve.kernels.reference.sampling import Share
from mlaserve.server.checks.stage import SETTINGS
from mlaserve.server.ipc.messages import Sampling
from mlaserve.server.ipc.wire import Admit, ReplicaPlan
from mlaserve.server.runner.runner import Runner
from mlaserve.server.runner.table import Table

_FILTERS = {"top_k", "top_p", "min_p"}
_SAMPLES = 4  # for each request


@torch.inference_mode()
def shares_sample_alike(runner: Runner) -> bool:
    """This also compiles the kernels. It needs no other rank."""
    model = runner.model
    size = model.config.vocab_size
    section = model.vocabulary.section
    table = _requests(runner)
    requests = len(table.requests.token_stats)
    rows = torch.arange(requests, dtype=torch.int32, device=model.device).repeat(_SAMPLES)
    positions = torch.arange(len(rows), dtype=torch.int32, device=model.device)
    generator = torch.Generator(model.device).manual_seed(0)
    logits = torch.randn(len(rows), size, generator=generator, device=model.device)
    logits = logits.to(torch.float32 if model.config.float32_head else model.dtype)

    sent: list[Tensor] = []

    def all_gather(winners: Tensor) -> Tensor:
        """Complete for the last rank."""
        sent.append(winners)
        return torch.cat(sent + sent[:1] * (model.mesh.tp.size - len(sent)))

    for first in range(0, size, section):
        own = logits[:, first : first + section].contiguous()
        got = model.ops.sample(own, table.requests, rows, positions, Share(first, section, all_gather))
    return torch.equal(got, model.ops.sample(logits, table.requests, rows, positions))


def _requests(runner: Runner) -> Table:
    """One for each of the self-check's settings that has no filter."""
    settings = [each for each in SETTINGS if not _FILTERS & each.sampling.keys()]
    table = Table(len(settings), 1, runner.decode_len, runner.model.config.vocab_size, runner.model.device)
    admits = [
        Admit(row, 1, Sampling(max_tokens=1, **each.sampling), row, np.array(each.history, np.int32).tobytes(), 0)
        for row, each in enumerate(settings)
    ]
    mask = b"\x22" * 4 * table.requests.allowed.shape[1]
    table.apply(ReplicaPlan(admits=admits, masks=[(row, mask) for row, each in enumerate(settings) if each.masked]))
    return table
