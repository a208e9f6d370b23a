"""The self-check and `verify` on drafters with checkpoints of their own."""

import msgspec
import pytest
from checks.rigs import start_ranks, verified
from checks.test_verify import located
from make_checkpoint import make_checkpoint, preset_config
from presets_drafts import DRAFTERS, sliced, write_drafter

from mlaserve.models.drafters.dspark import DsparkDrafter
from mlaserve.models.drafters.eagle3 import Eagle3Drafter
from mlaserve.models.drafters.vocabulary import DraftVocabulary
from mlaserve.server.checks import report
from mlaserve.server.checks.selfcheck import SelfCheckFailed
from mlaserve.server.runner.step import _Proposal
from support.engines import LocalEngine, random_prompts
from support.interpreter import GPU
from support.plain_drafters import KINDS, LAYERS, pair
from support.ranks import interpreted_ops, layout_flags


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


ROUGH = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("kind", "layout", "flags"),
    [
        ("llama", "tp2", {"dtype": "bfloat16"}),
        ("dspark-causal@kimi_k3", "tp1", {}),
        slow("dspark@kimi_k31", "tp2", ROUGH),
        *(slow(kind, "tp1", {"load_format": "dummy"}) for kind in KINDS),
        *(slow(kind, "dp2-tp2", ROUGH) for kind in KINDS),
        slow("dspark", "tp2-a2a", {}),  # the second rank's share of the tokens ends in padding
        *(slow(kind, "tp1", {"max_model_len": size}) for kind in ("mla", "dspark") for size in (2, 3, 9)),
    ],
)
def test_no_false_alarm(kind, layout, flags):
    both = pair(kind)
    flags = both.flags() | layout_flags(layout) | flags
    start_ranks(both.folder, **flags)
    ranks = verified(both.folder, start_ranks, **flags)
    assert not report.faults(ranks)
    operations = {check.operation for rank in ranks for check in rank.checks if (check.layer or 0) >= LAYERS}
    assert {"draft_input", "attention_norm", "mlp", "draft_norm", "draft_head"} <= operations
    assert "attention" in operations or flags["max_model_len"] <= 3  # where no position is left for a block


def after_building(monkeypatch, part, change):
    build = part.__init__
    monkeypatch.setattr(part, "__init__", lambda self, *arguments: (build(self, *arguments), change(self))[0])


def swapped_norms(monkeypatch):
    def swap(drafter):
        drafter.token_norm, drafter.state_norm = drafter.state_norm, drafter.token_norm

    after_building(monkeypatch, Eagle3Drafter, swap)


def offsets_as_ids(monkeypatch):
    logits = DraftVocabulary.logits
    monkeypatch.setattr(DraftVocabulary, "logits", lambda self, hidden: logits(self, hidden).roll(1, 1))


def causal_block(monkeypatch):
    block = _Proposal.block
    monkeypatch.setattr(_Proposal, "block", lambda self, filler, paged, causal: block(self, filler, paged, True))


def transposed_markov_head(monkeypatch):
    def swap(drafter):
        drafter.markov_embedding, drafter.markov_head = drafter.markov_head, drafter.markov_embedding

    after_building(monkeypatch, DsparkDrafter, swap)


@pytest.mark.parametrize(
    ("kind", "fault", "place"),
    [
        ("mla", swapped_norms, (LAYERS, "draft_input")),
        ("dspark", causal_block, (LAYERS, "attention")),
        slow("llama", offsets_as_ids, (LAYERS, "draft_head")),
        slow("dspark", transposed_markov_head, (LAYERS + 1, "draft_head")),
    ],
)
def test_a_planted_fault_stops_the_start_and_is_located(kind, fault, place, monkeypatch):
    fault(monkeypatch)
    both = pair(kind)
    with pytest.raises(SelfCheckFailed, match=place[1]):
        LocalEngine(both.folder, **both.flags())
    assert located(verified(both.folder, **both.flags()))[0] == place


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="the test below does more")
@pytest.mark.parametrize("kind", ["llama", "dspark"])
def test_on_the_triton_kernels(kind):
    """Those that the rows of a proposal meet in new ways."""
    both = pair(kind)
    ops = interpreted_ops("gather", "plan_paged", "paged_attention", "store_latent", "store_grouped")
    assert not report.faults(verified(both.folder, ops=ops, max_model_len=40, max_num_seqs=2, **both.flags()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", DRAFTERS)
def test_on_a_gpu_with_graphs_and_the_real_sizes_of_a_head(name, tmp_path):
    model = preset_config("kimi-slice", layers=3, tiny=True)
    make_checkpoint(tmp_path / "model", model, None)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 2 if name == "dspark" else 1}
    flags = {"device": "cuda", "dtype": "bfloat16", "block_size": 64, "load_format": "dummy", "max_num_seqs": 4}
    flags |= {"max_num_batched_tokens": 128, "num_gpu_blocks_override": 32, "report_dir": str(tmp_path)}
    flags |= {"speculative_model": write_drafter(tmp_path / "draft", sliced(name, model) | heads)}
    engine = LocalEngine(tmp_path / "model", verify=True, num_speculative_tokens=7 if name == "dspark" else 3, **flags)
    ranks = msgspec.json.decode((tmp_path / report.RANKS_FILE).read_bytes(), type=list[report.RankReport])
    assert not report.faults(ranks) and not engine.runner.limits.fallbacks
    sampling = {"logit_bias": {4: 30.0, 6: 30.0}, "temperature": 1.0, "seed": 5, "max_tokens": 40}
    replies = engine.generate(random_prompts([5, 200, 61]), **sampling)
    assert all(len(reply.tokens) == 40 for reply in replies) and engine.stats[0].accepted_tokens
