"""What a rank finds on its machine: a tuning file, and the kernel's settings."""

from unittest import mock

import pytest
import torch

from mlaserve.kernels.tuning import Tiles
from mlaserve.models.errors import ConfigError
from mlaserve.server.config import make_config
from mlaserve.server.worker import devices

# A version 1 file, whose rule names fewer fields than the kernel's key has.
TUNING = """{"version":1,"arch":"gfx942","source":"für MI300X","rules":[
  {"kernel": "prefill", "use": {"m": 64, "programs": 2}, "when": {"bytes": 2, "width": 320, "tokens": 8, "hopper": 0}}
]}
"""


def load(tmp_path, data):
    (tmp_path / "tuning.json").write_bytes(data)
    return devices.load_tuning(make_config(model="", tuning_file=str(tmp_path / "tuning.json")), "gfx942")


def test_a_cpu_says_that_it_has_no_use_for_a_tuning_file():
    with mock.patch.object(devices.logger, "warning") as warning:
        devices.choose_ops(make_config(model="", tuning_file="tuning.json"), torch.device("cpu"))
    assert "--tuning-file has no effect" in warning.call_args.args[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_tuning_file_as_editors_save_it(encoding, tmp_path):
    tuning = load(tmp_path, TUNING.replace("\n", "\r\n").encode(encoding))
    assert tuning.pick("prefill", bytes=2, width=320, tokens=8, hopper=0, rope=64) == Tiles(
        block_m=64, split_programs=2
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TUNING.encode("cp1252"), "'utf-8' codec can't decode byte 0xfc"),
        (TUNING.replace("}}\n", "}},\n").encode(), r"line \d"),
        (TUNING.replace('"m"', '"rows"').encode(), "unknown field `rows`"),
    ],
)
def test_an_unreadable_tuning_file_is_refused_with_the_cause(data, cause, tmp_path):
    with pytest.raises(ConfigError, match=f"tuning.json: .*{cause}"):
        load(tmp_path, data)


@pytest.mark.parametrize(
    ("hip", "setting", "warnings"), [("7.2", "1\n", 1), ("7.2", "0\n", 0), ("7.2", None, 0), (None, "1\n", 0)]
)
def test_numa_balancing_draws_one_warning_on_each_amd_node(hip, setting, warnings, tmp_path, monkeypatch):
    if setting:
        (tmp_path / "numa_balancing").write_text(setting)
    monkeypatch.setattr(devices, "_NUMA_BALANCING", tmp_path / "numa_balancing")
    monkeypatch.setattr(devices, "logger", logger := mock.Mock())
    monkeypatch.setattr(devices, "check_node", lambda ranks: None)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    second_node = make_config(model="", device="cuda", tensor_parallel_size=8, first_rank=4, local_ranks=4)
    for rank in second_node.ranks:
        devices.choose_device(second_node, rank)
    assert ["kernel.numa_balancing=0" in call.args[0] for call in logger.warning.call_args_list] == [True] * warnings
