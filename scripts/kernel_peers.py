"""vLLM's kernels on the operands of our benchmark's cases. Each function gives {name: call}."""

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
from vllm.scalar_type import scalar_types
from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from mlaserve.kernels.cases import SOFTMAX_SCALE, Calls


def paged(query, cache, table, lengths) -> Calls:
    """Like ours, both peers may plan their splits ahead of the timed call, since a server does so once a step."""
    batch = len(lengths)
    heads, _ = query.shape[1:]
    latent = cache.value_dim
    tokens = len(query) // batch
    longest = int(lengths.max())
    table = table.clamp(max=len(cache.data) - 1)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=query.device) * tokens
    plan = get_mla_metadata()[0]
    planned = get_scheduler_metadata(
        batch, tokens, longest, heads, 1, query.shape[2] - latent, lengths,
        headdim_v=latent, cu_seqlens_q=starts, page_size=cache.data.shape[1], causal=True,
    )  # fmt: skip

    def flash_attention(**options):
        return flash_attn_varlen_func(
            query[..., latent:], cache.data[..., latent:], cache.data[..., :latent], q_v=query[..., :latent],
            max_seqlen_q=tokens, cu_seqlens_q=starts, max_seqlen_k=longest, seqused_k=lengths, block_table=table,
            softmax_scale=SOFTMAX_SCALE, causal=True, fa_version=3, **options,
        )  # fmt: skip

    return {
        "FlashAttention 3": flash_attention,
        "FlashAttention 3, planned": lambda: flash_attention(scheduler_metadata=planned),
        "FlashMLA": lambda: flash_mla_with_kvcache(
            query.unflatten(0, (batch, tokens)), cache.data, table, lengths, latent, plan,
            softmax_scale=SOFTMAX_SCALE, causal=True,
        )[0].flatten(0, 1),
    }  # fmt: skip


def prefill(query, key, shared, value, sizes) -> Calls:
    """The peer needs whole keys; joining them is not timed."""
    whole = torch.cat([key, shared[:, None].expand(-1, key.shape[1], -1)], -1)
    starts = torch.tensor([0, *sizes], device=query.device).cumsum(0).int()
    return {
        "FlashAttention 3": lambda: flash_attn_varlen_func(
            query, whole, value, max_seqlen_q=max(sizes), cu_seqlens_q=starts, max_seqlen_k=max(sizes),
            cu_seqlens_k=starts, softmax_scale=SOFTMAX_SCALE, causal=True, fa_version=3,
        )
    }  # fmt: skip


def experts(x, ids, weights, held) -> Calls:
    pair = (held.gate_up, held.down)
    sharing = {}
    if held.total > held.down.stack:
        local = torch.arange(held.total, dtype=torch.int32, device=x.device)
        sharing = {"global_num_experts": held.total, "expert_map": local.masked_fill(local >= held.down.stack, -1)}
    if held.down.format.bits == 4:  # random nibbles are as good in Marlin's order; its result is not checked
        words = [w.data.view(torch.int32).view(w.stack, w.columns // 16, 2 * w.rows) for w in pair]
        scales = [w.scale.transpose(1, 2).contiguous() for w in pair]
        kind = scalar_types.uint4b8.id
        sharing["workspace"] = marlin_make_workspace_new(x.device, 4)
        return {"Marlin": lambda: fused_marlin_moe(x, *words, None, None, *scales, weights, ids, kind, **sharing)}
    scales = [w.scale for w in pair if w.format.bits == 8]
    config = fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128]) if scales else None
    return {"vLLM": lambda: fused_experts(x, *(w.data for w in pair), weights, ids, quant_config=config, **sharing)}


def matmul(x, weight) -> Calls:
    """Both sides get their input quantized already, as a fused norm leaves it."""
    values, scales = per_token_group_quant_fp8(x, 128, column_major_scales=True, use_ue8m0=False)
    return {
        "CUTLASS": lambda: _custom_ops.cutlass_scaled_mm(values, weight.data[0].T, scales, weight.scale[0].T, x.dtype)
    }
