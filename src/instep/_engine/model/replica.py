"""This rank's copy of a replicated model: its parameters, the state of its gradients, and its options."""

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
from instep._tensors.kinds import why_unsupported
from instep._torch.tensors import without_compile_prefix


def matches_pattern(pattern: str, name: str) -> bool:
    """Say whether a name equals or fits a glob pattern. The prefix that `torch.compile` adds is ignored in both."""
    pattern, name = without_compile_prefix(pattern), without_compile_prefix(name)
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


class Replica:
    """All that this rank knows about one model by itself. Every mask has a bit for each of `names`."""

    def __init__(self, module: nn.Module, ignores: Callable[[str], bool], options: ReplicaOptions) -> None:
        self.title = type(module).__name__  # for messages
        self.options = options
        self.scan = ModuleScan(module, ignores)
        self.gradient_state = GradientState()
        self.weight_writes = WeightWrites()
        self.sync_policy = SyncPolicy()
        self.released = False
        self.trains_locally = False  # it has been stepped under `no_sync` since the weights were last broadcast
        self.names: list[str] = []  # of the parameters, sorted
        # A parameter that is in several models is synced by the first of them, which owns it.
        self.shared_with: dict[str, str] = {}  # for each parameter that an earlier model owns, what it is called there
        self.owned = NOTHING  # all other parameters
        self._agreed_description: tuple[Any, ...] | None = None
        self._differs_from_agreed = True
        self._ever_trained: frozenset[str] = frozenset()  # what a communication hook's buckets hold, if there is one
        self.update_from_scan({}, 0)

    # Changes to the model

    @property
    def changed(self) -> bool:
        """Whether the ranks must agree on this model again before they can sync its gradients."""
        return self._differs_from_agreed or bool(self.scan.new)

    def _description(self) -> tuple[Any, ...]:
        return self.scan.specs, self.scan.devices, self.shared_with, self.options, self._ever_trained

    def mark_agreed(self) -> None:
        """Record that the ranks have agreed on the model as it is now."""
        self._agreed_description, self._differs_from_agreed = self._description(), False

    def change_options(self, **changes: Any) -> None:
        self.options = self.options._replace(**changes)
        self._differs_from_agreed = self._description() != self._agreed_description

    def update_from_scan(self, first_holders: dict[int, str], number: int) -> None:
        """Bring the names, the masks and the owners up to date after a scan.

        `first_holders` describes the parameters of all earlier models, by id. This adds those of model `number`.
        """
        if (names := [spec.name for spec in self.scan.specs]) != self.names:
            self.gradient_state.reindex(self.names, names)
            self.weight_writes.reset(self.scan.parameters())
            self.names = names
        owners = {}
        for name, parameter in zip(names, self.scan.parameters(), strict=True):
            if parameter is None:  # garbage-collected, which must change nothing that the ranks have agreed on
                if name in self.shared_with:
                    owners[name] = self.shared_with[name]
            elif id(parameter) in first_holders:
                owners[name] = first_holders[id(parameter)]
            else:
                first_holders[id(parameter)] = f"{name} of model {number}"
        self.shared_with, self.owned = owners, ModelMask.of(name not in owners for name in names)
        self._differs_from_agreed = self._description() != self._agreed_description

    def release(self) -> None:
        self.released = True
        self.scan.release()

    # Parameters and buffers

    def named_parameters(self) -> dict[str, Tensor]:
        named = zip(self.names, self.scan.parameters(), strict=True)
        return {name: parameter for name, parameter in named if parameter is not None}

    def absent(self) -> ModelMask:
        """Return the parameters that have been garbage-collected or released."""
        if len(self.scan.ids) == len(self.names) and not self.scan.outdated:
            return NOTHING
        return ModelMask.full(len(self.names)) - ModelMask.present(self.scan.parameters())

    def mask_of_ids(self, ids: frozenset[int]) -> ModelMask:
        """Return those of this model's parameters whose `id` is in `ids`."""
        if not ids or self.scan.ids.isdisjoint(ids):
            return NOTHING
        if ids is self.scan.ids or self.scan.ids <= ids:
            return ModelMask.full(len(self.names)) - self.absent()
        return ModelMask.of(map(ids.__contains__, map(id, self.scan.parameters())))

    def mask_of_names(self, names: Collection[str]) -> ModelMask:
        return ModelMask.of(name in names for name in self.names)

    def unsupported_tensors(self) -> dict[str, str]:
        """Return the name of each parameter or buffer that cannot be replicated, with the reason."""
        named = self.named_parameters() | self.scan.buffers(with_non_persistent=True)
        return {name: reason for name, tensor in named.items() if (reason := why_unsupported(tensor))}

    def has_written_weights(self) -> bool:
        """Say whether a weight has been written outside an optimizer step since the last gradient sync."""
        self.weight_writes.observe(self.scan.parameters())
        return bool(self.weight_writes.written)

    def given_rule_for(self, buffer: str) -> BufferRule | None:
        """Return the rule that the option `buffers` has for the buffer of this name, if any."""
        return next((rule for pattern, rule in self.options.buffers if matches_pattern(pattern, buffer)), None)

    def combining_rule_for(self, buffer: str) -> BufferRule | None:
        """Like `given_rule_for`, but return None for "rank0", which does not combine the ranks' values."""
        return None if (rule := self.given_rule_for(buffer)) == "rank0" else rule

    def comm_hook_order(self) -> list[int]:
        """Return the positions of a communication hook's gradients, last parameter first, much as in stock DDP."""
        root, parameters = self.scan.root(), self.scan.parameters()
        order = {id(parameter): index for index, parameter in enumerate(root.parameters() if root else ())}
        positions = (self.mask_of_names(self._ever_trained) & self.owned).positions()
        return sorted(positions, key=lambda position: -order.get(id(parameters[position]), -1))

    # Gradients

    def read_gradients(self) -> GradientSnapshot:
        """Return the present gradients, and bring the gradient state up to date."""
        now = GradientSnapshot(self.scan.parameters())
        self.gradient_state.observe(now)
        return now

    def has_unsynced_gradients(self, mask: ModelMask, or_dropped: bool = False) -> bool:
        """Say whether a gradient in `mask` may differ from the other ranks', and should not.

        With `or_dropped`, one also counts that was averaged and then set to None before any step.
        """
        now = self.read_gradients()
        dropped = self.gradient_state.fresh - now.present if or_dropped else NOTHING
        return bool(mask & (self.gradient_state.unsynced(now) | dropped)) and not self.options.replicas_may_differ

    def has_assigned_gradients(self) -> bool:
        """Say whether a gradient is another tensor than the one that was last averaged, and so needs a sync."""
        self.read_gradients()
        return bool(self.gradient_state.assigned & self.owned) and not self.options.replicas_may_differ

    # The events of a training step

    def begin_backward(self, parameters: Sequence[Tensor | None]) -> bool:
        """Say whether the coming pass accumulates into gradients that nothing has cleared or edited."""
        if self.options.comm_hook_name:
            named = zip(self.names, parameters, strict=True)
            trained = [name for name, parameter in named if parameter is not None and parameter.requires_grad]
            if not self._ever_trained.issuperset(trained):
                self._ever_trained, self._differs_from_agreed = self._ever_trained.union(trained), True
        self.weight_writes.begin_backward(parameters)
        return self.gradient_state.begin_backward(GradientSnapshot(parameters))

    def end_backward(self, now: GradientSnapshot, is_local: bool) -> ModelMask:
        """Return the gradients that the pass has written."""
        self.weight_writes.end_backward(now.parameters)
        if written := self.gradient_state.end_backward(now, is_local):
            self.sync_policy.end_backward(was_averaged=not is_local)
        return written

    def after_step(self, mask: ModelMask, locally: bool) -> None:
        self.gradient_state.after_step(mask, locally)
        self.weight_writes.after_step(self.scan.parameters())
        self.trains_locally |= locally

    def after_broadcast(self) -> None:
        """Record that all ranks have the same weights now."""
        self.scan.mark_compared()
        self.weight_writes.reset(self.scan.parameters())
        self.trains_locally = False
