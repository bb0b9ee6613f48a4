"""Chooses the rank that owns each parameter of a sharded optimizer, and sends out the weights that it updates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import and_, sub
from typing import Any

from torch import Tensor

from instep._engine.group import ReplicaGroup
from instep._protocol import sharding
from instep._protocol.header import Header
from instep._protocol.masks import ModelMask
from instep._tensors.kinds import is_plain_dense
from instep._transport.connect import Transport


class ShardOwnership:
    """The owners of one optimizer's parameters within one group. Each list of masks has one for each model.

    A parameter gets an owner once it has state, or a step first updates it. Sparse parameters and tensor subclasses
    never get one, and every rank steps them.
    """

    _transport: Transport  # from the header exchange before the update

    def __init__(self, group: ReplicaGroup, moves_without_gradient: bool) -> None:
        self.unowned_ids: frozenset[int] = frozenset()  # of the parameters that this rank must not step
        self._group, self._moves_without_gradient = group, moves_without_gradient
        self._assigned_for: object = None  # the `_cache_key` when the owners were last chosen
        self._assigned: list[ModelMask] = []  # the parameters that have an owner
        self._unassigned: list[ModelMask] = []  # those that will get one with their first gradient
        self._senders_for = functools.lru_cache(4)(self._make_senders)
        self._senders: list[Callable[[], None]] = []  # for the coming update

    def _cache_key(self, ids: frozenset[int]) -> object:
        return ids, [(model.number, model.specs, model.state_owners) for model in self._group.agreed.models]

    def invalidate(self) -> None:
        """Have the next step choose the owners again."""
        self._assigned_for = None

    def is_outdated(self, ids: frozenset[int]) -> bool:
        """Say whether the optimizer's parameters, a model or its owners have changed since the owners were chosen."""
        return self._assigned_for != self._cache_key(ids)

    def prepare_update(
        self, reduced: Header, transport: Transport, ids: frozenset[int], state: dict[Tensor, Any]
    ) -> list[Tensor]:
        """Choose owners if that is needed, and prepare to send the weights. Collective.

        If owners were chosen, return all parameters that have one. `ids` and `state` are the optimizer's.
        """
        self._transport = transport
        held = [header.stepping for header in reduced.models]
        updated = held if self._moves_without_gradient else [each.stepping & each.present for each in reduced.models]
        with_owner = []
        if (
            reduced.sharding.needs_owners
            or self.is_outdated(ids)  # this very sync may have found a change in a model, of which all ranks then know
            or any(map(and_, updated, self._unassigned))
        ):
            with_owner = self._assign_owners(held, updated, state)
            self._assigned_for = self._cache_key(ids)
        self._senders = self._senders_for(tuple(map(and_, updated, self._assigned)))
        return with_owner

    def _assign_owners(
        self, held: Sequence[ModelMask], updated: Sequence[ModelMask], state: dict[Tensor, Any]
    ) -> list[Tensor]:
        """Agree on the owners, drop the `state` that other ranks keep, and return the parameters that have an owner."""
        group, control = self._group, self._group.control
        shardable: list[ModelMask] = []
        selected: list[list[Tensor]] = []  # the parameters in each of those masks
        with_state_here: list[str] = []  # masks in hexadecimal
        for model, mask in zip(group.models, held, strict=True):
            parameters: list[Any] = model.replica.scan.parameters()
            mask = mask.where(map(is_plain_dense, mask.select(parameters)))
            shardable.append(mask)
            selected.append(mask.select(parameters))
            with_state_here.append(f"{mask.where(bool(state.get(parameter)) for parameter in selected[-1]):x}")
        with_state = [[ModelMask(digits, 16) for digits in of_rank] for of_rank in control.gather(with_state_here)]
        group.set_agreed(sharding.assign(group.agreed, shardable, updated, with_state))

        owners: dict[Tensor, int | None] = {}
        self._assigned = []
        for agreed_model, mask, parameters in zip(group.agreed.models, shardable, selected, strict=True):
            ranks = mask.select(agreed_model.state_owners)
            self._assigned.append(mask.where(rank is not None for rank in ranks))
            owners.update(zip(parameters, ranks, strict=True))
        self._unassigned = list(map(sub, shardable, self._assigned))
        self.unowned_ids = frozenset(id(parameter) for parameter, rank in owners.items() if rank != control.rank)
        for parameter in [parameter for parameter in state if id(parameter) in self.unowned_ids]:
            del state[parameter]
        self._senders_for.cache_clear()
        return [parameter for parameter, rank in owners.items() if rank is not None]

    def send_weights(self) -> None:
        """Copy each updated weight from its owner to all other ranks. Collective."""
        with self._group.collective_scope():
            for send in self._senders:
                send()

    def _make_senders(self, masks: Sequence[ModelMask]) -> list[Callable[[], None]]:
        """Return a call that sends these weights for each device and dtype, in the same order on all ranks."""
        alike: dict[object, list[tuple[Tensor, Sequence[int] | None, int]]] = {}
        for model, agreed_model, mask in zip(self._group.models, self._group.agreed.models, masks, strict=True):
            parameters = model.replica.scan.parameters()
            for position in mask.positions():
                parameter, spec = parameters[position], agreed_model.specs[position]
                owner = agreed_model.state_owners[position]
                assert parameter is not None and owner is not None
                alike.setdefault((spec.place, parameter.dtype), []).append((parameter, spec.order, owner))
        return [self._make_sender(*zip(*entries, strict=True)) for entries in alike.values()]

    def _make_sender(
        self, weights: Sequence[Tensor], dim_orders: Sequence[Sequence[int] | None], owners: Sequence[int]
    ) -> Callable[[], None]:
        transport, clock = self._transport, self._group.clock
        permuted = {index: order for index, order in enumerate(dim_orders) if order}

        def in_memory_order() -> list[Tensor]:
            """Return views with the dims in the memory order of rank 0's parameters."""
            views = list(weights)
            for index, order in permuted.items():
                views[index] = views[index].permute(*order)
            return views

        shapes = [view.shape for view in in_memory_order()]
        publish = transport.data.prepare_owner_broadcast(shapes, weights[0].dtype, weights[0].device, owners)
        rank = transport.control.rank
        own_bytes = sum(weight.nbytes for weight, owner in zip(weights, owners, strict=True) if owner == rank)

        def send() -> None:
            views = in_memory_order()
            contiguous = list(map(Tensor.contiguous, views))
            publish(contiguous)
            for view, sent in zip(views, contiguous, strict=True):
                if sent is not view:
                    view.copy_(sent)
            clock.count_bytes(own_bytes)

        return send
