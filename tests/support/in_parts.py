"""Compares a script on `Batches` with plain PyTorch, where one process accumulates over the same parts."""

import pytest
import torch

import instep
from support.ranks import assert_matches_one_process, data, net, sgd

on_both_transports = pytest.mark.parametrize(("transport", "size"), [("shm", 3), ("group", 2)], indirect=["transport"])


class PlainBatch:
    """The reference's batch. It uses nothing of instep."""

    def __init__(self, whole, parts):
        self.whole, self.size = whole, len(whole)
        self.parts = [part for part in whole.tensor_split(parts) if len(part)]

    def backward(self, function, inputs=None):
        total = torch.zeros(())
        for part in self.parts:
            if (loss := function(part)) is not None:
                share = len(part) / self.size
                (share * loss).backward(inputs=inputs)
                total += share * loss.detach()
        return total

    def map(self, function):
        return torch.cat([function(part) for part in self.parts])


def batches_of(job, rows=25, size=12, parts=4, **options):
    """Make batches for a rank or the reference. By default the last has one row, so only one rank has a part of it."""
    everything = data(0, 0, rows, 3) + 1
    if job.is_reference:
        return [PlainBatch(whole, parts or 1) for whole in everything.split(size)]
    return instep.Batches(everything.cpu(), size, parts=parts, device=everything.device, **options)


def first_batch_of(job, **options):
    return next(iter(batches_of(job, **options)))


def fit(model, batches, step, optimizer=None):
    """Take an optimizer step for each batch. `step(batch)` makes the gradients, and its results are returned."""
    optimizer, results = optimizer or sgd(model), []
    for batch in batches:
        optimizer.zero_grad()
        results.append(step(batch))
        optimizer.step()
    return results


def fit_loss(model, batches, loss_of):
    """Train with `batch.backward(loss_of)`, and return the model's state."""
    fit(model, batches, lambda batch: batch.backward(loss_of))
    return model.state_dict()


def trained(job, step, model=None, optimizer=None, **options):
    """Train on `batches_of` with `step(model, batch)`. Return the parameters and the results of `step`."""
    model = job.replicate(net()) if model is None else model
    results = fit(model, batches_of(job, **options), lambda batch: step(model, batch), optimizer)
    return [list(model.parameters()), results]


def own_parts(batch):
    """List the data of this rank's parts."""
    seen = []
    batch.map(lambda *data: seen.append(data if len(data) > 1 else data[0]))
    return seen


def like_plain_pytorch(scenario):
    @on_both_transports
    def test(transport, size):
        assert_matches_one_process(scenario, size)

    return test
