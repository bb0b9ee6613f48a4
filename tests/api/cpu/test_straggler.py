"""The verdict of `stats`, on made-up times with the noise of a busy machine."""

import itertools

import numpy as np
import pytest

from instep._api.stats import straggler
from instep._api.stats.time_table import summarise
from instep._torch.timings import Activity, TimeRecord

USUAL = np.array([0.010, 0.020, 0.001, 0.003, 0.005])


def times(draw, ranks, iterations=40):
    hiccups = draw.exponential(0.02, (ranks, iterations, 5)) * (draw.random((ranks, iterations, 5)) < 0.02)
    return USUAL * draw.lognormal(0, 0.06, (ranks, iterations, 5)) + hiccups


def verdict(seconds):
    records = [TimeRecord(own.tolist(), len(own), 1000, 500) for own in seconds]
    return summarise(records, list(range(len(seconds))), "nccl")


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_steady_tenth_is_found_and_an_even_run_blames_nobody(ranks):
    draw, right, silent = np.random.default_rng(ranks), 0, 0
    for trial in range(100):
        silent += verdict(seconds := times(draw, ranks, 100)).straggler is None
        rank, activity = trial % ranks, [Activity.FORWARD, Activity.BACKWARD, Activity.OPTIMIZER][trial % 3]
        seconds[rank, :, activity] += 0.1 * USUAL.sum()
        found = verdict(seconds)
        right += (found.straggler, found.late_in) == (rank, activity.name.lower())
    assert right >= 98 and silent >= 98


def in_stretches(draw, ranks, iterations, length):
    """Each rank's speed wanders by a tenth, and takes `length` iterations to forget where it was."""
    kept, slowness = np.exp(-1 / length), draw.normal(0, 0.1, (ranks, iterations))
    for iteration in range(1, iterations):
        slowness[:, iteration] = kept * slowness[:, iteration - 1] + np.sqrt(1 - kept**2) * slowness[:, iteration]
    return times(draw, ranks, iterations) * np.exp(slowness)[..., None]


def test_stretches_of_bad_luck_are_blamed_in_under_2_of_100_runs_and_hide_no_straggler():
    draw, blamed, named = np.random.default_rng(0), 0, 0
    for ranks, (iterations, length), _ in itertools.product([2, 3, 8, 64], [(10, 2), (40, 4), (120, 10)], range(80)):
        blamed += straggler.find(seconds := in_stretches(draw, ranks, iterations, length)) is not None
        seconds[1, :, Activity.FORWARD] += 0.5 * USUAL.sum()
        named += (late := straggler.find(seconds)) is not None and late.rank == 1
    assert blamed < 0.02 * 960 and named > 0.95 * 960, (blamed, named)


@pytest.mark.parametrize(("iterations", "seconds_each"), [(slice(7, 8), 2.5), (slice(None, None, 3), 0.03)])
def test_a_rank_that_is_late_once_or_now_and_then(iterations, seconds_each):
    seconds = times(np.random.default_rng(0), 4, 60)
    seconds[2, iterations, Activity.FORWARD] += seconds_each
    assert verdict(seconds).straggler == 2


def test_the_table_is_as_short_at_512_ranks_as_at_4():
    seconds = times(np.random.default_rng(0), 512)
    seconds[300, :, Activity.BACKWARD] *= 1.5
    many, few = (str(verdict(each)).splitlines() for each in (seconds, seconds[:4]))
    assert len(many) == len(few) == 7 and any(line.split()[0] == "300" for line in many)


def test_ranks_with_different_numbers_of_iterations_compare_by_their_totals():
    seconds = times(np.random.default_rng(0), 2)
    seconds[1, :, Activity.FORWARD] += 0.1
    assert verdict([seconds[0], seconds[1, :30]]).straggler == 1
