"""INT4, FP8, MXFP4 and NVFP4, by compressed-tensors."""

import torch
from common import write_all
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

IGNORE = ["lm_head", "re:.*weights_proj"]


def preset(name, targets=("Linear",), **weights):
    scheme = quantization.preset_name_to_scheme(name, list(targets))
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


RECIPES = {
    "int4-g128": [preset("W4A16")],
    "int4-g16": [preset("W4A16", group_size=16)],
    "int4-g128-zero-points": [preset("W4A16_ASYM")],
    "int4-g32-zero-points": [preset("W4A16_ASYM", group_size=32)],
    "fp8-static": [preset("FP8")],
    "fp8-channel": [preset("FP8_DYNAMIC")],
    "fp8-block": [preset("FP8_BLOCK")],
    "mxfp4": [preset("MXFP4A16")],
    "nvfp4": [preset("NVFP4")],
    "nvfp4-experts-fp8-attention": [preset("NVFP4A16", ["re:.*experts.*"]), preset("FP8_BLOCK", ["re:.*self_attn.*"])],
}


def extremes(weight, settings):
    """The least and the largest value under each scale."""
    if settings.strategy == "tensor":
        return weight.min().view(1), weight.max().view(1)
    rows, columns = settings.block_structure or (1, settings.group_size or weight.shape[1])
    largest = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    return -largest(-weight[None])[0], largest(weight[None])[0]


def calibrate(module):
    settings = module.quantization_scheme.weights
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(module.weight.min(), module.weight.max()))
    scale, zero_point = calculate_qparams(*extremes(module.weight, settings), settings, global_scale)
    module.weight_scale.copy_(scale)
    module.weight_zero_point.copy_(zero_point)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).fill_(0.5)


def write(model, schemes, folder):
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups=groups, ignore=IGNORE))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    decoded = {}
    for name, module in modules.items():
        calibrate(module)
        settings = {
            "zero_point": module.weight_zero_point,
            "args": module.quantization_scheme.weights,
            "global_scale": getattr(module, "weight_global_scale", None),
        }
        levels = quantization.quantize(module.weight, module.weight_scale, **settings)
        decoded[name] = quantization.dequantize(levels.float(), module.weight_scale.float(), **settings)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return decoded


write_all(RECIPES, write)
