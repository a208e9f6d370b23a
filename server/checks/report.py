"""What `mlaserve verify` writes. Imports no torch."""

import functools
from importlib import metadata
from platform import python_version
from typing import Any, Literal

from msgspec import Struct

RANKS_FILE = "ranks.json"  # a list of `RankReport`, in the configuration's `report_dir`
# The order in which a token meets the operations of one layer, and of the model's ends.
_INSIDE_MIXER = "mixer"  # stands for whatever a kind of attention checks of its own, such as an indexer's scores
_ORDER = (
    *("draft_input", "attention_norm", _INSIDE_MIXER, "attention", "mlp_norm", "mlp", "selection", "router", "experts"),
    *("draft_norm", "draft_head", "final_norm", "head"),
)


class Check(Struct):
    stage: Literal["self-check", "model"]
    rank: int
    layer: int | None
    operation: str
    where: str  # a kernel's arguments, or the token with the largest error
    error: float | None  # None: not finite
    tolerance: float
    ok: bool

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layer {self.layer}, "
        error = "a result that is not finite" if self.error is None else f"error {self.error:.2g}"
        return f"{layer}{self.operation} on rank {self.rank} ({self.where}): {error}, tolerance {self.tolerance:.2g}"

    @property
    def precedence(self) -> tuple[float, int, int]:
        """The model's operations in their order, then the self-check's."""
        if self.stage == "self-check":  # a fallback is the consequence of another finding, if there is one
            return float("inf"), len(_ORDER) + (self.operation == "fallback"), self.rank
        if self.operation == "embedding":
            return -1, 0, self.rank
        step = _ORDER.index(self.operation if self.operation in _ORDER else _INSIDE_MIXER)
        return float("inf") if self.layer is None else self.layer, step, self.rank


class RankReport(Struct):
    rank: int
    device: dict[str, str | int]
    versions: dict[str, str | None]
    kernels: Literal["reference", "specialised", "generic"]  # generic: after a failure of the specialised ones
    checks: list[Check]


class Score(Struct):
    problems: int
    solved: int
    required: int


class Report(Struct, kw_only=True):
    version: Literal[1] = 1
    ok: bool
    first_fault: Check | None
    error: str | None  # why the engine did not get to the end
    test_model: Score | None
    seconds: float
    versions: dict[str, str | None]
    settings: dict[str, Any]
    ranks: list[RankReport]


def faults(ranks: list[RankReport]) -> list[Check]:
    return sorted((check for rank in ranks for check in rank.checks if not check.ok), key=lambda c: c.precedence)


@functools.cache  # it parses the metadata of every installed package
def package_versions() -> dict[str, str | None]:
    installed: dict[str, str] = {}
    for fields in (package.metadata for package in metadata.distributions()):
        if fields["Name"]:
            installed.setdefault(fields["Name"].lower(), fields["Version"])  # as in an import, the first one counts
    versions = {name: installed.get(name) for name in ("mlaserve", "torch", "transformers")}
    triton = next((version for name, version in installed.items() if name.endswith(("triton", "triton-rocm"))), None)
    return versions | {"triton": triton, "python": python_version()}
