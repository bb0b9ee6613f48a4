"""Beyond eight ranks, the header travels through a tree of teams."""

import functools
import operator
import os
import signal
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import instep
from instep._transport.c10d import gloo
from support.ranks import assert_matches_one_process, assert_raised, launch, net


@given(st.integers(1, 700))
@example(1024)
def test_every_rank_hears_every_other_in_few_hops(size):
    routes = [gloo.header_route(rank, size) for rank in range(size)]
    heard, hops = [1 << rank for rank in range(size)], [0] * size
    while any(routes):
        ready = {route[0] for route in routes if route and all(routes[rank][:1] == route[:1] for rank in route[0])}
        assert ready, "the ranks wait for each other"
        for team in ready:
            news = functools.reduce(operator.or_, (heard[rank] for rank in team))
            end = max(hops[rank] for rank in team) + 2 * (len(team) - 1)
            for rank in team:
                heard[rank], hops[rank], routes[rank] = news, end, routes[rank][1:]
    assert set(heard) == {(1 << size) - 1} and max(hops) <= 86


@pytest.fixture
def pairs(group_transport, monkeypatch):
    monkeypatch.setattr(gloo, "_TEAM_SIZE", 2)


def test_nine_ranks_train_as_one_process(group_transport):
    assert_matches_one_process(lambda job: job.train(job.replicate(net())), 9)


def test_five_ranks_in_three_levels_train_as_one_process(pairs):
    assert_matches_one_process(lambda job: job.train(job.replicate(net(), bucket_cap_mb=1e-5)), 5)


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize(
    ("fate", "kind", "phrase"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), instep.PeerError, "left"),
        (lambda: time.sleep(60), instep.StallError, "did not arrive"),
    ],
    ids=["dead", "stuck"],
)
def test_a_rank_in_another_team_is_named(pairs, victim, fate, kind, phrase):
    def scenario(job):
        model = job.train(job.replicate(net()))
        instep.replicate(net(), timeout=3)
        if job.rank == victim:
            fate()
        job.train(model)

    results = launch(scenario, 4, absent=[victim])
    assert_raised(results[:victim] + results[victim + 1 :], kind, f"rank {victim} {phrase}")
