"""One followed model: what it is on this rank, and what the ranks last agreed that it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from instep._engine import masks
from instep._engine.buffers import Buffers
from instep._engine.gradients import Reductions
from instep._engine.spec import Spec
from instep._engine.spoiled import Refusal
from instep._engine.tree import Tree

OnDrift = Literal["raise", "warn", "heal", "ignore"]
_is_subset = functools.lru_cache(16)(frozenset[int].issubset)  # each step asks the same


@dataclass(frozen=True)
class Options:
    """These must be the same on all ranks."""

    on_drift: OnDrift = "raise"
    bucket_cap_mb: float | None = None
    syncs_buffers: bool = True
    reducer_name: str = ""
    replicas_may_differ: bool = False
    overlap: bool = True


# Takes the place of the mean. It gets the gradients by name, and overwrites them.
Reducer = Callable[[dict[str, Tensor]], None]


class Model:
    """Masks here index `tree.specs`, which is also `agreed` unless the model has `changed`."""

    def __init__(self, module: nn.Module, ignores: Callable[[str], bool], options: Options) -> None:
        self.number = -1
        self.title = type(module).__name__
        self.tree = Tree(module, ignores)
        self.buffers = Buffers(self.tree)
        self.options = options
        self.reducer: Reducer | None = None
        self.released = False

        self.owners: dict[str, str] = {}  # for parameters that an earlier model holds too
        self.owned = 0
        self.absent = 0  # collected or released on this rank
        self.fired = 0  # written by the backward that is closing
        self.pending = 0  # written by a backward that no round followed
        self.fresh = 0  # averaged, and not yet stepped on
        self._names: list[str] = []

        self.agreed: list[Spec] = []
        self.reductions = Reductions([])
        self._agreed_extras: tuple[dict[str, str], Options] | None = None
        self._specs_differ = True

        self.pauses = 0  # depth of no_sync
        self.enabled = True  # an adapter's own switch
        self.syncs_next_backward: bool | None = None  # overrides `enabled` once
        self.trains_locally = False
        self.warned_of: set[str] = set()
        self.refusal: Refusal | None = None  # of checkpoints, once the weights are spoiled
        self.follow_tree({})

    @property
    def changed(self) -> bool:
        return self._specs_differ or bool(self.tree.new) or (self.owners, self.options) != self._agreed_extras

    @property
    def backward_is_local(self) -> bool:
        syncs = self.enabled if self.syncs_next_backward is None else self.syncs_next_backward
        return bool(self.pauses) or not syncs

    @property
    def step_is_local(self) -> bool:
        return bool(self.pauses) or not self.enabled

    def follow_tree(self, first_holders: dict[int, str]) -> None:
        """Catch up with the tree. `first_holders` has the parameters of earlier models, and gains ours."""
        specs, parameters = self.tree.specs, self.tree.parameters()
        names = [spec.name for spec in specs]
        if names != self._names:
            self.fired, self.pending, self.fresh = (
                masks.rename(mask, self._names, names) for mask in (self.fired, self.pending, self.fresh)
            )
            self._names = names
        owners = {}
        for name, parameter in zip(names, parameters, strict=True):
            if parameter is None:
                if name in self.owners:
                    owners[name] = self.owners[name]
            elif id(parameter) in first_holders:
                owners[name] = first_holders[id(parameter)]
            else:
                first_holders[id(parameter)] = f"{name} of model {self.number}"
        self.owners = owners
        self.owned = masks.from_flags(name not in owners for name in names)
        self.note_absent(parameters)
        self._specs_differ = specs != self.agreed or self.moved

    def note_absent(self, parameters: list[Tensor | None]) -> None:
        self.absent = masks.full(len(parameters)) & ~masks.present(parameters)

    @property
    def moved(self) -> bool:
        """Whether this rank's devices differ from those that its buckets were made for."""
        pairs = zip(self.tree.specs, self.agreed, strict=False)
        return any(ours.device != agreed.device for ours, agreed in pairs)

    def accept(self, agreed: list[Spec]) -> bool:
        """Take what the ranks have agreed on, and say whether it differs from what they had."""
        extras = (self.owners, self.options)
        orders_differ = [spec.order for spec in agreed] != [spec.order for spec in self.agreed]
        differs = agreed != self.agreed or orders_differ or extras != self._agreed_extras
        self.agreed, self._agreed_extras, self._specs_differ = agreed, extras, False
        self.reductions = Reductions(agreed)
        return differs

    def holding(self, ids: frozenset[int]) -> int:
        """Which of this model's parameters are among `ids`."""
        if _is_subset(self.tree.ids, ids):
            return masks.full(len(self._names)) & ~self.absent
        if self.tree.ids.isdisjoint(ids):
            return 0
        return masks.from_flags(map(ids.__contains__, map(id, self.tree.parameters())))

    def named_parameters(self) -> dict[str, Tensor]:
        named = zip(self._names, self.tree.parameters(), strict=True)
        return {name: parameter for name, parameter in named if parameter is not None}

    def names(self, mask: int) -> list[str]:
        return masks.select(self._names, mask)

    def release(self) -> None:
        self.released, self.reducer = True, None
        self.tree.forget()
        if self.refusal is not None:
            self.refusal.lift()
