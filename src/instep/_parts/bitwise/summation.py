"""Adds up the gradients of a bitwise batch. After each part, they move from `.grad` into the tree of sums."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not

import torch
from torch import Tensor

from instep._engine.gradients import dense
from instep._engine.managed_model import ManagedModel
from instep._engine.model.gradient_state import GradientSnapshot
from instep._engine.model.replica import Replica
from instep._parts.bitwise import across_ranks, conditions
from instep._parts.bitwise.tree import TreeSum
from instep._parts.part import Assignment
from instep._parts.summation import Summation
from instep._protocol.masks import ModelMask
from instep._tensors.kinds import is_plain_dense
from instep._torch.tensors import foreach_add_, get_gradients, set_gradients
from instep._transport.connect import Transport
from instep._utils.errors import format_list

Gradients = dict[int, Tensor]  # by the ids of their parameters


def _add(left: Gradients, right: Gradients) -> Gradients:
    if common := list(filter(left.__contains__, right)):
        foreach_add_(list(map(left.__getitem__, common)), list(map(right.__getitem__, common)))
    return right | left


class _EarlierGradients:
    """Sets aside the gradients that a model had before the loop. The batch's sum is added to them as one term."""

    def __init__(self, replica: Replica) -> None:
        now = replica.read_gradients()
        self._replica, self._names, self._gradient_state = replica, replica.names, copy.copy(replica.gradient_state)
        self._present, self._gradients = now.present, now.select(now.present)
        self._parameters: list[Tensor] = now.present.select(now.parameters)  # type: ignore[arg-type]
        set_gradients(self._parameters, repeat(None))

    def put_back(self) -> None:
        """Add what is in `.grad` now to the gradients that were set aside, and make those `.grad` again."""
        sums = get_gradients(self._parameters)
        has_sum = list(map(is_not, sums, repeat(None)))
        if any(has_sum):
            foreach_add_(list(compress(self._gradients, has_sum)), list(compress(sums, has_sum)))  # type: ignore[arg-type]
        set_gradients(self._parameters, self._gradients)
        # Otherwise they would all count as edited by the script, and the step would wait for their checksums.
        if self._present and self._replica.names is self._names:
            snapshot = GradientSnapshot(self._replica.scan.parameters())
            self._replica.gradient_state.restore_from(self._gradient_state, self._present, snapshot)


class BitwiseSummation(Summation):
    """Adds up the parts of one loop in the order of the tree."""

    is_exact = True

    def __init__(self, assignment: Assignment, rank: int, numbers: Sequence[int], trains: bool) -> None:
        """`numbers` are those of the parts that this rank runs. `trains` is false for `batch.map`."""
        self._assignment, self._rank, self._numbers, self._trains = assignment, rank, numbers, trains
        self._models: Sequence[ManagedModel] = ()
        self._earlier: list[_EarlierGradients] = []
        self._parameters: dict[int, Tensor] = {}  # that any part has reached
        self._sums, self._next_numbers = TreeSum(assignment[-1], assignment[rank], _add), iter(numbers)

    def begin(self, models: Sequence[ManagedModel], others: Sequence[ManagedModel]) -> None:
        if self._trains:
            conditions.check_models(models, others)
            self._models, self._earlier = models, [_EarlierGradients(model.replica) for model in models]

    @torch.no_grad()
    def end_part(self) -> None:
        own: Gradients = {}
        for model in self._models:
            own |= self._take_from(model)
        self._sums.push_part(next(self._next_numbers), own or None)

    def _take_from(self, model: ManagedModel) -> Gradients:
        """Remove a part's gradients from the model, and return them as tensors that can be added to in place."""
        replica = model.replica
        now = GradientSnapshot(replica.scan.parameters())
        if replica.changed:  # so the agreed specs no longer describe it
            irregular = now.present - now.present.where(map(is_plain_dense, now.select(now.present)))
            taken = [gradient.clone() for gradient in now.select(now.present)]
        else:
            forms = model.dense_reducer.layouts_of(now.select(now.present), now.present)
            model.dense_reducer.make_writable(now, now.present, dense.sharing_memory([now], {0: forms}))
            irregular, taken = forms.irregular, now.select(now.present)
        if irregular:
            names = format_list(irregular.select(replica.names))
            conditions.refuse(f"the gradient of {names} is sparse, or no plain tensor", "Use dense gradients.")
        parameters: list[Tensor] = now.present.select(now.parameters)  # type: ignore[arg-type]
        set_gradients(parameters, repeat(None))
        self._parameters.update(zip(map(id, parameters), parameters, strict=True))
        return dict(zip(map(id, parameters), taken, strict=True))

    def end_parts(self) -> None:
        """Put one of each parameter's sums in `.grad`, so that the sync finds it written, with room for the total."""
        self._sums.skip_to(self._assignment[self._rank + 1])
        for sums in filter(None, self._sums.values):
            set_gradients(map(self._parameters.__getitem__, sums), sums.values())
        for model in self._models:
            model.replica.gradient_state.mark_all_pending(GradientSnapshot(model.replica.scan.parameters()))

    def add_gradients(
        self, transport: Transport, model: ManagedModel, now: GradientSnapshot, wanted: ModelMask
    ) -> None:
        if transport.link is None:
            return
        reducer, tables = model.dense_reducer, wanted & model.table_reducer.tables
        add_up = functools.partial(across_ranks.add_up, transport.data, self._assignment)

        def rows_and_targets(mask: ModelMask) -> tuple[list[across_ranks.Row], Sequence[Tensor]]:
            keys = list(map(id, mask.select(now.parameters)))
            rows = [reducer.in_memory_order(list(map((sums or {}).get, keys)), mask) for sums in self._sums.values]
            return rows, reducer.in_memory_order(now.select(mask), mask)

        # A table's blocks are left out only if they are +0.0 in every term, and so in the sum too: no bit changes.
        for mask in reducer.by_device_and_dtype(tables):
            model.table_reducer.reduce(mask, *rows_and_targets(mask), add_up)
        for mask in reducer.by_device_and_dtype(wanted - tables):
            add_up(*rows_and_targets(mask))

    @torch.no_grad()
    def close(self, is_done: bool) -> None:
        earlier, self._earlier, self._sums.values = self._earlier, [], []
        for model in () if is_done else self._models:
            set_gradients(model.replica.named_parameters().values(), repeat(None))
        for each in earlier:
            each.put_back()
        self._models = ()

    def add_up(self, transport: Transport, rows: Sequence[Tensor | None], zeros: Tensor) -> Tensor:
        own = TreeSum[Tensor](self._assignment[-1], self._assignment[self._rank], torch.add)
        for number, row in zip(self._numbers, rows, strict=False):
            own.push_part(number, row)
        own.skip_to(self._assignment[self._rank + 1])
        total = torch.empty_like(zeros)
        across_ranks.add_up(transport.data, self._assignment, [[value] for value in own.values], [total])
        return total
