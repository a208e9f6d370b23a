"""The publishers' own config.json files, which are not ours to ship: they are read from beside the checkout."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from mlaserve.models.errors import ConfigError
from mlaserve.models.families import FAMILIES, inspect_config, read_config
from mlaserve.models.loader import expected_tensors
from support.published import PUBLISHED, published

CONFIGS = Path(__file__).parents[3] / "shared/data/configs"
pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason=f"the publishers' configs are not in {CONFIGS}")


def tensors(config):
    """Of the first dense layers and one with experts, since the rest repeat it."""
    stored = expected_tensors(replace(config, layers=config.layers[:4]), draft=False).values()
    return {(tensor.name, tensor.shape, tensor.dtypes) for tensor in stored}


@pytest.mark.parametrize("name", PUBLISHED)
def test_our_statement_of_a_model_agrees_with_its_file(name):
    ours = published(name)
    theirs = read_config(CONFIGS / name)
    # Two ways to name the quantized matrices are equal if they give the same tensors.
    assert ours == replace(theirs, eos_token_ids=ours.eos_token_ids, quantization=ours.quantization)
    assert tensors(ours) == tensors(theirs)
    assert ours.quantization.power_of_two_scales == theirs.quantization.power_of_two_scales


def test_no_published_config_of_a_supported_model_has_an_unknown_key():
    files = sorted(CONFIGS.glob("*/config.json"))
    folders = [file.parent for file in files if json.loads(file.read_text())["model_type"] in FAMILIES]
    folders.remove(CONFIGS / "DeepSeek-V4-Flash-NVFP4")
    assert len(folders) >= 12
    assert {folder.name: keys for folder in folders if (keys := inspect_config(folder)[1])} == {}


def test_nvidias_copy_of_v4_is_refused_by_name():
    with pytest.raises(ConfigError, match="moe_quant_algo='NVFP4' is not supported"):
        read_config(CONFIGS / "DeepSeek-V4-Flash-NVFP4")


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "GLM-5", "GLM-5.2"])
def test_sparse_attention_is_refused_under_another_model_type_too(name):
    with pytest.raises(ConfigError, match=r"index_\w+=\d+ is not supported|layer_types holds"):
        read_config(CONFIGS / name, {"model_type": "deepseek_v3"})
