"""INT4 with zero points, by AutoAWQ."""

from types import SimpleNamespace

import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.module import exclude_layers_to_not_quantize, get_named_linears
from awq.utils.packing_utils import dequantize_gemm
from common import write_all

RECIPES = {
    "g64": AwqConfig(q_group_size=64, modules_to_not_convert=["self_attn.kv_a_proj_with_mqa", "weights_proj"]),
    "g128-experts": AwqConfig(q_group_size=128, modules_to_not_convert=["self_attn", "shared_experts", "layers.0."]),
}


def write(model, config, folder):
    group = config.q_group_size
    quantizer = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    linears = {f"model.{name}": linear for name, linear in get_named_linears(model.model).items()}
    decoded = {}
    for name, linear in exclude_layers_to_not_quantize(linears, config.modules_to_not_convert).items():
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, linear.weight.half())
        packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        model.set_submodule(name, packed)
        decoded[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.to(torch.float32), 4, group).T
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(folder)
    return decoded


write_all(RECIPES, write)
