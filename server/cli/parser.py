"""argparse with vLLM's habits (underscores for dashes, dotted JSON keys, `--config`), which reports every fault."""

import argparse
import difflib
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from mlaserve.server.cli.config_file import ConfigFile
from mlaserve.server.cli.findings import Findings
from mlaserve.server.cli.values import json_or_text

_FLAG = re.compile(r"(--[a-zA-Z][\w-]*|-[a-zA-Z]+)(?:\.([\w.+-]+))?(?:=(.*))?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Raises `ConfigError` in place of exiting. A flag that is added twice takes its later meaning.

    With `set_defaults(check=function)`, `function(args, findings)` adds the faults that argparse cannot see.
    """

    def __init__(self, prog: str, description: str | None = None, commands: Sequence[str] = ()) -> None:
        super().__init__(
            prog, description=description, allow_abbrev=False, conflict_handler="resolve", exit_on_error=False
        )
        self._commands = commands

    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)

    def read(self, words: list[str]) -> argparse.Namespace:
        """Beside the flags, the result has `warnings` for the caller to log, and `unread`: the flags with a fault."""
        findings = Findings()
        args = argparse.Namespace(warnings=findings.warnings, unread=set())
        typed = self._normalize(words, findings)
        saved: list[str] = []
        for path in self._config_paths(typed):
            file = ConfigFile(path, self._option_string_actions, findings)
            saved += self._normalize(file.words, findings)
            vars(args).update(file.lists)
            args.unread |= file.unread if file.words or file.lists or file.unread else {"--config"}
        words = self._gather_dotted(self._gather_dotted(saved, findings) + typed, findings)  # typed ones win
        left = self._parse(words, args, findings)
        if getattr(args, "model_name", None) and not any(_name(word) == "--model" for word in typed):
            args.model = None
        self._report_left(left, typed, args, findings)
        if check := getattr(args, "check", None):
            further = Findings()  # its warnings come again when the configuration is built
            check(args, further)
            findings.faults += further.faults
        findings.raise_faults(args)
        return args

    def _parse(self, words: list[str], args: argparse.Namespace, findings: Findings) -> list[str]:
        """Returns the words that belong to no flag. argparse stops at a fault, so it starts again without that flag."""
        while True:
            attempt = argparse.Namespace(**vars(args))
            try:
                left = self.parse_known_args(words, attempt)[1]
                vars(args).update(vars(attempt))
                return left
            except argparse.ArgumentError as error:
                spellings = (error.argument_name or "").split("/")
                findings.faults.append(f"{spellings[0]}: {error.message}" if error.argument_name else error.message)
                args.unread.add(spellings[0])
                shorter = self._without(words, spellings)
                if shorter == words:  # such as a missing flag, which argparse notices last
                    vars(args).update(vars(attempt))
                    return [word for word in words if word.startswith("--") and _name(word) not in self._spellings]
                words = shorter

    def _without(self, words: list[str], spellings: list[str]) -> list[str]:
        kept = []
        value_follows = False
        for word in words:
            if word in spellings:
                value_follows = True
                continue
            if _name(word) not in spellings and (not value_follows or _FLAG.fullmatch(word)):
                kept.append(word)
            value_follows = False
        return kept

    def _report_left(self, left: list[str], typed: list[str], args: argparse.Namespace, findings: Findings) -> None:
        unknown = dict.fromkeys(_name(word) for word in left if word.startswith("-"))
        for flag in unknown:
            nearest = _nearest(flag, self._spellings)
            findings.faults.append(f"unknown flag {flag}" + (f"; did you mean {nearest}?" if nearest else ""))
            args.unread.add(nearest or flag)
        if left and not unknown:  # otherwise they may be the unknown flags' values
            nearest = _nearest(typed[0], self._commands)
            findings.faults.append(
                f"unexpected argument {left[0]!r}" + (f"; did you mean {nearest}?" if nearest else "")
            )

    @property
    def _spellings(self) -> list[str]:
        return list(self._option_string_actions)

    def _normalize(self, words: list[str], findings: Findings) -> list[str]:
        """Spell flags with dashes, and join a dotted key to its value."""
        result = []
        rest = iter(words)
        for word in rest:
            if not (match := _FLAG.fullmatch(word)):
                result.append(word)
                continue
            flag, keys, value = match.groups()
            flag = flag.replace("_", "-")
            if keys and value is None and (value := next(rest, None)) is None:
                findings.faults.append(f"{word} needs a value")
                continue
            result.append(flag + (f".{keys}" if keys else "") + ("" if value is None else f"={value}"))
        return result

    def _config_paths(self, words: list[str]) -> list[str]:
        return self._values(words, "--config") if "--config" in self._option_string_actions else []

    def _values(self, words: list[str], flag: str) -> list[str]:
        """What follows each use of `flag`, under any of its spellings."""
        action = self._option_string_actions.get(flag)
        values = []
        for word, following in zip(words, [*words[1:], None], strict=False):
            name, equals, value = word.partition("=")
            if name in (action.option_strings if action else [flag]) and (equals or following is not None):
                values.append(value if equals else str(following))
        return values

    def _gather_dotted(self, words: list[str], findings: Findings) -> list[str]:
        """Put each `--flag.key=value` into the flag's JSON object."""
        matches = [_FLAG.fullmatch(word) for word in words]
        plain = [word for word, match in zip(words, matches, strict=True) if not (match and match[2])]
        for flag, keys, value in (match.groups() for match in matches if match and match[2]):
            given = self._values(plain, flag)
            root = node = json_or_text(given[-1]) if given else {}
            *parents, last = keys.split(".")
            for key in parents:
                node = node.setdefault(key, {}) if isinstance(node, dict) else None
            if isinstance(node, dict):
                node[last.removesuffix("+")] = value.split(",") if last.endswith("+") else _dotted_value(value)
                plain.append(f"{flag}={json.dumps(root)}")
            else:
                findings.faults.append(f"{flag}: {last} is a key of something that is not a JSON object")
        return plain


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


def _dotted_value(text: str) -> Any:
    """As text, Python's `False` would be true in a template."""
    return json_or_text(text.lower() if text in ("True", "False") else text)


def _name(word: str) -> str:
    return word.partition("=")[0]


def _nearest(word: str, known: Sequence[str]) -> str | None:
    if word[1:] in known:  # such as --dcp for -dcp
        return word[1:]
    close = [name for name in known if name.startswith(word)] or difflib.get_close_matches(word, known, 1, 0.75)
    return close[0] if close else None
