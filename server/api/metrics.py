"""Prometheus metrics under vLLM's names, the status line, and the sentinel's verdict on health."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import Fallback, Ready, ReplicaStats

SENTINEL_HITS = 3
SENTINEL_SECONDS = 300

# Bounds of histograms.
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_CHOICES = [1, 2, 5, 10, 20, 50, 100, 200]
_ROUTE_SECONDS = _SECONDS[::4]
_STEP_TOKENS = [2**power for power in range(18)]
_LABELS = ["model_name", "engine"]

# For each field of `ReplicaStats`: its meaning, then its names, of which all but the first are older ones.
_GAUGES = {
    "running": ("Sequences in the running batch", "vllm:num_requests_running"),
    "waiting": ("Sequences that wait to run", "vllm:num_requests_waiting"),
    "kv_usage": ("Share of the KV cache in use, 0 to 1", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    "host_usage": ("Share of the KV cache in host memory that is filled, 0 to 1", "mlaserve:host_cache_usage_perc"),
    "host_pinned": ("Pages and snapshots in host memory that transfers hold", "mlaserve:host_cache_pinned"),
    "leases": ("Prompts whose state is kept for a decode server", "mlaserve:kv_leases"),
}
_COUNTERS = {
    "preemptions": ("Sequences that gave up their pages", "vllm:num_preemptions"),
    "prefix_queries": ("Prompt tokens looked up", "vllm:prefix_cache_queries", "vllm:gpu_prefix_cache_queries"),
    "prefix_hits": ("Prompt tokens found in the cache", "vllm:prefix_cache_hits", "vllm:gpu_prefix_cache_hits"),
    "external_queries": ("Prompt tokens that the GPU lacked", "vllm:external_prefix_cache_queries"),
    "external_hits": ("Prompt tokens from host memory or another server", "vllm:external_prefix_cache_hits"),
    "host_stores": ("Pages and snapshots copied to host memory", "mlaserve:host_cache_stores"),
    "host_loads": ("Pages and snapshots copied from host memory", "mlaserve:host_cache_loads"),
    "leases_expired": ("Leases that ran out", "mlaserve:kv_leases_expired"),
    "transfers": ("Pulls from a prefill server that succeeded", "mlaserve:kv_transfers"),
    "transferred_bytes": ("Their bytes", "mlaserve:kv_transfer_bytes"),
    "transfer_seconds": ("Their time, from the claim to the last checksum", "mlaserve:kv_transfer_seconds"),
    "transfer_failures": ("Pulls that failed, whether recomputed or not", "mlaserve:kv_transfer_failures"),
    "drafts": ("Drafts verified", "vllm:spec_decode_num_drafts"),
    "draft_tokens": ("Tokens drafted", "vllm:spec_decode_num_draft_tokens"),
    "accepted_tokens": ("Drafted tokens accepted", "vllm:spec_decode_num_accepted_tokens"),
    "steps": ("Steps run", "mlaserve:steps"),
    "graph_steps": ("Steps that replayed a graph", "mlaserve:graph_steps"),
    "sentinel_hits": ("Sequences that the sentinel stopped", "mlaserve:sentinel_hits"),
}


class _Totals(NamedTuple):
    """As they were at a status line."""

    at: float
    prompt_tokens: int = 0
    generation_tokens: int = 0
    busy: bool = False


class Histogram:
    """The library's own takes a lock and a linear search for each value, too slow for every token."""

    def __init__(self, meaning: str, bounds: list[float] | list[int], *names: str) -> None:
        self.meaning = meaning
        self.bounds = bounds
        self.names = names
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def add_to(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        bounds = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, accumulate(self.counts), strict=True)), self.sum)


