"""Who waits for whom, on the simulated device. Time is counted in steps."""

import random
import types

import pytest

from engine.simulated import VOCABULARY
from engine.world import PAGE, World
from mlaserve.server.ipc.messages import Constraint, Sampling, Submit
from mlaserve.server.scheduler import masks
from mlaserve.server.text import submissions
from mlaserve.server.text.choice import Choice, Decoding, Prompt

STEP = 8192


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1, VOCABULARY), k=length)


class Run(World):
    """Keeps two steps in flight, as the scheduler's process does."""

    def __init__(self, **settings):
        super().__init__(**{"pages": 2**15, "context": 2**17, "tokens": STEP, "exact": False} | settings)
        self.sizes, self.first_token = [], {}

    def step(self, count=1):
        for _ in range(count):
            while self.plan():
                pass
            self.sizes += self.flying[0].tokens if self.flying else []
            self.finish_step()
            for request, tokens in self.tokens.items():
                if tokens:
                    self.first_token.setdefault(request, len(self.sizes))

    def steps_until_first_token(self, request):
        began = len(self.sizes)
        while request not in self.first_token:
            assert len(self.sizes) < began + 500, "it starves"
            self.step()
        return self.first_token[request] - began

    def fan_out(self, prompts, **sampling):
        return [self.submit(one, fanout=len(prompts), **sampling) for one in prompts]


@pytest.mark.parametrize("threshold", [None, 2048])
@pytest.mark.parametrize(("longs", "pages"), [(1, 2**15), (4, 2**15), (3, 2**13)], ids=["one", "four", "pool-full"])
@pytest.mark.parametrize("lead", [0, 2])
def test_a_short_request_beside_100k_token_prompts_starts_within_three_steps(threshold, longs, pages, lead):
    run = Run(pages=pages, long_prefill_token_threshold=threshold)
    for seed in range(longs):
        run.submit(prompt(100_000, seed), max_tokens=1)
    run.step(lead)
    assert run.steps_until_first_token(run.submit([1, 2, 3], max_tokens=1)) <= 3
    assert not run.tokens[0]


def test_a_short_request_passes_a_medium_one_that_passes_a_long_one():
    run = Run()
    long, medium = run.submit(prompt(100_000)), run.submit(prompt(30_000, 1))
    run.step(2)
    assert run.steps_until_first_token(run.submit([1, 2, 3])) <= 3
    run.steps_until_first_token(long)
    assert run.first_token[medium] == 8 and set(run.sizes[:-1]) == {STEP}


def test_a_long_conversation_whose_history_is_cached_counts_as_short():
    run, history = Run(), prompt(60_000, 1)
    run.steps_until_first_token(run.submit(history, max_tokens=1))
    run.submit(prompt(100_000))
    run.step()
    assert run.steps_until_first_token(run.submit([*history, 1, 2, 3])) <= 3


