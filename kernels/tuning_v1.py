"""Version 1 tuning files, which differ from today's only in their names."""

from typing import Any

_TILE_FIELDS = {
    "m": "block_m",
    "n": "block_n",
    "k": "block_k",
    "warps": "num_warps",
    "stages": "num_stages",
    "programs": "split_programs",
    "grid": "max_programs",
    "run": "tiles_per_job",
}
_KEY_FIELDS = {"kind": "format", "load": "tokens_per_expert", "parts": "splits"}
_VARIANTS = {"vector": "gemv", "round": "fused_quantize"}
_RULE_PARTS = {"use": _TILE_FIELDS, "when": _KEY_FIELDS, "upto": _KEY_FIELDS}


def upgrade(document: Any) -> Any:
    """A version 1 file's JSON as version 2. Whatever else it is given stays as it is, for the validation to name."""
    match document:
        case {"version": 1, "rules": list(rules)}:
            return document | {"version": 2, "rules": [_upgrade_rule(rule) for rule in rules]}
        case {"version": 1}:
            return document | {"version": 2}
    return document


def _upgrade_rule(rule: Any) -> Any:
    if not isinstance(rule, dict):
        return rule
    upgraded = dict(rule)
    for part, names in _RULE_PARTS.items():
        if isinstance(rule.get(part), dict):
            upgraded[part] = {names.get(name, name): value for name, value in rule[part].items()}
    match upgraded:
        case {"use": {"variant": str(variant)}}:
            upgraded["use"]["variant"] = _VARIANTS.get(variant, variant)
    return upgraded
