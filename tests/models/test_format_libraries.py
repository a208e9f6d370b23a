"""Checkpoints that each format's own library wrote, against transformers on the values that the library decodes."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open

from mlaserve.models.families import read_config
from mlaserve.models.loader import expected_tensors
from support.checkpoints import build_model
from support.engines import random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches

WRITERS = Path(__file__).with_name("writers")
# Three ranks cut the output projection and the experts inside a group of 128.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128, "n_routed_experts": 4}
SIZES |= {"kv_lora_rank": 128, "q_lora_rank": 128, "num_attention_heads": 6, "num_hidden_layers": 2}
RECIPES = {
    "compressed_tensors": [
        *("int4-g128", "int4-g16", "int4-g128-zero-points", "int4-g32-zero-points"),
        *("fp8-static", "fp8-channel", "fp8-block", "mxfp4", "nvfp4", "nvfp4-experts-fp8-attention"),
    ],
    "awq": ["g64", "g128-experts"],
    "quark": ["mxfp4", "mxfp4-routed-experts", "mxfp4-fp8-attention", "mxfp4-mixed-gemms", "fp8-static"],
    "modelopt": ["nvfp4", "nvfp4-mlps", "fp8"],
}
SLOW_TO_IMPORT = ("quark", "modelopt")
each_recipe = pytest.mark.parametrize(
    ("library", "recipe"),
    [
        pytest.param(library, recipe, marks=[pytest.mark.slow] * (library in SLOW_TO_IMPORT))
        for library in RECIPES
        for recipe in RECIPES[library]
    ],
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """From a library's name to the folder of its recipes."""
    root = tmp_path_factory.mktemp("formats")
    build_model("glm_moe_dsa", **SIZES).bfloat16().save_pretrained(root / "source")

    @functools.cache
    def write(library):
        if not importlib.util.find_spec(library) and not os.environ.get("CI"):
            pytest.skip("needs the `formats` extra")
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(WRITERS)}
        command = [sys.executable, WRITERS / f"with_{library}.py", root / "source", root / library]
        subprocess.run(command, cwd=root, env=environment, check=True)
        assert {path.name for path in (root / library).iterdir()} == set(RECIPES[library])
        return root / library

    return write


def assert_serves_as(twin, stored, layout):
    model = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32, experts_implementation="eager")
    engine = ThreadEngine(stored, layout)  # its self-check also compares the weights with the checkpoint's bytes
    assert_matches(model.eval(), engine.generate(random_prompts([2, 61]), max_tokens=4, prompt_logprobs=0))


@pytest.mark.parametrize("layout", ["tp1", "dp2-tp3"])
@each_recipe
def test_logprobs_are_those_of_the_decoded_weights(written, library, recipe, layout, poisoned):
    folder = written(library) / recipe
    assert_serves_as(folder / "twin", folder / "stored", layout)


@each_recipe
def test_the_config_alone_foretells_the_tensors(written, library, recipe):
    """Which is all that `plan` and random weights have to go by. They take one expert's format for all of a layer's."""
    folder = written(library) / recipe / "stored"
    config = read_config(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        stored = {name for name in file.offset_keys() if not name.endswith(config.quantization.calibration)}
    differing = stored ^ set(expected_tensors(config, draft=False))
    exceptions = {"mxfp4-mixed-gemms": ".experts.2."}.get(recipe, ".weights_proj.weight_scale")
    assert not {name for name in differing if exceptions not in name}
    assert len(config.quantization.formats) > 1


@pytest.mark.slow
def test_a_format_that_only_hf_quant_config_declares(written, tmp_path):
    folder = written("modelopt") / "nvfp4"
    shutil.copytree(folder / "stored", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_serves_as(folder / "twin", tmp_path, "tp1")
