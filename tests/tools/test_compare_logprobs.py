"""The distance of servers' prompt logprobs from transformers'."""

import json

import compare_logprobs
import pytest
import torch
import transformers
from make_checkpoint import make_checkpoint, preset_config
from quantize import quantize_checkpoint
from streamed_transformers import prompt_logprobs

from support.server import serve


@pytest.mark.parametrize("recipe", ["fp8", "int4", "mxfp4-fp8-attention"])
def test_streaming_changes_nothing(recipe, tmp_path):
    source, packed, twin = (tmp_path / name for name in ("source", "packed", "twin"))
    make_checkpoint(source, preset_config("r1-slice", tiny=True), None)
    quantize_checkpoint(source, packed, recipe, twin)
    ids = torch.tensor(prompts := compare_logprobs.make_prompts(packed, 2, 20))
    whole = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32, experts_implementation="eager")
    wanted = whole(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    torch.testing.assert_close(torch.tensor(prompt_logprobs(packed, prompts, "float32")), wanted)


def test_a_server_now_and_the_reference_later(tmp_path, capsys):
    folder, out = tmp_path / "model", tmp_path / "out"
    make_checkpoint(folder, preset_config("v2-lite", tiny=True), None)
    words = [str(folder), str(out), "--prompts", "3", "--length", "40"]
    with serve(folder, "--device", "cpu", "--dtype", "float32", "--max-model-len", 64) as server:
        compare_logprobs.main([*words, "--server", f"ours={server.url}"])
        with pytest.raises(SystemExit, match=r"/v1/completions failed: .*64"):
            compare_logprobs.main([*words, "--length", "70", "--server", f"ours={server.url}"])
    assert "needs the reference" in capsys.readouterr().out
    compare_logprobs.main([*words, "--transformers", "float32", "bfloat16"])
    rows = [line.strip("| ").split(" | ") for line in (out / "distances.md").read_text().splitlines()[2:]]
    means = {name: float(mean) for name, _, mean, *_ in rows}
    assert means["ours"] < 1e-4 < means["bfloat16"] < 0.1
    assert len(json.loads((out / "ours.json").read_text())["logprobs"][2]) == 39
    with pytest.raises(SystemExit, match="not a result for this checkpoint and these prompts"):
        compare_logprobs.main([*words, "--prompts", "2"])
