"""`mlaserve verify` locates planted faults, and finds none in sound deployments."""

import json
import subprocess

import pytest
import torch
from checks import faults, model_mutants
from checks.rigs import ALIGNED, random_deployment, start_ranks, verified

from mlaserve.kernels.ops import Ops
from mlaserve.models.drafters.mtp import MtpDrafter
from mlaserve.models.formats import int4
from mlaserve.server.checks import report
from support.checkpoints import edit_config, write_checkpoint
from support.engines import LocalEngine
from support.nodes import free_port
from support.ranks import layout_flags
from support.server import COMMAND, serve
from support.stock import stock

DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def located(ranks):
    """The first fault, and the operations of the model that have one."""
    found = report.faults(ranks)
    return (found[0].layer, found[0].operation), {check.operation for check in found if check.stage == "model"}


@DTYPES
@pytest.mark.parametrize(
    ("fault", "recipe", "place"),
    [
        (faults.dropped_page, None, (0, "attention")),
        (faults.wrong_last_head, None, (0, "attention")),
        (faults.zeroed_rows, None, (1, "experts")),
        (faults.swapped_nibbles, "int4", (1, "experts")),
    ],
)
def test_a_kernels_fault(fault, recipe, place, dtype):
    ranks = verified(stock("kimi_k2", recipe, **ALIGNED)[0], ops=fault(faults.PackedOps()), dtype=dtype)
    assert located(ranks) == (place, {place[1]})
    assert any(check.stage == "self-check" for check in report.faults(ranks))


def test_a_stale_graph_input(monkeypatch):
    faults.use_eager_graphs(monkeypatch, stale="rows")
    assert located(verified(stock("deepseek_v3", **ALIGNED)[0], self_check=False)) == ((None, "graph"), set())


@pytest.mark.parametrize("flags", [{}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "load_format": "dummy"}])
def test_a_softmax_scale_without_yarns_factor(flags, monkeypatch):
    model_mutants.the_softmax_scale_lacks_yarns_factor(monkeypatch)
    assert located(verified(stock("deepseek_v3", **ALIGNED)[0], **flags)) == ((0, "attention"), {"attention"})


@DTYPES
def test_a_shared_expert_that_every_rank_adds(dtype, monkeypatch):
    model_mutants.every_rank_adds_the_shared_expert(monkeypatch)
    ranks = verified(stock("deepseek_v3", **ALIGNED)[0], start_ranks, dtype=dtype, **layout_flags("tp2-ep"))
    assert located(ranks) == ((1, "experts"), {"experts"})


def test_nibbles_that_the_loader_swaps_in_one_layer(monkeypatch):
    pieces = int4.Int4.pieces

    def swapping(self, matrix, *arguments):
        first, *rest = pieces(self, matrix, *arguments)
        if matrix.module.startswith("model.layers.2."):
            put = first.put
            first = first._replace(put=lambda words: put((words & 0x0F0F0F0F) << 4 | words >> 4 & 0x0F0F0F0F))
        return [first, *rest]

    monkeypatch.setattr(int4.Int4, "pieces", swapping)
    ranks = verified(stock("kimi_k2", "int4", **ALIGNED)[0])
    assert [(check.layer, check.operation) for check in report.faults(ranks)] == [(2, "experts"), *[(2, "weights")] * 2]


def test_a_router_that_ignores_its_groups_spoils_only_the_selection():
    def ungrouped(run, x, router, bias, routing, *rest):
        return run(x, router, bias, routing._replace(groups=1, top_groups=1), *rest)

    ranks = verified(stock("deepseek_v3", **ALIGNED)[0], ops=faults.wrap(Ops(), "route", ungrouped))
    assert located(ranks) == ((1, "selection"), {"selection"})


