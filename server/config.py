"""The engine's one validated configuration. Field names are vLLM's flag names."""

from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from mlaserve.models.config import MOST_DRAFTS
from mlaserve.models.errors import ConfigError
from mlaserve.models.layout import Layout
from mlaserve.server.process.logs import LogFormat

T = TypeVar("T")

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Index = Annotated[int, Meta(ge=0)]
FIT_MEMORY = -1  # as `max_model_len`: the longest context that the KV cache can hold
Endpoint = Annotated[str, Meta(pattern=r"^(tcp://.+:\d{1,5}|ipc://.+)$")]


class KvEventsConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: Endpoint = "tcp://*:5557"
    bind: bool | None = None  # or connect. None: as in vLLM, bind to a wildcard or a path
    replay_endpoint: Endpoint | None = None
    buffer_steps: Positive = 10_000  # messages kept for replays
    hwm: Positive = 100_000  # messages queued for a subscriber
    max_queue_size: Positive = 100_000  # unused: nothing waits before the socket
    topic: str = ""

    @property
    def enabled(self) -> bool:
        return self.enable_kv_cache_events and self.publisher != "null"

    @property
    def listens(self) -> bool:
        if self.bind is None:
            return "*" in self.endpoint or "::" in self.endpoint or self.endpoint.startswith("ipc://")
        return self.bind


class ConnectorSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kv_lease_duration: Annotated[float, Meta(ge=1, le=3600)] = 30.0  # seconds
    backends: Annotated[tuple[str, ...], Meta(min_length=1)] = ("UCX",)  # NIXL's
    mooncake_protocol: Literal["rdma", "tcp"] = "rdma"
    device_name: str = ""  # Mooncake's network cards, with commas between them; empty: all


class KvTransferConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kv_connector: Literal["NixlConnector", "MooncakeConnector"]
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    kv_load_failure_policy: Literal["fail", "recompute"] = "fail"
    kv_ip: str = "127.0.0.1"  # where the peers reach this server
    kv_port: Annotated[int, Meta(ge=0, le=65535)] = 0  # 0: any free one, since each ticket names it
    kv_connector_extra_config: ConnectorSettings = ConnectorSettings()

    def __post_init__(self) -> None:
        if not _is_address(self.kv_ip) or self.kv_ip == "0.0.0.0":
            raise ValueError(f"kv_ip must be the IPv4 address at which the peers reach this server, not {self.kv_ip}")

    @property
    def produces(self) -> bool:
        return self.kv_role != "kv_consumer"

    @property
    def consumes(self) -> bool:
        return self.kv_role != "kv_producer"

    @property
    def sides(self) -> int:
        return self.produces + self.consumes

    @property
    def lease_seconds(self) -> float:
        return self.kv_connector_extra_config.kv_lease_duration

    @property
    def extra(self) -> str:
        """Of this package, which brings the transfer engine."""
        return self.kv_connector.removesuffix("Connector").lower()


class EplbConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    window_size: Positive = 1000  # the steps whose load a rearrangement goes by
    step_interval: Positive = 3000  # between two rearrangements
    num_redundant_experts: Index = 0  # of each layer, on all ranks together
    log_balancedness: bool = False
    log_balancedness_interval: Positive = 1
    use_async: bool = True  # a few moves with each step; otherwise all of them before one
    policy: Literal["default"] = "default"


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the scheduler and the workers need. None means "chosen from the model and the device"."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: dict[str, Any] = {}
    load_format: Literal["auto", "dummy"] = "auto"
    safetensors_load_strategy: Literal["lazy", "eager", "prefetch"] | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8", "bfloat16", "float16"] = "auto"  # the last two must be the served dtype
    seed: int = 0  # starts the sequence of seeds for requests that bring none

    max_model_len: Annotated[int, Meta(ge=FIT_MEMORY)] | None = None
    max_num_seqs: Positive | None = None  # per data-parallel replica, like the next one
    max_num_batched_tokens: Positive | None = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.92
    kv_cache_memory_bytes: Annotated[int, Meta(ge=1)] | None = None  # per GPU, in place of what the share leaves
    num_gpu_blocks_override: Positive | None = None
    block_size: Literal[16, 32, 64, 128, 256] = 64
    enable_prefix_caching: bool = True
    kv_offloading_size: Annotated[float, Meta(ge=0, le=2**20)] | None = None  # GiB of host memory for each replica
    kv_events_config: KvEventsConfig | None = None
    kv_transfer_config: KvTransferConfig | None = None
    kv_transfer_peers: tuple[str, ...] = ()  # IPv4 addresses and networks
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    long_prefill_token_threshold: Index | None = None  # the most tokens of one prompt in a step; 0: no limit
    max_logprobs: Annotated[int, Meta(ge=-1)] = 20  # alternatives for a token; -1: the whole vocabulary
    enforce_eager: bool = False
    deterministic: bool = False
    portable_kernels: bool = False
    self_check: bool = True
    tuning_file: str | None = None  # None: the file that `mlaserve tune` saves by default, if there is one

    tensor_parallel_size: Positive = 1
    data_parallel_size: Positive = 1
    decode_context_parallel_size: Positive = 1
    enable_expert_parallel: bool = False
    all2all_backend: Literal["allgather_reducescatter", "all_to_all"] = "allgather_reducescatter"
    enable_eplb: bool = False
    eplb_config: EplbConfig = EplbConfig()
    disable_custom_all_reduce: bool = False  # keeps every collective on RCCL or NCCL
    distributed_timeout_seconds: Annotated[float, Meta(gt=0)] = 600.0

    # This node runs the ranks [first_rank, first_rank + local_ranks). The node with rank 0 also runs the scheduler.
    first_rank: Index = 0
    local_ranks: Positive | None = None  # None: all of them
    master_addr: str = "127.0.0.1"
    master_port: Annotated[int, Meta(ge=1, le=65535)] = 29501

    num_speculative_tokens: Annotated[int, Meta(ge=0, le=MOST_DRAFTS)] = 0
    speculative_method: str | None = None  # None: whichever the drafter has
    speculative_model: str | None = None  # a draft checkpoint's folder or hub name. None: the model's own drafter
    speculative_revision: str | None = None
    profile_dir: str | None = None
    log_format: LogFormat = "text"
    verify: bool = False  # before it reports ready, each rank compares the model with the reference
    report_dir: str | None = None  # where rank 0 then leaves what they found

    def __post_init__(self) -> None:
        if self.max_model_len in (0, 1):
            raise ConfigError("max_model_len must be at least 2")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ConfigError("--kv-offloading-size extends the prefix cache, which --no-enable-prefix-caching ends")
        self._check_peers()
        if self.tensor_parallel_size % self.decode_context_parallel_size:
            raise ConfigError(
                f"--decode-context-parallel-size {self.decode_context_parallel_size} must divide "
                f"--tensor-parallel-size {self.tensor_parallel_size}, since it uses the same GPUs"
            )
        if self.ranks.stop > self.world_size:
            raise ConfigError(f"this node would run ranks up to {self.ranks.stop - 1}, of {self.world_size} in all")

    @property
    def uses_host_memory(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_transfer_config)

    @property
    def caches_prefixes(self) -> bool:
        """Another server's state arrives as a prefix hit. With prefix caching off, no two requests then share one."""
        return self.enable_prefix_caching or self.kv_transfer_config is not None

    @property
    def page_size(self) -> int:
        """In tokens. Under context parallelism, each rank holds `block_size` of them."""
        return self.block_size * self.decode_context_parallel_size

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def balances_experts(self) -> bool:
        """Where there are several ranks. A move regroups a token's sum over its experts, and so its last bits."""
        return self.enable_eplb and self.enable_expert_parallel and not self.deterministic

    @property
    def layout(self) -> Layout:
        all_to_all = self.enable_expert_parallel and self.all2all_backend == "all_to_all"
        layout = Layout(
            tp=self.tensor_parallel_size,
            dp=self.data_parallel_size,
            expert_parallel=self.enable_expert_parallel,
            all_to_all=all_to_all,
            dcp=self.decode_context_parallel_size,
        )
        return self.with_balancing(layout)

    def with_balancing(self, layout: Layout) -> Layout:
        if not self.balances_experts or layout.world == 1:
            return layout
        return layout._replace(balanced=True, redundant_experts=self.eplb_config.num_redundant_experts)

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + (self.local_ranks or self.world_size))

    @property
    def spans_nodes(self) -> bool:
        return len(self.ranks) < self.world_size

    def is_peer(self, host: str) -> bool:
        """Names are never looked up, since their addresses can change between the check and the connection."""
        networks = ("127.0.0.0/8", *self.kv_transfer_peers)
        return _is_address(host) and any(IPv4Address(host) in IPv4Network(network) for network in networks)

    def _check_peers(self) -> None:
        for peer in self.kv_transfer_peers:
            try:
                IPv4Network(peer)
            except ValueError as error:
                raise ConfigError(f"--kv-transfer-peers takes IPv4 addresses and networks: {error}") from error
        transfer = self.kv_transfer_config
        is_reachable = transfer is not None and not IPv4Address(transfer.kv_ip).is_loopback
        if is_reachable != bool(self.kv_transfer_peers):
            raise ConfigError(
                "a split over several machines needs both --kv-transfer-peers, and this machine's own address as "
                "kv_ip in --kv-transfer-config"
            )


def _is_address(text: str) -> bool:
    try:
        IPv4Address(text)
    except ValueError:
        return False
    return True


def make_config(**fields: Any) -> EngineConfig:
    return validated(fields, EngineConfig)


def validated(fields: dict[str, Any], kind: type[T]) -> T:
    """Calling a configuration class itself checks neither types nor ranges."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error).replace("`$.", "`")) from error
