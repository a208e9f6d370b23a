"""`mlaserve serve`."""

import argparse
import json
import logging
import os
import signal
import sys

from mlaserve.models.errors import ConfigError
from mlaserve.server.api.config import HttpConfig
from mlaserve.server.api.listener import claim_port
from mlaserve.server.cli.flags import add_engine_flags
from mlaserve.server.cli.settings import engine_config, given, text_config
from mlaserve.server.config import validated
from mlaserve.server.engine.client import Engine

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_engine_flags(parser, serving=True)


def run(args: argparse.Namespace) -> int:
    config = engine_config(args)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until there are requests to drain
    if config.first_rank > 0:
        from mlaserve.server.engine.headless import run_headless

        run_headless(config)
        return 0

    http = http_config(args, config.model)
    sockets = claim_port(http)
    text = text_config(args)
    with Engine(config) as engine:  # what follows overlaps with its start
        from mlaserve.server.api.server import HttpServer
        from mlaserve.server.text.translator import Translator

        translator = Translator(text, engine.folder, engine.model)
        if translator.tokenizer.pieces and not translator.template:
            logger.warning("The model has no chat template: chat needs --chat-template")
        ready = engine.wait_ready()
        assert ready
        translator.fit(ready)
        return HttpServer(http, engine, translator).run_until_done(sockets)


def http_config(args: argparse.Namespace, model: str) -> HttpConfig:
    fields = {"served_model_name": [model], "root": args.tokenizer or model} | given(args, HttpConfig)
    if host := os.environ.get("MLASERVE_HOST"):  # the image sets it
        fields.setdefault("host", host)
    if key := os.environ.get("MLASERVE_API_KEY") or os.environ.get("VLLM_API_KEY"):
        fields.setdefault("api_key", [key])
    if not all(key.strip() for key in fields.get("api_key", [])):
        raise ConfigError("--api-key is empty")
    if (origins := args.allowed_origins) and origins[0].startswith("["):  # vLLM's spelling
        try:
            fields["allowed_origins"] = json.loads(" ".join(origins))
        except ValueError as error:
            raise ConfigError(f"--allowed-origins is not a JSON list: {error}") from error
    return validated(fields, HttpConfig)
