"""Up to 1,024 ranks reach the same decisions, launch the same collectives, and commit together or not at all."""

import json
import pickle
import random

import pytest

from instep._protocol.decide import Mismatch
from instep._protocol.drift import DriftFields, DriftSchedule
from instep._protocol.header import Header
from instep._protocol.must_match import MustMatch
from instep._protocol.sync_points import SyncReason
from support.simulated_ranks import play

SIZES = [(1, 5), (2, 40), (3, 40), (17, 6), (1024, 1)]  # ranks, and how many programs they run


class Script:
    """Random programs for all ranks, and the gradients that one process would step on."""

    def __init__(self, size, seed, steps):
        self.size, self.random = size, random.Random(1000 * size + seed)
        self.counts = [self.random.randint(1, 6) for _ in range(self.random.randint(1, 3))]
        self.parameters = [(model, position) for model, count in enumerate(self.counts) for position in range(count)]
        self.programs, self.expected, self.steady = [[] for _ in range(size)], [], self.random.random() < 0.5
        self.mean = {}
        for _ in range(steps):
            self.iteration()

    def some(self, fraction=0.5):
        return {parameter for parameter in self.parameters if self.random.random() < fraction}

    def everywhere(self, *call):
        for program in self.programs:
            program.append(call)

    def bring(self, method, fraction, ranks):
        for rank in ranks:
            values = {parameter: self.random.random() for parameter in self.some(fraction)}
            self.programs[rank].append((method, values, *[self.random.random()] * (method == "backward")))
            for parameter, value in values.items():
                self.mean[parameter] = self.mean.get(parameter, 0) + value / self.size

    def maybe_log(self):
        if self.random.random() < 0.3:
            self.random.choice(self.programs).append(("clip", self.some(), None))

    def iteration(self):
        self.mean, everyone = {}, range(self.size)
        self.everywhere("zero_grad")
        for method in self.random.choices(["backward", "backward", "local_backward"], k=self.random.randint(1, 3)):
            self.bring(method, 1 if self.steady else min(0.5, 1.5 / self.size), everyone)
            self.maybe_log()
        for _ in range(self.random.randint(0, 2)):
            self.everywhere("clip", clipped := self.some(), limit := self.random.random())
            self.mean |= {parameter: min(self.mean[parameter], limit) for parameter in clipped & self.mean.keys()}
        if self.random.random() < 0.4:
            self.bring("edit", 0.3, [self.random.choice(everyone)])
        first = self.some()
        for held in (first, set(self.parameters) - first):
            self.everywhere("step", held)
            self.expected.append({parameter: self.mean[parameter] for parameter in held & self.mean.keys()})


def assert_in_step(ranks):
    assert all(rank.states == ranks[0].states and rank.stepped_on == ranks[0].stepped_on for rank in ranks)


@pytest.mark.parametrize(("size", "programs"), SIZES)
def test_all_ranks_step_on_what_one_process_would_have(size, programs):
    for seed in range(programs):
        script = Script(size, seed, steps=2 if size > 100 else 6)
        ranks, mismatches, _ = play(script.counts, script.programs)
        assert not mismatches
        assert_in_step(ranks)
        assert ranks[0].stepped_on == [pytest.approx(gradients) for gradients in script.expected]
        assert ranks[0].agreed.steps == len(script.expected)


@pytest.mark.parametrize("fault", ["extra", "missing", "failed", "early step"])
@pytest.mark.parametrize(("size", "programs"), SIZES[1:])
def test_after_a_fault_on_one_rank_no_rank_steps(size, programs, fault):
    for seed in range(programs):
        script = Script(size, seed, steps=0 if size > 100 else 2)
        good_steps, culprit = len(script.expected), script.random.choice(script.programs)
        script.everywhere("zero_grad")
        script.bring("backward", 0.5, range(size))
        last = culprit.pop()
        faulty = {
            "extra": [last, last],
            "missing": [],
            "failed": [(*last, True)],
            "early step": [("step", set()), last],
        }
        culprit += faulty[fault]
        script.everywhere("step", set(script.parameters))
        ranks, mismatches, _ = play(script.counts, script.programs)
        assert mismatches == [Mismatch.FAILURE if fault == "failed" else Mismatch.POINTS] * size
        assert_in_step(ranks)
        assert len(ranks[0].stepped_on) == good_steps


@pytest.mark.parametrize("size", [2, 1024])
def test_a_clip_that_came_before_a_peers_edit_was_known_is_refused(size):
    backward, clip, step = ("backward", {(0, 0): 1}), ("clip", {(0, 0)}, 0.5), ("step", {(0, 0)})
    ranks, mismatches, _ = play(
        [1], [[backward, ("edit", {(0, 0): 1}), clip, step]] + [[backward, clip, step]] * (size - 1)
    )
    assert mismatches == [Mismatch.EARLY_CLIP] * size and not any(rank.stepped_on for rank in ranks)


@pytest.mark.parametrize("size", [2, 1024])
def test_ranks_at_an_optional_barrier_back_off_and_change_nothing(size):
    program, check = [("backward", {(0, 0): 1}), ("step", {(0, 0)})], ("sync", Header(optional_point=MustMatch.of(1)))
    ranks, mismatches, _ = play([1], [[check] * (rank % 2) + program for rank in range(size)])
    assert not mismatches and ranks[0].stepped_on == [{(0, 0): 1}]
    assert_in_step(ranks)


def test_buckets_that_one_rank_launches_early_are_launched_by_all():
    values = {(0, position): 1 for position in range(6)}
    *_, sequence = play([6], [[("backward", values, rank == 77)] * 2 for rank in range(128)])
    buckets = [bucket for name, bucket in sequence if name == "bucket"]
    assert len(buckets) > 1 and sum(bucket.mask for bucket in buckets) == 0b111111


def test_the_agreed_state_is_one_plain_immutable_value():
    script = Script(2, 0, steps=0)
    for _ in range(3):
        script.bring("backward", 1, range(2))
    agreed = play(script.counts, script.programs)[0][0].agreed
    assert agreed.plan.buckets and json.loads(json.dumps(agreed))
    assert {agreed: "hashable"}[pickle.loads(pickle.dumps(agreed))]


def checks_for_drift(reasons, cleared_gradients):
    schedule, checks, models = DriftSchedule(), [], [DriftFields(cleared_gradients=cleared_gradients)]
    for reason in reasons:
        averages = reason == SyncReason.BACKWARD
        checks.append(schedule.is_due(reason, averages, models))
        schedule = schedule.after_sync(reason, averages, models, checks[-1])
    return checks


def test_drift_is_checked_at_the_first_step_on_new_gradients_or_else_in_backward():
    iteration = [SyncReason.BACKWARD, SyncReason.BACKWARD, SyncReason.STEP, SyncReason.STEP]
    assert checks_for_drift(iteration * 9, cleared_gradients=True) == [False, False, True, False] * 9
    assert not any(checks_for_drift([SyncReason.BACKWARD] * 50, cleared_gradients=False))
    assert sum(checks_for_drift([SyncReason.BACKWARD] * 100, cleared_gradients=True)) > 80
