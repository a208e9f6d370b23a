"""The scheduler against a simulated device."""

from collections import Counter

import bench_scheduler

from engine.world import World


def test_requests_go_to_their_prefix_and_else_to_the_least_loaded():
    world, prefixes = World(replicas=3), [[token] * 40 for token in (1, 2, 3)]
    assert [world.replica_of(world.submit(prefix)) for prefix in prefixes] == [0, 1, 2]
    world.drain()
    again = [world.submit([*prefixes[index], 7]) for index in (2, 2, 0, 2)]
    assert [world.replica_of(request) for request in again] == [2, 2, 0, 2]
    assert world.replica_of(world.submit([9] * 40)) == 1
    world.drain()
    assert [world.cached[request] for request in again] == [32] * 4


def test_one_popular_prefix_does_not_send_everything_to_one_replica():
    world = World(replicas=2)
    world.submit([1] * 40)
    world.drain()
    loads = Counter(world.replica_of(world.submit([1] * 40)) for _ in range(60))
    assert loads[0] >= loads[1] >= 25


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    world = World()
    requests = [world.submit([1] * 70 + [tail]) for tail in range(4)]
    world.drain()
    assert [world.cached[request] for request in requests] == [0, 64, 64, 64]


def test_a_second_step_is_planned_while_the_first_runs_but_no_third():
    world = World()
    world.submit([1, 2, 3])
    assert [bool(world.plan()) for _ in range(3)] == [True, True, False]


def test_the_benchmark_keeps_its_requests_running():
    times = bench_scheduler.measure(requests=64, replicas=8, steps=20)
    assert len(times["plan"]) == 20 and times["running"].min() >= 60
