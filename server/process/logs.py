"""One log format for every process: lines of text, or one JSON object a line.

`logger.info(message, extra={"fields": {...}})` adds keys to the JSON object. A line of text shows the message alone.
"""

import io
import json
import logging
import sys
import threading
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]

_JSON_START = '{"time": '  # of each line that `_JsonFormatter` makes


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": self._process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        for key, value in getattr(record, "fields", {}).items():
            line.setdefault(key, value)
        return json.dumps(line, default=str)


class _JsonStderr(io.TextIOBase):
    """In place of `sys.stderr`, for the libraries that print there or bring a log handler of their own."""

    def __init__(self, process: str) -> None:
        self._process = process
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).replace("\r", "\n").split("\n")
        for line in lines:
            relay_as_json(self._process, line)
        return len(text)


def start_logging(process: str = "", level: int = logging.INFO) -> None:
    """Send the `mlaserve` loggers to stderr as text, unless the program that embeds us has set up logging itself."""
    logger = logging.getLogger("mlaserve")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler(sys.stderr)
    tag = f" [{process}]" if process else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s{tag} %(message)s", "%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False


def start_json_logging(process: str, level: int = logging.INFO) -> None:
    """Take over all that this process writes to stderr from Python: every logger, warnings and uncaught errors."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter(process))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logger = logging.getLogger("mlaserve")
    logger.setLevel(level)
    sys.excepthook = lambda _, error, __: logger.critical("uncaught %r", error, exc_info=error)
    threading.excepthook = lambda end: logger.critical("uncaught %r", end.exc_value, exc_info=end.exc_value)
    sys.stderr = _JsonStderr(process)


def relay_as_json(process: str, line: str) -> None:
    """Pass on a line of a process's stderr. One that is not a log record of ours becomes the message of one."""
    if not line.strip():
        return
    if not line.startswith(_JSON_START):
        record = logging.LogRecord("stderr", logging.WARNING, "", 0, line, None, None)
        line = _JsonFormatter(process).format(record)
    if stream := sys.__stderr__:
        stream.write(f"{line}\n")
