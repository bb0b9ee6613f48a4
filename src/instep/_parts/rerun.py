"""Runs the function of a part once more, with no effect on the models' buffers or on metrics."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TypeVar

import torch

from instep._engine.runtime import runtime
from instep._parts.context import LoopContext
from instep._parts.purity.tensor_search import named_tensors_in
from instep._parts.rollback import Rollback
from instep._tensors.kinds import is_lazy
from instep._torch.tensors import module_dicts

Data = TypeVar("Data")


def copy_of(data: Data) -> Data:
    """Copy a part's data, which the function may change in place."""
    # `deepcopy` alone would copy the whole storage of each view, which may be the dataset.
    return copy.deepcopy(data, {id(tensor): tensor.clone() for _, tensor in named_tensors_in(data)})


class ModelsAsFound:
    """The buffers, training modes and frozen parameters of the replicated models, as a loop over parts found them."""

    def __init__(self, loop: LoopContext) -> None:
        modules = [module for replica in runtime.replicas() for module in replica.scan.modules()]
        parameters = [each for replica in runtime.replicas() for each in replica.scan.parameters() if each is not None]
        self._flags: list[tuple[object, str, bool]] = [(module, "training", module.training) for module in modules]
        self._flags += [(each, "requires_grad", each.requires_grad) for each in parameters if not is_lazy(each)]
        # A part may not change these, or else they are caches. They can be large.
        others = (*loop.buffers.without_rule(persistent=True).values(), *loop.buffers.without_rule(False).values())
        left_alone = {id(None), *map(id, others)}
        tables = [module_dicts(module)[1] for module in dict.fromkeys(modules)]
        found = [(table, *item) for table in tables for item in table.items()]
        found = [each for each in found if id(each[2]) not in left_alone and not is_lazy(each[2])]
        self._locations = [(table, key, id(buffer)) for table, key, buffer in found]  # tied buffers share the id
        self._values = {id(buffer): buffer.detach().clone() for *_, buffer in found}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Give the models these flags and copies of these buffers. Afterwards, undo updates to them and to metrics."""
        changed = [(owner, flag, then) for owner, flag, then in self._flags if getattr(owner, flag) != then]
        real = [table[key] for table, key, _ in self._locations]
        with torch.no_grad():
            copies = {number: value.clone() for number, value in self._values.items()}
        rollback = Rollback()
        try:
            for owner, flag, then in changed:
                setattr(owner, flag, then)
            for table, key, number in self._locations:
                table[key] = copies[number]
            with rollback.recording():
                yield
        finally:
            rollback.restore()
            for (table, key, _), buffer in zip(self._locations, real, strict=True):
                table[key] = buffer
            for owner, flag, then in changed:
                setattr(owner, flag, not then)
