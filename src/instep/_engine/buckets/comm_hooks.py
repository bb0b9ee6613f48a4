"""Runs DDP communication hooks on their buckets, in place of instep's own all-reduce.

A hook uses the user's own process group, where collectives pair up in the order of their launch. So a bucket must not
start at a moment that depends on this rank's timing while anything else may use that group. Two things may:

- The bucket before it, if the hook starts one collective when another ends, as PowerSGD does. That one is waited for.
- The user's code, if it calls collectives inside the backward pass. Once that has been seen, hooks only run afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.managed_model import ManagedModel
from instep._protocol.agreed import AgreedModel
from instep._tensors import packing
from instep._tensors.kinds import dtype_from_name
from instep._transport.c10d.link import Link
from instep._transport.data import FinishFn


class CommHookRunner:
    """Runs the hooks of all models of one group. `link` is None for a rank that runs alone."""

    def __init__(self, link: Link | None) -> None:
        self._link = link
        self._in_flight: torch.futures.Future[Any] | None = None  # the next bucket must wait for this
        # The count of collectives on the user's group when this backward pass began. None once a hook has added to it.
        self._collectives_before: int | None = None
        self._backward_has_collectives = False

    def begin_backward(self) -> None:
        self._collectives_before = self._link.count_user_collectives() if self._link else None

    def end_backward(self) -> None:
        self._detect_users_collectives()
        self._collectives_before = None

    def _detect_users_collectives(self) -> None:
        if self._link is not None and self._collectives_before is not None:
            self._backward_has_collectives |= self._collectives_before != self._link.count_user_collectives()

    def may_start_early(self) -> bool:
        """Say whether a bucket can start now, before the header exchange, safely and without blocking."""
        self._detect_users_collectives()
        return not self._backward_has_collectives and (self._in_flight is None or self._in_flight.done())

    def start(
        self,
        model: ManagedModel,
        agreed_model: AgreedModel,
        index: int,
        gradients: Sequence[Tensor | None],
        factor: int,
    ) -> FinishFn:
        """Call the model's hook on a copy of bucket `index`. Return the call that waits, and writes the result.

        Both take the bucket's gradients in the order of their positions in the model, which is not the hook's order.
        A hook averages, so a caller that wants the sum passes the world size as `factor`.
        """
        assert model.comm_hook is not None
        if self._in_flight is not None and self._link is not None:
            self._link.wait_until_done(self._in_flight)
        self._collectives_before = None
        positions = agreed_model.comm_hook_buckets[index]
        given_at = {position: at for at, position in enumerate(sorted(positions))}
        in_hook_order = packing.sequence_getter([given_at[position] for position in positions])
        parameters = _parameters_at(model, positions)
        shapes = [parameter.shape for parameter in parameters]
        dtype = dtype_from_name(agreed_model.specs[positions[0]].dtype)
        flat = packing.flat_copy(in_hook_order(gradients), shapes, dtype, parameters[0].device)
        if factor != 1:
            flat.mul_(factor)
        is_last = index == len(agreed_model.comm_hook_buckets) - 1
        future = model.comm_hook.start(index, is_last, parameters, flat)
        self._in_flight = None if model.comm_hook.has_one_collective else future
        wait = future.wait if self._link is None else self._link.watch_future(future, flat.device)
        allocating_stream = packing.current_stream(flat.device)

        def finish(targets: Sequence[Tensor | None]) -> None:
            value: Any = wait()
            reduced = value[0] if isinstance(value, list | tuple) else value
            packing.copy_present(in_hook_order(targets), packing.split_into_views(reduced.reshape(-1), shapes))
            packing.release_to_stream(flat, allocating_stream)
            if self._in_flight is future:
                self._in_flight = None

        return finish


def _parameters_at(model: ManagedModel, positions: Sequence[int]) -> list[Tensor]:
    """Return a bucket's parameters. If the model has changed on this rank, return placeholders of the agreed shapes."""
    replica, reducer = model.replica, model.dense_reducer
    if not replica.changed and not replica.absent():
        return list(packing.sequence_getter(positions)(replica.scan.parameters()))
    specs = (reducer.specs[position] for position in positions)
    return [
        torch.empty((), dtype=dtype_from_name(spec.dtype), device=reducer.devices[spec.place]).expand(spec.shape or ())
        for spec in specs
    ]
