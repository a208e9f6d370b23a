"""What the loader reads, and what it refuses."""

import cProfile
import json
import logging
import os
import pstats
import re
import shutil
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from mlaserve.kernels.ops import Ops
from mlaserve.models import checkpoint as source
from mlaserve.models import storage
from mlaserve.models.builder import Builder
from mlaserve.models.errors import ConfigError
from mlaserve.models.families import read_config
from mlaserve.models.files import locate
from mlaserve.models.formats.base import Piece, Stored
from mlaserve.models.layout import Layout
from mlaserve.models.loader import expected_tensors, fill, open_checkpoint
from mlaserve.models.mesh import unconnected_mesh
from mlaserve.models.model import Model
from support.checkpoints import edit_config
from support.engines import LocalEngine, ProcessEngine, random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches, stock

INDEX, SHARD = "model.safetensors.index.json", "part-1.safetensors"
TENSOR = "model.layers.1.mlp.experts.7.up_proj.weight"


def write_shards(folder, tensors, count=3):
    """Round robin by name, so that a scale lies in another file than its weight."""
    files = {name: f"part-{index % count}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name].clone() for name in files if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


@pytest.fixture
def tensors():
    return load_file(stock("deepseek_v3", "fp8")[0] / "model.safetensors")


@pytest.fixture
def folder(tmp_path, tensors):
    shutil.copy(stock("deepseek_v3", "fp8")[0] / "config.json", tmp_path)
    write_shards(tmp_path, tensors)
    return tmp_path


def load(folder, layout=None, rank=0, draft=False, strategy=None):
    config = read_config(folder)
    checkpoint, mesh = open_checkpoint(folder, config, draft), unconnected_mesh(layout, rank)
    build = Builder(config, mesh, Ops(), torch.device("cpu"), torch.float32, checkpoint.headers, 8, 8)
    Model(build, draft)
    fill(build, checkpoint, strategy=strategy)


class Reads:
    """Stands between the loader and safetensors."""

    def __init__(self, real):
        self.real, self.bytes, self.per_mapping, self.open, self.most_open = real, Counter(), [], 0, 0
        self.lock = threading.Lock()

    def __call__(self, path, framework):
        reads, file, sizes = self, self.real(path, framework), []

        class Mapping:
            def __enter__(self):
                with reads.lock:
                    reads.open += 1
                    reads.most_open = max(reads.most_open, reads.open)
                return self

            def __exit__(self, *_):
                with reads.lock:
                    reads.open -= 1
                    reads.per_mapping.append(sum(sizes))

            def get_slice(self, name):
                self.name = name
                return self

            def __getitem__(self, region):
                sizes.append((part := file.get_slice(self.name)[region]).nbytes)
                with reads.lock:
                    reads.bytes[self.name] += part.nbytes
                return part

        return Mapping()


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(source, "safe_open", spy := Reads(source.safe_open))
    return spy


def test_shards_with_scales_apart_from_their_weights_and_a_useless_inv_freq(folder, tensors):
    write_shards(folder, tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(56)})
    (folder / "consolidated.safetensors").write_bytes(b"not in the index")
    assert_matches(stock("deepseek_v3", "fp8")[1], ThreadEngine(folder).generate(random_prompts([20])))


@pytest.mark.parametrize("layout", [Layout(2), Layout(2, 2, expert_parallel=True)])
def test_each_rank_reads_only_its_slices(layout, folder, tensors, reads):
    """Between them, the ranks read each part of a sharded matrix once for each group that needs it."""
    for rank in range(layout.world):
        load(folder, layout, rank)
    for name, tensor in tensors.items():
        whole = any(part in name for part in ("norm", "_a_proj", "mlp.gate."))
        copies = layout.world if whole else 1 if ".experts." in name else layout.dp
        assert name.endswith("scale_inv") or reads.bytes[name] == copies * tensor.nbytes, name


@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe"])
def test_a_start_logs_the_bytes_held_and_read_and_the_kv_tokens(name, reads, caplog):
    with (
        caplog.at_level(logging.INFO, "mlaserve"),
        mock.patch.object(logging.getLogger("mlaserve"), "handlers", [caplog.handler]),
    ):
        LocalEngine(stock(name)[0], dtype="bfloat16", num_gpu_blocks_override=100, self_check=False)
    found = re.search(r"([\d,]+) bytes .* on cpu for ([\d,]+) bytes of stored weights", caplog.text)
    held, stored = (int(number.replace(",", "")) for number in found.groups())
    assert stored == reads.bytes.total() and 0.5 <= held / stored < 0.51  # the file is in float32
    assert "KV cache: 1,600 tokens" in caplog.text


