"""What is read from a draft checkpoint, and what is refused."""

import json
import shutil

import pytest
import torch
from make_checkpoint import PRESETS
from presets_drafts import DRAFTERS, write_drafter
from safetensors.torch import load_file, save_file

from mlaserve.models.config import DRAFT_PREFIX
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import parse_config
from mlaserve.models.families.drafts import with_draft_checkpoint
from mlaserve.models.layout import Layout
from mlaserve.models.loader import expected_tensors
from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config
from mlaserve.server.config import make_config
from mlaserve.server.engine.preflight import read_model
from mlaserve.server.memory.capacity import planner_for
from support.checkpoints import edit_config
from support.engines import LocalEngine
from support.plain_drafters import pair
from support.server import serve
from support.stock import stock

TAPS = "eagle_aux_hidden_state_layer_ids"


def for_kimi(folder, name, layers=61, **changes):
    """(the model with that published drafter, its unknown keys)."""
    sizes = {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64, "num_hidden_layers": layers}
    write_drafter(folder, DRAFTERS[name] | changes)
    return with_draft_checkpoint(parse_config(PRESETS["kimi-slice"][0] | sizes), folder)


@pytest.mark.parametrize(
    ("name", "changes", "taps"),
    [
        ("eagle3-llama", {}, (2, 30, 58)),  # vLLM's default
        ("eagle3-mla", {}, (2, 30, 58)),  # which is what [1, 29, 57] means
        ("eagle3-mla", {TAPS: [3, 20, 61]}, (3, 20, 61)),
        ("dspark", {"layers": 93}, (3, 24, 48, 72, 90)),
    ],
)
def test_published_drafters_read_the_inputs_of_these_layers(name, changes, taps, tmp_path):
    model, unknown = for_kimi(tmp_path, name, **changes)
    assert (model.drafter.taps(model), unknown) == (taps, [])


def test_k3s_drafter_has_the_published_tensors(tmp_path):
    """Inferact/Kimi-K3-DSpark holds 68, with 3.56 billion numbers. Its embedding and confidence head are not read."""
    model, _ = for_kimi(tmp_path, "dspark", layers=93)
    shapes = [each.shape for name, each in expected_tensors(model, True).items() if name.startswith(DRAFT_PREFIX)]
    shapes += [(163840, 7168), (1, 7168 + 256), (1,)]
    assert (len(shapes), round(sum(torch.Size(shape).numel() for shape in shapes) / 1e9, 2)) == (68, 3.56)


def test_plan_counts_the_drafters_weights_and_pages(tmp_path):
    model, _ = for_kimi(tmp_path, "eagle3-llama")

    def fit(drafts):
        config = make_config(model="kimi", num_speculative_tokens=drafts)
        return planner_for(config, model, 288 * 2**30).measure(Layout(8, 1, False, False))

    plain, drafting = fit(0), fit(3)
    assert drafting.per_token - plain.per_token == 8 * 2 * 128 * 2  # KV heads, key and value, bytes
    matrices = 7168 * (3 * 7168 + 3 * 2 * 8192 + 8192 + 3 * 12288 + 2 * 163840)
    assert drafting.weights - plain.weights == 2 * matrices // 8 + 4 * 4 * 7168


@pytest.mark.parametrize(
    ("kind", "changes", "flags", "message"),
    [
        ("mla", {"architectures": ["DSparkDraftModel"]}, {}, "draft architecture DSparkDraftModel is not supported"),
        ("speculators", {"speculators_model_type": "dspark"}, {}, "speculators_model_type='dspark'"),
        ("speculators", {"norm_before_fc": True}, {}, "norm_before_fc=True"),
        ("mla", {"hidden_size": 64}, {}, "for another model: its hidden_size is 64, not 96"),
        ("dspark", {"target_num_hidden_layers": 93}, {}, "its target_num_hidden_layers is 93, not 4"),
        ("mla", {"num_hidden_layers": 2}, {}, "num_hidden_layers=2"),
        ("mla", {"eagle_config": {TAPS: [0, 4]}}, {}, "must name some of the model's 4 layers"),
        ("mla", {"eagle_config": {TAPS: [0, 1], "use_aux_hidden_state": False}}, {}, "use_aux_hidden_state=False"),
        ("llama", {"sliding_window": 16}, {}, "sliding_window=16"),
        ("llama", {"draft_vocab_size": 400}, {}, "draft_vocab_size 400 exceeds"),
        ("dspark", {"target_layer_ids": [1, 0, 2]}, {}, "in rising order"),
        ("dspark", {"aux_hidden_stream": "attn_res"}, {}, "aux_hidden_stream='attn_res'"),
        ("dspark", {"sample_from_anchor": False}, {}, "sample_from_anchor=False"),
        ("dspark", {"mask_token_id": 331}, {}, "mask_token_id 331 is not among"),
        ("dspark", {}, {"speculative_method": "eagle3"}, "but the draft checkpoint's drafter is dspark"),
        ("dspark-causal", {}, {"num_speculative_tokens": 6}, "asks for 6 drafts, .* at most 5"),
        ("mla", {}, {"tensor_parallel_size": 3}, "in the draft checkpoint, it does not divide .* 8 .*: 1, 2, 4,"),
    ],
)
def test_refused_from_config_json_alone(kind, changes, flags, message, tmp_path):
    both = pair(kind)
    write_drafter(tmp_path, json.loads((both.draft_folder / "config.json").read_text()) | changes)
    flags = both.flags() | {"speculative_model": str(tmp_path)} | flags
    with pytest.raises(ConfigError, match=message):
        read_model(make_config(model=str(both.folder), **flags))


