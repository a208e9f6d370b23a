"""What follows from the configs of the models with KDA alone: sizes, and refusals."""

import json
import math
import re

import pytest
import torch
from presets_kimi import GLM53_FLASH, K3, K31, KIMI_LINEAR

from mlaserve.models.errors import ConfigError
from mlaserve.models.families import parse_config
from mlaserve.models.formats.base import ITEM_BYTES
from mlaserve.models.loader import expected_tensors
from mlaserve.server.cli import plan
from mlaserve.server.cli.main import parse
from mlaserve.server.config import make_config
from mlaserve.server.memory.sizing import state_layout

K3_VISION_GIB = 2 * (27 * 1024 * (4 * 1536 + 2 * 4096) + 4096 * (4096 + 7168)) / 2**30  # its matrices, in bfloat16
SPARSE = K31["text_config"]
GLM = GLM53_FLASH["text_config"] | {"model_type": "glm5_next"}


def changed(config, child, **changes):
    return config | {child: config[child] | changes}


@pytest.mark.parametrize(
    ("config", "token_bytes", "request_mib"),
    [(KIMI_LINEAR, 8064, 41.4), (K3, 27648, 428.6), (K31, 30816, 428.6), (GLM53_FLASH, 11627, 140.8)],
)
def test_the_state_of_a_token_and_of_a_request(config, token_bytes, request_mib):
    layout = state_layout(make_config(model="", block_size=64), parse_config(config), torch.bfloat16, tp=1)
    assert layout.page_bytes == 64 * token_bytes
    assert layout.slot_bytes / 2**20 == pytest.approx(request_mib, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "gib"), [(KIMI_LINEAR, 92), (K3, 1454 - K3_VISION_GIB)])
def test_the_expected_tensors_add_up_to_the_published_size(config, gib):
    tensors = expected_tensors(parse_config(config), draft=False).values()
    size = sum(math.prod(stored.shape) * ITEM_BYTES[stored.dtypes[0]] for stored in tensors)
    assert size / 2**30 == pytest.approx(gib, abs=0.6)


@pytest.mark.slow
def test_plan_fits_k3_on_eight_mi355x_and_shows_requests_and_tokens(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(K3))
    assert plan.run(parse(["plan", str(tmp_path), "--gpu", "mi355x", "-tp", "8", "--max-num-seqs", "64"])[1]) == 0
    row = r"^-tp 8 +8 +([\d.]+) GiB +([\d,]+) +[\d,]+ +(\d+) +(\d+) of ([\d.]+) MiB"
    ((gib, tokens, requests, slots, mib),) = re.findall(row, capsys.readouterr().out, re.MULTILINE)
    assert 182 < float(gib) < 192 and int(tokens.replace(",", "")) > 2**20
    assert (requests, slots, mib) == ("64", "256", "53.6")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (changed(KIMI_LINEAR, "linear_attn_config", kda_layers=list(range(27))), "must name each of 1 to 27 once"),
        (changed(KIMI_LINEAR, "linear_attn_config", head_dim=96), "head_dim=96"),
        (changed(KIMI_LINEAR, "linear_attn_config", gate_lower_bound=5.0), "gate_lower_bound"),
        (KIMI_LINEAR | {"layer_types": ["linear_attention"] * 27}, "layer_types differs from kda_layers"),
        (KIMI_LINEAR | {"linear_num_heads": 16}, "linear_num_heads differs"),
        (KIMI_LINEAR | {"mla_use_nope": False}, "mla_use_nope"),
        (KIMI_LINEAR | {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        (KIMI_LINEAR | {"hidden_act": "gelu"}, "hidden_act"),
        (KIMI_LINEAR | {"num_nextn_predict_layers": 1}, "num_nextn_predict_layers"),
        (SPARSE | {"latent_moe_use_norm": False}, "latent_moe_use_norm"),
        (SPARSE | {"activation_situ_linear_beta": None}, "lacks 'activation_situ_linear_beta'"),
        (changed(SPARSE, "dsa_config", dsa_layers=[3, 7]), "dsa_layers must be the same as full_attn_layers"),
        (changed(SPARSE, "dsa_config", index_k_norm_type="rmsnorm"), "index_k_norm_type"),
        (changed(SPARSE, "dsa_config", index_rope_dim=64), "index_rope_dim"),
        (K3 | {"model_type": "kimi_k31"}, "lacks 'dsa_config'"),
        (changed(GLM53_FLASH, "text_config", index_kpool=None), "lacks 'index_kpool'"),
        (changed(GLM53_FLASH, "text_config", index_topk=2047), "multiple of index_kpool"),
        (changed(GLM53_FLASH, "text_config", indexer_types=["shared"]), "indexer_types"),
        (changed(GLM53_FLASH, "text_config", index_kpool_always_select_tail=False), "always_select_tail"),
        (GLM53_FLASH | {"text_config": changed(GLM, "linear_attn_config", kda_layers=[1, 2, 3])}, "kda_layers"),
    ],
)
def test_a_config_that_we_cannot_serve_is_refused_by_its_key(config, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(config)


def test_transformers_own_spelling_of_kimi_linear_is_the_same_model():
    import transformers

    written = transformers.KimiLinearConfig(layer_types=None, linear_attn_config=KIMI_LINEAR["linear_attn_config"])
    flat = {key: value for key, value in json.loads(written.to_json_string()).items() if key != "linear_attn_config"}
    assert parse_config(flat).layers == parse_config(KIMI_LINEAR).layers
