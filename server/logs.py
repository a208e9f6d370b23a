"""One log format for every process."""

import logging
import sys


def start_logging(process: str = "", level: int = logging.INFO) -> None:
    """Send the `mlaserve` loggers to stderr, unless the program that embeds us has set up logging itself."""
    logger = logging.getLogger("mlaserve")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler(sys.stderr)
    tag = f" [{process}]" if process else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s{tag} %(message)s", "%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
