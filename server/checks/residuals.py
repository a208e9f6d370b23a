"""Each residual scheme, written plainly: what it should show, given the inputs that it showed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlaserve.models.specs import HyperConnections, PreNorm
from mlaserve.server.checks.reference import Reference

Points = dict[str, Tensor]  # by name, in float32. "partial" is the sum over the ranks


def _pre_norm(spec: PreNorm, reference: Reference, module: str, served: Points) -> Points:
    stream = served["partial"]
    if "residual" in served:
        stream = served["residual"] + reference.definition.residual_scale * stream
    return {"stream": stream, "normed": reference.norm(module, served["stream"])}


def _hyper_connections(spec: HyperConnections, reference: Reference, module: str, served: Points) -> Points:
    count = spec.streams
    stream = served["partial"].repeat(1, count)
    if "residual" in served:
        stream = served["residual"] + served["post"].repeat_interleave(served["partial"].shape[1], 1) * stream

    matrix, scale, base = (reference.tensor(spec.tensor(module, name)) for name in ("fn", "scale", "base"))
    streams = served["stream"]
    logits = streams / (streams.square().mean(1, keepdim=True) + reference.definition.norm_eps).sqrt() @ matrix.T
    pre = torch.sigmoid(logits[:, :count] * scale[0] + base[:count]) + spec.eps
    mixed = torch.einsum("ts,tsh->th", pre, streams.unflatten(1, (count, -1)))
    points = {"stream": stream, "normed": reference.norm(module, mixed)}
    if spec.magnitude is not None:
        points["next_post"] = spec.magnitude * torch.sigmoid(logits[:, count:] * scale[1] + base[count:]) + spec.eps
    return points


# For each residual's spec: (the spec, the reference, its norm's module, the served points) to the wanted ones.
PLAIN_RESIDUALS: dict[type, Callable[[Any, Reference, str, Points], Points]] = {
    PreNorm: _pre_norm,
    HyperConnections: _hyper_connections,
}
