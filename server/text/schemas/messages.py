"""The jobs that a sandbox process takes, and its answer. Schemas travel as JSON text."""

from enum import IntEnum

from msgspec import Struct

from mlaserve.server.text.tools import ToolFormat


class Looseness(IntEnum):
    """How much of a schema is left to the check of the finished reply. Each is tried if the one before fails."""

    LEAST = 0  # only the keywords that llguidance lacks
    UNMERGED_REFERENCES = 1  # also all but one part of an intersection that holds a `$ref`
    PLAIN = 2  # also all but one part of any intersection; patterns, formats, lengths and counts
    SHALLOW = 3  # also all that lies below the root's own properties or items
    TYPE_ONLY = 4  # all but the root's type


class Relax(Struct, tag=True):
    """Answered with a schema that llguidance compiles, and that accepts whatever this one does."""

    schema: str
    looseness: Looseness
    object_only: bool


class Disprove(Struct, tag=True):
    """Answered with a problem if no value satisfies the schema, as far as that can be shown."""

    schema: str


class Compile(Struct, tag=True):
    """Answered with the grammar in Lark, or with a problem if llguidance cannot enforce it."""

    grammar: str  # names no control token
    may_be_gbnf: bool = False


class WriteCalls(Struct, tag=True):
    """Answered with the grammar of a reply that calls tools, or with a problem if llguidance cannot enforce it."""

    format: ToolFormat
    schemas: dict[str, str | None]  # each tool's relaxed parameters; None leaves its arguments free
    several: bool
    allows_prose: bool  # before, between, after or in place of the calls
    after_reasoning: bool
    controls: dict[str, int]  # the model's control tokens
    allows_tags: bool = True  # otherwise held arguments are JSON, even where the model would write tags


class Validate(Struct, tag=True):
    """Answered with a problem if the text is not JSON that satisfies the schema."""

    schema: str
    text: str


SandboxJob = Relax | Disprove | Compile | WriteCalls | Validate


class Order(Struct):
    job: SandboxJob
    cpu_seconds: float  # the process is killed once the job has taken these


class Finding(Struct):
    problem: str | None = None  # in the user's words
    too_complex: bool = False  # the job failed for its size or cost, so the input may well be right
    text: str = ""  # the schema or grammar that was asked for
    exact: bool = True  # whether a relaxed schema is as satisfiable as its original
    cpu_seconds: float = 0.0
