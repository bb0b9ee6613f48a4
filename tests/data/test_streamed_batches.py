"""Streams, samplers and counts give the run of one process, on any number of ranks and across a resume."""

import itertools
import json
import random
import tarfile
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import instep
from instep._data.layout import BatchSizes
from support.in_parts import own_parts
from support.ranks import alone, assert_raised, data, error, launch, net, run, sgd
from support.streams import ROWS, Resumable

pytestmark = pytest.mark.devices("cpu")


def noisy(index, count):
    """Open shards that end at different times. One is empty."""
    rows = iter(ROWS[index::count][: 4 * index])
    while buffer := list(itertools.islice(rows, 5)):
        random.shuffle(buffer)
        yield from (row + torch.randn(3) + np.random.rand() for row in buffer)


class Whole(IterableDataset):
    def __iter__(self):
        return (row + torch.randn(3) for row in ROWS[:47])


class Budget:
    def __iter__(self):
        order = random.sample(range(60), 60)
        while order:
            yield [order.pop() for _ in range(min(len(order), random.randint(1, 5)))]


SOURCES = {
    "shards": lambda **options: instep.Batches(noisy, 10, parts=5, **options),
    "with a state": lambda **options: instep.Batches(Resumable, 10, parts=4, **options),
    "iterable": lambda **options: instep.Batches(Whole(), 9, parts=4, **options),
    "sampler": lambda **options: instep.Batches(
        ROWS, 9, parts=4, sampler=WeightedRandomSampler(range(60), 47), **options
    ),
    "batch sampler": lambda **options: instep.Batches(ROWS, parts=4, batch_sampler=Budget(), **options),
    "dataset": lambda **options: instep.Batches(ROWS, 9, parts=4, shuffle=True, **options),
}


def training(make, path, stop_after=None, **options):
    def scenario(_):
        instep.init(seed=3)
        model, batches = instep.replicate(net()), make(count=lambda x: (x > 0).sum() + 1, **options)
        state = {"model": model, "optimizer": (optimizer := sgd(model)), "batches": batches}
        sizes = instep.load(path, missing_ok=True, sizes=[], **state)["sizes"]
        while batches.epoch < 2:
            for batch in batches:
                optimizer.zero_grad()
                batch.backward(lambda x: error(model(F.dropout(x, 0.2))))
                optimizer.step()
                sizes.append(batch.size)
                if len(sizes) == 2 and batches.batch_size:
                    batches.batch_size += 3
                if len(sizes) == stop_after:
                    return instep.save(path, sizes=sizes, **state)
        return model.state_dict(), sizes

    return scenario


def assert_resumes_alike(make, folder, samples):
    expected = alone(training(make, folder / "none.pt"))
    assert sum(expected[1]) == 2 * samples
    run(training(make, folder / "run.pt", stop_after=3, num_workers=2), 2)
    for result in run(training(make, folder / "run.pt"), 3):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("name", "samples"), list(zip(SOURCES, [36, 60, 47, 47, 60, 60], strict=True)))
@pytest.mark.quick(4)
def test_a_ramp_and_a_resume_on_other_ranks_and_workers_change_nothing(name, samples, transport, tmp_path):
    assert_resumes_alike(SOURCES[name], tmp_path, samples)


@pytest.mark.slow
def test_more_ranks_than_shards_that_have_data(transport, tmp_path):
    make = SOURCES["shards"]
    expected = alone(training(make, tmp_path / "none.pt"))
    torch.testing.assert_close(run(training(make, tmp_path / "none.pt"), 6)[0], expected, rtol=0, atol=1e-9)


def test_a_shard_with_a_state_is_not_read_again(tmp_path):
    def opened(index, count):
        (shard := Resumable(index, count)).may_start = False
        return shard

    def scenario(_):
        instep.load(tmp_path / "run.pt", batches=(batches := instep.Batches(opened, 10, parts=4)))
        return sum(len(x) for batch in batches for x in own_parts(batch))

    run(training(SOURCES["with a state"], tmp_path / "run.pt", stop_after=1), 2)
    assert sum(run(scenario, 3)) == 50


