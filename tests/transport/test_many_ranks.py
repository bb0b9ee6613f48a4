"""What a rank sends, fetches and connects to does not grow with the job. Small trees and rings stand for big jobs."""

import functools
import json
import operator
import random
import time

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import instep
from instep._engine.runtime import runtime
from instep._transport.c10d import gloo
from instep._transport.connect import topology_by_rank
from instep._transport.peers import ring
from support.failures import kill_self
from support.ranks import assert_matches_one_process, assert_raised, launch, net, run


@given(st.integers(1, 700))
@example(1024)
def test_every_rank_reaches_every_other_in_few_hops(size):
    routes = [gloo.header_route(rank, size) for rank in range(size)]
    reached, hops = [1 << rank for rank in range(size)], [0] * size
    while any(routes):
        ready = {route[0] for route in routes if route and all(routes[rank][:1] == route[:1] for rank in route[0])}
        assert ready, "the ranks wait for each other"
        for subgroup in ready:
            reduced = functools.reduce(operator.or_, (reached[rank] for rank in subgroup))
            end = max(hops[rank] for rank in subgroup) + 2 * (len(subgroup) - 1)
            for rank in subgroup:
                reached[rank], hops[rank], routes[rank] = reduced, end, routes[rank][1:]
    assert set(reached) == {(1 << size) - 1} and max(hops) <= 86


@pytest.fixture
def pairs(group_transport, monkeypatch):
    monkeypatch.setattr(gloo, "_SUBGROUP_SIZE", 2)
    monkeypatch.setattr(ring, "NEIGHBOURS", 1)


def test_nine_ranks_train_as_one_process(group_transport):
    assert_matches_one_process(lambda job: job.train(job.replicate(net())), 9)


def test_five_ranks_in_three_levels_train_as_one_process(pairs):
    assert_matches_one_process(lambda job: job.train(job.replicate(net(), bucket_cap_mb=1e-5)), 5)


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize(
    ("fate", "kind", "phrase"),
    [
        (kill_self, instep.PeerError, "left"),
        (lambda: time.sleep(60), instep.StallError, "did not arrive"),
    ],
    ids=["dead", "stuck"],
)
@pytest.mark.quick(2)
def test_a_rank_in_another_subgroup_is_named(pairs, victim, fate, kind, phrase):
    def scenario(job):
        model = job.train(job.replicate(net()))
        instep.replicate(net(), timeout=3)
        if job.rank == victim:
            fate()
        job.train(model)

    results = launch(scenario, 6, absent=[victim])
    assert_raised(results[:victim] + results[victim + 1 :], kind, f"rank {victim} {phrase}")


@pytest.mark.parametrize("size", [2, 17, 100, 512, 1985])
def test_gossip_reaches_every_living_rank_in_few_hops_though_an_eighth_of_the_hosts_are_dead(size):
    for draw in map(random.Random, range(10)):
        hosts = draw.sample(range(size // 8), size // 64)
        dead = {rank for host in hosts for rank in range(8 * host, 8 * host + 8)}
        told = newly_told = {draw.choice(sorted(set(range(size)) - dead))}
        for _ in range(2 * size.bit_length()):
            newly_told = {target for rank in newly_told - dead for target in ring.gossip_targets(rank, size)} - told
            told = told | newly_told
        assert told | dead == set(range(size))
    assert max(len(ring.contacts(rank, size)) for rank in range(size)) <= 2 * ring.NEIGHBOURS + 2


def test_what_a_rank_fetches_at_the_start_does_not_grow():
    info = {"choice": "auto", "endpoint": [["10.0.0.1", 40000], "0" * 32], "host": "h", "cores": "f" * 64, "quota": 256}
    longest = [max(len(json.dumps(a)) for a in topology_by_rank(list(range(n)), [info] * n)) for n in (512, 8192)]
    assert longest[0] == longest[1] < 4000


def test_ranks_connect_to_all_others_only_for_big_cpu_tensors(pairs):
    def scenario(job):
        assert instep.global_mean(job.rank, 1) == 2
        transport = runtime.groups[0]
        assert transport.control.gather("x" * 9 * (job.rank % 3)) == ["x" * 9 * (rank % 3) for rank in range(5)]
        sizes = [max(group.size() for group in transport.link.gloo._groups.values())]
        instep.global_mean(torch.ones(100_000), 1)
        return [*sizes, max(group.size() for group in transport.link.gloo._groups.values())]

    assert run(scenario, 5) == [[2, 5]] * 5
