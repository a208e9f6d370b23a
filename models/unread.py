"""The keys of `config.json` that no architecture read: those that are harmless, and those that stop the start."""

from collections.abc import Iterator

from mlaserve.models.keys import Keys

# Keys that change some model's function, by the value under which they ask for nothing. Null always does.
# They count only where the architecture has not read them, so one that implements a key need not touch these lists.
_NULL = """
    index_topk index_n_heads index_head_dim index_topk_freq index_topk_pattern indexer_types dsa_config
    linear_attn_config linear_conv_kernel_dim linear_num_key_heads mamba_d_state attention_chunk_size
    sliding_window_size sliding_windows attention_window_size compress_ratios kv_source_layer_ids kv_source_layers
    o_lora_rank attn_res_block_size engram_layer_ids routed_expert_hidden_size query_pre_attn_scalar clip_qkv
    rotary_dim layer_rope_theta no_rope_layers no_rope_layer_interval rope_local_base_freq mrope_section
    short_mscale long_mscale full_attention sliding_attention swiglu_limits swiglu_alpha expert_swiglu_limit_list
    mlp_only_layers mlp_multipliers scale_depth dim_model_base
    quantization compression_config quant_algo moe_quant_algo expert_dtype kv_cache_scheme kv_cache_quant_config
    softmax_quant_spec block_structure attention_multiplier scoring_func moe_router_activation_func
"""
_ZERO = """
    swiglu_limit attn_logit_softcapping final_logit_softcapping logits_soft_cap attention_logit_cap
    moe_router_logit_softcapping num_hash_layers num_kv_shared_layers zero_expert_num llama_4_scaling_beta
    shared_intermediate_size shared_expert_intermediate_size hidden_size_per_layer_input
"""
_ONE = """
    embedding_multiplier residual_multiplier logits_scaling logit_scale output_multiplier lm_head_multiplier
    key_multiplier attention_value_scale qk_scale_factor scale_emb hc_mult decoder_sparse_step attn_factor
    extrapolation_factor routed_scaling_factor router_scaling_factor moe_routed_scaling_factor route_scale
    n_group topk_group moe_layer_freq
"""
_FALSE = """
    use_dsa mla_use_nope mla_use_output_gate gated_mla use_attention_gate attention_k_eq_v learnable_sink
    mla_scale_q_lora mla_scale_kv_lora qk_norm use_qk_norm qk_layernorm use_sandwich_norm sandwich_norm
    use_post_norm use_parallel_residual parallel_block use_bidirectional_attention alibi scale_embedding
    qkv_bias use_bias lm_head_bias moe_apply_router_weight_on_input enable_ihc mhc rope_interleave
    is_encoder_decoder add_cross_attention pruned_heads is_scale_quant
"""
CHANGES_THE_MODEL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_NULL.split(), ()),
    **dict.fromkeys(_ZERO.split(), (0,)),
    **dict.fromkeys(_ONE.split(), (1,)),
    **dict.fromkeys(_FALSE.split(), (False,)),
    **dict.fromkeys(("is_causal", "apply_yarn_scaling", "norm_topk_prob", "moe_renormalize"), (True,)),
    "hidden_activation": ("silu",),
    "activation_function": ("silu",),
    "position_embedding_type": ("rope",),
    "moe_router_dtype": ("float32",),
}

_BOOKKEEPING = """
    _name_or_path _attn_implementation _attn_implementation_autoset _commit_hash architectures auto_map tokenizer_class
    transformers_version unsloth_version unsloth_fixed id2label label2id problem_type finetuning_task is_decoder
    task_specific_params model_max_length bos_token_id pad_token_id sep_token_id eod_token_id decoder_start_token_id
"""
_TRAINING = """
    attention_dropout initializer_range aux_loss_alpha router_aux_loss_coef router_jitter_noise seq_aux mtp_loss_factor
    pretraining_tp ignore_index tf_legacy_loss gradient_checkpointing
"""
# How another program computes or returns the same function. Our softmax and our sums of experts are in float32.
_EXECUTION = """
    use_cache return_dict output_attentions output_hidden_states output_router_logits chunk_size_feed_forward
    torchscript use_bfloat16 tie_encoder_decoder ep_size use_grouped_mm enable_attention_fp32_softmax
    enable_moe_fp32_combine
"""
# transformers 4 wrote these into every nested config. A server's defaults come from generation_config.json.
_GENERATION = """
    do_sample temperature top_k top_p typical_p repetition_penalty length_penalty diversity_penalty early_stopping
    max_length min_length num_beams num_beam_groups num_return_sequences no_repeat_ngram_size
    encoder_no_repeat_ngram_size output_scores remove_invalid_values return_dict_in_generate
"""
HARMLESS = frozenset(f"{_BOOKKEEPING} {_TRAINING} {_EXECUTION} {_GENERATION}".split())


def unknown_keys(keys: Keys) -> Iterator[str]:
    """The dotted names of the unread keys that are not known to be harmless. Raises for one that changes the model."""
    for key in keys.unread():
        if key in CHANGES_THE_MODEL:
            if keys.values[key] not in ([], {}):
                keys.require(key, *CHANGES_THE_MODEL[key])
        elif key not in HARMLESS:
            yield key
    for name, child in keys.children.items():
        yield from (f"{name}.{key}" for key in unknown_keys(child))
