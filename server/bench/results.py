"""What a benchmark asks for and what it found. These records are also the JSON report."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct


class Workload(Struct, frozen=True, kw_only=True):
    """A closed loop: each of `concurrency` clients sends its next request when its last one ends."""

    concurrency: int
    requests: int
    input_len: int
    output_len: int
    vocab_size: int  # prompts draw their ids below this
    temperature: float = 0.0
    top_p: float = 1.0


class TimedReply(Struct):
    sent: float  # seconds on the `perf_counter` clock, like the next two
    chunks: list[float] = []  # when each chunk with tokens arrived
    ended: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None

    @property
    def seconds_per_output_token(self) -> float:
        return (self.chunks[-1] - self.chunks[0]) / (self.output_tokens - 1)


class Spread(Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float


class Level(Struct, frozen=True, kw_only=True):
    """One workload's measurements. Only whole replies count; a latency is None where nothing defines it."""

    workload: Workload
    completed: int
    errors: dict[str, int]  # message -> requests that failed with it
    duration_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int  # prompt tokens that the server says it took from its prefix cache
    input_tokens_per_s: float
    output_tokens_per_s: float
    ttft_ms: Spread | None  # time to the first token
    tpot_ms: Spread | None  # per request: from its first to its last token, over the tokens after the first
    itl_ms: Spread | None  # every gap between two chunks of a stream
    e2e_ms: Spread | None
    client_cpu_share: float  # of one core


class BenchReport(Struct, kw_only=True):
    version: int = 1
    url: str
    model: str
    seed: int
    levels: list[Level] = []


def _spread(seconds: Sequence[float]) -> Spread | None:
    if not seconds:
        return None
    ms: Any = np.array(seconds) * 1000
    return Spread(float(ms.mean()), *np.percentile(ms, (50, 90, 99)).tolist())


def summarize(workload: Workload, replies: Sequence[TimedReply], cpu_seconds: float) -> Level:
    whole = [reply for reply in replies if reply.error is None]
    duration = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    inputs = sum(reply.input_tokens for reply in whole)
    outputs = sum(reply.output_tokens for reply in whole)
    return Level(
        workload=workload,
        completed=len(whole),
        errors=dict(Counter(reply.error for reply in replies if reply.error is not None)),
        duration_s=duration,
        input_tokens=inputs,
        output_tokens=outputs,
        cached_tokens=sum(reply.cached_tokens for reply in whole),
        input_tokens_per_s=inputs / duration,
        output_tokens_per_s=outputs / duration,
        ttft_ms=_spread([reply.chunks[0] - reply.sent for reply in whole]),
        tpot_ms=_spread([reply.seconds_per_output_token for reply in whole if len(reply.chunks) > 1]),
        itl_ms=_spread([later - earlier for reply in whole for earlier, later in pairwise(reply.chunks)]),
        e2e_ms=_spread([reply.ended - reply.sent for reply in whole]),
        client_cpu_share=cpu_seconds / duration,
    )
