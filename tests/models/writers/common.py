"""What the writers share. Each writer is a program, since its library patches torch or transformers on import.

`python WRITER SOURCE OUT` quantizes the checkpoint SOURCE under each of its recipes. `OUT/RECIPE/stored` is what the
library exports, and `OUT/RECIPE/twin` holds the values that the library itself says those weights have.
"""

import gc
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

gc.set_threshold(100_000)  # Quark's import parses every model of transformers, and would spend 15 s collecting


class Expert(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = map(_linear, (*gate_up.chunk(2), down))

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class ExpertList(nn.ModuleList):
    """The libraries quantize `Linear` modules. Every expert sees every token, so calibration reaches them all."""

    def forward(self, x, ids, weights):
        return sum(expert(x) * (weights * (ids == i)).sum(1, keepdim=True).to(x) for i, expert in enumerate(self))


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight = nn.Parameter(weight.detach().clone())
    return linear


def load_model(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    for layer in model.model.layers:
        if stacked := getattr(layer.mlp, "experts", None):
            layer.mlp.experts = ExpertList(map(Expert, stacked.gate_up_proj, stacked.down_proj))
    return model.eval()


def calibration_tokens():
    return torch.arange(2, 42)[None]


def write_all(recipes, write):
    """`write(model, recipe, folder)` exports a model, and returns the decoded weights of the modules it changed."""
    source, out = map(Path, sys.argv[1:])
    for name, recipe in recipes.items():
        stored = out / name / "stored"
        twin = out / name / "twin"
        stored.mkdir(parents=True)
        with torch.no_grad():
            decoded = write(load_model(source), recipe, stored)
        shutil.copytree(source, twin)
        tensors = load_file(source / "model.safetensors")
        tensors |= {f"{module}.weight": weight.float().contiguous() for module, weight in decoded.items()}
        save_file(tensors, twin / "model.safetensors", {"format": "pt"})
