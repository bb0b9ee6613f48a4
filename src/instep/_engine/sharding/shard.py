"""A sharded optimizer. For the time of its update, its groups hold only the parameters that this rank owns."""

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
from instep._engine.sharding.ownership import Ownership
from instep._protocol.header import Header
from instep._protocol.must_match import MustMatch, digest
from instep._protocol.sharding import ShardingFields
from instep._torch.autograd import untraced
from instep._torch.optim import guard_step, in_own_step, parameters_of, plain_settings, register_first_post_hook
from instep._transport.connect import Transport
from instep._utils.errors import InstepError, counted
from instep._utils.timings import Activity

_ATTRIBUTE = "_instep_shard"
_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def shard_of(thing: object) -> OptimizerShard | None:
    """Give an optimizer's shard, if it has one. This avoids `getattr`, which a wrapper of an optimizer may pass on."""
    return vars(thing).get(_ATTRIBUTE) if isinstance(thing, Optimizer) else None


def all_sharded() -> list[Optimizer]:
    """List them in the order of their sharding, which is the same on all ranks."""
    return list(_optimizers.values())


class OptimizerShard:
    """It lives on its optimizer, and holds no reference to that."""

    def __init__(self, optimizer: Optimizer, moves_without_gradient: bool) -> None:
        self._name, self._moves_without_gradient = type(optimizer).__name__, moves_without_gradient
        self._ownerships: dict[ReplicaGroup, Ownership] = {}
        self._spread: dict[int, Tensor] = {}  # by id: the parameters whose state only some ranks have
        self.gathered: dict[int, Any] | None = None  # the whole state, from `consolidate_state_dict` to the next step
        self._may_show_a_part = False
        self._hidden: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each group, with what it held
        vars(optimizer).update({_ATTRIBUTE: self, "__getstate__": _Pickling(optimizer, self)})
        _optimizers[id(optimizer)] = optimizer
        guard_step(optimizer, self._give_up)
        register_first_post_hook(optimizer, self._after_update)
        optimizer.register_state_dict_pre_hook(self.refuse_if_partial, prepend=True)
        optimizer.register_state_dict_post_hook(self._with_gathered, prepend=True)
        optimizer.register_load_state_dict_post_hook(lambda _: self.note_new_state(spread=()), prepend=True)

    @property
    def is_whole(self) -> bool:
        """Say whether this rank has all the state.

        It has until the first step, and from `load_state_dict` to the next.
        """
        return not self._spread

    def begin_step(self, optimizer: Optimizer, groups: Collection[ReplicaGroup], followed: frozenset[int]) -> None:
        """These groups keep the `followed` parameters equal in it."""
        self.gathered = None
        if alone := self._spread.keys() - followed:
            alone &= set(map(id, parameters_of(optimizer)))  # it may have been given a new head in place of an old
        if any(self._spread[key].grad is not None for key in alone):
            raise InstepError(
                f"this sharded {self._name} would step on its own, inside no_sync or on a model that is no longer "
                "replicated, but its state is spread over the ranks.\nUse an optimizer that is not sharded for that. "
                "instep.save and instep.load carry the state over."
            )
        self._ownerships = {
            group: self._ownerships.get(group) or Ownership(group, self._moves_without_gradient)
            for group in groups
            if group.control.size > 1
        }

    def is_spread_over(self, group: ReplicaGroup) -> bool:
        return group in self._ownerships

    def add_to(
        self, request: SyncRequest, optimizer: Optimizer, group: ReplicaGroup, followed: frozenset[int]
    ) -> SyncRequest:
        """Have the round before an update compare the ranks' optimizers, and choose owners where needed."""
        ownership, description = self._ownerships[group], self._describe(optimizer, followed)
        claim = MustMatch.of(digest(description) << 2 | self._moves_without_gradient << 1 | 1)

        def follow(reduced: Header, transport: Transport) -> None:
            if assigned := ownership.follow(reduced, transport, followed, optimizer.state):
                still_held = set(map(id, parameters_of(optimizer)))
                self._spread = {id(p): p for p in (*self._spread.values(), *assigned) if id(p) in still_held}

        header = request.header._replace(sharding=ShardingFields(claim, ownership.is_outdated(followed)))
        return request._replace(doing=f"step of a {description}", header=header, before_commit=follow)

    def _describe(self, optimizer: Optimizer, ids: frozenset[int]) -> str:
        """Describe what must be the same on all ranks.

        The owners' weights would hide any difference from the drift check.
        """
        groups = (group for group in optimizer.param_groups if not ids.isdisjoint(map(id, group["params"])))
        settings = [plain_settings(optimizer, group) for group in groups]
        text = f"lr {settings[0].get('lr')}, settings {digest(repr(settings)):08x}"
        if self.is_whole:
            count = sum(bool(optimizer.state.get(p)) for p in parameters_of(optimizer) if id(p) in ids)
            text += f", given the state of {counted(count, 'parameter')}"
        return f"sharded {self._name} ({text})"

    def hide_others(self, optimizer: Optimizer) -> None:
        elsewhere = frozenset[int]().union(*(ownership.elsewhere for ownership in self._ownerships.values()))
        for group in optimizer.param_groups:
            is_own = [id(parameter) not in elsewhere for parameter in group["params"]]
            lists: dict[str, Any] = {key: group[key] for key in ("params", "param_names") if key in group}
            self._hidden.append((group, lists))
            group.update({key: list(itertools.compress(items, is_own)) for key, items in lists.items()})

    def show_all(self) -> None:
        while self._hidden:
            group, lists = self._hidden.pop()
            group.update(lists)

    @untraced
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        """Send the new weights, before the user's own hooks, which may read the new weights."""
        if self._hidden and not in_own_step(optimizer):
            self.show_all()
            for group, ownership in self._ownerships.items():
                with group.clock.doing(Activity.TRANSFER, "instep.send_weights"):
                    ownership.send_weights()

    def _give_up(self, error: BaseException) -> None:
        """The others are about to wait for this rank's weights."""
        if self._hidden:
            for group in self._ownerships:
                group.abandon(error)
        self.show_all()

    def note_new_state(self, spread: Collection[Tensor]) -> None:
        """This rank has all of it, but for the parameters in `spread`."""
        self._spread, self.gathered = {id(parameter): parameter for parameter in spread}, None
        for ownership in self._ownerships.values():
            ownership.unsettle()

    def spread(self) -> list[Tensor]:
        return list(self._spread.values())

    def _with_gathered(self, _: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        return state if self.gathered is None else state | {"state": self.gathered}

    def refuse_if_partial(self, optimizer: Optimizer | None = None) -> None:
        """Without an optimizer it is for a pickle, which would not hold the gathered state."""
        is_gathered = optimizer is not None and self.gathered is not None
        if not self.is_whole and not self._may_show_a_part and not is_gathered:
            raise InstepError(
                f"this {self._name} is sharded, so this rank has only a part of its state.\n"
                "Call instep.save(path, optimizer=optimizer) on every rank. The file holds the whole state, "
                "in the plain optimizer's form. Or call optimizer.consolidate_state_dict() on every rank, "
                "and then state_dict() on rank 0."
            )

    @contextlib.contextmanager
    def showing_its_part(self) -> Iterator[None]:
        before, self._may_show_a_part = self._may_show_a_part, True
        try:
            yield
        finally:
            self._may_show_a_part = before


class _Pickling:
    """Takes the place of `__getstate__`, through which a pickle or a copy would get past `state_dict`."""

    def __init__(self, optimizer: Optimizer, shard: OptimizerShard) -> None:
        self._optimizer, self._shard = weakref.ref(optimizer), shard

    def __call__(self) -> dict[str, Any]:
        self._shard.refuse_if_partial()
        optimizer = self._optimizer()
        assert optimizer is not None
        return type(optimizer).__getstate__(optimizer)