def test_each_save_has_the_latest_positions_of_all_ranks(tmp_path):
    def scenario(_):
        batches, saved = instep.Batches(Resumable, 4, parts=4), []
        for batch in itertools.islice(batches, 3):
            batch.map(len)
            instep.save(tmp_path / "run.pt", batches=batches)
            saved.append([position["batch"] for position in batches.state_dict()["places"].values()])
        return saved

    assert run(scenario, 3) == [[[1] * 4, [2] * 4, [3] * 4]] * 3


def test_a_long_way_to_the_position_shows_progress(monkeypatch, capfd):
    monkeypatch.setattr("instep._data.stream_reader._PROGRESS_AFTER_S", 0)

    def scenario(_):
        batches = instep.Batches(lambda index, count: iter(ROWS[index::count]), 4, parts=2)
        batches.load_state_dict(batches.state_dict() | {"batch": 10})
        return sum(len(x) for batch in batches for x in own_parts(batch))

    assert sum(run(scenario)) == 20
    assert capfd.readouterr().err.count("reading the stream up to its position") == 1


def test_a_peek_before_the_batch_size_is_set_leaves_no_wrong_position():
    def scenario(_):
        batches, resumed = instep.Batches(Resumable, 4, parts=2), instep.Batches(Resumable, 4, parts=2)
        next(iter(batches))
        batches.batch_size = 10
        taken = sum(len(x) for x in own_parts(next(iter(batches))))
        resumed.load_state_dict(batches.state_dict())
        return taken, sum(len(x) for batch in resumed for x in own_parts(batch))

    assert alone(scenario) == (10, 50)


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.quick(1)
def test_hugging_face_streams_that_are_mixed(shuffles, tmp_path):
    datasets = pytest.importorskip("datasets")
    for number, rows in enumerate(ROWS.split(10)):
        (tmp_path / f"{number}.jsonl").write_text("\n".join(json.dumps({"x": row}) for row in rows.tolist()))

    def opened(index, count):
        files = [[str(tmp_path / f"{number}.jsonl") for number in range(first, 6, 2)] for first in (0, 1)]
        streams = [datasets.load_dataset("json", data_files=own, split="train", streaming=True) for own in files]
        mixed = datasets.interleave_datasets([stream.shard(count, index) for stream in streams])
        return mixed.shuffle(seed=0, buffer_size=7) if shuffles else mixed

    def make(**options):
        return instep.Batches(
            opened, 9, parts=3, collate_fn=lambda items: torch.tensor([i["x"] for i in items]), **options
        )

    datasets.config.HF_HUB_OFFLINE = True
    assert_resumes_alike(make, tmp_path, 57)  # a mix ends with the first of its streams


