"""The HTTP server's settings. Field names are the flags' names."""

from typing import Annotated

from msgspec import Meta, Struct


class HttpConfig(Struct, frozen=True, kw_only=True):
    served_model_name: list[str]
    root: str  # where clients find the tokenizer
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    api_key: list[str] = []
    allowed_origins: list[str] = []
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    max_num_queued_reqs: Annotated[int, Meta(ge=1)] = 16384
    shutdown_timeout: Annotated[float, Meta(ge=0)] = 600.0
    enable_tokenizer_info_endpoint: bool = False
    enable_log_requests: bool = False
    disable_log_stats: bool = False
    otlp_traces_endpoint: str | None = None
