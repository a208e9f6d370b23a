"""The models with KDA pass the self-check of their kernels, with the real sizes of one head."""

import make_checkpoint
import pytest

from mlaserve.server.checks.kernels import check_kernels
from support import glm_next
from support.engines import LocalEngine
from support.interpreter import kernel_ops

LIMITS = {"dtype": "bfloat16", "max_model_len": 100, "max_num_seqs": 2, "max_num_batched_tokens": 70}
KDA = {"plan_sequences", "short_conv", "kda_prefill", "kda_decode", "gated_norm"}


@pytest.mark.parametrize("name", ["k3-slice", "glm5_next"])
def test_the_self_check_passes(name, tmp_path):
    if name == "glm5_next":
        folder, drafts = glm_next.folder(real_heads=True, num_hidden_layers=2), 1
        own = {"pool_keys", "list_tokens", "sparse_attention"}
    else:
        make_checkpoint.make_checkpoint(tmp_path, make_checkpoint.preset_config(name, tiny=True), None)
        folder, drafts = tmp_path, 0
        own = {"mix_blocks", "experts", "paged_attention"}
    runner = LocalEngine(folder, kernel_ops(), self_check=False, num_speculative_tokens=drafts, **LIMITS).runner
    findings = check_kernels(runner, every_variant=False)
    assert not [str(finding) for finding in findings if not finding.deviation.ok]
    assert KDA | own <= {finding.operation for finding in findings}
