"""The types of flags' values."""

import argparse
import json
import re
from decimal import Decimal
from typing import Any

_UNITS = ("", "k", "m", "g", "t")


def size(text: str) -> int:
    """100k is 100,000 and 100K is 102,400; likewise m, g and t."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgGtT]?)", text.strip().replace("_", ""))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 100k or 128K")
    unit = match[2]
    value = Decimal(match[1]) * (1024 if unit.isupper() else 1000) ** _UNITS.index(unit.lower())
    if value % 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(value)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_or_text(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
