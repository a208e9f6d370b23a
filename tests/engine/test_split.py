"""The prefill/decode split on simulated devices: leases, failures, and seeded storms in which servers are killed."""

import random
from collections import Counter
from functools import partial

import pytest
from msgspec.structs import replace

from engine.simulated import VOCABULARY, true_reply
from engine.split_world import LEASE, Network, Server
from engine.test_host_memory import BOTH_KINDS, text
from engine.world import PAGE
from mlaserve.server.scheduler.split.leases import Leases
from mlaserve.server.scheduler.split.pulls import Pulls

BOTH_POLICIES = pytest.mark.parametrize("policy", ["fail", "recompute"])


def pair(policy="fail", identity=None, **sizes):
    network = Network(random.Random(0))
    prefill = Server(network, 1, "kv_producer", **sizes)
    return network, prefill, Server(network, 2, "kv_consumer", policy, identity, **sizes)


def leased(network, prefill, prompt, **fields):
    _, handoff = network.prefill(prefill, prompt, **fields)
    network.run()
    return handoff


def stats(server):
    return server.scheduler.replicas[0].current_stats()


def assert_served(server, request, cached):
    submit = server.submits[request]
    assert (server.tokens[request], server.cached[request]) == (true_reply(submit.prompt, submit.sampling), cached)


def assert_failed(server, request, policy, reason, caplog):
    if policy == "fail":
        assert server.ends[request] == "error" and reason in server.errors[request] and not server.tokens[request]
    else:
        assert_served(server, request, cached=0)
        assert reason in caplog.text
    assert stats(server).transfer_failures == 1


@BOTH_KINDS
@pytest.mark.parametrize("caching", [True, False])
def test_the_decode_server_pulls_only_what_it_lacks(slots, caching):
    network, prefill, decode = pair(slots=slots, caching=caching, drafts=2)
    loads = []
    for prompt in (text(0, 2), text(0, 5), text(0, 5), text(0, 0)):
        request = decode.submit(prompt, handoff=leased(network, prefill, prompt))
        network.run()
        assert_served(decode, request, cached=len(prompt) - 2)
        loads.append(decode.scheduler.replicas[0].cache.host_pages.loads)
        prefill.assert_holds_nothing()
        decode.assert_holds_nothing()
    assert (loads, stats(decode).transfers) == (([2, 5, 5, 5], 2) if caching else ([2, 7, 12, 12], 3))
    plain = decode.submit(text(0, 5))
    network.run()
    assert_served(decode, plain, cached=5 * PAGE if caching else 0)


def test_a_prompts_choices_share_one_pull():
    network, prefill, decode = pair()
    requests = [decode.submit(text(0), handoff=each) for each in [leased(network, prefill, text(0)) for _ in range(3)]]
    network.run()
    for request in requests:
        assert_served(decode, request, cached=4 * PAGE)
    assert stats(decode).transfers == 1
    prefill.assert_holds_nothing()


@BOTH_POLICIES
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("late", "the lease has run out"),
        ("guessed", "holds nothing for this ticket"),
        ("other prompt", "for another prompt"),
        ("other salt", "for another prompt or cache_salt"),
        ("other model", "model is one on the prefill server and two on the decode server"),
        ("damaged", "damaged"),
        ("killed", "has not answered for 6 s"),
        ("stuck", "did not arrive within 30 s"),
        ("withdrawn", "sentinel"),
    ],
)
def test_a_pull_that_fails_is_never_served(fault, reason, policy, caplog):
    network, prefill, decode = pair(policy, identity={"model": "two"} if fault == "other model" else None)
    handoff = leased(network, prefill, text(0))
    if fault == "late":
        network.run(seconds=LEASE + 2)
        assert stats(prefill).leases_expired == 1
    elif fault == "guessed":
        handoff = replace(handoff, ticket="guess")
    elif fault == "killed":
        prefill.kill()
    elif fault == "stuck":
        decode.finish_job = lambda damage: None
    elif fault == "withdrawn":
        device = prefill.devices[0]
        device.run = lambda plan, masks, run=device.run: replace(run(plan, masks), faulty=[True] * len(plan.chunks))
        prefill.submit(text(0, 2))
        network.run()
    prompt = text(1) if fault == "other prompt" else text(0)
    request = decode.submit(prompt, handoff=handoff, cache_salt="mine" if fault == "other salt" else None)
    network.run(seconds=LEASE + 10, rounds=100, damage=fault == "damaged")
    assert_failed(decode, request, policy, reason, caplog)
    vars(decode).pop("finish_job", None)
    network.run(seconds=LEASE + 5)
    for server in network.servers.values():
        server.assert_holds_nothing()