class Metrics(Collector):
    """Belongs to the event loop's thread. A "request" here is one choice, as in vLLM."""

    def __init__(self, model_name: str, replicas: int) -> None:
        self._model_name = model_name
        self.replicas = [ReplicaStats() for _ in range(replicas)]
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.external_tokens = 0
        self.generation_tokens = 0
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
        self.inference = Histogram("First step to last token", _SECONDS, "request_inference_time_seconds")
        self.computed_length = Histogram("Prompt tokens not cached", _TOKENS, "request_prefill_kv_computed_tokens")
        self.longest_reply = Histogram(
            "Tokens in a prompt's longest choice", _TOKENS, "request_max_num_generation_tokens"
        )
        self.max_tokens = Histogram("The limit on a reply", _TOKENS, "request_params_max_tokens")
        self.choices = Histogram("Choices for a prompt", _CHOICES, "request_params_n")
        self.step_tokens = Histogram(
            "Tokens of a step; a prompt counts in the step that ends it", _STEP_TOKENS, "iteration_tokens_total"
        )
        self._routes: Counter[tuple[str, str, str]] = Counter()  # by route, method and class of status
        self._route_seconds: dict[tuple[str, str], Histogram] = {}
        self._cache_config: dict[str, str] = {}
        self._fallbacks: tuple[Fallback, ...] = ()
        self._hit_times: deque[float] = deque(maxlen=SENTINEL_HITS)
        self._hits = 0
        self._reported = _Totals(time.monotonic())
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens + self.generation_tokens

    @property
    def leases(self) -> int:
        return self._total("leases")

    def describe_engine(self, config: EngineConfig, ready: Ready | None) -> None:
        settings = {
            "block_size": config.page_size,
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "kv_cache_memory_bytes": config.kv_cache_memory_bytes,
            "kv_offloading_size": config.kv_offloading_size,
            "num_gpu_blocks": ready and ready.kv_tokens // config.page_size,
            "num_gpu_blocks_override": config.num_gpu_blocks_override,
        }
        self._cache_config = {name: str(value) for name, value in settings.items()}
        self._fallbacks = ready.fallbacks if ready else ()
        for replica in self.replicas:
            replica.accepted_by_position = [0] * config.num_speculative_tokens

    def count_route(self, route: str, method: str, status: int, seconds: float) -> None:
        self._routes[route, method, f"{status // 100}xx"] += 1
        if (route, method) not in self._route_seconds:
            self._route_seconds[route, method] = Histogram("", _ROUTE_SECONDS)
        self._route_seconds[route, method].observe(seconds)

    def update(self, replicas: list[ReplicaStats], now: float) -> None:
        self.replicas = replicas
        hits = self._total("sentinel_hits")
        self._hit_times.extend([now] * min(hits - self._hits, SENTINEL_HITS))
        self._hits = hits

    def sentinel_alarm(self, now: float) -> bool:
        """Whether the sentinel has stopped so many sequences lately that the server is unhealthy."""
        return len(self._hit_times) == SENTINEL_HITS and now - self._hit_times[0] < SENTINEL_SECONDS

    def status(self, now: float) -> str | None:
        """What happened since the last call; None if the server was idle, and was the time before."""
        before = self._reported
        running = self._total("running")
        waiting = self._total("waiting")
        busy = bool(running or waiting or self.generation_tokens > before.generation_tokens)
        self._reported = _Totals(now, self.prompt_tokens, self.generation_tokens, busy)
        if not (busy or before.busy):
            return None
        prompt_rate = (self.prompt_tokens - before.prompt_tokens) / (now - before.at)
        generation_rate = (self.generation_tokens - before.generation_tokens) / (now - before.at)
        hits = self._total("prefix_hits") + self._total("external_hits")
        parts = [
            f"{prompt_rate:.0f} prompt and {generation_rate:.1f} generated tokens/s",
            f"{running} running, {waiting} waiting",
            f"KV cache {max(replica.kv_usage for replica in self.replicas):.1%}",
            f"prefix hits {hits / max(self._total('prefix_queries'), 1):.1%}",
            f"{self._total('preemptions')} preemptions",
        ]
        if drafted := self._total("draft_tokens"):
            parts.append(f"drafts accepted {self._total('accepted_tokens') / drafted:.1%}")
        return "; ".join(parts)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._replica_metrics()
        yield from self._server_metrics()
        yield from self._route_metrics()

    def _replica_metrics(self) -> Iterator[Metric]:
        """The scheduler's figures, which come per data-parallel replica."""
        replicas = [([self._model_name, str(index)], replica) for index, replica in enumerate(self.replicas)]
        for table, kind in ((_GAUGES, GaugeMetricFamily), (_COUNTERS, CounterMetricFamily)):
            for field, (meaning, *names) in table.items():
                for name in names:
                    family = kind(name, meaning, labels=_LABELS)
                    for labels, replica in replicas:
                        family.add_metric(labels, getattr(replica, field))
                    yield family
        waiting = GaugeMetricFamily(
            "vllm:num_requests_waiting_by_reason",
            "Sequences that wait for room, or else for a grammar or a transfer",
            labels=[*_LABELS, "reason"],
        )
        accepted = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Drafted tokens accepted", labels=[*_LABELS, "position"]
        )
        cache = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache's settings", labels=[*_LABELS, *self._cache_config]
        )
        for labels, replica in replicas:
            waiting.add_metric([*labels, "capacity"], replica.waiting - replica.deferred)
            waiting.add_metric([*labels, "deferred"], replica.deferred)
            for position, count in enumerate(replica.accepted_by_position):
                accepted.add_metric([*labels, str(position)], count)
            cache.add_metric([*labels, *self._cache_config.values()], 1)
        yield from (waiting, accepted, cache)

    def _server_metrics(self) -> Iterator[Metric]:
        """The figures of the whole server, which carry engine="0"."""
        front = [self._model_name, "0"]
        for name, meaning, count in (
            ("vllm:prompt_tokens", "Prompt tokens read", self.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens that were not computed again", self.cached_tokens),
            ("vllm:generation_tokens", "Tokens generated", self.generation_tokens),
            ("mlaserve:expert_moves", "Experts sent to another rank", self.replicas[0].expert_moves),
        ):
            counter = CounterMetricFamily(name, meaning, labels=_LABELS)
            counter.add_metric(front, count)
            yield counter
        sources = Counter(
            local_compute=self.prompt_tokens - self.cached_tokens,
            local_cache_hit=self.cached_tokens - self.external_tokens,
            external_kv_transfer=self.external_tokens,
        )
        for name, meaning, label, counts in (
            ("vllm:request_success", "Sequences that ended", "finished_reason", self.finished),
            ("vllm:prompt_tokens_by_source", "Prompt tokens read", "source", sources),
            ("mlaserve:http_responses", "HTTP responses begun", "status", self.responses),
        ):
            counter = CounterMetricFamily(name, meaning, labels=[*_LABELS, label])
            for value, count in counts.items():
                counter.add_metric([*front, str(value)], count)
            yield counter
        fallback = GaugeMetricFamily(
            "mlaserve:fallback", "1 if these failed at the start, and a slower path serves", labels=[*_LABELS, "kind"]
        )
        for kind in get_args(Fallback):
            fallback.add_metric([*front, kind], int(kind in self._fallbacks))
        yield fallback
        imbalance = GaugeMetricFamily(
            "mlaserve:expert_imbalance", "The busiest rank's load over the mean; 0 if not measured", labels=_LABELS
        )
        imbalance.add_metric(front, self.replicas[0].expert_imbalance)
        yield imbalance
        for histogram in vars(self).values():
            for name in histogram.names if isinstance(histogram, Histogram) else ():
                buckets = HistogramMetricFamily(f"vllm:{name}", histogram.meaning, labels=_LABELS)
                histogram.add_to(buckets, front)
                yield buckets

    def _route_metrics(self) -> Iterator[Metric]:
        """Under the names that vLLM's HTTP middleware gives them."""
        requests = CounterMetricFamily("http_requests", "Requests that ended", labels=["handler", "method", "status"])
        for labels, count in self._routes.items():
            requests.add_metric(labels, count)
        seconds = HistogramMetricFamily("http_request_duration_seconds", "Arrival to end", labels=["handler", "method"])
        for route, histogram in self._route_seconds.items():
            histogram.add_to(seconds, list(route))
        yield from (requests, seconds)

    def _total(self, field: str) -> int:
        return sum(getattr(replica, field) for replica in self.replicas)