@pytest.mark.parametrize("strategy", ["lazy", "prefetch"])
def test_host_memory_is_bounded_by_a_few_mappings(strategy, folder, tensors, reads, monkeypatch):
    monkeypatch.setattr(source, "_BYTES_PER_MAPPING", 20_000)
    load(folder, strategy=strategy)
    assert len(reads.per_mapping) > 20 and reads.most_open <= 4 and not reads.open
    assert max(reads.per_mapping) <= 20_000 + max(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("strategy", ["lazy", "eager", "prefetch"])
def test_every_strategy_delivers_the_stored_bytes(strategy, folder, tensors, reads):
    expected = expected_tensors(read_config(folder), draft=False)
    found = {}

    def piece(name):
        region = (slice(None),) * (tensors[name].ndim - 1) + (slice(1, None),)
        return Piece(expected[name], region, lambda values: found.update({name: values.clone()}))

    source.Checkpoint(folder).read(map(piece, tensors), lambda *_: None, strategy=strategy)
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype and found[name].float().equal(tensor[..., 1:].float()), name
    assert bool(reads.per_mapping) == (strategy != "eager")


@pytest.mark.parametrize(
    ("file_system", "asked", "prefetched"),
    [
        ("nfs4", None, True),
        ("lustre", None, True),
        ("fuse.gcsfuse", None, True),
        ("ext4", None, False),
        ("fuse.fuse-overlayfs", None, False),
        ("nfs4", "lazy", False),
        ("ext4", "prefetch", True),
    ],
)
def test_on_network_storage_each_file_is_read_once_and_in_order_before_it_is_mapped(
    file_system, asked, prefetched, folder, monkeypatch, tmp_path_factory
):
    links = tmp_path_factory.mktemp("links")  # as in the hub's cache
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    mounts = {"/": "overlay", str(folder): file_system, str(folder)[:-1]: "nfs"}
    table = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts.items()]
    monkeypatch.setattr(storage.psutil, "disk_partitions", lambda all: table)
    monkeypatch.setattr(storage, "_PREFETCH_BYTES", 10_000)
    monkeypatch.setattr(storage, "logger", logger := mock.Mock())
    fetched, sendfile, safe_open = Counter(), os.sendfile, source.safe_open

    def sending(sink, file, offset, count):
        inode = os.fstat(file).st_ino
        assert offset == fetched[inode]
        fetched[inode] += (sent := sendfile(sink, file, offset, count))
        return sent

    def mapping(path, framework):
        assert fetched[path.stat().st_ino] == path.stat().st_size * prefetched
        return safe_open(path, framework)

    monkeypatch.setattr(os, "sendfile", sending)
    monkeypatch.setattr(source, "safe_open", mapping)
    load(links, strategy=asked)
    assert fetched.total() == prefetched * sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    logged = [call.args[1] for call in logger.info.call_args_list]
    assert logged == ([asked] if asked else [file_system] * prefetched)


def test_shards_are_read_side_by_side_and_progress_reaches_the_end(folder):
    checkpoint, everyone, reports = source.Checkpoint(folder), threading.Barrier(3, timeout=60), []
    names = {header.path: name for name, header in checkpoint.headers.items()}.values()  # one in each file
    expected = expected_tensors(read_config(folder), draft=False)
    pieces = [Piece(expected[name], (slice(None),), lambda _: everyone.wait()) for name in names]
    checkpoint.read(pieces, lambda *report: reports.append(report))
    assert reports == [(1, 3), (2, 3), (3, 3)]


def test_work_grows_linearly_with_the_number_of_tensors(tmp_path):
    def calls(experts):
        (folder := tmp_path / str(experts)).mkdir()
        shutil.copy(stock("kimi_k2", "int4")[0] / "config.json", folder)
        edit_config(folder, n_routed_experts=experts, hidden_size=32, moe_intermediate_size=32, num_hidden_layers=2)
        expected = expected_tensors(read_config(folder), draft=False)
        write_shards(folder, {name: source.draw_tensor(s, torch.device("cpu")) for name, s in expected.items()})
        with cProfile.Profile() as profile:
            load(folder)
        return pstats.Stats(profile).total_calls

    calls(8)  # imports and caches
    small, medium, large = calls(50), calls(100), calls(200)
    assert large - medium < 2.1 * (medium - small)


def test_random_rows_of_a_table_that_no_device_could_hold_are_the_same_however_they_are_asked_for():
    cpu, start = torch.device("cpu"), 2**38 - 3  # across the end of a block
    table = Stored("table", (2**39, 2), ("F8_E4M3",), lambda noise: (32 * noise).to(torch.float8_e4m3fn))
    got = []
    source.draw_pieces([Piece(table, (slice(start, start + 40), slice(None)), got.append)], cpu, lambda *_: None)
    order = torch.randperm(40, generator=torch.Generator().manual_seed(0))
    assert torch.equal(source.draw_rows(table, cpu, start + order).float(), got[0].float()[order])
    assert got[0].float().unique().numel() > 30


