"""Stock transformers on a checkpoint that is quantized or too large for it: a layer has weights only while it runs.

The weights are decoded by quantize.py, which shares nothing with the server.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from quantize import FORMATS, INDEX, Stored
from safetensors import safe_open
from torch import Tensor, nn

_READERS = 8


def _decode(stored: Stored) -> Tensor:
    """Which tensors a module has, and of what type, tells its format."""
    if "weight_packed" in stored:
        return FORMATS["int4"].decode(stored)
    if "weight_scale_inv" in stored:
        return FORMATS["fp8_block"].decode(stored)
    if "weight_scale" in stored:
        return FORMATS["mxfp4" if stored["weight"].dtype == torch.uint8 else "fp8_channel"].decode(stored)
    return stored["weight"]


class Weights:
    def __init__(self, folder: Path, device: str) -> None:
        places = json.loads((folder / INDEX).read_text())["weight_map"]
        files = {file: safe_open(folder / file, "pt") for file in set(places.values())}
        self.device = device
        self._files = {name: files[file] for name, file in places.items()}

    def read(self, name: str) -> Tensor:
        """`name` is that of the unquantized tensor."""
        if not name.endswith(".weight"):
            return self._files[name].get_tensor(name).to(self.device)
        names = {f"weight{end}": name + end for end in ("", "_packed", "_scale", "_scale_inv")}
        stored = {key: self._files[full].get_tensor(full) for key, full in names.items() if full in self._files}
        return _decode({key: tensor.to(self.device) for key, tensor in stored.items()})

    def fill(self, part: nn.Module, prefix: str) -> None:
        """transformers stacks a layer's experts, with each one's gate above its up."""
        jobs: list[tuple[Tensor, str]] = []
        for name, tensor in part.to_empty(device=self.device).state_dict(prefix=prefix).items():
            experts, _, stack = name.rpartition(".")
            if tensor.ndim == 3:
                parts = stack.split("_")[:-1]
                for index, expert in enumerate(tensor):
                    names = (f"{experts}.{index}.{part}_proj.weight" for part in parts)
                    jobs += zip(expert.chunk(len(parts)), names, strict=True)
            else:
                jobs.append((tensor, name))
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(lambda job: job[0].copy_(self.read(job[1])), jobs))


@torch.no_grad()
def prompt_logprobs(folder: Path, prompts: list[list[int]], dtype: str) -> list[list[float]]:
    """Of each token but the first. The prompts have one length."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = json.loads((folder / "config.json").read_text())
    weights = Weights(folder, device)
    settings.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype), experts_implementation="eager"
        )
    body = model.eval().model
    body.rotary_emb = type(body.rotary_emb)(config).to(device)
    for name in ("model.embed_tokens", "model.norm", "lm_head"):
        weights.fill(model.get_submodule(name), f"{name}.")

    def release(layer: nn.Module, *_: object) -> None:
        layer.to_empty(device="meta")

    for index, layer in enumerate(body.layers):
        layer.register_forward_pre_hook(lambda part, _, prefix=f"model.layers.{index}.": weights.fill(part, prefix))
        layer.register_forward_hook(release)
    ids = torch.tensor(prompts, device=device)
    return [
        model.lm_head(states[:-1]).float().log_softmax(1).gather(1, row[1:, None])[:, 0].tolist()
        for row, states in zip(ids, body(ids, use_cache=False).last_hidden_state, strict=True)
    ]
