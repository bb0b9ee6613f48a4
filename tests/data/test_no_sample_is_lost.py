"""A sampler or a stream gives each sample once, whatever it does to itself, or all ranks get an error."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import instep
from support.in_parts import batches_of
from support.ranks import alone, assert_raised, error, launch, net, run, sgd
from support.streams import ids

pytestmark = pytest.mark.devices("cpu")


class Shuffling:
    def __init__(self):
        self.buckets = [list(range(24)), np.arange(24, 48)]

    def __iter__(self):
        for bucket in self.buckets:
            np.random.shuffle(bucket)
        random.shuffle(self.buckets)
        return map(int, itertools.chain(*self.buckets))


class CountingItsPasses:
    passes = 0

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(48), 48)
        self.passes += 1


class WithAnRng:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.random.permutation(48).tolist())


class WithAPosition(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 48:
            self.position += 1
            yield self.position - 1


class ByTheClock(IterableDataset):
    def __iter__(self):
        return iter(random.Random().sample(range(4800), 4800))


SOURCES = {
    "a sampler that shuffles its lists": lambda: instep.Batches(range(48), 8, parts=4, sampler=Shuffling()),
    "one that counts": lambda: instep.Batches(range(48), 8, parts=4, sampler=CountingItsPasses()),
    "one with an RNG": lambda: instep.Batches(range(48), 8, parts=4, sampler=WithAnRng()),
    "an iterable that shuffles its lists": lambda: instep.Batches(Shuffling(), 8, parts=4),
    "one with a position": lambda: instep.Batches(WithAPosition(), 8, parts=4),
    "a shard that is kept": lambda: instep.Batches(lambda *_, kept=WithAPosition(): kept, 8, parts=1),  # noqa: B008
}


@pytest.mark.parametrize("name", SOURCES)
def test_peeks_resumes_and_new_sizes_change_no_epoch(name):
    def undisturbed(_):
        batches = SOURCES[name]()
        return [ids(batches) for _ in range(3)]

    def disturbed(job):
        batches, epochs = SOURCES[name](), []
        for _ in range(3):
            next(iter(batches)) if job.rank == 0 or "kept" in name else None
            first = ids(batches, 1)
            batches.batch_size += 1
            first, state, batches = first + ids(batches, 2), batches.state_dict(), SOURCES[name]()
            batches.load_state_dict(state)
            epochs.append(first + ids(batches))
        batches.epoch = 0
        return [*epochs, ids(batches)]

    expected = alone(undisturbed)
    assert all(sorted(epoch) == list(range(48)) for epoch in expected)
    assert (expected[0] == expected[1]) == ("position" in name or "kept" in name)
    assert run(disturbed, 3) == [[*expected, expected[0]]] * 3


@pytest.mark.parametrize("kind", [CountingItsPasses, WithAnRng])
def test_a_sampler_that_moves_on_by_itself_gives_the_epochs_of_one_process(kind):
    def scenario(_):
        batches = instep.Batches(range(48), 8, sampler=kind())
        return [ids(batches) for _ in range(3)]

    plain = kind()
    assert run(scenario) == [[list(plain) for _ in range(3)]] * 2


def test_what_the_script_assigns_reaches_a_stream_in_mid_pass():
    class Curriculum(IterableDataset):
        stage = 0

        def __iter__(self):
            while True:
                yield self.stage

    def scenario(_):
        batches = instep.Batches(stream := Curriculum(), 2)
        first, stream.stage = ids(batches, 1), 1
        return first + ids(batches, 1)

    assert run(scenario) == [[0, 0, 1, 1]] * 2


CLOCKS = {
    "whole": lambda: instep.Batches(ByTheClock(), 8, parts=4),
    "sampler": lambda: instep.Batches(range(4800), 8, parts=4, sampler=ByTheClock()),
    "shards": lambda: instep.Batches(lambda index, _: ByTheClock() if index == 3 else range(99), 8, parts=4),
}


@pytest.mark.parametrize("name", ["whole", "sampler"])
def test_ranks_that_read_different_orders(name, transport):
    assert_raised(launch(lambda _: ids(CLOCKS[name](), 1)), instep.MismatchError, "digest", "seed")


@pytest.mark.parametrize(("name", "size"), [("whole", 1), ("sampler", 1), ("shards", 2)])
def test_a_resume_that_reads_another_order(name, size, tmp_path):
    def scenario(_):
        ids(batches := CLOCKS[name](), 3)
        instep.save(tmp_path / "run.pt", batches=batches)
        instep.load(tmp_path / "run.pt", batches=(batches := CLOCKS[name]()))
        with pytest.raises(instep.InstepError, match=r"other samples(.|\n)*seed"):
            ids(batches, 1)
        batches.epoch = 1
        assert len(ids(batches, 1)) == 8

    run(scenario, size)


@pytest.mark.parametrize("batched", [False, True])
def test_a_hugging_face_map_that_draws_resumes_alike_and_starts_afresh(batched, tmp_path):
    datasets = pytest.importorskip("datasets")

    def noisy(rows):
        return {"x": rows["x"] + np.random.rand(*np.shape(rows["x"])) / 2}

    def made():
        stream = datasets.Dataset.from_dict({"x": np.arange(40.0)}).to_iterable_dataset(num_shards=2)
        stream = stream.map(noisy, batched=batched, batch_size=15)
        return instep.Batches(stream, 4, parts=2, seed=0, collate_fn=lambda rows: torch.tensor([r["x"] for r in rows]))

    def scenario(_):
        whole, first = ids(made()), ids(batches := made(), 3)
        instep.save(tmp_path / "run.pt", batches=batches)
        instep.load(tmp_path / "run.pt", batches=(batches := made()))
        assert first + ids(batches) == whole and len(whole) == 40
        batches.epoch = 0
        assert ids(batches) == whole

    run(scenario)


def shards_of(*lengths):
    return lambda index, _: iter(range([*lengths][index]))


@pytest.mark.parametrize(
    ("made", "phrase"),
    [
        (lambda: instep.Batches(shards_of(9, 9), 1), "batch_size is 1"),
        (lambda: instep.Batches(shards_of(60, 60), 7, drop_last=True), "drop_last would lose"),
        (lambda: instep.Batches(shards_of(0, 60), 8, drop_last=True), "drop_last would lose"),
        (lambda: instep.Batches(shards_of(0, 0), 8), "epoch 0 has no batch"),
        (lambda: instep.Batches(range(9), 8, sampler=[1, 2], drop_last=True), "epoch 0 has no batch"),
        (lambda: instep.Batches(shards_of(9, 9, 9), 8, parts=4), "fewer files"),
    ],
)
def test_what_would_lose_samples_is_refused_on_all_ranks(made, phrase):
    assert_raised(launch(lambda _: ids(made())), instep.InstepError, phrase)


def test_drop_last_drops_less_than_a_batch_of_a_stream():
    assert run(lambda _: len(ids(instep.Batches(shards_of(21, 26), 8, drop_last=True)))) == [40, 40]


@pytest.mark.parametrize("then", ["nothing", "step", "zero_grad", "overflow", "the loop ends"])
def test_a_save_between_backward_and_the_step(then, tmp_path):
    def scenario(job):
        optimizer, batches = sgd(model := instep.replicate(net())), batches_of(job)
        for batch in batches:
            batch.backward(lambda x: error(model(x)) * (torch.inf if then == "overflow" else 1))
            if then != "the loop ends":
                break
        getattr(optimizer, then, int)()
        instep.save(tmp_path / "run.pt", optimizer=optimizer, batches=batches)

    results = launch(scenario)
    if then == "nothing":
        assert_raised(results, instep.InstepError, "Save after optimizer.step()")
    assert (tmp_path / "run.pt").exists() == (then != "nothing")
