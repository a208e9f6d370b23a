"""The entry point: picks a command's module, which gives `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import NoReturn

from mlaserve.models.errors import ConfigError
from mlaserve.server.cli.findings import BadFlags
from mlaserve.server.cli.parser import Parser
from mlaserve.server.cli.settings import log_format
from mlaserve.server.process.child import EngineDied
from mlaserve.server.process.logs import start_json_logging, start_logging

logger = logging.getLogger(__name__)

# Each is a module of this package.
COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible API",
    "chat": "Chat with a running server in the terminal",
    "bench": "Measure the throughput and latency of an OpenAI-compatible server",
    "plan": "List the layouts of a model that fit a GPU",
    "compile": "Build a launch's kernels for a GPU, without one, and check them",
    "tune": "Search launch parameters on this GPU and save them",
    "verify": "Compare a deployment with the reference",
}


def parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    """Without a command's name in front, the words are `serve`'s."""
    if not words or words[0] in ("-h", "--help", "-v", "--version"):
        listing = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
        top = argparse.ArgumentParser(
            "mlaserve",
            usage="mlaserve [COMMAND] [MODEL] [flags]",
            description=f"commands (the default is serve; each has its own --help):\n{listing}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        top.add_argument("-v", "--version", action="version", version=version("mlaserve"))
        top.parse_args(words[:1] or ["--help"])
    name, words = (words[0], words[1:]) if words[0] in COMMANDS else ("serve", words)
    parser = Parser(f"mlaserve {name}", COMMANDS[name], commands=list(COMMANDS))
    importlib.import_module(f"mlaserve.server.cli.{name}").add_arguments(parser)
    return name, parser.read(words)


def main() -> NoReturn:
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))  # uvloop may swallow a SystemExit
    try:
        name, args = parse(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except BadFlags as error:
        _fail(error, as_json=_start_logging(error.parsed or argparse.Namespace()))
    as_json = _start_logging(args)
    try:
        sys.exit(importlib.import_module(f"mlaserve.server.cli.{name}").run(args))
    except (ConfigError, EngineDied) as error:
        _fail(error, as_json)
    except KeyboardInterrupt:
        sys.exit(130)


def _start_logging(args: argparse.Namespace) -> bool:
    """Whether the log is JSON."""
    as_json = log_format(args) == "json"
    if as_json:
        start_json_logging("main")
    else:
        start_logging()
    return as_json


def _fail(error: ConfigError | EngineDied, as_json: bool) -> NoReturn:
    if as_json:
        logger.error("%s", error)
    else:
        print(f"mlaserve: error: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, ConfigError) else 1)
