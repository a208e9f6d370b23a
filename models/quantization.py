"""What `quantization_config` says. A real checkpoint's tensors have the last word on each module's format."""

import fnmatch
import re
from typing import Literal

from msgspec import Struct

from mlaserve.models.errors import ConfigError
from mlaserve.models.keys import Keys

FormatName = Literal["dense", "fp8_block", "fp8_channel", "int4", "mxfp4"]
_SUPPORTED = "fp8 (128x128 blocks), compressed-tensors (symmetric INT4, groups of 32) and quark (MXFP4, FP8)"


class Quantization(Struct, frozen=True):
    rules: tuple[tuple[str, FormatName], ...] = ()  # (regex on a whole module name, format); the first match wins
    power_of_two_scales: bool = False  # FP8 activation scales are rounded up to a power of two
    mxfp4_activations: bool = False

    def format_of(self, module: str) -> FormatName:
        return next((name for pattern, name in self.rules if re.fullmatch(pattern, module)), "dense")

    @property
    def formats(self) -> set[FormatName]:
        return {name for _, name in self.rules} | {"dense"}


def read_quantization(keys: Keys) -> Quantization:
    if not keys.values:
        return Quantization()
    method = keys.get(str, "quant_method")
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "quark": _quark}
    if method not in readers:
        raise ConfigError(f"the quantization {method!r} is not supported; these are: {_SUPPORTED}")
    try:
        return readers[method](keys)
    except ConfigError as error:
        raise ConfigError(f"{error}. The supported quantizations are: {_SUPPORTED}") from error


def _any_of(patterns: list[str]) -> str:
    """One regex for a list of exact names, shell globs and `re:` patterns. A name never matches by prefix."""
    parts = [f"(?:{p[3:]}).*" if p.startswith("re:") else fnmatch.translate(p) for p in patterns]
    try:
        return re.compile("|".join(parts)).pattern
    except re.error as error:
        raise ConfigError(f"quantization_config holds a bad pattern: {error}") from error


def _fp8(keys: Keys) -> Quantization:
    keys.get(list, "weight_block_size")
    keys.require("weight_block_size", [128, 128])
    keys.require("activation_scheme", "dynamic")
    keys.require("fmt", "e4m3")
    keys.require("scale_fmt", "ue8m0", "float")
    kept = keys.get(list[str], "modules_to_not_convert", "ignored_layers", default=[])
    return Quantization(
        rules=((_any_of(kept), "dense"), (".*", "fp8_block")),
        power_of_two_scales=keys.optional(str, "scale_fmt") == "ue8m0",
    )


def _compressed_tensors(keys: Keys) -> Quantization:
    keys.require("format", "pack-quantized")
    keys.require("transform_config", {})
    rules: list[tuple[str, FormatName]] = [(_any_of(keys.get(list[str], "ignore", default=[])), "dense")]
    groups = keys.child("config_groups")
    for name in groups.values:
        group = groups.child(name)
        group.require("input_activations")
        group.require("output_activations")
        weights = group.child("weights")
        for key, value in (("num_bits", 4), ("type", "int"), ("group_size", 32), ("symmetric", True)):
            weights.get(type(value), key)
            weights.require(key, value)
        weights.require("actorder", "weight", "static", False)
        targets = ["*" if target == "Linear" else target for target in group.get(list[str], "targets")]
        rules.append((_any_of(targets), "int4"))
    return Quantization(tuple(rules))


def _quark(keys: Keys) -> Quantization:
    keys.require("layer_type_quant_config", {})
    layers = keys.child("layer_quant_config")
    schemes = {pattern: layers.child(pattern) for pattern in layers.values} | {"*": keys.child("global_quant_config")}
    rules: list[tuple[str, FormatName]] = [(_any_of(keys.get(list[str], "exclude", default=[])), "dense")]
    rules += [(_any_of([pattern]), _quark_format(scheme)) for pattern, scheme in schemes.items()]
    activations = {scheme.child("input_tensors").optional(str, "dtype") for scheme in schemes.values()}
    return Quantization(tuple(rules), mxfp4_activations="fp4" in activations)


def _quark_format(scheme: Keys) -> FormatName:
    weight = scheme.child("weight")
    scheme.child("input_tensors").require("is_dynamic", True)
    weight.require("dtype", "fp4", "fp8_e4m3")
    if weight.get(str, "dtype") == "fp8_e4m3":
        weight.require("qscheme", "per_channel")
        return "fp8_channel"
    weight.require("group_size", 32)
    weight.require("scale_format", "e8m0")
    return "mxfp4"
