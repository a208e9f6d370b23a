"""MXFP4 and FP8, and their mixes, by AMD Quark."""

from common import calibration_tokens, write_all
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

KEPT = ["lm_head", "*mlp.gate", "*weights_proj"]
RECIPES = {
    "mxfp4": {"scheme": "mxfp4", "exclude_layers": KEPT},
    "mxfp4-routed-experts": {
        "scheme": "mxfp4",
        "exclude_layers": [*KEPT, "*self_attn*", "*shared_experts*", "model.layers.0.*"],
    },
    "mxfp4-fp8-attention": {"scheme": "mxfp4", "exclude_layers": KEPT, "layer_config": {"*self_attn*": "ptpc_fp8"}},
    "mxfp4-mixed-gemms": {  # matrices that share a GEMM, in different formats
        "scheme": "mxfp4",
        "exclude_layers": [*KEPT, "*q_a_proj", "*experts.2.*"],
        "layer_config": {"*shared_experts*": "fp8", "*0.mlp.up_proj": "ptpc_fp8"},
    },
    "fp8-static": {"scheme": "fp8", "exclude_layers": KEPT},
}


def write(model, recipe, folder):
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(**recipe))
    model = quantizer.quantize_model(model, [calibration_tokens()])
    export_safetensors(quantizer.freeze(model), folder)
    quantized = {name: module for name, module in model.named_modules() if getattr(module, "weight_quantizer", None)}
    return {name: module.weight_quantizer.float()(module.weight.data) for name, module in quantized.items()}


write_all(RECIPES, write)
