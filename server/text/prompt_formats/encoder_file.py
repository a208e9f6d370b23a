"""DeepSeek publishes a Python encoder in place of a chat template. Its fixed texts are read here; it is never run."""

import ast
from collections.abc import Collection
from pathlib import Path
from string import Formatter

from mlaserve.models.errors import ConfigError
from mlaserve.server.text.tokenizer import read_text


def read_pattern(path: Path, name: str, fields: Collection[str]) -> str:
    """The text that the file assigns to `name`. It is safe for `str.format` with these `fields`, and uses the first."""
    try:
        statements = ast.parse(read_text(path)).body
    except (SyntaxError, RecursionError) as error:
        raise ConfigError(f"{path} is not a Python file: {error}") from error
    text = None
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=assigned)], value=ast.Constant(value=str(value)))
                | ast.AnnAssign(target=ast.Name(id=assigned), value=ast.Constant(value=str(value)))
            ) if assigned == name:
                text = value
    if text is None:
        raise ConfigError(f"{path} assigns no plain text to {name}")
    try:
        used = {
            field + (spec or "") + (how or "") for _, field, spec, how in Formatter().parse(text) if field is not None
        }
    except ValueError as error:
        raise ConfigError(f"{path}: {name} is not a format string: {error}") from error
    if not used.issubset(fields) or next(iter(fields)) not in used:
        raise ConfigError(f"{path}: {name} has the fields {sorted(used)}, but {list(fields)} are expected")
    return text
