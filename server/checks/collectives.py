"""The collectives that this layout uses, on small integers, whose sums are exact in any order."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from mlaserve.models.mesh import RankGroup
from mlaserve.server.checks.deviation import Finding, exactly
from mlaserve.server.runner.runner import Runner

_CPU_ROWS = 256


@torch.inference_mode()
def check_collectives(runner: Runner) -> list[Finding]:
    """Call on every rank. Libraries pick an algorithm by size, so there is a small, a middling and the largest one."""
    model = runner.model
    mesh = runner.model.mesh
    most = runner.limits.max_tokens if model.device.type == "cuda" else min(runner.limits.max_tokens, _CPU_ROWS)
    uses = [("tensor-parallel", mesh.tp, name, 1) for name in ("all_reduce", "broadcast")]
    uses.append(("tensor-parallel", mesh.tp, "all_gather", mesh.tp.size if mesh.layout.all_to_all else 1))
    if mesh.layout.all_to_all:
        uses.append(("world", mesh.world, "all_to_all", mesh.tp.size))
    else:
        uses += [("data-parallel", mesh.dp, name, 1) for name in ("all_gather", "reduce_scatter")]
        if mesh.dp.size > 1 and mesh.tp.size > 1:
            uses.append(("world", mesh.world, "all_reduce", 1))
    uses += [("context-parallel", mesh.dcp, name, mesh.dcp.size) for name in ("all_gather", "all_to_all")]
    findings = []
    scalar = torch.empty((), dtype=model.dtype, device=model.device)
    for label, group, name, divisor in uses:
        for tokens in sorted({1, min(67, most), most}) if group.handle is not None else ():
            carries_prompts = name == "all_reduce" or (name == "all_gather" and mesh.layout.all_to_all)
            if tokens > 67 and label == "tensor-parallel" and not carries_prompts:
                continue
            like = scalar.expand(-(-tokens // divisor), model.config.hidden_size)
            right = all(torch.equal(got, wanted) for got, wanted in _run(group, name, like))
            shape = f"{list(like.shape)} over the {group.size} ranks of the {label} group"
            findings.append(Finding(name, shape, exactly(right)))
    return findings


def _run(group: RankGroup, name: str, like: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of a section of the result and what it should be."""
    me = group.index
    ranks = range(group.size)

    def message(senders: Iterable[int], receiver: int = 0) -> Tensor:
        """The senders' sum. Each sends a column of -1, 0 and 1 plus a row of them."""
        generators = (torch.Generator().manual_seed(sender * group.size + receiver) for sender in senders)
        edges = torch.stack([torch.randint(-1, 2, (sum(like.shape),), generator=source) for source in generators])
        column, row = edges.sum(0).to(like).split(list(like.shape))
        return column[:, None] + row

    if name == "all_reduce":
        yield group.all_reduce(message([me])), message(ranks)
    elif name == "broadcast":
        yield group.broadcast(message([me])), message([0])
    elif name == "all_gather":
        yield from zip(group.all_gather(message([me])).chunk(group.size), (message([r]) for r in ranks), strict=True)
    else:
        sections = like.new_empty(group.size, *like.shape)
        for rank in ranks:
            sections[rank] = message([me], rank)
        if name == "reduce_scatter":
            yield group.reduce_scatter(sections.flatten(0, 1)), message(ranks, me)
        else:
            received = group.all_to_all(sections, None if group.peers else torch.full_like(sections, torch.nan))
            yield from zip(received, (message([rank], me) for rank in ranks), strict=True)
