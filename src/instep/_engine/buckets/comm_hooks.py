"""Runs communication hooks on their buckets, in place of the mean.

A hook uses the user's own group, where collectives pair in the order of their launch. One that starts a
collective when another ends, as PowerSGD does, keeps that order only while nothing else is under way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.managed_model import ManagedModel
from instep._protocol.agreed import AgreedModel
from instep._tensors import packing
from instep._tensors.kinds import dtype_named
from instep._transport.c10d.link import Link
from instep._transport.data import Finish


class CommHookRunner:
    """Those of all models of a group. A rank that runs alone has no link."""

    def __init__(self, link: Link | None) -> None:
        self._link = link
        self._under_way: torch.futures.Future[Any] | None = None  # which the next bucket must follow
        self._collectives_before: int | None = None  # known from the start of a backward until a hook runs
        self._have_the_group_alone = True

    def begin_backward(self) -> None:
        self._collectives_before = self._link.users_collectives() if self._link else None

    def end_backward(self) -> None:
        self._look_for_users_collectives()
        self._collectives_before = None

    def _look_for_users_collectives(self) -> None:
        """Once backward has been seen to hold some, hooks run only after it, or the two could pair."""
        if self._link is not None and self._collectives_before is not None:
            self._have_the_group_alone &= self._collectives_before == self._link.users_collectives()

    def may_start_early(self) -> bool:
        self._look_for_users_collectives()
        return self._have_the_group_alone and (self._under_way is None or self._under_way.done())

    def start(
        self, model: ManagedModel, agreed_model: AgreedModel, index: int, chosen: Sequence[Tensor | None], factor: int
    ) -> Finish:
        """Gradients come and go in the order of their positions, which is not the bucket's.

        A hook averages. For a sum, its input is multiplied by `factor`, the number of ranks.
        """
        assert model.comm_hook is not None
        if self._under_way is not None and self._link is not None:
            self._link.wait_until_done(self._under_way)
        positions, self._collectives_before = agreed_model.comm_hook_buckets[index], None
        places = {position: place for place, position in enumerate(sorted(positions))}
        in_order = packing.picker([places[position] for position in positions])
        parameters = _parameters(model, positions)
        shapes = [parameter.shape for parameter in parameters]
        dtype = dtype_named(agreed_model.specs[positions[0]].dtype)
        flat = packing.end_to_end(in_order(chosen), shapes, dtype, parameters[0].device)
        flat = flat if factor == 1 else flat.mul_(factor)
        future = model.comm_hook.start(index, index == len(agreed_model.comm_hook_buckets) - 1, parameters, flat)
        self._under_way = None if model.comm_hook.has_one_collective else future
        result = future.wait if self._link is None else self._link.follow(future, flat.device)
        maker = packing.current_stream(flat.device)

        def finish(targets: Sequence[Tensor | None]) -> None:
            value: Any = result()
            reduced = value[0] if isinstance(value, list | tuple) else value
            packing.copy_present(in_order(targets), packing.views(reduced.reshape(-1), shapes))
            packing.give_back(flat, maker)
            if self._under_way is future:
                self._under_way = None

        return finish


def _parameters(model: ManagedModel, positions: Sequence[int]) -> list[Tensor]:
    """If the model has changed on this rank alone, likenesses of what the others have stand in for them."""
    replica, reducer = model.replica, model.dense_reducer
    if not replica.changed and not replica.absent():
        return list(packing.picker(positions)(replica.scan.parameters()))
    specs = (reducer.specs[position] for position in positions)
    return [
        torch.empty((), dtype=dtype_named(spec.dtype), device=reducer.devices[spec.place]).expand(spec.shape or ())
        for spec in specs
    ]
