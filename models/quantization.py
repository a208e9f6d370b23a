"""What `quantization_config` says. A real checkpoint's tensors have the last word on each module's format."""

import fnmatch
import re
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mlaserve.kernels.formats import INT4_GROUPS, MXFP4, NVFP4, int4_format
from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json
from mlaserve.models.keys import Keys

FormatName = str  # a key of `formats.FORMATS`
Rule = tuple[str, FormatName]  # a regex on a whole module name, and the format of those that it matches
_SUPPORTED = (
    "fp8 (128x128 blocks), compressed-tensors (INT4, FP8, MXFP4, NVFP4), quark (MXFP4, FP8), modelopt (NVFP4, FP8) "
    "and awq (INT4)"
)

_FP8_FORMATS = ("fp8_block", "fp8_block_scale", "fp8_channel", "fp8_tensor")
_INPUT_SCALES = (".input_scale", ".input_global_scale")
_KV_SCALES = (".k_scale", ".v_scale", ".q_scale", ".output_scale", ".prob_output_scale")
_V4_UNQUANTIZED = r"embed|head|.*\.(compressor\..*|weights_proj|indexer\.wk|gate|markov_head\..*)"
_MODELOPT_FORMATS = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8_tensor"}  # by quant_algo

# How the stored numbers were arrived at, and what the tensors' shapes and dtypes show.
_QUARK_DETAILS = (
    *("qscheme", "ch_axis", "symmetric", "round_method", "scale_type", "zero_point_type", "observer_cls"),
    *("mx_element_dtype", "enable_buffer_reuse", "max_input_numel"),
)
_COMPRESSED_TENSORS_DETAILS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")


class Quantization(Struct, frozen=True):
    rules: tuple[Rule, ...] = ()  # the first match wins
    method: str = ""  # `quant_method`
    unlisted: tuple[FormatName, ...] = ()  # what a module that the tool left alone may be in, beside "dense"
    calibration: tuple[str, ...] = ()  # endings of the static activation and KV scales, which dynamic ones replace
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
    return _read(keys, keys.get(str, "quant_method")) if keys.values else Quantization()


def _read(keys: Keys, method: str) -> Quantization:
    if method not in _READERS:
        raise ConfigError(f"the quantization {method!r} is not supported; these are: {_SUPPORTED}")
    try:
        return replace(_READERS[method](keys), method=method)
    except ConfigError as error:
        raise ConfigError(f"{error}. The supported quantizations are: {_SUPPORTED}") from error


def read_other_files(folder: Path, declared: Quantization) -> Quantization:
    """Some tools leave `config.json` as it was, and describe their format in a file beside it."""
    if (path := folder / "hf_quant_config.json").exists():
        declared = _with_modelopt_file(Keys(read_json(path), str(path)), declared)
    for name, method in (("quantize_config.json", "GPTQ"), ("quant_config.json", "AWQ")):
        if (path := folder / name).exists() and not declared.rules:
            raise ConfigError(
                f"{path}: the quantization {method} is not supported from this file. "
                f"These are, from config.json's quantization_config: {_SUPPORTED}"
            )
    return declared


def _with_modelopt_file(file: Keys, declared: Quantization) -> Quantization:
    keys = file.child("quantization") if "quantization" in file.values else file
    algorithm = keys.optional(str, "quant_algo")
    if not algorithm:
        keys.require("kv_cache_quant_algo")
        return declared
    if algorithm == "FP8_BLOCK_SCALES" and "fp8_block" in declared.formats:
        return declared
    if declared.method not in ("", "modelopt"):
        raise ConfigError(f"{file.where} declares {algorithm!r}, but config.json declares {declared.method!r}")
    found = _read(keys, "modelopt")
    if not declared.method:
        return replace(found, prefix=declared.prefix)
    if found.formats != declared.formats:
        raise ConfigError(f"{file.where} declares {algorithm!r}, and config.json other formats")
    return replace(declared, calibration=(*declared.calibration, *found.calibration))


def _any_of(patterns: list[str]) -> str:
    """One regex for a list of exact names, shell globs and `re:` patterns. A name never matches by prefix."""
    parts = [f"(?:{p[3:]}).*" if p.startswith("re:") else fnmatch.translate(p) for p in patterns]
    try:
        return re.compile("|".join(parts)).pattern
    except re.error as error:
        raise ConfigError(f"quantization_config holds a bad pattern: {error}") from error


