"""`device=` copies plain tensors through pinned memory, and everything else as it would without."""

import collections

import pytest
import torch
from torch.overrides import TorchFunctionMode

import instep
from instep._parts.to_device import move_to_device
from support import platforms
from support.ranks import run

on_accelerators = pytest.mark.devices("sim", "cuda")


class PinnedCopies(TorchFunctionMode):
    """Records the pinned memory that is asked for. On the simulator, `is_pinned` alone is true of every tensor."""

    def __init__(self, has_room=True):
        super().__init__()
        self.pinned, self.refused, self.sent, self.has_room = [], [], [], has_room

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.is_pinned and platforms.current.name == "sim":
            return any(args[0] is each for each in self.pinned)
        if func is torch.Tensor.to and kwargs.get("non_blocking"):
            self.sent.append(args[0].is_cpu and self.__torch_function__(torch.Tensor.is_pinned, (), args[:1]))
        if kwargs.get("pin_memory") and not self.has_room:
            self.refused.append(args[0].shape)
            raise torch.OutOfMemoryError("no pinned memory")
        result = func(*args, **kwargs)
        self.pinned += [result] if kwargs.get("pin_memory") else []
        return result


class Encoding(collections.UserDict):
    """Moves itself in place, as Hugging Face's `BatchEncoding` does."""

    def to(self, device, *, non_blocking=False):
        self.data["ids"] = self.data["ids"].to(device, non_blocking=non_blocking)
        return self


class Custom:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        raise AssertionError("only pin_memory=True calls this")


class Tagged(torch.Tensor):
    pass


def grid(*shape):
    return torch.arange(torch.Size(shape).numel(), device="cpu").double().reshape(shape)


def parts_as_moved(rows, has_room=True, **options):
    """Return each part's data on the device, with the record of the copies."""
    moved = []
    batch = next(iter(instep.Batches(rows, 4, parts=2, device=instep.init().device, **options)))
    with PinnedCopies(has_room) as copies:
        batch.map(moved.append)
    return moved, copies


@on_accelerators
@pytest.mark.parametrize("rows", [grid(4, 3), lambda index, count: iter(grid(4, 3).chunk(count)[index])])
def test_parts_are_sent_from_pinned_memory(rows):
    def scenario(_):
        moved, copies = parts_as_moved(rows)
        assert copies.sent == [True, True] and not moved[0].is_cpu
        assert torch.cat(moved).tolist() == grid(4, 3).tolist()

    run(scenario, 1)


@on_accelerators
@pytest.mark.parametrize("why", [{"has_room": False}, {"pin_memory": False}])
def test_without_pinned_memory_parts_are_sent_from_pageable_memory(why):
    def scenario(_):
        moved, copies = parts_as_moved(grid(4, 3), **why)
        assert copies.sent == [False, False] and torch.cat(moved).tolist() == grid(4, 3).tolist()

    run(scenario, 1)


@on_accelerators
def test_views_pin_their_elements_alone_and_arrive_as_without_pinning():
    def scenario(_):
        device = instep.init().device
        channels_last = grid(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        for view in (grid(1000, 1000)[:, :2], grid(1, 3).expand(5, 3), grid(3, 4).t(), channels_last, grid(), grid(0)):
            with PinnedCopies() as copies:
                moved = move_to_device(view, device)
            assert [each.untyped_storage().nbytes() for each in copies.pinned] == [view.nbytes]
            assert moved.tolist() == view.tolist() and moved.stride() == view.to(device).stride()

    run(scenario, 1)


@on_accelerators
def test_other_tensors_are_not_pinned():
    def scenario(_):
        device = instep.init().device
        leaf, on_device = grid(3).requires_grad_(), grid(3).to(device)
        with PinnedCopies() as copies:
            moved = move_to_device([leaf, on_device, grid(3).as_subclass(Tagged)], device)
            assert move_to_device(grid(3), torch.device("cpu")).is_cpu
        assert not copies.pinned and moved[0].requires_grad and moved[1] is on_device and type(moved[2]) is Tagged

    run(scenario, 1)


@pytest.mark.devices("cpu")
def test_what_cannot_be_pinned_is_left_as_it_is(monkeypatch):
    """The simulator has none of these tensors, so the meta device poses as the accelerator."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    huge, small = torch.zeros(1).expand(1 << 29), torch.zeros(2)
    with PinnedCopies(has_room=False) as copies:
        moved = move_to_device([huge, torch.eye(3).to_sparse(), small], torch.device("meta"))
    assert copies.refused == [small.shape] and moved[0].shape == huge.shape and moved[1].is_sparse


@on_accelerators
def test_batch_classes_are_pinned_without_their_own_method():
    def scenario(_):
        encoding, custom = Encoding(ids=grid(3), text=["a"]), Custom(grid(2))
        with PinnedCopies() as copies:
            moved = move_to_device((encoding, custom), instep.init().device)
        assert copies.sent == [True, True] and list(map(type, moved)) == [Encoding, Custom]
        assert (moved[0]["ids"].tolist(), moved[0]["text"], moved[1].x.tolist()) == ([0, 1, 2], ["a"], [0, 1])
        assert encoding["ids"].is_cpu and custom.x.is_cpu

    run(scenario, 1)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("device", "blocks"), [("mps", True), ("cpu", True), ("cuda", False)])
def test_copies_to_mps_and_the_cpu_block(device, blocks):
    class Recorded(torch.Tensor):
        def to(self, device, non_blocking=False):
            return not non_blocking

    class Movable:
        to = Recorded.to

    assert move_to_device([torch.ones(1).as_subclass(Recorded), Movable()], torch.device(device)) == [blocks] * 2
