"""A draft checkpoint's `Definition` under `verify`: its config.json read anew, and transformers' attention."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from mlaserve.models.files import read_json
from mlaserve.server.checks.oracle_definition import Attention, Function
from mlaserve.server.checks.reference import Definition, Reference

_LAYER_KEYS = """
    hidden_size num_attention_heads num_key_value_heads rms_norm_eps max_position_embeddings
    rope_theta rope_scaling rope_parameters
"""
_LATENT_KEYS = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rope_interleave"


def draft_definition(folder: Path, model: Definition, max_positions: int) -> Definition:
    stored = read_json(folder / "config.json")
    stored = {key: value for key, value in stored.get("transformer_layer_config", stored).items() if value is not None}
    latent = "kv_lora_rank" in stored
    keys = f"{_LAYER_KEYS} {_LATENT_KEYS if latent else 'head_dim'}".split()
    values: dict[str, Any] = {"rms_norm_eps": 1e-6, "max_position_embeddings": max_positions}
    values |= {key: stored[key] for key in keys if key in stored}
    if latent:
        values = {"q_lora_rank": None} | values | {"num_key_value_heads": values["num_attention_heads"]}
    attention = _DraftAttention("deepseek_v3" if latent else "llama", values)
    return model._replace(norm_eps=values["rms_norm_eps"], mixer=attention)


class _DraftAttention(Attention):
    def __init__(self, family: str, values: dict[str, Any]) -> None:
        scaling = values.get("rope_scaling") or values.get("rope_parameters") or {}
        factor = scaling.pop("attn_factor", 1.0)  # vLLM's key, which transformers does not know
        super().__init__(family, values)
        self._rotary.attention_scaling *= factor

    def __call__(self, reference: Reference, layer: int, x: Tensor, seen: Tensor) -> Tensor:
        attention = self._module(reference, layer)
        for name in ("q_a_layernorm", "kv_a_layernorm"):  # with `rms_norm_eps`, like every other
            setattr(attention, name, Function(partial(reference.norm, f"{reference.mixer_name(layer)}.{name}")))
        return self._run(attention, x, seen[None, None])