def read_quantization_of_v4(model: Keys) -> Quantization:
    """DeepSeek-V4's "fp8" has E8M0 scales. Only `expert_dtype`, here or there, says that the experts are MXFP4."""
    keys = model.child("quantization_config")
    for place in (model, keys):
        place.require("expert_dtype", "fp4", "fp8")
    if keys.optional(str, "quant_method") != "fp8":
        return read_quantization(keys)
    declared = _fp8(keys, ([128, 128], [32, 32]))
    blocks = "fp8_e8m0" if keys.values["weight_block_size"] == [128, 128] else "fp8_e8m0_32"
    experts = "mxfp4_i8" if "fp4" in (model.values.get("expert_dtype"), keys.values.get("expert_dtype")) else blocks
    rules = declared.rules[0], (_V4_UNQUANTIZED, "dense"), (r".*\.experts\..*", experts), (".*", blocks)
    return replace(declared, rules=rules, method="fp8", unlisted=("mxfp4_i8",))


def _fp8(keys: Keys, block_sizes: tuple[list[int], ...] = ([128, 128],)) -> Quantization:
    keys.get(list, "weight_block_size")
    keys.require("weight_block_size", *block_sizes)
    keys.require("activation_scheme", "dynamic")
    keys.require("fmt", "e4m3")
    keys.require("scale_fmt", "ue8m0", "float")
    kept = keys.get(list[str], "modules_to_not_convert", "ignored_layers", default=[])
    return Quantization(
        rules=((_any_of(kept), "dense"), (".*", "fp8_block")),
        power_of_two_scales=keys.optional(str, "scale_fmt") == "ue8m0",
    )


def _compressed_tensors(keys: Keys) -> Quantization:
    keys.require("transform_config", {})
    sparsity = Keys(keys.get(dict, "sparsity_config", default={}), f"{keys.where}: sparsity_config")
    sparsity.require("format", "dense")  # pruned weights are then stored as zeros
    keys.require("quantization_status", "compressed", "frozen")
    keys.ignore("version", "global_compression_ratio")
    calibration = _kv_scales(keys)
    named: list[Rule] = [(_any_of(keys.get(list[str], "ignore", default=[])), "dense")]
    by_class: list[Rule] = []  # a module's name counts before its class
    groups = keys.child("config_groups")
    for group in map(groups.child, groups.values):
        name = _compressed_tensors_format(keys, group)
        inputs = group.child("input_activations")
        if inputs.values and inputs.values.get("dynamic") is not True:
            calibration += _INPUT_SCALES
        targets = group.get(list[str], "targets")
        named.append((_any_of(targets), name))
        if "Linear" in targets:
            by_class.append((".*", name))
    return Quantization((*named, *by_class), calibration=calibration)


def _compressed_tensors_format(keys: Keys, group: Keys) -> FormatName:
    weights = group.child("weights")
    inputs = group.child("input_activations")
    group.require("output_activations")
    weights.require("dynamic", False)
    weights.require("actorder", "weight", "static", False)
    weights.require("type", "int", "float")
    weights.ignore(*_COMPRESSED_TENSORS_DETAILS)
    inputs.ignore(*_COMPRESSED_TENSORS_DETAILS, "dynamic", "strategy", "group_size")
    inputs.require("symmetric", True)
    containers: tuple[str, ...]
    if weights.get(str, "type") == "int":
        group.require("input_activations")
        weights.require("num_bits", 4)
        weights.require("strategy", "group")
        name = int4_format(_int4_group(weights), zero_points=not weights.get(bool, "symmetric")).name
        containers = ("pack-quantized",)
    elif "mxfp4-pack-quantized" in (keys.values.get("format"), group.values.get("format")):
        weights.require("num_bits", 4)
        weights.require("symmetric", True)
        weights.require("group_size", MXFP4.group)
        weights.require("strategy", "group")
        inputs.ignore("num_bits", "type")  # activations stay unquantized
        name = "mxfp4_packed"
        containers = ("mxfp4-pack-quantized",)
    elif weights.get(int, "num_bits") == 4:
        weights.require("symmetric", True)
        weights.require("group_size", NVFP4.group)
        weights.require("strategy", "tensor_group")
        inputs.ignore("num_bits", "type")  # activations stay unquantized
        name = "nvfp4_packed"
        containers = ("nvfp4-pack-quantized",)
    else:
        group.get(dict, "input_activations")  # an FP8 GEMM quantizes them, so the checkpoint must be meant for that
        for operand in (weights, inputs):
            operand.require("num_bits", 8)
            operand.require("type", "float")
            operand.require("symmetric", True)
        by_strategy = {"tensor": "fp8_tensor", "channel": "fp8_channel", "block": "fp8_block_scale"}
        weights.require("strategy", *by_strategy)
        weights.require("block_structure", [128, 128])
        name = by_strategy[weights.get(str, "strategy")]
        containers = ("float-quantized", "naive-quantized")
    keys.require("format", *containers, "mixed-precision")
    group.require("format", *containers)
    return name


def _int4_group(keys: Keys) -> int:
    keys.require("group_size", *INT4_GROUPS)
    return keys.get(int, "group_size")


