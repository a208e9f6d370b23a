"""Some publishers ship a Python encoder in place of a chat template. Its fixed texts are read here; it is never run."""

import ast
import logging
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from string import Formatter
from typing import TypeVar

import msgspec

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.tokenizer import read_text

logger = logging.getLogger(__name__)
T = TypeVar("T")


class EncoderFile:
    """Whatever cannot be read from it raises `ConfigError`."""

    def __init__(self, folders: tuple[Path, ...], name: str) -> None:
        self._name = name
        self._folder = folders[-1]
        self.path = next((folder / name for folder in folders if (folder / name).exists()), None)

    @cached_property
    def tree(self) -> ast.Module:
        if self.path is None:
            raise ConfigError(f"{self._folder} has no {self._name}")
        try:
            return ast.parse(read_text(self.path))
        except (SyntaxError, RecursionError) as error:
            raise ConfigError(f"{self.path} is not a Python file: {error}") from error

    def needed_for(self, feature: str, param: str, read: Callable[[], T]) -> Callable[[], T]:
        """Reads now. If that fails, only the requests with `feature` are refused, when they ask for the value."""
        try:
            value = read()
        except ConfigError as error:
            logger.warning("Requests with %s will be refused: %s", feature, error)
        else:
            return lambda: value

        def refuse() -> T:
            raise RequestError(
                f"a request with {feature} needs the instructions in the checkpoint's {self._name}, which is missing "
                "or unreadable: copy it from the publisher's repository and restart the server",
                param,
            )

        return refuse

    def assigns(self, name: str) -> bool:
        return name in self._assignments

    def constant(self, name: str, kind: type[T]) -> T:
        """The literal that the file assigns to `name`."""
        assignments = self._assignments
        try:
            return msgspec.convert(ast.literal_eval(assignments[name]), kind)
        except (KeyError, ValueError, TypeError, msgspec.ValidationError) as error:
            raise ConfigError(f"{self.path} assigns no plain {'text' if kind is str else 'table'} to {name}") from error

    def pattern(self, name: str, fields: Collection[str]) -> str:
        """A text that is safe for `str.format` with these `fields`, and uses the first."""
        text = self.constant(name, str)
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise ConfigError(f"{self.path}: {name} is not a format string: {error}") from error
        used = {field + (spec or "") + (how or "") for _, field, spec, how in parts if field is not None}
        if not used.issubset(fields) or next(iter(fields)) not in used:
            raise ConfigError(f"{self.path}: {name} has the fields {sorted(used)}, but {list(fields)} are expected")
        return text

    @cached_property
    def _assignments(self) -> dict[str, ast.expr]:
        found = {}
        for statement in self.tree.body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    found[name] = value
        return found
