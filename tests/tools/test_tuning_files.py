"""A version 1 tuning file keeps choosing the same tiles.

Commit bf02475's code wrote the file, with a rule of its own for each key that the cases look up, and then recorded
which tiles it picked from that file for each case.
"""

import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import astuple

from mlaserve.kernels.cases import Cases
from mlaserve.kernels.gpu.ops import GpuOps
from mlaserve.kernels.target import TARGETS
from mlaserve.kernels.tuning import Tuning, read_tuning
from mlaserve.server.cli.tune import save
from mlaserve.server.tuning.dry import DryRuntime

VERSION_1 = Path(__file__).parent / "data/tuning_v1.json"
PICKS = json.loads(VERSION_1.with_name("tuning_v1_picks.json").read_text())
RENAMED_VARIANTS = {"vector": "gemv", "round": "fused_quantize"}


@pytest.mark.parametrize("recorded", PICKS, ids=lambda recorded: recorded["case"])
def test_a_version_1_file_selects_the_tiles_that_it_did(recorded):
    tuning = Tuning("gfx950", read_tuning(VERSION_1).rules)
    runtime = DryRuntime(TARGETS["gfx950"], tuning)
    case = getattr(Cases(GpuOps(runtime), torch.device("meta")), recorded["case"])(*recorded["arguments"])
    case.plan()
    case.run()
    expected = [(*sizes, RENAMED_VARIANTS.get(name, name), options) for *sizes, name, options in recorded["tiles"]]
    assert [astuple(tiles) for tiles in tuning.picked.values()] == expected
    assert tuning.untuned == 0


def test_tuning_into_a_version_1_file_keeps_its_rules(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_bytes(VERSION_1.read_bytes())
    save(path, "gfx950", "", [])
    assert json.loads(path.read_text())["version"] == 2
    assert read_tuning(path).rules == read_tuning(VERSION_1).rules


@pytest.mark.parametrize(
    ("rules", "cause"),
    [(None, "Expected `array`"), ([7], "Expected `object`"), ([{"kernel": "down", "use": {"mm": 1}}], "field `mm`")],
)
def test_a_broken_version_1_file_is_refused_by_its_cause(rules, cause, tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps({"version": 1, "arch": "sm90", "rules": rules}))
    with pytest.raises(ValueError, match=cause):
        read_tuning(path)


def test_launches_that_miss_the_chips_fast_paths_are_named_once_each():
    tuning = Tuning("sm90")
    for tokens in (512, 1024):
        tuning.pick("prefill", bytes=2, width=320, tokens=tokens, hopper=1, rope=64)
        tuning.pick("prefill", bytes=2, width=256, tokens=tokens, hopper=0, rope=64)
        tuning.pick("prefill", bytes=4, width=320, tokens=tokens, hopper=0, rope=64)
    assert tuning.slow_paths() == [
        "prefill width=256 runs on the portable kernel, not on Hopper's",
        "prefill width=320 runs on generic tiles",
    ]
