"""`mlaserve serve`."""

import argparse
import contextlib
import json
import logging
import os
import signal
import sys
from types import FrameType
from typing import Any

from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.listener import claim_port
from mlaserve.server.api.signals import drain_seconds, on_stop_signals
from mlaserve.server.api.tracing import check_tracing
from mlaserve.server.cli.findings import Findings
from mlaserve.server.cli.flags import add_engine_flags
from mlaserve.server.cli.settings import check_parsers, engine_config, engine_fields, given, require_model, text_config
from mlaserve.server.cli.summary import log_summary
from mlaserve.server.config import EngineConfig, validated
from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc.messages import LoadTokenizer

logger = logging.getLogger(__name__)

_KEY_VARIABLES = ("MLASERVE_API_KEY", "VLLM_API_KEY")  # the first one that is set counts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_engine_flags(parser, serving=True)
    parser.set_defaults(check=_check)


def run(args: argparse.Namespace) -> int:
    on_stop_signals(lambda number, _: sys.exit(130 if number == signal.SIGINT else 0))  # until there is work to drain
    config = engine_config(args)
    http = http_config(args, config.model)
    if config.first_rank > 0:
        return _run_headless(config, http)

    check_tracing(http.otlp_traces_endpoint)
    sockets = claim_port(http)
    text = text_config(args)
    log_summary(config, text, http)
    with Engine(config) as engine:  # what follows overlaps with its start
        from mlaserve.server.api.server import HttpServer
        from mlaserve.server.text.translator import Translator

        translator = Translator(text, engine.folder, engine.model)
        if text.tokenizer and translator.tokenizer.pieces:
            engine.send(LoadTokenizer(str(translator.folder)))
        if translator.tokenizer.pieces and not translator.can_chat:
            logger.warning("The model has no chat template: chat needs --chat-template")
        ready = engine.wait_ready()
        assert ready
        translator.fit(ready)
        server = HttpServer(http, engine, translator)
        engine.on_leave = server.handle_leave
        return server.run_until_done(sockets)


def http_config(args: argparse.Namespace, model: str) -> HttpConfig:
    findings = Findings()
    fields = {"served_model_name": [model], "root": args.tokenizer or model} | _http_fields(args, findings)
    findings.raise_faults()
    return validated(fields, HttpConfig)


def _run_headless(config: EngineConfig, http: HttpConfig) -> int:
    from mlaserve.server.api.probe import answering_probes
    from mlaserve.server.engine.headless import HeadlessNode

    log_summary(config, http)
    node = HeadlessNode(config)
    received: list[int] = []
    stack = contextlib.ExitStack()

    def drain(number: int, _: FrameType | None) -> None:
        received.append(number)
        node.drain(drain_seconds(received, http.shutdown_timeout))

    def on_join() -> None:
        on_stop_signals(drain)
        stack.enter_context(answering_probes(http, lambda: node.healthy))

    with stack:
        node.run(on_join)
    return 0


def _check(args: argparse.Namespace, findings: Findings) -> None:
    if not args.unread:  # otherwise the model may be among what was left out, or a stray value may pass for it
        with findings.noting():
            require_model(args)
    engine_fields(args, findings)
    check_parsers(args, findings)
    _http_fields(args, findings)


def _http_fields(args: argparse.Namespace, findings: Findings) -> dict[str, Any]:
    fields = given(args, HttpConfig)
    if host := os.environ.get("MLASERVE_HOST"):  # the image sets it
        fields.setdefault("host", host)
    fields["api_key"] = _api_keys(args, findings)
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):  # an unset shell variable must not switch TLS off
        if fields.get(name) == "":
            findings.faults.append(f"--{name.replace('_', '-')} is empty")
    if (origins := args.allowed_origins) and origins[0].startswith("["):  # vLLM's spelling
        try:
            fields["allowed_origins"] = json.loads(" ".join(origins))
        except ValueError as error:
            findings.faults.append(f"--allowed-origins is not a JSON list: {error}")
    return findings.keep_valid(fields, HttpConfig)


def _api_keys(args: argparse.Namespace, findings: Findings) -> list[str]:
    """Without the white space around them, which no header can carry and a secret's file often ends in."""
    variable = next((name for name in _KEY_VARIABLES if name in os.environ), None)
    keys = [key.strip() for key in args.api_key or ([os.environ[variable]] if variable else [])]
    if not all(keys):
        fault = (
            "--api-key is empty" if args.api_key else f"{variable} is set but empty; unset it to serve without a key"
        )
        findings.faults.append(fault)
    return keys
