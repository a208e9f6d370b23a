"""Launch parameters as data: rules that map a launch's key (its kernel, format and sizes) to its tiles."""

import json
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from mlaserve.kernels import tuning_v1
from mlaserve.kernels.formats import NUMBER_FORMATS, NumberFormat

KeyFields = dict[str, int | str]
DEFAULTS = Path(__file__).parent / "gpu" / "defaults"
_SHAPE_FIELDS = ("format", "width", "columns")  # of a key: those that do not vary from step to step


def padded(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(1 << max(size - 1, 0).bit_length(), least)


def format_field(weights: NumberFormat, activations: NumberFormat) -> str:
    """The "format" in a GEMM's key. With 4-bit activations it runs on other instructions, which want other tiles."""
    return f"{weights.name}_native" if activations.bits == 4 else weights.name


def format_in(fields: KeyFields) -> NumberFormat:
    """That of a key's weights or cache. A key that names none has unquantized operands."""
    return NUMBER_FORMATS[str(fields.get("format", "dense")).removesuffix("_native")]


class TuningKey(NamedTuple):
    """All that a choice of tiles depends on."""

    kernel: str
    fields: tuple[tuple[str, int | str], ...]


class Tiles(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Each kernel's module says what its blocks span."""

    block_m: int = 16
    block_n: int = 64
    block_k: int = 64
    num_warps: int = 4
    num_stages: int = 2
    split_programs: float = 0  # per processor: split-K or split-KV cuts the work until there are about this many
    max_programs: int = 32  # per processor; further jobs are looped over
    tiles_per_job: int = 1
    variant: str = ""  # another implementation than the portable kernel's usual one
    options: dict[str, int] = {}  # for the compiler, such as waves_per_eu


class Rule(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kernel: str
    use: Tiles
    when: KeyFields = {}  # fields of the key that must equal these
    upto: dict[str, int] = {}  # fields of the key that must not exceed these

    def fits(self, fields: KeyFields) -> bool:
        equal = all(fields.get(name) == value for name, value in self.when.items())
        within = all(isinstance(size := fields.get(name), int) and size <= most for name, most in self.upto.items())
        return equal and within


class Origin(NamedTuple):
    rule: Rule
    place: str
    own: bool  # the user's rule, not a default

    def __str__(self) -> str:
        return f"{self.place}, {msgspec.json.format(msgspec.json.encode(self.rule), indent=0).decode()}"


class TuningFile(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[2]
    arch: str
    source: str = ""  # how the rules were arrived at
    rules: list[Rule]  # the first that fits wins


def read_tuning(path: Path) -> TuningFile:
    """Raises OSError or ValueError."""
    try:
        return msgspec.convert(tuning_v1.upgrade(json.loads(path.read_bytes())), TuningFile)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"not a version 1 or 2 tuning file: {error}") from error


def write_tuning(path: Path, file: TuningFile) -> None:
    """One rule a line. The file is replaced whole or not at all."""
    head = msgspec.json.encode(msgspec.structs.replace(file, rules=[])).removesuffix(b"]}")
    rules = b",".join(b"\n  " + msgspec.json.format(msgspec.json.encode(rule), indent=0) for rule in file.rules)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_bytes(head + rules + b"\n]}\n")
    draft.replace(path)


@cache
def default_rules(arch: str) -> list[Rule]:
    path = DEFAULTS / f"{arch}.json"
    return read_tuning(path).rules if path.exists() else []


class Tuning:
    """Looks in the user's rules, then the architecture's, then the generic ones, which fit every chip."""

    def __init__(self, arch: str, rules: Sequence[Rule] = (), source: str = "the given rules") -> None:
        """`source` says where the user's rules come from."""
        self._own = list(rules)
        self._arch = arch
        self._source = source
        self.generic = False
        self.picked: dict[TuningKey, Tiles] = {}  # every key looked up so far
        self.untuned = 0  # how many of them the user's rules did not fit

    def pick(self, kernel: str, **fields: int | str) -> Tiles:
        key = TuningKey(kernel, tuple(fields.items()))
        if key not in self.picked:
            rule = self._rule(kernel, fields)
            self.picked[key] = rule.use
            self.untuned += rule not in self._own
        return self.picked[key]

    def slow_paths(self) -> list[str]:
        """A line for each kind of launch so far that may be several times slower than this chip's usual ones."""
        lines = []
        for key, tiles in self.picked.items():
            fields = dict(key.fields)
            shape = " ".join([key.kernel, *(f"{name}={fields[name]}" for name in _SHAPE_FIELDS if name in fields)])
            has_default = any(rule.kernel == key.kernel for rule in default_rules(self._arch))
            if has_default and any(tiles is rule.use for rule in default_rules("generic")):
                lines.append(f"{shape} runs on generic tiles")
            elif fields.get("hopper") == 0 and self._rule(key.kernel, fields | {"hopper": 1}).use.variant == "hopper":
                lines.append(f"{shape} runs on the portable kernel, not on Hopper's")
        return list(dict.fromkeys(lines))

    def _rule(self, kernel: str, fields: KeyFields) -> Rule:
        special = [] if self.generic else [*self._own, *default_rules(self._arch)]
        if fields.get("bytes") == 4:  # float32 doubles every tile's memory, so a rule has to be meant for it
            special = [rule for rule in special if rule.when.get("bytes") == 4]
        return next(r for r in [*special, *default_rules("generic")] if r.kernel == kernel and r.fits(fields))

    def origin(self, tiles: Tiles) -> Origin | None:
        """The rule that a launch got its tiles from, if any."""
        defaults = [(f"the {arch} defaults", default_rules(arch)) for arch in (self._arch, "generic")]
        found = [
            Origin(rule, f"rule {number} of {source}", own=rules is self._own)
            for source, rules in [(self._source, self._own), *defaults]
            for number, rule in enumerate(rules, 1)
            if rule.use.options is tiles.options  # which a copy of the tiles with another `max_programs` shares
        ]
        return min(found, key=lambda origin: origin.rule.use is not tiles, default=None)

    def fall_back(self) -> None:
        """From now on, use only the generic parameters."""
        self.generic = True
        self.picked.clear()
