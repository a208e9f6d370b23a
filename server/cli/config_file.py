"""Reads a `--config` file.

YAML's own typing would turn the key 01234567 into 342391 and the name 3.10 into 3.1. So this reads its node tree,
and each flag gets its value's text, as on a command line.
"""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from mlaserve.models.errors import ConfigError
from mlaserve.server.cli.findings import Findings

_TAG = "tag:yaml.org,2002:"
_TRUTHS = dict.fromkeys(["true", "yes", "on", "y", "1"], True) | dict.fromkeys(["false", "no", "off", "n", "0"], False)
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*(_\d+)*)")  # no leading zero: 007 is a name
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


class ConfigFile:
    """`flags` maps each spelling to its action. Faults go to `findings`, and leave their entries out."""

    def __init__(self, path: str, flags: Mapping[str, argparse.Action], findings: Findings) -> None:
        self.words: list[str] = []
        self.lists: dict[str, list[str]] = {}  # by destination: as words, an item such as -x would pass for a flag
        self.unread: set[str] = set()  # the flags whose entries have a fault
        self._path = path
        self._flags = flags
        self._findings = findings
        with findings.noting():
            for name, node in self._entries(self._compose(), top=True).items():
                flag = f"--{name}"
                try:
                    self._take(flag, node)
                except ConfigError as error:
                    findings.faults.append(str(error))
                    self.unread.add(flag)
                except RecursionError:
                    findings.faults.append(self._at(node, f"{flag} contains itself"))

    def _compose(self) -> MappingNode:
        try:
            data = Path(self._path).expanduser().read_bytes()
        except OSError as error:
            raise ConfigError(f"cannot read --config {self._path}: {error.strerror}") from error
        hint = "; it holds a no-break space, which YAML takes for a letter" if "\xa0".encode() in data else ""
        try:
            root = yaml.compose(data, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise ConfigError(f"--config {self._path}{line} is not valid YAML: {problem}{hint}") from error
        except yaml.YAMLError as error:
            raise ConfigError(f"--config {self._path} is not UTF-8 text: {' '.join(str(error).split())}") from error
        if not isinstance(root, MappingNode):
            raise ConfigError(f"--config {self._path} must map flag names to values, as in `port: 8000`{hint}")
        return root

    def _entries(self, mapping: MappingNode, top: bool = False) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        seen: dict[str, Node] = {}
        for key, value in mapping.value:
            if not isinstance(key, ScalarNode):
                raise ConfigError(self._at(key, "a key is not a name; quote text that starts with a bracket"))
            if key.tag == _TAG + "merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(source, MappingNode):
                        raise ConfigError(self._at(key, "<< needs a mapping"))
                    merged = self._entries(source, top) | merged
                continue
            flag, dot, inner = key.value.partition(".")
            name = flag.replace("_", "-") + dot + inner if top else key.value
            first = seen.setdefault(name.removeprefix("no-") if top else name, key)
            if first is not key:
                self._findings.faults.append(self._at(key, f"{name} is already set on line {_line(first)}"))
            own[name] = value
        return merged | own

    def _take(self, flag: str, node: Node) -> None:
        action = self._flags.get(flag)
        if flag == "--config":
            raise ConfigError(self._at(node, "one file cannot name another; give --config twice"))
        if node.tag == _TAG + "null" or (isinstance(node, SequenceNode) and not node.value):
            raise ConfigError(self._at(node, f"{flag} has no value; remove the line, or quote a value such as '#abc'"))
        if action is None:  # a dotted key, or an unknown flag for the parser to report
            self.words.append(f"{flag}={json.dumps(self._json(flag, node))}" if "." in flag else flag)
        elif action.nargs == 0:
            self.words.append(self._switch(flag, node))
        elif action.metavar == "JSON" and not isinstance(node, ScalarNode):
            self.words.append(f"{flag}={json.dumps(self._json(flag, node))}")
        else:
            texts = [self._text(flag, item) for item in (node.value if isinstance(node, SequenceNode) else [node])]
            if action.nargs == "+":
                self.lists[action.dest] = texts
            elif len(texts) == 1:
                self.words.append(f"{flag}={texts[0]}")
            else:
                raise ConfigError(self._at(node, f"{flag} takes one value, not a list"))

    def _switch(self, flag: str, node: Node) -> str:
        text = self._text(flag, node)
        truth = _TRUTHS.get(text.strip().lower())
        if truth is None:
            raise ConfigError(self._at(node, f"{flag} must be true or false, not {text!r}"))
        if truth:
            return flag
        return f"--{flag.removeprefix('--no-')}" if flag.startswith("--no-") else f"--no-{flag[2:]}"

    def _text(self, flag: str, node: Node) -> str:
        if not isinstance(node, ScalarNode) or not node.tag.startswith(_TAG):
            raise ConfigError(self._at(node, f"{flag} takes plain text; quote a value that starts with {{, [ or !"))
        if node.tag == _TAG + "null":
            raise ConfigError(self._at(node, f"an item of {flag} has no value; quote one such as '#abc'"))
        return node.value

    def _json(self, flag: str, node: Node) -> Any:
        """Inside an object no flag gives the type, so JSON's numbers, truths and null count, and the rest is text."""
        if isinstance(node, MappingNode):
            return {key: self._json(flag, value) for key, value in self._entries(node).items()}
        if isinstance(node, SequenceNode):
            return [self._json(flag, item) for item in node.value]
        if node.tag == _TAG + "null" and node.value:
            return None
        text = self._text(flag, node)
        if node.style:  # quoted, or a block
            return text
        if _INTEGER.fullmatch(text):
            return int(text)
        value: Any = text
        if node.tag == _TAG + "bool":  # as text, `thinking: off` would be true in a template
            value = _TRUTHS[text.lower()]
        elif _DECIMAL.fullmatch(text):
            value = float(text)
        printed = isinstance(value, bool) or (isinstance(value, float) and "chat-template" in flag)
        if printed and json.dumps(value) != text.lower():
            note = f"{text} in {flag} is read as {json.dumps(value)}; quote it if it is text"
            self._findings.warnings.append(self._at(node, note))
        return value

    def _at(self, node: Node, message: str) -> str:
        return f"{self._path}, line {_line(node)}: {message}"


def _line(node: Node) -> int:
    return node.start_mark.line + 1
