"""NVFP4 and FP8, by NVIDIA's Model Optimizer."""

import copy

import modelopt.torch.quantization as mtq
import torch
from common import calibration_tokens, write_all
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

RECIPES = {"nvfp4": mtq.NVFP4_DEFAULT_CFG, "nvfp4-mlps": mtq.NVFP4_MLP_ONLY_CFG, "fp8": mtq.FP8_DEFAULT_CFG}


def decode(module):
    data = module.weight.data
    shape = module.out_features, module.in_features
    if data.dtype == torch.float8_e4m3fn:
        return FP8QTensor(shape, torch.float32, data).dequantize(scale=module.weight_scale)
    scales = {"scale": module.weight_scale, "double_scale": module.weight_scale_2, "block_sizes": {-1: 16}}
    return NVFP4QTensor(shape, torch.float32, data).dequantize(**scales)


def write(model, recipe, folder):
    mtq.quantize(model, copy.deepcopy(recipe), lambda model: model(calibration_tokens()))
    export_hf_checkpoint(model, export_dir=folder)
    return {name: decode(module) for name, module in model.named_modules() if hasattr(module, "weight_scale")}


write_all(RECIPES, write)
