"""Prometheus metrics under vLLM's names, the status line, and the sentinel's verdict on health."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from mlaserve.server.messages import GroupStats

SENTINEL_HITS, SENTINEL_SECONDS = 3, 300

_SECONDS = [round(step * 10**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

# For each field of `GroupStats`: its meaning, then its names, of which all but the first are older ones.
_GAUGES = {
    "running": ("Sequences in the running batch", "vllm:num_requests_running"),
    "waiting": ("Sequences that wait to run", "vllm:num_requests_waiting"),
    "kv_usage": ("Share of the KV cache in use, 0 to 1", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
}
_COUNTERS = {
    "preemptions": ("Sequences that gave up their pages", "vllm:num_preemptions"),
    "prefix_queries": ("Prompt tokens looked up", "vllm:prefix_cache_queries", "vllm:gpu_prefix_cache_queries"),
    "prefix_hits": ("Prompt tokens found in the cache", "vllm:prefix_cache_hits", "vllm:gpu_prefix_cache_hits"),
    "drafts": ("Drafts verified", "vllm:spec_decode_num_drafts"),
    "draft_tokens": ("Tokens drafted", "vllm:spec_decode_num_draft_tokens"),
    "accepted_tokens": ("Drafted tokens accepted", "vllm:spec_decode_num_accepted_tokens"),
    "steps": ("Steps run", "mlaserve:steps"),
    "graph_steps": ("Steps that replayed a graph", "mlaserve:graph_steps"),
    "sentinel_hits": ("Sequences that the sentinel stopped", "mlaserve:sentinel_hits"),
}


class Histogram:
    """The library's own takes a lock and a linear search for each value, too slow for every token."""

    def __init__(self, meaning: str, bounds: list[float] | list[int], *names: str) -> None:
        self.meaning, self.bounds, self.names = meaning, bounds, names
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Metrics(Collector):
    """Belongs to the event loop's thread. A "request" here is one choice, as in vLLM."""

    def __init__(self, model_name: str, groups: int) -> None:
        self._model_name = model_name
        self.groups = [GroupStats() for _ in range(groups)]
        self.prompt_tokens = self.generation_tokens = 0
        self.finished = Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self.responses: Counter[int] = Counter()
        self.first_token = Histogram("Arrival to first token", _SECONDS, "time_to_first_token_seconds")
        self.between_tokens = Histogram(
            "Between two outputs", _SECONDS, "inter_token_latency_seconds", "time_per_output_token_seconds"
        )
        self.per_token = Histogram("Decode time per token", _SECONDS, "request_time_per_output_token_seconds")
        self.latency = Histogram("Arrival to last token", _SECONDS, "e2e_request_latency_seconds")
        self.queue = Histogram("Waiting for the first step", _SECONDS, "request_queue_time_seconds")
        self.prefill = Histogram("First step to first token", _SECONDS, "request_prefill_time_seconds")
        self.decode = Histogram("First token to last", _SECONDS, "request_decode_time_seconds")
        self.prompt_length = Histogram("Tokens in a prompt", _TOKENS, "request_prompt_tokens")
        self.reply_length = Histogram("Tokens in a reply", _TOKENS, "request_generation_tokens")
        self._hit_times: deque[float] = deque(maxlen=SENTINEL_HITS)
        self._hits = 0
        self._reported = (time.monotonic(), 0, 0, False)
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def update(self, groups: list[GroupStats], now: float) -> None:
        self.groups = groups
        hits = self._total("sentinel_hits")
        self._hit_times.extend([now] * min(hits - self._hits, SENTINEL_HITS))
        self._hits = hits

    def suspect(self, now: float) -> bool:
        return len(self._hit_times) == SENTINEL_HITS and now - self._hit_times[0] < SENTINEL_SECONDS

    def status(self, now: float) -> str | None:
        """What happened since the last call; None if the server was idle, and was the time before."""
        then, prompt, generated, was_busy = self._reported
        running, waiting = self._total("running"), self._total("waiting")
        busy = bool(running or waiting or self.generation_tokens > generated)
        self._reported = (now, self.prompt_tokens, self.generation_tokens, busy)
        if not (busy or was_busy):
            return None
        line = (
            f"{(self.prompt_tokens - prompt) / (now - then):.0f} prompt and "
            f"{(self.generation_tokens - generated) / (now - then):.1f} generated tokens/s; "
            f"{running} running, {waiting} waiting; KV cache {max(group.kv_usage for group in self.groups):.1%}; "
            f"prefix hits {self._total('prefix_hits') / max(self._total('prefix_queries'), 1):.1%}; "
            f"{self._total('preemptions')} preemptions"
        )
        drafted = self._total("draft_tokens")
        return f"{line}; drafts accepted {self._total('accepted_tokens') / drafted:.1%}" if drafted else line

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The scheduler's figures come per data-parallel group. The front end's carry engine="0"."""
        keys, front = ["model_name", "engine"], [self._model_name, "0"]
        for table, kind in ((_GAUGES, GaugeMetricFamily), (_COUNTERS, CounterMetricFamily)):
            for field, (meaning, *names) in table.items():
                for name in names:
                    family = kind(name, meaning, labels=keys)
                    for index, group in enumerate(self.groups):
                        family.add_metric([self._model_name, str(index)], getattr(group, field))
                    yield family
        for name, meaning in (("prompt_tokens", "Prompt tokens read"), ("generation_tokens", "Tokens generated")):
            counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=keys)
            counter.add_metric(front, getattr(self, name))
            yield counter
        for name, meaning, label, counts in (
            ("vllm:request_success", "Sequences that ended", "finished_reason", self.finished),
            ("mlaserve:http_responses", "HTTP responses begun", "status", self.responses),
        ):
            counter = CounterMetricFamily(name, meaning, labels=[*keys, label])
            for value, count in counts.items():
                counter.add_metric([*front, str(value)], count)
            yield counter
        for histogram in vars(self).values():
            for name in histogram.names if isinstance(histogram, Histogram) else ():
                bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
                buckets = HistogramMetricFamily(f"vllm:{name}", histogram.meaning, labels=keys)
                buckets.add_metric(front, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.sum)
                yield buckets

    def _total(self, field: str) -> int:
        return sum(getattr(group, field) for group in self.groups)