@pytest.mark.parametrize("count", [1, 4])
def test_long_prompts_by_themselves_fill_every_step_and_end_in_turn(count):
    run = Run()
    requests = [run.submit(prompt(50_000, seed), max_tokens=1) for seed in range(count)]
    run.steps_until_first_token(requests[-1])
    assert set(run.sizes[:-1]) == {STEP}
    assert [run.first_token[request] for request in requests] == [-(-50_000 * (i + 1) // STEP) for i in range(count)]


def test_a_threshold_caps_chunks_unless_the_prompt_is_alone_and_zero_keeps_the_order():
    run = Run(long_prefill_token_threshold=1000)
    run.submit(prompt(50_000))
    assert [chunk.size for chunk in run.plan().replicas[0].chunks] == [STEP]
    run.submit(prompt(50_000, 1))
    assert [chunk.size for chunk in run.plan().replicas[0].chunks] == [1000, 1000]
    run = Run(long_prefill_token_threshold=0)
    run.submit(prompt(50_000))
    assert run.steps_until_first_token(run.submit([1, 2, 3])) == 7


@pytest.mark.parametrize(("length", "rows", "pages"), [(20, 8, 400), (400, 8, 400), (20, 1, 400), (60, 8, 130)])
def test_a_flood_of_shorter_requests_cannot_starve_a_long_one(length, rows, pages):
    run = Run(tokens=128, rows=rows, pages=pages)
    run.submit(prompt(length), max_tokens=10)
    run.step()
    long = run.submit(prompt(2000), max_tokens=1)
    for seed in range(1, 60):
        for other in range(4):
            run.submit(prompt(length, 4 * seed + other), max_tokens=1 + other)
        run.step()
    assert run.first_token[long] <= 12 + 2 * 2000 // 128


@pytest.mark.parametrize(
    ("rows", "pages", "calls"), [(128, 2048, 1), (8, 2048, 1), (2, 2048, 1), (8, 2048, 5), (128, 24, 1)], ids=str
)
@pytest.mark.parametrize("distinct", [False, True], ids=["n", "prompts"])
def test_a_request_does_not_wait_behind_128_choices_that_hold_every_row_or_page(rows, pages, calls, distinct):
    run = Run(rows=rows, pages=pages, tokens=2048, exact=True)
    for call in range(calls):
        run.fan_out([prompt(20, 128 * call + distinct * index) for index in range(128)], max_tokens=16)
    run.step(5)
    assert run.steps_until_first_token(run.submit([1, 2, 3], max_tokens=1)) <= 3
    assert run.ends.keys() == {128 * calls}
    run.assert_true_replies()


def test_a_request_does_not_wait_for_a_list_of_prompts_to_be_scored():
    run = Run(rows=256, tokens=2048)
    run.fan_out([prompt(500, seed) for seed in range(200)], max_tokens=1)
    run.step(2)
    assert run.steps_until_first_token(run.submit(prompt(600, 999))) <= 3


def test_a_large_fanout_keeps_half_of_the_rows_in_a_flood():
    run = Run(rows=8)
    many = run.fan_out([[1, 2]] * 128, max_tokens=100)
    run.step(3)
    for _ in range(100):
        run.submit([3, 4], max_tokens=5)
    for _ in range(30):
        run.step()
        assert sum(request.id in many for request in run.scheduler.replicas[0].running.values()) >= 4
    assert run.scheduler.replicas[0].stats.preemptions == 4


def test_equal_fanouts_run_in_order_without_preemption():
    run = Run(rows=8, exact=True)
    for seed in range(10):
        run.fan_out([prompt(5, seed)] * 4, max_tokens=6)
    run.steps_until_first_token(39)
    assert list(run.first_token) == list(range(40)) and not run.scheduler.replicas[0].stats.preemptions


def test_lower_priority_values_go_first_and_arrival_breaks_ties():
    run = Run(rows=1, scheduling_policy="priority")
    for priority in (5, 0, -3, 0, 5, -(2**63)):
        run.submit([1, 2], priority=priority)
    run.steps_until_first_token(4)
    assert list(run.first_token) == [5, 2, 1, 3, 0, 4]


def test_priority_decides_over_length_and_over_a_prompt_under_way():
    run = Run(scheduling_policy="priority")
    run.submit(prompt(100_000), priority=1)
    run.step()
    urgent, idle = run.submit(prompt(4 * STEP, 1)), run.submit([1, 2], priority=2)
    assert run.steps_until_first_token(urgent) == 1 + 4
    run.steps_until_first_token(idle)
    assert run.first_token[idle] >= run.first_token[0]


def test_the_least_urgent_request_yields_its_pages():
    run = Run(pages=6, exact=True, scheduling_policy="priority")
    idle = run.submit(prompt(PAGE), max_tokens=60, priority=1)
    run.step(2)
    urgent = run.submit(prompt(PAGE, 1), max_tokens=60)
    run.assert_true_replies()
    assert list(run.ends) == [urgent, idle] and run.scheduler.replicas[0].stats.preemptions


def test_only_requests_with_the_same_salt_share_pages():
    run = Run(exact=True)
    for salt in (None, "a", "b", "a", None, "b", "c"):
        run.submit([1] * 40, cache_salt=salt)
    run.assert_true_replies()
    assert [run.cached[request] for request in range(7)] == [0, 0, 0, 32, 32, 32, 0]


def test_slow_masks_take_turns_and_hold_up_no_other_request(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(masks.time, "thread_time", lambda: clock.now)

    class Guide:
        active = True

        def __init__(self, seconds):
            self.seconds = seconds

        def mask(self):
            clock.now += self.seconds

        def advance(self, token):
            pass

    run = Run(rows=64, exact=True)
    run.make_guide = lambda sampling: Guide(0.015 if sampling.constraint.grammar == "slow" else 0.001)
    slow = [run.submit([1, 2], max_tokens=9, constraint=Constraint(grammar="slow")) for _ in range(10)]
    quick = [run.submit([3, 4], max_tokens=9, constraint=Constraint(grammar="quick")) for _ in range(40)]
    run.step(9)
    assert run.ends.keys() == set(quick)
    counts = [len(run.tokens[request]) for request in slow]
    assert min(counts) >= 1 and sum(counts) == len(slow) + 2 * 8
    run.assert_true_replies()


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("length", [4 * PAGE, 4 * PAGE + 1])
def test_choices_whose_prompt_and_grammar_are_sent_once_get_them(monkeypatch, drafts, length):
    monkeypatch.setattr(submissions, "_SHARED_PROMPT_TOKENS", 1)
    run, grammars = Run(exact=True, drafts=drafts), []
    run.make_guide = lambda sampling: grammars.append(sampling.constraint.grammar)
    prompts = [Prompt(prompt(length, seed)) for seed in range(2)]
    samplings = [Sampling(max_tokens=20, constraint=Constraint(grammar=grammar)) for grammar in "aaabbb"]
    choices = {id: Choice(prompts[id // 4], sampling, Decoding([]), None) for id, sampling in enumerate(samplings)}
    for submit in submissions.submissions(choices):
        assert bool(submit.prompt) == (submit.id in (0, 4)) and bool(submit.sampling.constraint) == (
            submit.id in (0, 3)
        )
        run.scheduler.submit(submit)
        run.submits.append(Submit(submit.id, choices[submit.id].prompt.ids, submit.sampling))
        run.tokens[submit.id] = []
    run.assert_true_replies()
    cached = (length - 1) // PAGE * PAGE
    assert grammars == list("aaabbb") and [run.cached[id] for id in choices] == [0, cached, cached, cached, 0, cached]
    stats = run.scheduler.replicas[0].stats
    assert sum(stats.accepted_by_position) == stats.accepted_tokens and len(stats.accepted_by_position) == drafts
