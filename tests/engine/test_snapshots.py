"""How far prefix hits reach on a model with state slots, on the simulated device."""

import random

import pytest

from engine.simulated import STOP, VOCABULARY
from engine.world import PAGE, World


def text(length, seed=0):
    return random.Random(seed).choices(range(1, VOCABULARY), k=length)


def stateful_world(**settings):
    return World(**{"pages": 400, "context": 1024, "rows": 4, "slots": 16} | settings)


def cached_tokens(world, prompt, **sampling):
    request = world.submit(prompt, **sampling)
    world.assert_true_replies()
    return world.cached[request]


@pytest.mark.parametrize("drafts", [0, 1, 3, 7])
@pytest.mark.parametrize(("rows", "slots"), [(1, 4), (4, 16)])
def test_the_next_turn_recomputes_at_most_a_page_of_the_last(drafts, rows, slots):
    for seed in range(4):
        chance = random.Random(seed)
        world = stateful_world(chance=chance, drafts=drafts, rows=rows, slots=slots, tokens=chance.choice([40, 300]))
        histories = [[] for _ in range(rows)]
        for _ in range(6):
            requests = []
            for history in histories:
                more = text(chance.randint(1, 2 * PAGE), chance.random())
                stops = chance.choice([(), (STOP,)])
                requests.append(world.submit(history + more, max_tokens=chance.randint(1, 50), stop_token_ids=stops))
            for _ in range(chance.choice([0, 100])):  # with one step in flight as often as with two
                chance.choice([world.plan, world.finish_step])()
            world.drain()
            for history, request in zip(histories, requests, strict=True):
                assert len(history) - world.cached[request] <= PAGE, f"seed {seed}"
                history[:] = world.submits[request].prompt + world.tokens[request]
        world.assert_true_replies()


def test_a_turn_that_drops_the_long_reply_resumes_at_the_end_of_the_prompt():
    world = stateful_world(rows=1, slots=4)
    cached_tokens(world, text(70), max_tokens=200)
    assert cached_tokens(world, text(70) + text(30, 1)) == 64


def test_a_hit_stops_at_a_snapshot_and_a_system_prompt_is_shared_from_its_third_use():
    world = stateful_world()
    assert [cached_tokens(world, text(100) + text(50, seed)) for seed in range(1, 5)] == [0, 0, 96, 96]


def test_prompts_that_arrive_together_compute_their_system_prompt_twice_at_most():
    world = stateful_world()
    for seed in range(1, 5):
        world.submit(text(100) + text(50, seed))
    world.assert_true_replies()
    assert list(world.cached.values()) == [0, 0, 96, 96]


@pytest.mark.parametrize(("length", "cached"), [(64, 48), (65, 64), (79, 64)])
def test_choices_of_one_prompt_compute_it_once(length, cached):
    world = stateful_world()
    for _ in range(3):
        world.submit(text(length))
    world.assert_true_replies()
    assert list(world.cached.values()) == [0, cached, cached]


def test_a_long_prompt_that_was_aborted_resumes_after_its_last_chunk():
    world = stateful_world(tokens=100)
    request = world.submit(text(500))
    for _ in range(3):
        world.plan()
        world.finish_step()
    world.abort(request)
    again = world.submit(text(500))
    world.drain()
    assert world.cached[again] == 3 * 96


def test_only_requests_with_the_same_salt_share_snapshots():
    world = stateful_world()
    salts = None, "a", "b", "a", None
    assert [cached_tokens(world, text(40), cache_salt=salt) for salt in salts] == [
        0,
        0,
        0,
        32,
        32,
    ]


@pytest.mark.parametrize("by", ["the sentinel", "a reset"])
def test_a_damaged_snapshot_is_gone_for_good_once_withdrawn(by):
    world = stateful_world()
    cached_tokens(world, text(40))
    for slot in filter(None, world.devices[0].slots):
        slot.finite = False
    if by == "a reset":
        world.scheduler.reset_prefix_cache()
    else:
        victim = world.submit(text(40))
        world.drain()
        assert world.ends[victim] == "error"
    for cached in (0, 32):
        request = world.submit(text(40))
        world.drain()
        assert (world.ends[request], world.cached[request]) == ("length", cached)


@pytest.mark.parametrize(("slots", "caching", "most"), [(1, True, 1), (3, False, 3), (5, True, 2), (40, True, 4)])
def test_state_slots_limit_the_running_requests_and_leave_each_a_snapshot(slots, caching, most):
    world = stateful_world(slots=slots, caching=caching)
    for seed in range(6):
        world.submit(text(5, seed), max_tokens=40)
    assert world.plan().sequences == [most]
    world.assert_true_replies()
