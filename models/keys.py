"""Typed reading of `config.json`, with errors that name the key."""

import math
from typing import Any, TypeVar

import msgspec

from mlaserve.models.errors import ConfigError

T = TypeVar("T")


class Keys:
    """One JSON object. A null value counts as absent."""

    def __init__(self, values: dict[str, Any], where: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.where = where

    def optional(self, kind: type[T], *spellings: str) -> T | None:
        """The value under whichever spelling is present. Two spellings must agree."""
        found = {key: self._convert(key, kind) for key in spellings if key in self.values}
        first = next(iter(found.values()), None)
        if len(found) > 1 and any(value != first for value in found.values()):
            raise ConfigError(f"{self.where} contradicts itself: {found}")
        return first

    def get(self, kind: type[T], *spellings: str, default: T | None = None) -> T:
        value = self.optional(kind, *spellings)
        if value is not None:
            return value
        if default is None:
            raise ConfigError(f"{self.where} lacks {spellings[0]!r}")
        return default

    def size(self, *spellings: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(int, *spellings, default=default)
        if value < least:
            raise ConfigError(f"{self.where}: {spellings[0]} must be at least {least}, not {value}")
        return value

    def number(self, key: str, default: float | None = None, above: float = 0.0) -> float:
        value = self.get(float, key, default=default)
        if not above < value < math.inf:
            raise ConfigError(f"{self.where}: {key} must be a finite number above {above:g}, not {value}")
        return value

    def child(self, key: str) -> "Keys":
        return Keys(self.get(dict, key, default={}), f"{self.where}: {key}")

    def require(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the model's function in a way that we do not implement."""
        if key in self.values and self.values[key] not in supported:
            choices = " or ".join(map(repr, supported)) or "null"
            raise ConfigError(f"{self.where}: {key}={self.values[key]!r} is not supported, only {choices}")

    def _convert(self, key: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(self.values[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self.where}: {key}={self.values[key]!r}: {error}") from error
