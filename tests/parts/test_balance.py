"""`Batches(balance=True)` assigns the parts by the ranks' speeds. The clock here is made up, so no test is timed."""

import logging
import random
import types

import pytest
import torch
from torch.nn import functional as F

import instep
from instep._parts.balance import better_assignment
from instep._parts.part import even_assignment, parts_by_rank
from instep._torch import timings
from support import platforms
from support.job import Augmented, dropping_net
from support.ranks import alone, assert_same_bits, run

pytestmark = pytest.mark.devices("cpu")


class Shard:
    """A shard that counts the rows that this process reads."""

    read = 0

    def __init__(self, index, count):
        self.rows, self.position = range(index, 24 * 44, count), 0

    def __iter__(self):
        for row in self.rows[self.position :]:
            self.position, Shard.read = self.position + 1, Shard.read + 1
            yield torch.full((3,), row / 1000), row % 3


class ShardWithState(Shard):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def train(seconds_for, dataset, steps, **options):
    """Return the weights, this rank's number of parts at each step, the stats and the log."""
    job, now, counts, log = instep.init(seed=0), [0.0], [], []
    timings.time = types.SimpleNamespace(perf_counter=lambda: now[0])
    logging.getLogger("instep").addFilter(lambda record: log.append(record.getMessage()))
    model = instep.replicate(dropping_net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = instep.Batches(dataset, 24, parts=12, balance=True, **options)

    def loss_of(x, y):
        now[0] += seconds_for(job.rank, batch.step)
        counts[-1] += 1
        return F.cross_entropy(model(x), y)

    while batches.step < steps:
        for batch in batches:
            counts.append(0)
            optimizer.zero_grad()
            batch.backward(loss_of)
            optimizer.step()
            now[0] += 100 * (job.rank == 0)  # such as a log, which no assignment makes shorter
            if batches.step == steps:
                break
    stats = instep.stats()
    return model.state_dict(), counts, ([each.parts for each in stats.ranks], str(stats)), log, Shard.read


def slow_for_a_while(rank, step):
    return 2 if rank == 1 and step < 30 else 1


@pytest.mark.parametrize(("transport", "bitwise"), [("shm", True), ("group", False)], indirect=["transport"])
@pytest.mark.quick(1)
def test_it_follows_a_rank_that_slows_down_and_recovers(transport, bitwise):
    def scenario(_):
        options = {"num_workers": int(bitwise), "shuffle": True, "bitwise": bitwise}
        return train(slow_for_a_while, Augmented(24 * 25 + 5), 70, **options)

    (weights, fast, _, log, _), (_, slow, *_) = run(scenario)
    assert list(zip(fast, slow, strict=True))[15:17] == [(6, 6), (8, 4)] and fast[25] == 3  # the short batch is even
    assert fast[26:30] == [8] * 4 and fast[-5:] == [6] * 5
    assert len(log) == 2 and "from the next batch, the 12 parts go by the ranks' speeds: 4 to rank 1, 8 to" in log[0]
    torch.testing.assert_close(weights, alone(scenario)[0], rtol=0, atol=0 if bitwise else 1e-10)


@pytest.mark.parametrize("kind", [Shard, ShardWithState])
@pytest.mark.usefixtures("each_transport_in_the_slow_run")
def test_a_streams_shards_move_at_once_if_they_have_states_and_otherwise_with_the_epoch(kind):
    def scenario(_):
        return train(lambda rank, _: 1 + rank, lambda *args: kind(*args), 50, bitwise=True)

    results = run(scenario, 3)
    weights, counts, (assigned, table), _, _ = results[0]
    moved_at = 16 if kind is ShardWithState else 44
    assert counts == [4] * moved_at + [7] * (50 - moved_at) and assigned == [7, 3, 2] and "parts" in table
    assert sum(result[-1] for result in results) == 24 * 50
    assert_same_bits(weights, alone(scenario)[0])


def test_noise_changes_no_assignment():
    def scenario(job):
        draw = random.Random(job.rank)
        return train(lambda *_: draw.uniform(0.7, 1.3) * (20 if draw.random() < 0.02 else 1), Augmented(240), 150)

    _, counts, _, log, _ = run(scenario)[0]
    assert set(counts) == {6} and not log


def test_an_assignment_gives_every_rank_a_part_and_is_close_to_the_best():
    for seed in range(200):
        draw = random.Random(seed)
        seconds = [draw.choice([1, 1, 1.3, 2, 30]) for _ in range(draw.randint(2, 6))]
        parts = len(seconds) + draw.randint(1, 30)
        assignment = better_assignment(even_assignment(parts, len(seconds)), [seconds] * 2)
        counts = parts_by_rank(assignment)
        ends = sorted(each * count for each in seconds for count in range(2, parts + 1))
        best = max(*seconds, ends[parts - len(seconds) - 1])
        assert sum(counts) == parts and min(counts) >= 1
        assert max(count * each for count, each in zip(counts, seconds, strict=True)) <= 1.051 * best
        assert better_assignment(assignment, [seconds] * 2) == assignment


def test_it_needs_parts():
    with pytest.raises(instep.InstepError, match="balance=True needs parts"):
        instep.Batches(range(4), 4, balance=True)


@pytest.mark.devices("sim")
@pytest.mark.slow
def test_a_slow_device_counts_though_its_host_never_waits_for_it():
    def scenario(job):
        model, counts = instep.replicate(dropping_net()), []

        def loss_of(x, y):
            counts[-1] += 1
            platforms.dawdle(60 * job.rank)
            return F.cross_entropy(model(x), y)

        for batch in instep.Batches(Augmented(4 * 24), 4, parts=4, balance=True, device=torch.get_default_device()):
            counts.append(0)
            batch.backward(loss_of)
            platforms.synchronise()
        return counts

    fast, slow = run(scenario)
    assert (fast[0], slow[0], fast[-1], slow[-1]) == (2, 2, 3, 1)
