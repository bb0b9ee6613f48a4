"""Turns any optimizer into a sharded one, by hooks on the instance.

Each parameter has an owner, the one rank that steps it and keeps its state. For the time of the update, the optimizer's
`param_groups` hold only this rank's parameters. Afterwards they are restored, and the owners send out the new weights.
So the script, and its schedulers, always see the whole optimizer. Only `state_dict` and pickling would show that some
state is missing, and they raise.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from instep._engine.gradients.request import SyncRequest
from instep._engine.group import ReplicaGroup
from instep._engine.sharding.ownership import ShardOwnership
from instep._protocol.header import Header
from instep._protocol.must_match import MustMatch, digest
from instep._protocol.sharding import ShardingFields
from instep._torch.autograd import disable_compile
from instep._torch.optim import (
    call_on_step_error,
    in_recursive_step,
    parameters_of,
    plain_hyperparameters,
    register_first_post_hook,
)
from instep._torch.timings import Activity
from instep._transport.connect import Transport
from instep._utils.errors import InstepError, pluralise

_ATTRIBUTE = "_instep_shard"
_sharded_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def shard_of(thing: object) -> OptimizerShard | None:
    """Return the shard of a sharded optimizer, and None for anything else."""
    # A wrapper of an optimizer may pass `getattr` on to the inner one.
    return vars(thing).get(_ATTRIBUTE) if isinstance(thing, Optimizer) else None


def all_sharded() -> list[Optimizer]:
    """List the sharded optimizers in the order of their sharding, which is the same on all ranks."""
    return list(_sharded_optimizers.values())


class OptimizerShard:
    """This rank's side of one sharded optimizer. It is stored on the optimizer, and holds no reference back.

    `moves_without_gradient` says that a step changes even the parameters whose `.grad` is None.
    """

    def __init__(self, optimizer: Optimizer, moves_without_gradient: bool) -> None:
        self.consolidated_state: dict[int, Any] | None = (
            None  # the whole state, from `consolidate_state_dict` to the next step
        )
        self._name, self._moves_without_gradient = type(optimizer).__name__, moves_without_gradient
        self._ownerships: dict[ReplicaGroup, ShardOwnership] = {}
        self._sharded: dict[int, Tensor] = {}  # by id: the parameters whose state only some ranks have
        self._allows_partial_state = False
        self._full_lists: list[tuple[dict[str, Any], dict[str, Any]]] = []  # in an update: what each param group held
        vars(optimizer).update({_ATTRIBUTE: self, "__getstate__": _GuardedGetState(optimizer, self)})
        _sharded_optimizers[id(optimizer)] = optimizer
        call_on_step_error(optimizer, self._on_step_error)
        register_first_post_hook(optimizer, self._after_update)
        optimizer.register_state_dict_pre_hook(self.refuse_if_partial, prepend=True)
        optimizer.register_state_dict_post_hook(self._with_consolidated_state, prepend=True)
        optimizer.register_load_state_dict_post_hook(lambda _: self.after_state_replaced(()), prepend=True)

    # The step

    def begin_step(
        self, optimizer: Optimizer, groups: Collection[ReplicaGroup], replicated_ids: frozenset[int]
    ) -> None:
        """Prepare for a step that syncs the parameters with these ids, in these groups.

        Raise if it would update another parameter, of which this rank may not have the state.
        """
        self.consolidated_state = None
        if local_ids := self._sharded.keys() - replicated_ids:
            local_ids &= set(map(id, parameters_of(optimizer)))  # it may have been given a new head in place of an old
        if any(self._sharded[key].grad is not None for key in local_ids):
            raise InstepError(
                f"this sharded {self._name} would step on its own, inside no_sync or on a model that is no longer "
                "replicated, but its state is spread over the ranks.\nUse an optimizer that is not sharded for that. "
                "instep.save and instep.load carry the state over."
            )
        self._ownerships = {
            group: self._ownerships.get(group) or ShardOwnership(group, self._moves_without_gradient)
            for group in groups
            if group.control.world_size > 1
        }

    def is_sharded_over(self, group: ReplicaGroup) -> bool:
        return group in self._ownerships

    def extend_request(
        self, request: SyncRequest, optimizer: Optimizer, group: ReplicaGroup, replicated_ids: frozenset[int]
    ) -> SyncRequest:
        """Extend the request for the sync before an update, so that it compares the optimizers and chooses owners."""
        ownership, description = self._ownerships[group], self._describe(optimizer, replicated_ids)
        # The lowest bit tells it from the 0 that an unsharded optimizer sends.
        must_match = MustMatch.of(digest(description) << 2 | self._moves_without_gradient << 1 | 1)

        def prepare_update(reduced: Header, transport: Transport) -> None:
            if with_owner := ownership.prepare_update(reduced, transport, replicated_ids, optimizer.state):
                held = set(map(id, parameters_of(optimizer)))
                self._sharded = {id(each): each for each in (*self._sharded.values(), *with_owner) if id(each) in held}

        header = request.header._replace(sharding=ShardingFields(must_match, ownership.is_outdated(replicated_ids)))
        return request._replace(doing=f"step of a {description}", header=header, before_commit=prepare_update)

    def _describe(self, optimizer: Optimizer, ids: frozenset[int]) -> str:
        """Describe what must be the same in all ranks' optimizers.

        The drift check could not find a difference, since every rank gets the owners' weights.
        """
        param_groups = (each for each in optimizer.param_groups if not ids.isdisjoint(map(id, each["params"])))
        settings = [plain_hyperparameters(optimizer, param_group) for param_group in param_groups]
        text = f"lr {settings[0].get('lr')}, settings {digest(repr(settings)):08x}"
        if self.has_full_state:
            count = sum(bool(optimizer.state.get(each)) for each in parameters_of(optimizer) if id(each) in ids)
            text += f", given the state of {pluralise(count, 'parameter')}"
        return f"sharded {self._name} ({text})"

    def hide_unowned_parameters(self, optimizer: Optimizer) -> None:
        """Take the parameters that this rank must not step out of the optimizer's `param_groups`."""
        unowned_ids = frozenset[int]().union(*(ownership.unowned_ids for ownership in self._ownerships.values()))
        for param_group in optimizer.param_groups:
            stays = [id(parameter) not in unowned_ids for parameter in param_group["params"]]
            lists: dict[str, Any] = {key: param_group[key] for key in ("params", "param_names") if key in param_group}
            self._full_lists.append((param_group, lists))
            param_group.update({key: list(itertools.compress(items, stays)) for key, items in lists.items()})

    def restore_parameters(self) -> None:
        """Put back the parameters that were taken out of the optimizer's `param_groups`."""
        while self._full_lists:
            param_group, lists = self._full_lists.pop()
            param_group.update(lists)

    @disable_compile
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        """Send out the new weights. This is the first post-hook, since the user's own may read them."""
        if self._full_lists and not in_recursive_step(optimizer):
            self.restore_parameters()
            for group, ownership in self._ownerships.items():
                with group.clock.timed(Activity.TRANSFER, "instep.send_weights"):
                    ownership.send_weights()

    def _on_step_error(self, error: BaseException) -> None:
        """If the update itself has raised, tell the other ranks not to wait for this one's weights."""
        if self._full_lists:
            for group in self._ownerships:
                group.abandon(error)
        self.restore_parameters()

    # The state

    @property
    def has_full_state(self) -> bool:
        """Whether this rank has all the state, as it does until the first step, and after `load_state_dict`."""
        return not self._sharded

    def sharded_parameters(self) -> list[Tensor]:
        """List the parameters whose state only some ranks have."""
        return list(self._sharded.values())

    def after_state_replaced(self, spread: Collection[Tensor]) -> None:
        """Record that the optimizer's state has been replaced. This rank has it all, except for these parameters."""
        self._sharded, self.consolidated_state = {id(parameter): parameter for parameter in spread}, None
        for ownership in self._ownerships.values():
            ownership.invalidate()

    def _with_consolidated_state(self, _: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        return state_dict if self.consolidated_state is None else state_dict | {"state": self.consolidated_state}

    def refuse_if_partial(self, optimizer: Optimizer | None = None) -> None:
        """Raise if a `state_dict` of the `optimizer` would lack some state.

        With no argument, ask the same of a pickle, which would not hold the consolidated state.
        """
        is_consolidated = optimizer is not None and self.consolidated_state is not None
        if not (self.has_full_state or self._allows_partial_state or is_consolidated):
            raise InstepError(
                f"this {self._name} is sharded, so this rank has only a shard of its state.\n"
                "Call instep.save(path, optimizer=optimizer) on every rank. The file holds the whole state, "
                "in the plain optimizer's form. Or call optimizer.consolidate_state_dict() on every rank, "
                "and then state_dict() on rank 0."
            )

    @contextlib.contextmanager
    def allow_partial_state(self) -> Iterator[None]:
        """Let `state_dict` return just this rank's shard, for `instep.save`."""
        before, self._allows_partial_state = self._allows_partial_state, True
        try:
            yield
        finally:
            self._allows_partial_state = before


class _GuardedGetState:
    """Takes the place of an optimizer's `__getstate__`, through which a pickle or a copy would bypass `state_dict`."""

    def __init__(self, optimizer: Optimizer, shard: OptimizerShard) -> None:
        self._optimizer, self._shard = weakref.ref(optimizer), shard

    def __call__(self) -> dict[str, Any]:
        self._shard.refuse_if_partial()
        optimizer = self._optimizer()
        assert optimizer is not None
        return type(optimizer).__getstate__(optimizer)