def _kv_scales(keys: Keys) -> tuple[str, ...]:
    """The tensors that a `kv_cache_scheme` brings. --kv-cache-dtype alone decides what the cache holds."""
    scheme = keys.optional(dict, "kv_cache_scheme")
    if scheme and (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
        raise ConfigError(f"{keys.where}: kv_cache_scheme={scheme} is not supported, only one for FP8")
    return _KV_SCALES if scheme else ()


def _awq(keys: Keys) -> Quantization:
    keys.get(int, "bits")
    keys.require("bits", 4)
    keys.require("zero_point", True)
    keys.require("version", "gemm", "GEMM")
    keys.require("format", "gemm")
    keys.require("desc_act", False)
    keys.require("backend", "autoawq", "auto")
    keys.ignore("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config")
    # AWQ's entries match anywhere in a name, and some end in a dot.
    kept = keys.get(list[str], "modules_to_not_convert", default=[])
    patterns = [f"re:.*{re.escape(part.removesuffix('.'))}" + r"(?:\.|$)" * part.endswith(".") for part in kept]
    return Quantization(((_any_of(patterns), "dense"), (".*", f"awq_g{_int4_group(keys)}")))


def _modelopt(keys: Keys) -> Quantization:
    """In config.json's spelling, or in that of hf_quant_config.json."""
    keys.ignore("producer", "quant_library", "config_groups")  # the groups repeat `quant_algo`
    keys.require("kv_cache_quant_algo", "FP8")
    calibration = _INPUT_SCALES + (_KV_SCALES if "kv_cache_quant_algo" in keys.values else _kv_scales(keys))
    rules: list[Rule] = [(_any_of(keys.get(list[str], "ignore", "exclude_modules", default=[])), "dense")]
    if keys.get(str, "quant_algo") == "MIXED_PRECISION":
        keys.ignore("group_size")
        modules: dict[FormatName, list[str]] = {}
        for module, settings in keys.get(dict[str, dict[str, Any]], "quantized_layers").items():
            name = _modelopt_format(Keys(settings, f"{keys.where}: {module}"))
            modules.setdefault(name, []).append(re.escape(module))
        # An entry may stand for all modules below it, such as a layer's experts.
        rules += [(rf"(?:{'|'.join(names)})(?:\..*)?", name) for name, names in modules.items()]
    else:
        rules.append((".*", _modelopt_format(keys)))
    return Quantization(tuple(rules), unlisted=_FP8_FORMATS, calibration=calibration)


def _modelopt_format(keys: Keys) -> FormatName:
    keys.require("quant_algo", *_MODELOPT_FORMATS)
    keys.require("group_size", NVFP4.group)
    return _MODELOPT_FORMATS[keys.get(str, "quant_algo")]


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
    cached = keys.get(dict, "kv_cache_quant_config", default={})  # the projections whose outputs have KV scales
    rules: list[Rule] = [(_any_of(keys.get(list[str], "exclude", default=[])), "dense")]
    rules += [(_any_of([pattern]), _quark_format(scheme, pattern in cached)) for pattern, scheme in schemes.items()]
    inputs = [scheme.child("input_tensors") for scheme in schemes.values()]
    static = any(each.optional(bool, "is_dynamic") is False for each in inputs)
    return Quantization(
        tuple(rules),
        unlisted=_FP8_FORMATS,
        calibration=(_INPUT_SCALES if static else ()) + (_KV_SCALES if cached else ()),
        mxfp4_activations=any(each.optional(str, "dtype") == "fp4" for each in inputs),
    )


def _quark_format(scheme: Keys, cached: bool) -> FormatName:
    weight = scheme.child("weight")
    inputs = scheme.child("input_tensors")
    if cached:
        scheme.ignore("output_tensors")
    else:
        scheme.require("output_tensors")
    scheme.require("bias")
    scheme.ignore("target_device")
    weight.ignore(*_QUARK_DETAILS, "is_dynamic", "scale_calculation_mode")
    inputs.ignore(*_QUARK_DETAILS)
    if inputs.optional(str, "dtype") == "fp4":
        inputs.require("is_dynamic", True)
        inputs.require("group_size", 32)
        inputs.require("scale_format", "e8m0")
        inputs.require("scale_calculation_mode", "even")
    else:  # FP8 activations get a scale for each token and 128 channels, which is no coarser than Quark's
        inputs.require("dtype", "fp8_e4m3")
        inputs.require("group_size", 128)
    weight.require("dtype", "fp4", "fp8_e4m3")
    if weight.get(str, "dtype") == "fp8_e4m3":
        by_scheme = {"per_tensor": "fp8_tensor", "per_channel": "fp8_channel", "per_block": "fp8_block_scale"}
        weight.require("qscheme", *by_scheme)
        weight.require("block_size", [128, 128])
        return by_scheme[weight.get(str, "qscheme")]
    weight.require("group_size", 32)
    weight.require("scale_format", "e8m0")
    return "mxfp4"


_READERS = {  # by quant_method
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": _modelopt,
    "awq": _awq,
}
