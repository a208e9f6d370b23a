"""The deployments of docs/deployment.md pass the self-check, each shrunk to one small layer on its last rank.

They keep their formats, their layouts, the number and the sizes of their heads, and the choices of their routers.
"""

import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
from compile_deployments import DEPLOYMENTS
from msgspec.structs import replace

from mlaserve.models.mesh import unconnected_mesh
from mlaserve.server.checks.kernels import check_kernels
from mlaserve.server.checks.stored import StoredWeights
from mlaserve.server.checks.weights import check_weights
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.worker import startup
from support.interpreter import DEVICE, EMULATED, kernel_ops
from support.stock import stock


class Shrunk(NamedTuple):
    chips: list[str]
    model: str  # a key of `checkpoints.MODELS`
    recipe: str | None
    sizes: dict
    expert_weights: str  # as the self-check names them


KEPT = ["num_attention_heads", "num_key_value_heads", "head_dim", "kv_lora_rank", "qk_nope_head_dim"]
KEPT += ["qk_rope_head_dim", "v_head_dim", "num_experts_per_tok", "n_group", "topk_group"]
KEPT += ["index_n_heads", "index_head_dim"]
ONE_LAYER = {"num_hidden_layers": 1, "hidden_size": 256}
LATENT = ONE_LAYER | {"first_k_dense_replace": 0, "q_lora_rank": 128, "moe_intermediate_size": 512}
SPARSE = LATENT | {"n_routed_experts": 12, "moe_intermediate_size": 1024}
GROUPED = ONE_LAYER | {"mlp_layer_types": ("sparse",), "moe_intermediate_size": 128}
SHRUNK = {
    "kimi-k2-thinking": Shrunk(["gfx942"], "kimi_k2", "int4", LATENT | {"n_routed_experts": 12}, "int4"),
    "r1-mxfp4": Shrunk(["gfx950"], "deepseek_v3", "mxfp4", LATENT | {"n_routed_experts": 24}, "mxfp4"),
    "hy3": Shrunk(["gfx942", "gfx950"], "hy_v3", None, GROUPED | {"num_experts": 32}, "dense"),
    "glm52-fp8": Shrunk(["gfx942"], "glm_moe_dsa", "fp8", SPARSE, "fp8"),
    "glm52-mxfp4": Shrunk(["gfx950"], "glm_moe_dsa", "mxfp4", SPARSE, "mxfp4"),
}
# Just enough for several pages, and for a chunk with a context that is too long to be absorbed.
LIMITS = {"max_model_len": 200, "max_num_seqs": 4, "max_num_batched_tokens": 136, "num_speculative_tokens": 0}


def start_last_rank(name):
    published, flags = DEPLOYMENTS[name]
    shrunk = SHRUNK[name]
    kept = {key: published[key] for key in KEPT if key in published}
    folder, _ = stock(shrunk.model, shrunk.recipe, **kept, **shrunk.sizes)
    _, arguments = parse(["compile", str(folder), "--arch", EMULATED, *shlex.split(flags)])
    config = replace(engine_config(arguments), device="cpu", dtype="bfloat16", self_check=False, **LIMITS)
    mesh = unconnected_mesh(config.layout, config.world_size - 1)
    return startup.start(config, Path(folder), DEVICE, mesh, kernel_ops())


def self_check(runner):
    """(the operations that were compared, with their arguments in words; the faults)."""
    findings = check_kernels(runner, every_variant=True)
    findings += check_weights(runner.model, StoredWeights(runner.model), every_expert=True)
    compared = {(finding.operation, finding.shape) for finding in findings}
    return compared, [str(finding) for finding in findings if not finding.deviation.ok]


@pytest.mark.parametrize("name", [name for name, shrunk in SHRUNK.items() if EMULATED in shrunk.chips])
def test_the_self_check_passes(name):
    compared, faults = self_check(start_last_rank(name))
    assert not faults
    attention = {"score_index", "select_top", "sparse_attention"} if name.startswith("glm") else {"paged_attention"}
    assert attention | {"weights", "matmul", "route", "sample"} <= {operation for operation, _ in compared}
    assert any(operation == "experts" and SHRUNK[name].expert_weights in shape for operation, shape in compared)
