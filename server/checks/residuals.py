"""Each residual scheme, written plainly: what it should show, given the inputs that it showed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlaserve.models.hybrid_specs import AttentionResiduals, StreamMean
from mlaserve.models.specs import HyperConnections, PreNorm
from mlaserve.server.checks.reference import Reference

Points = dict[str, Tensor]  # by name, in float32. "partial" is the sum over the ranks


def _pre_norm(spec: PreNorm, reference: Reference, module: str, served: Points) -> Points:
    stream = served["partial"]
    if "residual" in served:
        stream = served["residual"] + reference.definition.residual_scale * stream
    return {"stream": stream, "normed": reference.norm(module, served["stream"])}


def joined_streams(count: int, served: Points) -> Tensor:
    """[tokens, streams * hidden], once "partial" has joined "residual" under its "weights"."""
    output = served["partial"]
    if "residual" not in served:
        return output.repeat(1, count)
    before = served["residual"].unflatten(1, (count, -1))
    weights = served["weights"]
    if weights.shape[1] > 2 * count:
        before = torch.einsum("tij,tih->tjh", weights[:, 2 * count :].unflatten(1, (count, count)), before)
    return (before + torch.einsum("tj,th->tjh", weights[:, count : 2 * count], output)).flatten(1)


def _hyper_connections(spec: HyperConnections, reference: Reference, module: str, served: Points) -> Points:
    count = spec.streams
    streams = served["stream"]
    points = {"stream": served["given"] if "given" in served else joined_streams(count, served)}
    if spec.magnitude is not None or not spec.delayed:
        points["next_weights"] = _stream_weights(spec, reference, module, streams)

    first = torch.eye(count, device=streams.device)[:1].expand(len(streams), -1)
    pre = served.get("weights", first) if spec.delayed else points["next_weights"]
    points["normed"] = reference.norm(
        module, torch.einsum("ts,tsh->th", pre[:, :count], streams.unflatten(1, (count, -1)))
    )
    return points


def _stream_weights(spec: HyperConnections, reference: Reference, module: str, streams: Tensor) -> Tensor:
    count = spec.streams
    matrix, scale, base = (reference.tensor(spec.tensor(module, name)) for name in ("fn", "scale", "base"))
    logits = reference.rms(streams) @ matrix.T
    pre = torch.sigmoid(logits * scale[0] + base)[:, :count] + spec.eps
    if spec.magnitude is None:
        return pre
    post = spec.magnitude * torch.sigmoid(logits * scale[1] + base)[:, count : 2 * count]
    if not spec.sinkhorn_iterations:
        return torch.cat([pre, post + spec.eps], 1)
    carry = (logits * scale[2] + base)[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + spec.eps
    for turn in range(2 * spec.sinkhorn_iterations - 1):  # columns, rows, columns and so on
        carry = carry / (carry.sum(1 + turn % 2, keepdim=True) + spec.eps)
    return torch.cat([pre, post, carry.flatten(1)], 1)


def _stream_mean(spec: StreamMean, reference: Reference, module: str, served: Points) -> Points:
    mean = served["stream"].unflatten(1, (spec.streams, -1)).mean(1)
    return {"stream": joined_streams(spec.streams, served), "normed": reference.norm(module, mean)}


def _attention_residuals(spec: AttentionResiduals, reference: Reference, module: str, served: Points) -> Points:
    gain, projection = (reference.tensor(spec.tensor(module, name)) for name in ("norm", "proj"))
    candidates = [*served["blocks"].unbind(1), served["stream"]] if "blocks" in served else [served["stream"]]
    shares = torch.cat([reference.rms(vector) * gain @ projection.T for vector in candidates], 1).softmax(1)
    mean = torch.einsum("tb,bth->th", shares, torch.stack(candidates))
    points = {"stream": served["partial"] + served.get("residual", 0), "normed": reference.norm(module, mean)}
    return points | {"closed": served["stream"]} if spec.closes_at(module) else points


# For each residual's spec: (the spec, the reference, its norm's module, the served points) to the wanted ones.
PLAIN_RESIDUALS: dict[type, Callable[[Any, Reference, str, Points], Points]] = {
    PreNorm: _pre_norm,
    HyperConnections: _hyper_connections,
    StreamMean: _stream_mean,
    AttentionResiduals: _attention_residuals,
}