def damage_file(change):
    return lambda folder, _: (folder / SHARD).write_bytes(change((folder / SHARD).read_bytes()))


def change_tensors(change):
    return lambda folder, tensors: write_shards(folder, change(tensors))


def duplicate(folder, tensors):
    for name in ("part-0.safetensors", SHARD):
        held = load_file(folder / name) | {TENSOR: tensors[TENSOR]}
        save_file({key: tensor.clone() for key, tensor in held.items()}, folder / name)


def no_weights(folder, _):
    for path in [folder / INDEX, *folder.glob("*.safetensors")]:
        path.rename(path.with_suffix(".bin"))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DAMAGE = {
    "missing file": (lambda folder, _: (folder / SHARD).unlink(), f"cannot read .*{SHARD}: No such file"),
    "empty file": (damage_file(lambda data: b""), f"{SHARD} is cut short"),
    "cut header": (damage_file(lambda data: data[:100]), f"{SHARD} is cut short"),
    "cut data": (damage_file(lambda data: data[:-1]), f"{SHARD} has .* bytes where its header promises"),
    "long file": (damage_file(lambda data: data + b"\0"), f"{SHARD} has .* bytes where its header promises"),
    "garbled header": (damage_file(lambda data: data[:8] + b"[" + data[9:]), f"{SHARD} has a damaged"),
    "web page": (damage_file(lambda data: b"<!DOCTYPE html>"), f"{SHARD} is cut short, or is not a safetensors"),
    "LFS pointer": (damage_file(lambda data: POINTER), f"{SHARD} is a Git LFS pointer"),
    "LFS index": (lambda folder, _: (folder / INDEX).write_bytes(POINTER), f"{INDEX} is a Git LFS pointer"),
    "empty index": (lambda folder, _: (folder / INDEX).write_text("{}"), f"{INDEX} has no weight_map"),
    "no weights": (no_weights, "holds no .safetensors file"),
    "duplicate": (duplicate, f"{TENSOR} is in both"),
    "missing tensor": (change_tensors(lambda t: {k: t[k] for k in t if k != TENSOR}), f"{TENSOR} is missing"),
    "missing scale": (
        change_tensors(lambda t: {k: t[k] for k in t if k != f"{TENSOR}_scale_inv"}),
        f"{TENSOR}_scale_inv is missing",
    ),
    "transposed": (
        change_tensors(lambda t: t | {TENSOR: t[TENSOR].T.contiguous()}),
        rf"{TENSOR} in part-\d.safetensors is F8_E4M3 \[96, 64\], not F8_E4M3 \[64, 96\]",
    ),
    "other dtype": (change_tensors(lambda t: t | {TENSOR: t[TENSOR].to(torch.float8_e5m2)}), f"{TENSOR} .* is F8_E5M2"),
    "unexpected": (
        change_tensors(lambda t: t | {"model.layers.0.self_attn.o_proj.bias": torch.ones(96)}),
        r"o_proj.bias in part-\d.safetensors is unexpected",
    ),
    "config without its quantization": (
        lambda folder, _: edit_config(folder, quantization_config=None),
        "does not match its config.json: .* is F8_E4M3 .* and [0-9]+ more",
    ),
    "more layers": (lambda folder, _: edit_config(folder, num_hidden_layers=4), r"model\.layers\.3\..* is missing"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_before_any_weight_is_read(kind, folder, tensors, reads):
    damage, message = DAMAGE[kind]
    damage(folder, tensors)
    with pytest.raises(ConfigError, match=message):
        load(folder)
    assert not reads.bytes


def test_a_refusal_in_a_rank_reaches_the_caller(folder):
    (folder / SHARD).write_bytes(POINTER)
    with pytest.raises(ConfigError, match="Git LFS pointer"), ProcessEngine(folder):
        pass


def test_speculation_needs_the_draft_layers_tensors(folder):
    edit_config(folder, num_nextn_predict_layers=1, num_mtp_layers=None)
    load(folder)
    with pytest.raises(ConfigError, match=r"speculation needs the draft layer model\.layers\.3\."):
        load(folder, draft=True)
    with pytest.raises(ConfigError, match="num_nextn_predict_layers is 0"):
        ProcessEngine(folder, num_speculative_tokens=1, hf_overrides={"num_nextn_predict_layers": 0})


def test_paths_that_are_no_model_folder(folder):
    with pytest.raises(ConfigError, match="is a file; name the folder"):
        locate(str(folder / "config.json"))
    with pytest.raises(ConfigError, match="does not exist"):
        locate(str(folder / "absent"))