def test_both_sides_wait_for_room_and_renewal_keeps_the_waiting_leases():
    network, prefill, decode = pair(host=(8, 0), rows=1)
    legs = [network.prefill(prefill, text(seed)) for seed in range(4)]
    network.run()
    assert (len(prefill.ends), stats(prefill).deferred) == (2, 2)
    finish_step = decode.finish_step
    decode.finish_step = lambda: None
    requests = [decode.submit(text(seed), handoff=legs[seed][1]) for seed in range(2)]
    decode.split.pulls._gates[decode.scheduler.replicas[0]]._pages -= 8  # as if others held its host memory
    network.run(seconds=3 * LEASE, rounds=200)
    decode.split.pulls._gates[decode.scheduler.replicas[0]]._pages += 8
    decode.finish_step = finish_step
    network.run()
    for request in requests:
        assert_served(decode, request, cached=4 * PAGE)
    assert len(prefill.ends) == 4 and not stats(prefill).leases_expired


def test_an_abort_on_either_side_frees_the_lease_and_a_reset_does_not():
    network, prefill, decode = pair()
    decode.abort(decode.submit(text(0), handoff=leased(network, prefill, text(0))))
    request, _ = network.prefill(prefill, text(1))
    network.run()
    prefill.abort(request)
    prefill.assert_holds_nothing()
    handoff = leased(network, prefill, text(2))
    prefill.scheduler.reset_prefix_cache()
    for seed in range(3, 30):  # they overflow both tiers
        prefill.submit(text(seed))
    prefill.drain()
    request = decode.submit(text(2), handoff=handoff)
    network.run()
    assert_served(decode, request, cached=4 * PAGE)


