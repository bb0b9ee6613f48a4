"""One model on this rank: its scan, its ledger and its policy. Masks index `scan.specs`."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn

from instep._engine.model.gradient_state import GradientSnapshot, GradientState
from instep._engine.model.scan import ModuleScan
from instep._engine.model.sync_policy import SyncPolicy
from instep._engine.model.weight_writes import WeightWrites
from instep._protocol.agreed import BufferRule, ReplicaOptions
from instep._protocol.masks import NOTHING, ModelMask
from instep._tensors.kinds import unsupported
from instep._torch.tensors import without_compile_prefix


def matches(pattern: str, name: str) -> bool:
    """Say whether the name fits a name or a glob pattern, with or without what `torch.compile` puts in names."""
    pattern, name = without_compile_prefix(pattern), without_compile_prefix(name)
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


class Replica:
    def __init__(self, module: nn.Module, ignores: Callable[[str], bool], options: ReplicaOptions) -> None:
        self.title = type(module).__name__
        self.scan, self.gradient_state, self.sync_policy = ModuleScan(module, ignores), GradientState(), SyncPolicy()
        self.weight_writes = WeightWrites()
        self.options = options
        self.released = False
        self.trains_locally = False  # it has been stepped under no_sync since the weights were last copied
        self.owners: dict[str, str] = {}  # for parameters that an earlier model holds too
        self.owned = NOTHING  # all others
        self.names: list[str] = []
        self._accepted: tuple[Any, ...] | None = None  # its description when the ranks last agreed on it
        self._differs = True
        self._ever_trained: frozenset[str] = frozenset()  # kept only for a communication hook
        self.update_from_scan({}, 0)

    @property
    def changed(self) -> bool:
        return self._differs or bool(self.scan.new)

    def _description(self) -> tuple[Any, ...]:
        return self.scan.specs, self.scan.devices, self.owners, self.options, self._ever_trained

    def accept(self) -> None:
        self._accepted, self._differs = self._description(), False

    def change_options(self, **changes: Any) -> None:
        self.options = self.options._replace(**changes)
        self._differs = self._description() != self._accepted

    def update_from_scan(self, first_holders: dict[int, str], number: int) -> None:
        """Catch up with the scan. `first_holders` has the parameters of earlier models, and gains ours."""
        if (names := [spec.name for spec in self.scan.specs]) != self.names:
            self.gradient_state.rename(self.names, names)
            self.weight_writes.forget(self.scan.parameters())
            self.names = names
        owners = {}
        for name, parameter in zip(names, self.scan.parameters(), strict=True):
            if parameter is None:
                if name in self.owners:
                    owners[name] = self.owners[name]
            elif id(parameter) in first_holders:
                owners[name] = first_holders[id(parameter)]
            else:
                first_holders[id(parameter)] = f"{name} of model {number}"
        self.owners, self.owned = owners, ModelMask.of(name not in owners for name in names)
        self._differs = self._description() != self._accepted

    def read_gradients(self) -> GradientSnapshot:
        """Read the gradients, with the ledger brought up to date."""
        now = GradientSnapshot(self.scan.parameters())
        self.gradient_state.observe(now)
        return now

    def has_unsynced_gradients(self, mask: ModelMask, or_dropped: bool = False) -> bool:
        """Say whether one of these gradients may differ from the other ranks'."""
        now = self.read_gradients()
        dropped = self.gradient_state.fresh - now.present if or_dropped else NOTHING
        return bool(mask & (self.gradient_state.unsynced(now) | dropped)) and not self.options.replicas_may_differ

    def has_assigned_gradients(self) -> bool:
        self.read_gradients()
        return bool(self.gradient_state.assigned & self.owned) and not self.options.replicas_may_differ

    def has_written_weights(self) -> bool:
        return bool(self.weight_writes.observe(self.scan.parameters()) | self.weight_writes.written)

    def rule_for(self, buffer: str) -> BufferRule | None:
        """Give the rule by which the ranks' values are combined, if they are."""
        return None if (rule := self.given_rule_for(buffer)) == "rank0" else rule

    def given_rule_for(self, buffer: str) -> BufferRule | None:
        return next((rule for pattern, rule in self.options.buffers if matches(pattern, buffer)), None)

    def comm_hook_order(self) -> list[int]:
        """Give the positions of a hook's gradients, last parameter first, much as stock DDP orders them."""
        root, parameters = self.scan.root(), self.scan.parameters()
        defined = {id(parameter): number for number, parameter in enumerate(root.parameters() if root else ())}
        positions = (self.mask_of_names(self._ever_trained) & self.owned).positions()
        return sorted(positions, key=lambda position: -defined.get(id(parameters[position]), -1))

    def begin_backward(self, parameters: Sequence[Tensor | None]) -> bool:
        if self.options.comm_hook_name:
            named = zip(self.names, parameters, strict=True)
            if not self._ever_trained.issuperset(trained := [n for n, p in named if p is not None and p.requires_grad]):
                self._ever_trained, self._differs = self._ever_trained.union(trained), True
        self.weight_writes.begin_backward(parameters)
        return self.gradient_state.begin_backward(GradientSnapshot(parameters))

    def end_backward(self, now: GradientSnapshot, is_local: bool) -> ModelMask:
        self.weight_writes.end_backward(now.parameters)
        if written := self.gradient_state.end_backward(now, is_local):
            self.sync_policy.end_backward(was_averaged=not is_local)
        return written

    def absent(self) -> ModelMask:
        """The parameters that are collected or released."""
        if len(self.scan.ids) == len(self.names) and not self.scan.outdated:
            return NOTHING
        return ModelMask.full(len(self.names)) - ModelMask.present(self.scan.parameters())

    def mask_of_ids(self, ids: frozenset[int]) -> ModelMask:
        """Say which of this model's parameters are among `ids`."""
        if not ids or self.scan.ids.isdisjoint(ids):
            return NOTHING
        if ids is self.scan.ids or self.scan.ids <= ids:
            return ModelMask.full(len(self.names)) - self.absent()
        return ModelMask.of(map(ids.__contains__, map(id, self.scan.parameters())))

    def mask_of_names(self, names: Collection[str]) -> ModelMask:
        return ModelMask.of(name in names for name in self.names)

    def named_parameters(self) -> dict[str, Tensor]:
        named = zip(self.names, self.scan.parameters(), strict=True)
        return {name: parameter for name, parameter in named if parameter is not None}

    def unsupported_tensors(self) -> dict[str, str]:
        named = self.named_parameters() | self.scan.buffers(transient=True)
        return {name: reason for name, tensor in named.items() if (reason := unsupported(tensor))}

    def after_step(self, mask: ModelMask, locally: bool) -> None:
        self.gradient_state.after_step(mask, locally)
        self.weight_writes.after_step(self.scan.parameters())
        self.trains_locally |= locally

    def after_broadcast(self) -> None:
        """All ranks have the same weights now."""
        self.scan.note_compared()
        self.weight_writes.forget(self.scan.parameters())
        self.trains_locally = False

    def release(self) -> None:
        self.released = True
        self.scan.forget()
