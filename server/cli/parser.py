"""argparse with vLLM's habits: underscores for dashes, dotted JSON keys, `--config` files and size suffixes."""

import argparse
import difflib
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

from mlaserve.models.errors import ConfigError

_FLAG = re.compile(r"(--[a-zA-Z][\w-]*|-[a-zA-Z]+)(?:\.([\w.+-]+))?(?:=(.*))?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Raises `ConfigError` in place of exiting. A flag that is added twice takes its later meaning."""

    def __init__(self, prog: str, description: str | None = None, commands: Sequence[str] = (), **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, conflict_handler="resolve", **options)
        self._commands = commands

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)

    def read(self, words: list[str]) -> argparse.Namespace:
        words = _normalize(words)
        if "--config" in (names := [word.partition("=")[0] for word in words]):
            at = names.index("--config")
            _, equals, path = words.pop(at).partition("=")
            path = path if equals or at == len(words) else words.pop(at)
            at = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
            words[at:at] = _normalize(spell(_read_yaml(path)))  # so that what is typed wins
        args, unknown = self.parse_known_args(words)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            self.error(f"unknown flag {flags[0]}{_suggest(flags[0], list(self._option_string_actions))}")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}{_suggest(words[0], self._commands)}")
        return args


def spell(flags: dict[str, Any]) -> list[str]:
    """The command line that sets these values."""
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def size(text: str) -> int:
    """100k is 100,000 and 100K is 102,400; likewise m, M, g and G."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG]?)", text.strip().replace("_", ""))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 100k or 128K")
    unit = match[2]
    value = Decimal(match[1]) * (1024 if unit.isupper() else 1000) ** ("", "k", "m", "g").index(unit.lower())
    if value % 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(value)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := _value(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _normalize(words: list[str]) -> list[str]:
    """Spell flags with dashes, and gather `--flag.key value` into the flag's JSON object."""
    result: list[str] = []
    dotted: list[tuple[str, list[str], str]] = []
    rest = iter(words)
    for word in rest:
        if not (match := _FLAG.fullmatch(word)):
            result.append(word)
            continue
        flag, keys, value = match[1].replace("_", "-"), match[2], match[3]
        if keys is None:
            result.append(flag if value is None else f"{flag}={value}")
        elif (value := next(rest, None) if value is None else value) is None:
            raise ConfigError(f"{word} needs a value")
        else:
            dotted.append((flag, keys.split("."), value))
    objects: dict[str, Any] = {}
    for flag, (*parents, last), value in dotted:
        node = objects.setdefault(flag, _given_object(result, flag))
        for key in parents:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict):
            raise ConfigError(f"{flag}: {last} is a key of something that is not a JSON object")
        node[last] = _value(value)
    return result + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _given_object(words: list[str], flag: str) -> Any:
    for word, following in reversed(list(zip(words, [*words[1:], ""], strict=False))):
        name, equals, value = word.partition("=")
        if name == flag:
            return _value(value if equals else following)
    return {}


def _read_yaml(path: str) -> dict[str, Any]:
    import yaml

    try:
        flags = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read --config {path}: {error}") from error
    if not isinstance(flags, dict):
        raise ConfigError(f"--config {path} must map flag names to values")
    return flags


def _suggest(word: str, known: Sequence[str]) -> str:
    close = [name for name in known if name.startswith(word)] or difflib.get_close_matches(word, known, 1)
    return f"; did you mean {close[0]}?" if close else ""
