"""Code that takes a batch for its data, or `Batches` for a dataset, gets an error that says what to write."""

import copy
import operator

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import instep
from support.ranks import alone, run

READS = [
    list,
    len,
    dict,
    lambda batch: batch[0],
    lambda batch: batch["input_ids"],
    lambda batch: operator.setitem(batch, "labels", 0),
    lambda batch: "labels" in batch,
    lambda batch: dict(**batch),
    lambda batch: max(*batch),
    lambda batch: batch.to("cpu"),
    lambda batch: batch.cuda(),
    lambda batch: batch.items(),
    lambda batch: batch.input_ids,
    lambda batch: nn.Linear(3, 3)(batch),
    lambda batch: torch.cat([batch, batch]),
]


def test_each_way_to_read_a_batch_says_what_to_write_and_leaves_it_usable():
    def scenario(_):
        batch = next(iter(instep.Batches(torch.arange(6), 6, parts=3)))
        for each in (batch, batch.zip(batch)):
            for read in READS:
                with pytest.raises(instep.InstepError, match=r"(?s)loss = batch\.backward.*Lightning.*Trainer"):
                    read(each)
        assert batch and not hasattr(batch, "to") and copy.copy(batch).size == 6
        return batch.map(lambda x: x).tolist()

    assert run(scenario) == [list(range(6))] * 2


def test_batches_are_refused_as_a_dataset():
    def scenario(_):
        batches = instep.Batches(torch.arange(6), 2)
        loaders = DataLoader(batches), DataLoader(batches, None), DataLoader(Subset(batches, [0]), num_workers=1)
        for loader in (*loaders, instep.Batches(batches, 2)):
            with pytest.raises(TypeError, match=r"(?s)instep.Batches cannot be indexed.*for batch in batches"):
                next(iter(loader))
        return batches.step

    assert alone(scenario) == 0


def test_an_attribute_error_in_count_is_not_hidden():
    def scenario(_):
        batch = next(iter(instep.Batches(torch.arange(6), 6, count=lambda part: part.labels)))
        for use in (lambda: batch.count, lambda: batch.backward(torch.sum)):
            with pytest.raises(AttributeError, match="'Tensor' object has no attribute 'labels'"):
                use()

    run(scenario)


def test_a_compiled_step_may_take_a_batch():
    def scenario(_):
        model = instep.replicate(nn.Linear(1, 1, bias=False))
        step = torch.compile(lambda batch: batch.size * batch.backward(lambda x: model(x).mean()), backend="eager")
        for batch in instep.Batches(torch.arange(8.0)[:, None], 4, parts=2):
            step(batch)
        return model.weight.grad.item()

    assert run(scenario) == [1.5 + 5.5] * 2
