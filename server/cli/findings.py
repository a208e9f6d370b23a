"""Gathers what is wrong with a launch line, so that one run reports all of it."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from mlaserve.models.errors import ConfigError

# Fields that are keys of a flag.
_KEYS = {
    "num_speculative_tokens": "--speculative-config.num_speculative_tokens",
    "speculative_model": "--speculative-config.model",
    "speculative_revision": "--speculative-config.revision",
}


class BadFlags(ConfigError):
    def __init__(self, faults: list[str], parsed: argparse.Namespace | None = None) -> None:
        listing = "".join(f"\n  {fault}" for fault in faults)
        super().__init__(faults[0] if len(faults) == 1 else f"{len(faults)} faults in the flags:{listing}")
        self.parsed = parsed  # what could be read


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """A `ConfigError` ends the block, and becomes a fault."""
        try:
            yield
        except ConfigError as error:
            self.faults.append(str(error))

    def keep_valid(self, fields: dict[str, Any], kind: type[Struct]) -> dict[str, Any]:
        """Checks each field by itself, since converting them together stops at the first fault.

        As in vLLM, a number or a truth may be quoted.
        """
        types = {entry.name: entry.type for entry in msgspec.structs.fields(kind)}
        valid = {}
        for name, value in fields.items():
            try:
                valid[name] = msgspec.convert(value, types[name], strict=False)
            except msgspec.ValidationError as error:
                self.faults.append(_explain(name, value, types[name], str(error)))
        return valid

    def raise_faults(self, parsed: argparse.Namespace | None = None) -> None:
        if self.faults:
            raise BadFlags(self.faults, parsed)


def _explain(name: str, value: Any, annotation: Any, message: str) -> str:
    flag = _KEYS.get(name) or f"--{name.replace('_', '-')}"
    found = msgspec.inspect.type_info(annotation)
    message, _, path = message.partition(" - at `$.")
    for name in re.findall(r"[^.`]+", path):
        flag += f".{name}"
        value = value.get(name) if isinstance(value, dict) else value
        fields = (entry for kind in _members(found) for entry in getattr(kind, "fields", ()))
        found = next((entry.type for entry in fields if entry.name == name), found)
    if message.startswith("Invalid enum"):  # msgspec does not list the choices
        choices = [choice for kind in _members(found) for choice in getattr(kind, "values", [])]
        return f"{flag} {value} is not supported; these are: {', '.join(map(str, choices))}"
    if bound := re.fullmatch(r"Expected `\w+` ([<>]=? \S+)", message):
        return f"{flag} {value} is out of range: {name} must be {bound[1]}"
    return f"{flag}: {message}"


def _members(kind: msgspec.inspect.Type) -> tuple[msgspec.inspect.Type, ...]:
    return kind.types if isinstance(kind, msgspec.inspect.UnionType) else (kind,)