def storm(seed):
    """Returns how often each thing happened."""
    chance = random.Random(seed)
    pick = chance.choice
    network = Network(chance)
    common = {"drafts": pick([0, 0, 2]), "slots": pick([0, 0, 2, 6]), "policy": pick(["fail", "recompute"])}
    roles = pick([("kv_producer", "kv_consumer"), ("kv_both", "kv_both"), ("kv_producer",) * 2 + ("kv_consumer",)])
    damage = pick([0, 0, 0.2])
    trouble = pick([0, 0.004])
    everyone = []

    def start(port):
        sizes = {
            "replicas": pick([1, 1, 2]),
            "pages": pick([8, 12, 40]),
            "rows": pick([1, 4]),
            "tokens": pick([16, 99]),
        }
        sizes["step_loads"] = [0, 1, 3][len(everyone) % 3]
        host = pick([16, 20, 200]), pick([2, 3, 20])
        everyone.append(Server(network, port, roles[port], host=host, caching=chance.random() < 0.8, **common, **sizes))

    def with_role(other_than):
        return pick([server for server in network.servers.values() if roles[server.address[1]] != other_than])

    for port in range(len(roles)):
        start(port)
    texts, legs, pulled, aborted = [[]], [], [], []
    for _ in range(700):
        server = pick(list(network.servers.values()))
        if (event := chance.random()) < 0.04:
            prompt = (pick(texts)[: pick([PAGE, 40, 99])] + chance.choices(range(VOCABULARY), k=pick([1, 20, 60])))[
                :110
            ]
            texts.append(prompt)
            salt = pick([None, None, "salt"])
            prefill = with_role(other_than="kv_consumer")
            legs.append((prefill, *network.prefill(prefill, prompt, cache_salt=salt), prompt, salt))
        elif event < 0.05:
            server.submit(pick(texts) or [1], max_tokens=17)
        elif event < 0.06 and server.submits:
            aborted.append((server, pick(server.submits[-3:]).id))
            server.abort(aborted[-1][1])
        elif event < 0.06 + trouble:
            server.kill()
            start(server.address[1])
        elif event < 0.06 + 2 * trouble:
            server.scheduler.reset_prefix_cache()
        elif event < 0.06 + 3 * trouble:
            network.now += pick([7, LEASE + 1])
        else:
            network.now += 0.005
            more = [partial(server.finish_job, damage), partial(network.deliver, server)]
            pick([server.plan, server.finish_step, *more])()
        for leg in [leg for leg in legs if leg[0].ends.get(leg[1]) == "length" and chance.random() < 0.2]:
            legs.remove(leg)
            decode = with_role(other_than="kv_producer")
            request = decode.submit(leg[3], handoff=leg[2], cache_salt=leg[4], max_tokens=pick([1, 17]))
            pulled.append((decode, request, leg[:2]))
    for _ in range(60):  # the legs that no router will finish expire, and let others through the gate
        network.run(seconds=LEASE / 2, rounds=20)
        if all(
            not each.scheduler.in_flight and len(each.ends) == len(each.submits) for each in network.servers.values()
        ):
            break
    network.run(seconds=2 * LEASE + 1)

    seen = Counter()
    for server in everyone:
        for submit in server.submits:
            expected = true_reply(submit.prompt, submit.sampling)
            tokens = server.tokens[submit.id]
            end = server.ends.get(submit.id)
            assert tokens == (expected if end == "length" else expected[: len(tokens)]), f"seed {seed}"
            assert end != "error" or (common["policy"] == "fail" and not tokens), f"seed {seed}"
            seen[end] += 1
        for each in (replica.stats for replica in server.scheduler.replicas):
            seen.update(pulled=each.transfers, failed=each.transfer_failures, expired=each.leases_expired)
    for server in network.servers.values():
        assert len(server.ends) == len(server.submits), f"seed {seed}"
        server.assert_holds_nothing()
    for server, request, first_leg in pulled:
        if trouble or damage or first_leg in aborted:
            continue
        full = (len(server.submits[request].prompt) - 1) // PAGE * PAGE
        seen.update(whole=server.cached.get(request) == full, short=server.cached.get(request, full) < full)
    return seen


@pytest.mark.parametrize(
    "seeds", [[*range(25), 73, 86], pytest.param(range(30, 600), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_in_storms_each_request_gets_its_reply_or_an_error_and_nothing_stays_held(seeds):
    """Under 73 and 86, a grant reaches a decode server that has restarted since its claim."""
    seen = sum(map(storm, seeds), Counter())
    assert all(seen[key] for key in ("length", "abort", "error", "pulled", "failed", "expired", "whole"))
    assert not seen["short"], "without any trouble, a decode server had to compute more than a prompt's last page"


def a_lease_does_not_pin(finish, leases, request_id, sound):
    before = set(leases._leases)
    finish(leases, request_id, sound)
    for lease in (leases._leases[ticket] for ticket in leases._leases.keys() - before):
        lease.replica.cache.unpin(lease.pinned.blocks)


def an_error_goes_unheard(take, pulls, report):
    take(pulls, replace(report, error=None))


def an_abort_leaves_the_blocks(abort, pulls, ids):
    abort(pulls, [each for each in ids if each in pulls._open])


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (Leases, "finish", a_lease_does_not_pin),
        (Pulls, "take", an_error_goes_unheard),
        (Pulls, "abort", an_abort_leaves_the_blocks),
    ],
)
def test_the_storms_notice_a_planted_fault(owner, method, fault, monkeypatch):
    sound = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments, **named: fault(sound, *arguments, **named))
    with pytest.raises((AssertionError, TypeError)):
        for seed in range(100):
            storm(seed)
