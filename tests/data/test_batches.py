"""Which samples `Batches` gives, what moves its position, and what it refuses."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import instep
from support.in_parts import own_parts
from support.ranks import alone, assert_raised, data, error, launch, net, run, sgd

pytestmark = pytest.mark.devices("cpu")


def samples(batch):
    return [index for part in own_parts(batch) for index in part.tolist()]


def position(batches):
    return batches.state_dict()["epoch"], batches.state_dict()["batch"]


@pytest.mark.parametrize(("size", "parts"), [(3, 8), (3, None), (4, 2)])
def test_an_evaluation_sees_each_sample_once(size, parts):
    def scenario(job):
        batches = instep.Batches(range(21), 10, parts=parts, shuffle=True)
        epochs = [[samples(batch) for batch in batches] for _ in range(2)]
        assert batches.epoch == 2 and len(batches) == 3
        return epochs

    first, second = ([*itertools.chain(*itertools.chain(*epoch))] for epoch in zip(*run(scenario, size), strict=True))
    assert sorted(first) == sorted(second) == list(range(21)) and first != second


def test_each_part_has_random_numbers_of_its_own():
    class Draws(list):
        def __getitem__(self, index):
            return draws()

    def draws():
        return [torch.rand(()).item(), np.random.rand(), random.random()]

    def scenario(job):
        batches, drawn = instep.Batches(Draws(range(8)), 4, parts=4, collate_fn=lambda items: items[0] + draws()), []
        for batch in itertools.chain(batches, batches):
            batch.map(lambda *loaded: drawn.extend([*loaded, *draws()]))
        return drawn

    drawn = [*itertools.chain(*run(scenario))]
    assert len(set(drawn)) == len(drawn) == 2 * 8 * 9


def test_a_peek_changes_nothing():
    def scenario(job):
        batches = instep.Batches(range(12), 4, parts=2, shuffle=True, num_workers=1, persistent_workers=True)
        torch.manual_seed(0)
        before, seen = torch.get_rng_state(), []
        for batch in batches:
            if job.rank == 1:
                next(iter(batches))
                assert len(list(batches)) == 3 - batch.index
            seen += samples(batch)
        assert torch.equal(before, torch.get_rng_state())
        return seen, position(batches)

    (first, here), (second, there) = run(scenario)
    assert sorted(first + second) == list(range(12)) and here == there == (1, 0)


def test_what_moves_the_position():
    def scenario(job):
        batches, positions = instep.Batches(range(12), 4), []
        for batch in batches:
            positions.append(position(batches))
            samples(batch)
            positions.append(position(batches))
            break
        assert [samples(batch) for batch in batches] == [[4, 5, 6, 7], [8, 9, 10, 11]]
        positions.append(position(batches))
        for batch in batches:
            if batch.index == 1:  # the others are passed over
                samples(batch)
        positions.append(position(batches))
        batches.epoch = 7
        return [*positions, position(batches)]

    assert alone(scenario) == [(0, 0), (0, 1), (1, 0), (2, 0), (7, 0)]


@pytest.mark.parametrize("source", [range(4), lambda index, count: iter(range(index, 4, count))])
@pytest.mark.parametrize("loop", [iter, lambda batches: iter(iter(batches).__next__, None)], ids=["for", "next"])
def test_a_resume_from_any_batch_ends_each_epoch_once_and_counts_the_steps(source, loop):
    def events(state=None):
        batches, seen = instep.Batches(source, 2, parts=2), []
        batches.load_state_dict(state) if state else None
        while batches.epoch < 3:
            for batch in loop(batches):
                seen.append(((batch.step, batch.map(list)), batches.state_dict()))
            seen.append(("the end of an epoch", None))
        return seen

    def scenario(_):
        whole = events()
        assert [event[0] for event, state in whole if state] == list(range(6))
        for position, (_, state) in enumerate(whole, 1):
            assert state is None or [event for event, _ in events(state)] == [event for event, _ in whole[position:]]

    run(scenario)


def test_the_step_of_a_state_that_has_none():
    def scenario(_):
        batches = instep.Batches(range(5), 2)
        state = {name: value for name, value in batches.state_dict().items() if name != "step"}
        batches.load_state_dict(state | {"version": 1, "epoch": 2, "batch": 1})
        return next(iter(batches)).step

    assert alone(scenario) == 7


def test_a_loop_that_uses_no_batch_is_told_so():
    def scenario(job):
        batches = instep.Batches(range(4), 2)
        while batches.epoch < 1:
            list(batches)

    assert_raised(launch(scenario, 1), instep.InstepError, "have used no batch", "its backward or map")


def test_the_loaders_options():
    class Tagged(list):
        def __getitem__(self, index):
            return index, self.tag

    def tag(worker):
        torch.utils.data.get_worker_info().dataset.tag = f"worker {worker}"

    def scenario(job):
        options = {"num_workers": 2, "worker_init_fn": tag, "collate_fn": dict, "prefetch_factor": 1}
        return [part for batch in instep.Batches(Tagged(range(4)), 2, **options) for part in own_parts(batch)]

    assert alone(scenario) == [{0: "worker 0", 1: "worker 0"}, {2: "worker 1", 3: "worker 1"}]


def test_a_process_group_of_its_own():
    def scenario(job):
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2])][job.rank // 2]
        return [samples(batch) for batch in instep.Batches(range(3), 2, process_group=group)]

    assert run(scenario, 3) == [[[0], [2]], [[1], []], [[0, 1], [2]]]


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "phrase"),
    [
        ((iter([1]), 2), {}, TypeError, "map-style"),
        ((range(4), 0), {}, ValueError, "batch_size is 0"),
        ((range(4), 2.0), {}, TypeError, "batch_size is a float"),
        ((range(4), 2), {"parts": 3}, ValueError, "fewer parts"),
        ((range(4), 2), {"parts": 0}, ValueError, "parts is 0"),
        ((range(4), 2), {"seed": "a"}, TypeError, "seed is a str"),
        ((range(4), 5), {"drop_last": True}, ValueError, "no batch of 5"),
        (([], 5), {}, ValueError, "0 samples"),
        ((range(4), 2), {"sampler": [0], "shuffle": True}, ValueError, "Pass only one"),
    ],
)
def test_bad_arguments(arguments, options, kind, phrase):
    with pytest.raises(kind, match=phrase):
        instep.Batches(*arguments, **options)


def test_states_that_do_not_fit():
    batches = instep.Batches(range(8), 2)
    state = batches.state_dict() | {"epoch": 3, "batch": 1}
    for change, phrase in [({"batch_size": 4}, "mid-epoch with batch_size=4"), ({"version": 3}, "version 3")]:
        with pytest.raises(ValueError, match=phrase):
            batches.load_state_dict(state | change)
    with pytest.raises(ValueError, match="no state of"):
        batches.load_state_dict({"epoch": 1})
    assert position(batches) == (0, 0)
    batches.load_state_dict(state | {"batch": 0, "batch_size": 4})
    assert position(batches) == (3, 0)


def training(job, options=lambda rank: {}):
    model = instep.replicate(net())
    optimizer = sgd(model)
    for batch in instep.Batches(data(0, 0, 16, 3), **{"batch_size": 8, "parts": 4} | options(job.rank)):
        batch.backward(lambda x: error(model(x)))
        optimizer.step()


@pytest.mark.parametrize("name", ["seed", "batch_size", "parts"])
def test_ranks_that_cut_differently_are_told(name):
    results = launch(lambda job: training(job, lambda rank: {name: 6 + job.rank}))
    assert_raised(results, instep.MismatchError, "different batches", f"{name}=6", f"{name}=7")
