"""Rotary position settings, from either spelling in `config.json`."""

import math

from msgspec import Struct

from mlaserve.models.errors import ConfigError
from mlaserve.models.keys import Keys


class Rope(Struct, frozen=True):
    dim: int
    theta: float
    adjacent_pairs: bool  # rotate (2i, 2i+1) together, not (i, i + dim/2)
    divisors: tuple[float, ...]  # per pair: what context extension divides its frequency by
    magnitude: float  # multiplies cos and sin

    @property
    def rotates(self) -> bool:
        return any(map(math.isfinite, self.divisors))


def no_rope(dim: int) -> Rope:
    """For a model that has `dim` such channels and leaves them as they are (NoPE): every frequency is 0."""
    return Rope(dim, 1.0, True, (math.inf,) * (dim // 2), 1.0)


def read_rope(
    keys: Keys, dim: int, adjacent_pairs: bool, theta_key: str = "rope_theta", gains: bool = True
) -> tuple[Rope, float, int]:
    """The rotation, the factor that it puts on an MLA model's softmax scale, and the longest context.

    Without `gains`, the model's code stretches frequencies and scales nothing.
    """
    # An explicit `rope_scaling` wins, because that is the key which overrides for longer contexts set.
    new = Keys(keys.get(dict, "rope_parameters", default={})).values
    old = Keys(keys.get(dict, "rope_scaling", default={})).values
    if "type" in old or "rope_type" in old:
        new = {key: value for key, value in new.items() if key not in ("type", "rope_type")}
    rope = keys.adopt("rope_scaling" if old else "rope_parameters", new | old)
    for source in (keys, rope):
        source.require("partial_rotary_factor", 1.0)
    if dim % 2:
        raise ConfigError(f"{keys.where}: the rotary dimension must be even, not {dim}")
    theta = (rope if theta_key in rope.values else keys).number(theta_key, above=1)
    if keys.optional(float, theta_key) not in (None, theta):
        raise ConfigError(f"{keys.where} contradicts itself: {theta_key} differs from the {theta:g} in rope_parameters")
    kind = rope.get(str, "rope_type", "type", default="default")
    positions = keys.size("max_position_embeddings")
    if kind == "default":
        keys.ignore("original_max_position_embeddings")
        return Rope(dim, theta, adjacent_pairs, (1.0,) * (dim // 2), 1.0), 1.0, positions

    original = rope.size("original_max_position_embeddings", default=positions)
    keys.require("original_max_position_embeddings", original)  # transformers would prefer it to the one above
    factor = rope.number("factor", default=positions / original)
    all_dims = rope.get(float, "mscale_all_dim", default=0.0)
    if kind == "linear":
        divisors = (factor,) * (dim // 2)
        magnitude = 1.0
    elif kind == "yarn":
        rope.ignore("finetuned")  # a note of YaRN's authors, which only their dynamic kind reads
        divisors = _yarn_divisors(rope, dim, theta, factor, original)
        strength = rope.get(float, "mscale", default=0.0)
        magnitude = _gain(factor, strength) / _gain(factor, all_dims) if strength and all_dims else _gain(factor, 1.0)
        positions = max(positions, int(original * factor))
    elif kind == "longrope":
        divisors = tuple(rope.get(list[float], "short_factor"))
        if len(divisors) != dim // 2:
            raise ConfigError(f"{rope.where}: short_factor needs {dim // 2} entries, not {len(divisors)}")
        if tuple(rope.get(list[float], "long_factor")) != divisors:
            positions = min(positions, original)  # past it the frequencies change, which would void cached keys
        magnitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    else:
        raise ConfigError(f"{rope.where}: rope_type {kind!r} is not supported, only default, linear, yarn and longrope")
    if not gains:
        rope.require("attention_factor", 1.0)
        return Rope(dim, theta, adjacent_pairs, divisors, 1.0), 1.0, positions
    magnitude = rope.number("attention_factor", default=magnitude)
    return Rope(dim, theta, adjacent_pairs, divisors, magnitude), _gain(factor, all_dims) ** 2, positions


def _gain(factor: float, strength: float) -> float:
    return 1.0 + 0.1 * strength * math.log(max(factor, 1.0))


def _yarn_divisors(rope: Keys, dim: int, theta: float, factor: float, original: int) -> tuple[float, ...]:
    """Fast pairs keep their frequency, slow ones are stretched by `factor`, and a ramp joins them."""

    def pair_turning(turns: float) -> float:
        return dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))

    low = pair_turning(rope.number("beta_fast", default=32.0))
    high = pair_turning(rope.number("beta_slow", default=1.0))
    if rope.get(bool, "truncate", default=True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dim - 1)
    ramp = (min(max((pair - low) / (high - low or 1e-3), 0.0), 1.0) for pair in range(dim // 2))
    return tuple(1 / (1 - t + t / factor) for t in ramp)
