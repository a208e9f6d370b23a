"""What `quantization_config` says. A real checkpoint's tensors have the last word on each module's format."""

import fnmatch
import re
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json
from mlaserve.models.keys import Keys

FormatName = Literal["dense", "fp8_block", "fp8_channel", "int4", "mxfp4"]
_SUPPORTED = "fp8 (128x128 blocks), compressed-tensors (symmetric INT4, groups of 32) and quark (MXFP4, FP8)"

_QUARK_DETAILS = ("qscheme", "ch_axis", "symmetric", "round_method", "scale_type", "observer_cls", "mx_element_dtype")


class Quantization(Struct, frozen=True):
    rules: tuple[tuple[str, FormatName], ...] = ()  # (regex on a whole module name, format); the first match wins
    power_of_two_scales: bool = False  # FP8 activation scales are rounded up to a power of two
    mxfp4_activations: bool = False
    prefix: str = ""  # of the text model's modules, where it is part of a larger model

    def format_of(self, module: str) -> FormatName:
        """Under a prefix, a list may name a module as the text model does, as the files do, or as transformers does."""
        spellings = [module]
        if self.prefix:
            spellings += [self.prefix + module, module.replace("model.", f"model.{self.prefix}", 1)]
        for pattern, name in self.rules:
            if any(re.fullmatch(pattern, spelling) for spelling in spellings):
                return name
        return "dense"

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


def refuse_formats_in_other_files(folder: Path, declared: Quantization) -> None:
    """Some tools leave `config.json` as it was, and describe their format in a file beside it."""
    if (path := folder / "hf_quant_config.json").exists():
        keys = Keys(read_json(path), str(path))
        settings = keys.child("quantization") if "quantization" in keys.values else keys
        algorithm = settings.optional(str, "quant_algo")
        repeats_config = algorithm == "FP8_BLOCK_SCALES" and "fp8_block" in declared.formats
        if algorithm and not repeats_config:
            raise ConfigError(
                f"{path}: ModelOpt's quantization {algorithm!r} is not supported; these are: {_SUPPORTED}"
            )
        if not algorithm:
            settings.require("kv_cache_quant_algo")
    for name, method in (("quantize_config.json", "GPTQ"), ("quant_config.json", "AWQ")):
        if (path := folder / name).exists() and not declared.rules:
            raise ConfigError(f"{path}: the quantization {method} is not supported; these are: {_SUPPORTED}")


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
    sparsity = Keys(keys.get(dict, "sparsity_config", default={}), f"{keys.where}: sparsity_config")
    sparsity.require("format", "dense")  # pruned weights are then stored as zeros
    keys.require("quantization_status", "compressed", "frozen")
    keys.ignore("version", "global_compression_ratio")
    rules: list[tuple[str, FormatName]] = [(_any_of(keys.get(list[str], "ignore", default=[])), "dense")]
    groups = keys.child("config_groups")
    for name in groups.values:
        group = groups.child(name)
        group.require("format", "pack-quantized")
        group.require("input_activations")
        group.require("output_activations")
        weights = group.child("weights")
        for key, value in (("num_bits", 4), ("type", "int"), ("group_size", 32), ("symmetric", True)):
            weights.get(type(value), key)
            weights.require(key, value)
        weights.require("strategy", "group")
        weights.require("dynamic", False)
        weights.ignore("observer", "observer_kwargs", "scale_dtype", "zp_dtype")  # the tensors show their dtypes
        weights.require("actorder", "weight", "static", False)
        targets = ["*" if target == "Linear" else target for target in group.get(list[str], "targets")]
        rules.append((_any_of(targets), "int4"))
    return Quantization(tuple(rules))


def _quark(keys: Keys) -> Quantization:
    keys.require("layer_type_quant_config", {})
    keys.ignore("version", "quant_mode", "kv_cache_post_rope", "log_severity_level")
    export = keys.child("export")
    export.require("weight_format", "real_quantized")
    export.ignore("pack_method", "kv_cache_group", "min_kv_scale", "weight_merge_groups")
    for settings in keys.get(list[dict[str, Any]], "algo_config", default=[]):
        # Calibration is folded into the weights, but for the rotations that are left to the server.
        algorithm = Keys(settings, f"{keys.where}: algo_config")
        for online in ("online_r1_rotation", "online_config", "r3", "r4"):
            algorithm.require(online, False)
    layers = keys.child("layer_quant_config")
    schemes = {pattern: layers.child(pattern) for pattern in layers.values} | {"*": keys.child("global_quant_config")}
    rules: list[tuple[str, FormatName]] = [(_any_of(keys.get(list[str], "exclude", default=[])), "dense")]
    rules += [(_any_of([pattern]), _quark_format(scheme)) for pattern, scheme in schemes.items()]
    activations = {scheme.child("input_tensors").optional(str, "dtype") for scheme in schemes.values()}
    return Quantization(tuple(rules), mxfp4_activations="fp4" in activations)


def _quark_format(scheme: Keys) -> FormatName:
    weight = scheme.child("weight")
    inputs = scheme.child("input_tensors")
    scheme.require("output_tensors")
    scheme.require("bias")
    scheme.ignore("target_device")
    # How the stored numbers were arrived at, and what the tensors' shapes and dtypes show.
    weight.ignore(*_QUARK_DETAILS, "is_dynamic", "scale_calculation_mode")
    inputs.ignore(*_QUARK_DETAILS)
    inputs.require("is_dynamic", True)
    if inputs.optional(str, "dtype") == "fp4":
        inputs.require("group_size", 32)
        inputs.require("scale_format", "e8m0")
        inputs.require("scale_calculation_mode", "even")
    else:  # FP8 activations get a scale for each token and 128 channels, which is finer than any that Quark asks for
        inputs.require("dtype", "fp8_e4m3")
    weight.require("dtype", "fp4", "fp8_e4m3")
    if weight.get(str, "dtype") == "fp8_e4m3":
        weight.require("qscheme", "per_channel")
        return "fp8_channel"
    weight.require("group_size", 32)
    weight.require("scale_format", "e8m0")
    return "mxfp4"
