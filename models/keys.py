"""Typed reading of `config.json`, with errors that name the key."""

import math
import reprlib
from typing import Any, TypeVar

import msgspec

from mlaserve.models.errors import ConfigError

T = TypeVar("T")


class Keys:
    """One JSON object. A null value counts as absent. It notes which keys were asked for."""

    def __init__(self, values: dict[str, Any], where: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.where = where
        self.asked: set[str] = set()
        self.children: dict[str, Keys] = {}

    def optional(self, kind: type[T], *spellings: str) -> T | None:
        """The value under whichever spelling is present. Two spellings must agree."""
        self.asked.update(spellings)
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
        return self.children.get(key) or self.adopt(key, self.get(dict, key, default={}))

    def adopt(self, key: str, values: dict[str, Any]) -> "Keys":
        """A child whose values the caller has put together."""
        self.children[key] = Keys(values, f"{self.where}: {key}")
        return self.children[key]

    def ignore(self, *keys: str) -> None:
        """These do not change this model's function, whatever their values."""
        self.asked.update(keys)

    def unread(self) -> list[str]:
        return [key for key in self.values if key not in self.asked]

    def require(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the model's function in a way that we do not implement."""
        self.asked.add(key)
        if key in self.values and self.values[key] not in supported:
            choices = " or ".join(map(repr, supported)) or "null"
            raise ConfigError(f"{self.where}: {key}={reprlib.repr(self.values[key])} is not supported, only {choices}")

    def _convert(self, key: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(self.values[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self.where}: {key}={self.values[key]!r}: {error}") from error
