"""One group's part in a sharded optimizer: who owns each parameter, and the sending of new weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from instep._engine.group import ReplicaGroup
from instep._protocol import sharding
from instep._protocol.header import Header
from instep._protocol.masks import ModelMask
from instep._tensors.kinds import is_ordinary
from instep._transport.connect import Transport


class Ownership:
    """Masks are by model. Sparse parameters and tensor subclasses get no owner, so every rank steps them."""

    _transport: Transport  # from the round before the update

    def __init__(self, group: ReplicaGroup, moves_without_gradient: bool) -> None:
        self.elsewhere: frozenset[int] = frozenset()  # the ids of the parameters that this rank must not step
        self._group, self._moves_without_gradient = group, moves_without_gradient
        self._settled_for: object = None
        self._assigned: list[ModelMask] = []
        self._ownerless: list[ModelMask] = []  # they have had no gradient yet
        self._senders = functools.lru_cache(4)(self._prepare_sending)
        self._coming: list[Callable[[], None]] = []

    def _situation(self, ids: frozenset[int]) -> object:
        return ids, [(model.number, model.specs, model.state_owners) for model in self._group.agreed.models]

    def unsettle(self) -> None:
        self._settled_for = None

    def is_outdated(self, ids: frozenset[int]) -> bool:
        """Say whether the optimizer's parameters, a model or its owners have changed since the owners were chosen."""
        return self._settled_for != self._situation(ids)

    def follow(
        self, reduced: Header, transport: Transport, ids: frozenset[int], state: dict[Tensor, Any]
    ) -> list[Tensor]:
        """Prepare for an update, in the round before it.

        If that chooses owners, return the parameters that have one.
        """
        self._transport = transport
        moving = [
            fields.stepping if self._moves_without_gradient else fields.stepping & fields.present
            for fields in reduced.models
        ]
        assigned = []
        # The round itself may have found a change in a model, of which all ranks then know.
        if (
            reduced.sharding.needs_owners
            or self.is_outdated(ids)
            or any(map(ModelMask.__and__, moving, self._ownerless))
        ):
            assigned = self._settle([fields.stepping for fields in reduced.models], moving, state)
            self._settled_for = self._situation(ids)
        self._coming = self._senders(tuple(map(ModelMask.__and__, moving, self._assigned)))
        return assigned

    def _settle(self, held: Sequence[ModelMask], moving: Sequence[ModelMask], state: dict[Tensor, Any]) -> list[Tensor]:
        """Agree on the owners, and drop the `state` that other ranks keep."""
        group, control = self._group, self._group.control
        parameters: list[Any] = [model.replica.scan.parameters() for model in group.models]
        shardable = [m.where(map(is_ordinary, m.select(own))) for m, own in zip(held, parameters, strict=True)]
        pairs = list(zip(shardable, parameters, strict=True))
        own_kept = [f"{mask.where(bool(state.get(p)) for p in mask.select(own)):x}" for mask, own in pairs]
        kept = [[ModelMask(digits, 16) for digits in theirs] for theirs in control.gather(own_kept)]
        group.set_agreed(sharding.assign(group.agreed, shardable, moving, kept))

        self._assigned, owned_by = [], dict[Tensor, int | None]()
        for agreed_model, (mask, own) in zip(group.agreed.models, pairs, strict=True):
            ranks = mask.select(agreed_model.state_owners)
            self._assigned.append(mask.where(rank is not None for rank in ranks))
            owned_by.update(zip(mask.select(own), ranks, strict=True))
        self._ownerless = list(map(ModelMask.__sub__, shardable, self._assigned))
        self.elsewhere = frozenset(id(parameter) for parameter, rank in owned_by.items() if rank != control.rank)
        for parameter in [parameter for parameter in state if id(parameter) in self.elsewhere]:
            del state[parameter]
        self._senders.cache_clear()
        return [parameter for parameter, rank in owned_by.items() if rank is not None]

    def send_weights(self) -> None:
        with self._group.collective_scope():
            for send in self._coming:
                send()

    def _prepare_sending(self, masks: Sequence[ModelMask]) -> list[Callable[[], None]]:
        """A call for each device and dtype, in an order that is the same on all ranks."""
        kinds: dict[object, list[tuple[Tensor, Sequence[int] | None, int]]] = {}
        for model, agreed_model, mask in zip(self._group.models, self._group.agreed.models, masks, strict=True):
            parameters = model.replica.scan.parameters()
            for position in mask.positions():
                parameter, spec, owner = (
                    parameters[position],
                    agreed_model.specs[position],
                    agreed_model.state_owners[position],
                )
                assert parameter is not None and owner is not None
                kinds.setdefault((spec.place, parameter.dtype), []).append((parameter, spec.order, owner))
        return [self._sender(*zip(*entries, strict=True)) for entries in kinds.values()]

    def _sender(
        self, weights: Sequence[Tensor], orders: Sequence[Sequence[int] | None], ranks: Sequence[int]
    ) -> Callable[[], None]:
        transport, clock = self._transport, self._group.clock
        reordered: Mapping[int, Sequence[int]] = {index: order for index, order in enumerate(orders) if order}

        def as_rank_0_holds_them() -> list[Tensor]:
            views = list(weights)
            for index, order in reordered.items():
                views[index] = views[index].permute(*order)
            return views

        shapes = [view.shape for view in as_rank_0_holds_them()]
        publish = transport.data.publisher(shapes, weights[0].dtype, weights[0].device, ranks)
        own_bytes = sum(w.nbytes for w, rank in zip(weights, ranks, strict=True) if rank == transport.control.rank)

        def send() -> None:
            views = as_rank_0_holds_them()
            dense = list(map(Tensor.contiguous, views))
            publish(dense)
            for view, copy in zip(views, dense, strict=True):
                if copy is not view:
                    view.copy_(copy)
            clock.count_bytes(own_bytes)

        return send
