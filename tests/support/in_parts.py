"""Holds a script on `Batches` against plain PyTorch, where one process accumulates over the same parts."""

import pytest
import torch

import instep
from support.ranks import assert_matches_one_process, data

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
    """By default the last batch has one row, so only one rank has a part of it."""
    everything = data(0, 0, rows, 3) + 1
    if job.is_reference:
        return [PlainBatch(whole, parts or 1) for whole in everything.split(size)]
    return instep.Batches(everything.cpu(), size, parts=parts, device=everything.device, **options)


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
