"""Tiny checkpoints with a draft layer, and that layer's function put together from transformers' parts."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import build_model, save


def _rms(x, gain, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


@dataclass
class Drafting:
    model: torch.nn.Module  # the main model
    layer: torch.nn.Module  # a decoder of the draft layer alone, with its output norm
    extras: dict

    @torch.inference_mode()
    def drafts(self, tokens, count):
        """The greedy drafts that follow `tokens`, recomputed from nothing."""
        eps, tokens = self.model.config.rms_norm_eps, list(tokens)
        states = self.model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        for _ in range(count):
            embedded = _rms(self.model.model.embed_tokens(torch.tensor(tokens[1:])), self.extras["enorm"], eps)
            joined = torch.cat([embedded, _rms(states, self.extras["hnorm"], eps)], 1) @ self.extras["eh_proj"].T
            last = self.layer(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
            states = torch.cat([states, last])
            tokens.append(int(self.model.lm_head(last).argmax()))
        return tokens[-count:]


@torch.no_grad()
def write_drafting_checkpoint(folder: Path, name, gain=0.12, layers=2, **changes):
    """Layers add only `gain` of their usual size to the stream, so a token mostly decides its successor.

    The draft layer passes its token's embedding on, and so is often right, but not always.
    """
    model = build_model(name, num_hidden_layers=layers + 1, **changes)
    for key, tensor in model.state_dict().items():
        if "o_proj" in key or "down_proj" in key:
            tensor *= gain
    save(model, folder)

    generator, hidden = torch.Generator().manual_seed(1), model.config.hidden_size
    enorm, hnorm = 0.5 + torch.rand(2, hidden, generator=generator)
    eh_proj = gain * hidden**-0.5 * torch.randn(hidden, 2 * hidden, generator=generator)
    eh_proj[:, :hidden] += torch.diag(1 / enorm)
    norm = model.model.norm.weight * (1 + gain * torch.randn(hidden, generator=generator))
    extras = {"enorm": enorm, "hnorm": hnorm, "eh_proj": eh_proj}
    if name in ("hy_v3", "hy_v4"):
        stored = extras | {"final_layernorm": norm}
    elif name == "glm_moe_dsa":
        stored = extras | {"shared_head.norm": norm}
    else:
        copies = {"embed_tokens": model.model.embed_tokens.weight, "shared_head.head": model.lm_head.weight}
        stored = extras | {"shared_head.norm": norm} | copies
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.{layers}.{key}.weight": tensor.clone() for key, tensor in stored.items()}
    if name == "hy_v4":  # its draft layer lies apart and has one stream, so `Drafting.drafts` does not describe it
        draft = f"model.layers.{layers}."
        kept = (key for key in tensors if not key.startswith(f"{draft}hc_"))
        tensors = {key.replace(draft, "model.mtp_layers.0."): tensors[key] for key in kept}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})

    config = json.loads((folder / "config.json").read_text())
    config.pop("num_mtp_layers", None)
    config |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 1}
    config |= {key: value[:layers] for key, value in config.items() if key.endswith("_types") and value}
    if name == "kimi_k2":
        config["model_type"] = name
    (folder / "config.json").write_text(json.dumps(config))

    layer = copy.deepcopy(model.model)
    layer.layers = layer.layers[layers:]
    layer.norm.weight.copy_(norm)
    model.model.layers = model.model.layers[:layers]
    return Drafting(model, layer, extras)