@pytest.mark.parametrize("kind", ["mla", "speculators"])
def test_a_draft_checkpoint_in_the_models_place_is_named(kind):
    with pytest.raises(ConfigError, match=r"is a draft checkpoint\. Serve the model that it drafts for"):
        read_model(make_config(model=str(pair(kind).draft_folder)))


def test_several_residual_streams_are_refused():
    with pytest.raises(ConfigError, match="hy_v4 has several residual streams"):
        read_model(make_config(model=str(stock("hy_v4")[0]), **pair("mla").flags()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("d2t"), "drafter does not match its config.json: d2t is missing"),
        (lambda tensors: tensors.update(mask_hidden=torch.ones(3)), "mask_hidden in model.safetensors is unexpected"),
        (lambda tensors: tensors["d2t"].add_(100), "d2t does not lead to 101 of the model's tokens"),
    ],
)
def test_faulty_tensors_are_named(change, message, tmp_path):
    both = pair("llama")
    folder = shutil.copytree(both.draft_folder, tmp_path / "drafter")
    change(tensors := {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=message):
        LocalEngine(both.folder, speculative_model=str(folder), num_speculative_tokens=1)


def test_it_replaces_the_models_own_drafter_under_the_prefix_of_k25(tmp_path):
    source = stock("kimi_k2", draft=True, layers=4)[0]
    tensors = {f"language_model.{name}": each for name, each in load_file(source / "model.safetensors").items()}
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((source / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    engine = LocalEngine(tmp_path, **pair("speculators").flags())
    assert engine.runner.model.config.drafter.method == "eagle3" and engine.generate([[5, 6]])[0].finish == "length"


def test_unknown_keys_are_warned_of(tmp_path, caplog):
    both = pair("mla")
    shutil.copy(both.draft_folder / "config.json", tmp_path)
    edit_config(tmp_path, novelty=1)
    read_model(make_config(model=str(both.folder), **both.flags() | {"speculative_model": str(tmp_path)}))
    assert "draft checkpoint's config.json: novelty" in caplog.text


@pytest.mark.slow
def test_the_command_serves_it_and_counts_its_drafts():
    both = pair("dspark@kimi_k3")
    drafts = json.dumps({"model": str(both.draft_folder), "method": "dspark", "num_speculative_tokens": 7})
    with serve(both.folder, "--device", "cpu", "--skip-tokenizer-init", "-tp", 2, "-sc", drafts) as server:
        reply = server.complete([5, 6], max_tokens=20, ignore_eos=True, logit_bias={"4": 100})
        assert reply["usage"]["completion_tokens"] == 20
        assert server.metric("spec_decode_num_accepted_tokens_total") >= 14


def test_vllms_spelling():
    settings = {"model": "a/draft", "revision": "v2", "method": "eagle3", "num_speculative_tokens": 3}
    config = engine_config(parse(["serve", "a/model", "--speculative-config", json.dumps(settings)])[1])
    assert (config.speculative_model, config.speculative_revision) == ("a/draft", "v2")
    assert (config.speculative_method, config.num_speculative_tokens) == ("eagle3", 3)
    for own in ("a/model", "./a/model/"):
        assert engine_config(parse(["serve", "a/model", "-sc.model", own])[1]).speculative_model is None
