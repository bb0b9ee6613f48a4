"""Each epoch iterates over a copy of the user's object. Its epoch and its state must reach what is read."""

import functools
import itertools
import random
import types

import pytest
import torch
from torch.utils.data import IterableDataset

import instep
from support.ranks import run
from support.streams import ROWS, Resumable

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.usefixtures("each_transport_in_the_slow_run")]


class SharesItsAttributes(Resumable):
    """Its copy has the very same `__dict__`, as that of a Hugging Face dataset has."""

    def __setstate__(self, attributes):
        self.__dict__ = attributes

    def __iter__(self):
        self.state = state = {"position": self.position}
        for state["position"] in range(self.position + 1, len(self.rows) + 1):
            yield self.rows[state["position"] - 1]

    def state_dict(self):
        return self.state


class ReadsThrough(Resumable):
    """It is read through something that refers to the object itself, and not to a copy."""

    def __init__(self, link, index, count):
        super().__init__(index, count)
        rows = super().__iter__
        self.link = {
            "method": rows,
            "closure": lambda: rows(),
            "partial": functools.partial(rows),
            "helper": types.SimpleNamespace(owner=self),
            "generator": rows(),
            "map": map(torch.clone, rows()),
        }[link]

    def __iter__(self):
        if hasattr(self.link, "owner"):
            return Resumable.__iter__(self.link.owner)
        return self.link() if callable(self.link) else self.link


class SharesAList:
    """Its state is a list, which a helper that is not copied fills."""

    def __init__(self, index, count):
        self.rows, self.given = ROWS[index::count], []
        self.helper = types.SimpleNamespace(given=self.given)

    def __iter__(self):
        for row in self.rows[len(self.helper.given) :]:
            self.helper.given.append(0)
            yield row

    def state_dict(self):
        return {"given": list(self.given)}

    def load_state_dict(self, state):
        self.given[:] = state["given"]


@pytest.mark.parametrize("link", ["attributes", "list", "method", "closure", "partial", "helper", "generator", "map"])
def test_a_shard_that_a_copy_would_separate_from_its_state_gives_each_sample_once(link):
    def scenario(_):
        opened = {"attributes": SharesItsAttributes, "list": SharesAList}.get(
            link, functools.partial(ReadsThrough, link)
        )
        first, resumed = (instep.Batches(opened, 6, parts=3, seed=0) for _ in range(2))
        rows = [batch.map(lambda x: x) for batch in itertools.islice(first, 3)]
        resumed.load_state_dict(first.state_dict())
        return torch.cat(rows + [batch.map(lambda x: x) for batch in resumed])

    for rows in run(scenario, 2):  # each has had one number added to all its columns
        torch.testing.assert_close(rows.diff().sort(0).values, ROWS.diff().sort(0).values)


@pytest.mark.parametrize("kind", [torch.utils.data.Sampler, IterableDataset])
def test_the_epoch_reaches_a_closure_over_the_original(kind):
    class Turning(kind):
        def __init__(self):
            self.epoch, self.order = 0, lambda: [(number + self.epoch) % 8 for number in range(8)]

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(self.order())

    def scenario(_):
        source = {"dataset": Turning()} if kind is IterableDataset else {"dataset": range(8), "sampler": Turning()}
        batches = instep.Batches(**source, batch_size=4, parts=2, seed=0)
        return [torch.cat([batch.map(lambda x: x) for batch in batches]).tolist() for _ in range(3)]

    assert run(scenario, 2) == [[[(number + epoch) % 8 for number in range(8)] for epoch in range(3)]] * 2


def test_a_sampler_that_shares_a_list_with_its_dataset_still_shuffles_a_copy_of_its_own():
    class Buckets:
        def __init__(self):
            self.lengths, self.lists = [1] * 24, [[number] for number in range(24)]
            self.dataset = types.SimpleNamespace(lengths=self.lengths)

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            random.Random(self.epoch).shuffle(self.lists)
            return iter(self.lists)

    def scenario(job):
        batches = instep.Batches(range(24), batch_sampler=Buckets(), parts=4, seed=0)
        if job.rank == 0:
            next(iter(batches))
        return torch.cat([batch.map(lambda x: x) for batch in batches]).tolist()

    random.Random(0).shuffle(expected := list(range(24)))
    assert run(scenario, 2) == [expected] * 2


HUGGING_FACE = {
    "plain": lambda stream: stream,
    "map": lambda stream: stream.map(lambda row: row),
    "batched map": lambda stream: stream.map(lambda rows: rows, batched=True, batch_size=5),
    "filter": lambda stream: stream.filter(lambda row: True),
    "format": lambda stream: stream.with_format("numpy"),
    "shuffle": lambda stream: stream.shuffle(seed=0, buffer_size=5),
}


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("stage", HUGGING_FACE)
@pytest.mark.quick(6)
def test_a_hugging_face_stream_gives_each_row_once_across_a_peek_a_resume_and_a_ramp(stage, is_whole):
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": list(range(60))}).to_iterable_dataset(num_shards=3)
    change = HUGGING_FACE[stage]

    def scenario(_):
        source = change(stream) if is_whole else lambda index, count: change(stream.shard(count, index))
        first, resumed = (instep.Batches(source, 6, parts=3, seed=0) for _ in range(2))
        next(iter(first))
        rows = [batch.map(lambda part: part["x"]) for batch in itertools.islice(first, 3)]
        resumed.load_state_dict(first.state_dict())
        for batch in resumed:
            rows.append(batch.map(lambda part: part["x"]))
            resumed.batch_size = 9 if len(rows) > 5 else 6
        next_epoch = [batch.map(lambda part: part["x"]) for batch in resumed]
        return [sorted(torch.cat(each).tolist()) for each in (rows, next_epoch)]

    assert run(scenario, 2) == [[list(range(60))] * 2] * 2