def test_a_draft_layer_with_its_norms_swapped(monkeypatch):
    build = MtpDrafter.__init__

    def swapped(self, *arguments):
        build(self, *arguments)
        self.token_norm, self.state_norm = self.state_norm, self.token_norm

    monkeypatch.setattr(MtpDrafter, "__init__", swapped)
    ranks = verified(stock("deepseek_v3", draft=True)[0], num_speculative_tokens=2)
    assert located(ranks) == ((2, "draft_input"), {"draft_input"})


@pytest.mark.parametrize("seed", range(50))
def test_no_false_alarm(seed):
    """From the self-check or from the comparison of layers."""
    folder, flags = random_deployment(seed)
    ops = [faults.PackedOps, faults.ChipLikeOps, Ops][seed % 3]
    LocalEngine(folder, ops(), **flags)
    (rank,) = verified(folder, ops=ops(), **flags)
    assert not report.faults([rank]), flags
    operations = {check.operation for check in rank.checks}
    assert {"attention", "experts", "weights"} <= operations
    assert not {"paged_attention", "sample"} & operations  # on a CPU, those compare the reference with itself


@pytest.mark.parametrize(
    ("name", "recipe", "layout", "flags"),
    [
        ("deepseek_v3", "fp8", "dp2-tp2", {"num_speculative_tokens": 2}),
        ("deepseek_v3", "mxfp4", "dp2-tp2-a2a", {"num_speculative_tokens": 1, "load_format": "dummy"}),
        ("hy_v3", None, "tp3-ep", {"num_speculative_tokens": 1, "dtype": "bfloat16"}),
        ("granitemoe", None, "dp2-ep", {"load_format": "dummy"}),
    ],
)
def test_no_false_alarm_on_several_ranks(name, recipe, layout, flags):
    folder = stock(name, recipe, draft="num_speculative_tokens" in flags)[0]
    start_ranks(folder, **flags, **layout_flags(layout))
    ranks = verified(folder, start_ranks, **flags, **layout_flags(layout))
    assert not report.faults(ranks)
    assert {check.layer for rank in ranks for check in rank.checks if check.operation == "attention"} == {0, 1, 2}


def test_a_longer_context_by_override():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100, "mscale_all_dim": 1.0}
    assert not report.faults(verified(stock("moonlight")[0], hf_overrides={"rope_scaling": scaling}))


def test_two_nodes_report_a_corrupt_checkpoint_and_both_fail(tmp_path):
    model = write_checkpoint(tmp_path / "model", "deepseek_v3")
    model.model.layers[1].self_attn.o_proj.weight.data[3, 5] = torch.nan
    model.save_pretrained(tmp_path / "model")
    edit_config(tmp_path / "model", dtype="bfloat16")
    words = [tmp_path / "model", "--device", "cpu", "--max-model-len", 256, "-tp", 2, "--nnodes", 2]
    words += ["--master-port", free_port()]
    with serve(*words, "--node-rank", 1, wait=False, command=["verify"]) as second:
        first = subprocess.run([*COMMAND, "verify", *map(str, words)], cwd=tmp_path, capture_output=True, text=True)
        assert (first.returncode, second.process.wait(30)) == (1, 1), first.stderr
    assert "First fault: layer 1, attention on rank 1" in first.stdout
    written = json.loads((tmp_path / "mlaserve-verify.json").read_text())
    assert (written["version"], written["ok"], written["first_fault"]["layer"]) == (1, False, 1)
    assert written["settings"]["tensor_parallel_size"] == 2 and written["versions"]["torch"] == torch.__version__
    assert [rank["device"]["name"] for rank in written["ranks"]] == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--load-format", "dummy"], "needs a model"),
        (["--num-problems", "0"], "at least 1"),
        (["--max-model-len", "100"], "--max-model-len of at least"),
        (["--report", "no/such/folder.json"], "cannot write --report"),
        (["no/such/model/folder"], "no/such/model"),
    ],
)
def test_bad_flags_leave_no_report(words, message, tmp_path):
    result = subprocess.run([*COMMAND, "verify", *words], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())
