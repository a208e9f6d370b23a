"""Real ranks of two layouts, as threads of this process, which hand their state over with NIXL on loopback."""

import queue
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import toy
from engine.split_world import over_the_wire
from engine.test_state_slots import SAMPLED, assert_plain
from mlaserve.server.ipc.messages import Handoff
from mlaserve.server.ipc.wire import Reachable
from mlaserve.server.scheduler.split.protocol import Answer, Question
from mlaserve.server.transfer import landing
from mlaserve.server.transfer.courier import Courier
from mlaserve.server.transfer.identity import identity
from support import v4
from support.checkpoints import MODELS
from support.engines import random_prompts
from support.ranks import ThreadEngine
from support.stock import assert_matches, stock

PEER = ("127.0.0.1", 1)


class Side(ThreadEngine):
    def __init__(self, folder, layout, role, **flags):
        transfer = {"kv_connector": "NixlConnector", "kv_role": role}
        super().__init__(folder, layout, kv_transfer_config=transfer, **{"max_model_len": 160} | flags)
        self.reports = queue.SimpleQueue()
        ranks = []
        for rank, runner in enumerate(self.runners):
            member = runner.model.mesh.tp.index
            courier = Courier(self.config.kv_transfer_config, PEER[0], runner.host, member, self.reports.put)
            runner.start_transfer = courier.start
            ranks.append(Reachable(rank, courier.contact, identity(runner)))
        self.split = self.scheduler.join_split(ranks)

    def turn(self):
        while not self.reports.empty():
            self.split.take(self.reports.get())
        self.advance()
        if copies := self.scheduler.copies():
            self.threads.each(
                lambda rank: self.runners[rank].launch_copies(copies.replicas[self.runners[rank].replica])
            )


def hand_over(prefill, decode, prompts, between=lambda: None, **sampling):
    tickets = [f"{len(prefill.replies)}.{index}" for index in range(len(prompts))]
    prefill.wait(
        [prefill.submit(prompt, Handoff(each), max_tokens=1) for prompt, each in zip(prompts, tickets, strict=True)]
    )
    ids = [
        decode.submit(prompt, Handoff(each, PEER), **sampling) for prompt, each in zip(prompts, tickets, strict=True)
    ]
    while not all(decode.replies[each].finish for each in ids):
        decode.turn()
        while decode.split.pulls.questions:
            prefill.split.leases.hear(b"", over_the_wire(decode.split.pulls.questions.pop(0)[1], Question))
        prefill.turn()
        if any(hasattr(answer, "grant") for _, answer in prefill.split.leases.answers):
            between()
        while prefill.split.leases.answers:
            decode.split.pulls.hear(PEER, over_the_wire(prefill.split.leases.answers.pop(0)[1], Answer))
        time.sleep(0.001)
    return [decode.replies[each] for each in ids]


def sides(folder, layouts, **flags):
    return Side(folder, layouts[0], "kv_producer", **flags), Side(folder, layouts[1], "kv_consumer", **flags)


def assert_pulled(replies):
    assert [(reply.error, reply.cached_tokens) for reply in replies] == [
        (None, (len(reply.prompt) - 1) // 16 * 16) for reply in replies
    ]


QUICK = {"deepseek_v3": ("tp2", "dp2"), "glm_moe_dsa": ("tp1", "tp2"), "hy_v3": ("tp4", "tp2")}
FAMILIES = [*QUICK.items(), *(pytest.param(name, ("tp2", "tp1"), marks=pytest.mark.slow) for name in MODELS)]


@pytest.mark.parametrize(("name", "layouts"), FAMILIES)
def test_replies_from_another_layouts_state_match_transformers(name, layouts, monkeypatch):
    monkeypatch.setattr(landing, "BUFFER_BYTES", 5000)  # less than a block
    folder, model = stock(name)
    replies = hand_over(*sides(folder, layouts), random_prompts([70, 33, 32, 5]), max_tokens=3)
    assert_pulled(replies)
    assert_matches(model, replies)


@pytest.mark.parametrize(
    ("mixers", "layouts"),
    [(("window", "attention", "recurrent"), ("tp1", "tp2")), (("recurrent", "window"), ("tp2", "tp1"))],
)
def test_snapshots_travel_and_the_drafter_goes_on_as_on_one_server(mixers, layouts, tmp_path, monkeypatch):
    toy.register(monkeypatch)
    model = toy.Toy(tmp_path, mixers)
    prefill, decode = sides(tmp_path, layouts, num_speculative_tokens=2)
    prompts = random_prompts([65, 33, 32], toy.VOCABULARY)  # the drafter's window reaches into the pulled state
    replies = hand_over(prefill, decode, prompts, max_tokens=12, **SAMPLED)
    assert_pulled(replies)
    assert_plain(model, replies)
    prefill.scheduler.reset_prefix_cache()
    prefill.generate(prompts, max_tokens=12, **SAMPLED)
    assert decode.stats[0].accepted_by_position == prefill.stats[0].accepted_by_position != [0, 0]


@pytest.mark.parametrize("name", ["v4-dspark", *(pytest.param(each, marks=pytest.mark.slow) for each in ("v4", "v41"))])
def test_deepseek_v4_and_its_drafters_go_on_from_another_layouts_state(name):
    """The longer prompt has an entry of ratio 128."""
    prefill, decode = sides(v4.tiny(name).folder, ("tp1", "tp2"), num_speculative_tokens=3)
    prompts = random_prompts([33] if name == "v41" else [145, 33])
    sampling = {"max_tokens": 6, "logit_bias": {5: 30.0, 8: 30.0}}  # so that drafts are often right
    replies = hand_over(prefill, decode, prompts, **sampling)
    assert_pulled(replies)
    assert_matches(v4.oracle(name), replies)
    prefill.generate(prompts, **sampling)
    assert decode.stats[0].accepted_by_position == prefill.stats[0].accepted_by_position


def test_one_flipped_bit_fails_the_pull_and_leaves_no_hit():
    prefill, decode = sides(stock("deepseek_v3")[0], ("tp2", "tp1"))

    def flip():
        prefill.runners[1].host.stripes["pages"][2, 100] ^= 1

    prompts = random_prompts([70])
    (reply,) = hand_over(prefill, decode, prompts, between=flip)
    assert "its checksum is wrong" in reply.error and not reply.tokens
    assert decode.generate(prompts)[0].cached_tokens == 0


def test_the_identity_tells_apart_all_that_changes_the_state_and_nothing_else(tmp_path):
    folder, _ = stock("deepseek_v3", draft=True)

    def of(folder=folder, layout="tp1", **flags):
        transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
        return identity(ThreadEngine(folder, layout, kv_transfer_config=transfer, **flags).runners[0])

    def differences(other):
        return {key for key in plain if plain[key] != other[key]} - {"the digest of the state's shapes"}

    plain = of()
    assert of(layout="tp2", max_model_len=64, enable_prefix_caching=False) == plain
    page = "--block-size times -dcp"
    assert differences(of(dtype="bfloat16", block_size=32)) == {"--dtype", "--kv-cache-dtype", page}
    assert differences(of(num_speculative_tokens=1)) == {"speculation"}
    assert differences(of(kv_cache_dtype="fp8")) == {"--kv-cache-dtype", "the chip's kind of FP8"}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*.safetensors"):
        tuned = {name: tensor * 1.01 if "o_proj" in name else tensor for name, tensor in load_file(path).items()}
        save_file({name: torch.clone(tensor) for name, tensor in tuned.items()}, path)
    assert differences(of(tmp_path)) == {"the digest of the weights"}