def test_webdataset_does_not_cut_a_shard_again(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    for number, rows in enumerate(ROWS.split(10)):
        with tarfile.open(tmp_path / f"{number}.tar", "w") as archive:
            for index, row in enumerate(rows.tolist()):
                (file := tmp_path / f"{number}-{index}.json").write_text(json.dumps(row))
                archive.add(file, file.name)

    def opened(index, count):
        warnings.simplefilter("ignore", ResourceWarning)
        shards = [str(tmp_path / f"{number}.tar") for number in range(index, 6, count)]
        items = webdataset.WebDataset(shards, shardshuffle=False).shuffle(7, seed=1)
        return items.map(lambda item: torch.tensor(json.loads(item["json"])))

    assert_resumes_alike(lambda **options: instep.Batches(opened, 9, parts=3, **options), tmp_path, 60)


def test_loops_that_are_broken_off_go_on_in_an_endless_stream_without_opening_it_again():
    def scenario(_):
        opened = []
        batches = instep.Batches(lambda index, count: opened.append(index) or itertools.count(index, count), 4, parts=2)
        next(iter(batches))
        return [
            x.tolist() for _ in range(3) for batch in itertools.islice(batches, 1) for x in own_parts(batch)
        ], opened

    assert run(scenario) == [([[0, 2], [4, 6], [8, 10]], [0]), ([[1, 3], [5, 7], [9, 11]], [1])]


@pytest.mark.parametrize("seed", range(20))
def test_a_ramp_cuts_the_samples_as_counting_them_does(seed):
    draw, sizes = random.Random(seed), BatchSizes(((0, 3),))
    for batch in sorted(draw.sample(range(12), 3)):
        sizes = sizes.changed(batch, draw.randint(1, 9))
    ends, samples = list(itertools.accumulate(map(sizes.of, range(99)))), draw.randint(1, 60)
    assert [sizes.samples_before(batch + 1) for batch in range(99)] == ends
    assert sizes.batches_for(samples, drop_last=True) == sum(end <= samples for end in ends)
    assert sizes.batches_for(samples, drop_last=False) == sum(end < samples for end in ends) + 1


def test_no_sync_and_a_clip_with_a_short_last_batch(transport):
    def scenario(_):
        instep.init(seed=0)
        optimizer = sgd(model := instep.replicate(net()))
        for batch in instep.Batches(ROWS[:17], 8, parts=8):
            optimizer.zero_grad()
            with instep.no_sync():
                batch.backward(lambda x: error(model(x)))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(run(scenario, 3)[2], alone(scenario), rtol=0, atol=1e-12)


@pytest.mark.parametrize("backwards", [1, 2])
def test_rollouts_pair_with_their_parts_in_a_batch_with_fewer_parts_than_ranks(backwards, transport):
    def scenario(_):
        instep.init(seed=0)
        model = instep.replicate(net())
        optimizer = sgd(model)
        for batch in instep.Batches(ROWS[:26], 8, parts=8):
            with torch.no_grad():
                rollouts = {}
                batch.map(lambda x: rollouts.update({batch.part: model(x) + torch.randn(3)}))
            optimizer.zero_grad(set_to_none=backwards == 1)
            for power in range(1, backwards + 1):
                batch.backward(lambda x: error(model(x**power) - rollouts[batch.part]))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(run(scenario, 3)[2], alone(scenario), rtol=0, atol=1e-12)


def test_a_batch_whose_backward_failed_is_done_again_with_the_same_numbers():
    def scenario(job):
        model, batches, seen = instep.replicate(net()), instep.Batches(ROWS, 8), []

        def failing(x):
            seen.append((batch.index, torch.rand(()).item()))
            (loss := error(model(x))).register_hook(lambda gradient: gradient * (1 / job.rank))
            return loss

        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                for batch in batches:
                    batch.backward(failing)
        return seen

    assert all(first == again for first, again in run(scenario))


def test_a_stop_iteration_in_a_dataset_is_an_error():
    results = launch(lambda _: list(instep.Batches(ROWS, 4, collate_fn=lambda _: next(iter(())))))
    assert_raised(results, instep.InstepError, "raised StopIteration")


def test_objects_are_gathered_in_the_order_of_the_ranks(transport):
    def items(rank):
        return [f"é{rank}", {1: torch.arange(rank), "b": (None, b"\0", torch.tensor(0.5).bfloat16())}][: 2 * rank]

    for result in run(lambda job: repr(instep.gather_objects(items(job.rank))), 3):
        assert result == repr(items(1) + items(2))


@pytest.mark.parametrize(("splits_data", "dropout"), list(itertools.product([False, True], repeat=2)))
def test_one_seed_and_a_loader_of_ones_own_draw_a_warning_for_each_mistake(splits_data, dropout):
    def scenario(job):
        instep.init(seed=0)
        model, loader = instep.replicate(net()), iter(DataLoader(ROWS, 2, shuffle=True))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.train(
                model,
                lambda r, i: error(model(F.dropout(data(r, i) if splits_data else next(loader), 0.2, dropout))),
                15,
            )
        return [[phrase in str(each.message) for each in caught].count(True) for phrase in ("same rows", "same random")]

    assert run(scenario) == [[not splits_data, dropout]] * 2
