"""Keeps a model's buffers equal: they take one rank's values, unless they have a rule."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._model.ledger import Stamps
from instep._model.replica import Replica
from instep._protocol import explain
from instep._protocol.agreed import Rule
from instep._sync.buffers.combining import Combiner
from instep._sync.buffers.differences import Differences
from instep._sync.buffers.in_parts.changes import Changes, Roles, roles_of
from instep._sync.buffers.in_parts.unruled import Unruled
from instep._tensors import packing
from instep._tensors.kinds import Snapshot, dtype_named, form, is_lazy, is_ordinary
from instep._torch.tensors import is_held_by_torch, plain_parts
from instep._transport.connect import Transport

_PACKED_BELOW_BYTES = 64 << 10


def describe(buffers: dict[str, Tensor]) -> dict[str, list[Any]]:
    return {
        name: [None if is_lazy(buffer) else list(buffer.shape), form(buffer), buffer.device.type]
        for name, buffer in buffers.items()
    }


class Buffers:
    """Buffers are matched by name. Writes go through `.data`, so they bump no version."""

    def __init__(self, replica: Replica, transport: Transport) -> None:
        self._replica, self._scan = replica, replica.scan
        self._control, self._data, self._combiner = transport.control, transport.data, Combiner(transport)
        self._differences = Differences(replica, transport.control)
        self._known: tuple[list[str], Snapshot] | None = None
        self._packs: list[tuple[list[str], packing.Pack]] = []  # BatchNorm brings hundreds of small ones
        self._loose: list[str] = []
        self.are_shared = False  # whether the ranks have agreed on any buffer
        self._rules: dict[str, Rule] = {}
        self._marks: dict[str, tuple[object, Any]] | None = None
        self._roles: tuple[int, Roles] | None = None  # with the scan's walk that they go by
        self._unruled = Unruled()
        self._is_trained_in_parts = False  # so what all ranks do alike outside the parts is done once

    def _shared(self) -> dict[str, Tensor]:
        """The persistent ones, and any that have a rule."""
        if not self._replica.options.buffers:
            return self._scan.buffers()
        persistent, named = self._scan.buffers(), self._scan.buffers(transient=True).items()
        return {name: buffer for name, buffer in named if name in persistent or self._replica.rule_for(name)}

    def _are_as_agreed(self, buffers: dict[str, Tensor]) -> bool:
        """Say whether they have the names and kinds that the ranks last agreed on."""
        known = self._known
        return known is not None and known[0] == list(buffers) and known[1].matches(list(buffers.values()))

    def has_news(self) -> bool:
        """Say whether there is anything about the buffers that the ranks must hear before the next copy."""
        buffers = self._shared()
        if not buffers and not self.are_shared:
            return False
        return not self._are_as_agreed(buffers) or bool(self._differences.written(buffers))

    def are_busy(self, retains_graph: bool) -> bool:
        """Say whether a graph may still read one."""
        return any(retains_graph or (not is_lazy(each) and is_held_by_torch(each)) for each in self._shared().values())

    def in_parts(self, needs_rules: bool, taken: set[nn.Module]) -> Changes:
        """Begin to note what the parts of a batch do to them."""
        return Changes(self._present_roles, self._combiner, self._unruled if needs_rules else None, taken)

    def _present_roles(self) -> Roles:
        if self._roles is None or self._roles[0] != self._scan.walks:
            self._roles = self._scan.walks, roles_of(self._replica)
        return self._roles[1]

    def exchange_after_parts(self, changed: bool, has_trained: bool) -> str | None:
        self._is_trained_in_parts |= has_trained
        warning = self.exchange(range(self._control.size), changed) if self.are_shared or changed else None
        self._is_trained_in_parts = True
        return warning

    def note_backward_without_a_batch(self) -> None:
        self._is_trained_in_parts = False

    def copy(self, source: int, transient: bool = False) -> None:
        """Give all ranks the source's values, whatever their rules."""
        buffers = self._scan.buffers(transient=True) if transient else self._shared()
        self._agree(source, buffers, combines=False)
        self._broadcast(source, buffers)
        rules = {name: rule for name, b in buffers.items() if not is_lazy(b) and (rule := self._replica.rule_for(name))}
        self._combiner.start_from(buffers, rules)
        self._known = None if self._replica.options.buffers else self._known

    def exchange(self, active: Sequence[int], changed: bool, may_put_off: bool = False) -> str | None:
        """Combine those that have a rule. The others take the values of the first rank that is not idle.

        It gives a warning if that has overwritten other ranks' changes.
        """
        buffers, replica, differences = self._shared(), self._replica, self._differences
        written = differences.written(buffers) if changed else []
        if changed:
            self._agree(active[0], buffers, combines=True)
        differences.note_exchange()
        apart = differences.compare(buffers, written, active) if changed or differences.is_due() else []
        # If the last copy is still owed, the model is not being called through its wrapper.
        is_put_off = may_put_off and replica.copies_buffers_in_forward and bool(differences.found)
        is_put_off, replica.owes_buffers_to_forward = is_put_off and not replica.owes_buffers_to_forward, is_put_off
        if not is_put_off:
            self._broadcast(active[0], buffers)
        if self._rules:
            self._combiner.combine(buffers, self._rules, active, self._is_trained_in_parts)
        return None if is_put_off else differences.warning_for(apart)

    def copy_what_is_owed(self) -> str | None:
        """Make the copy that was put off until a forward pass."""
        buffers, differences = self._shared(), self._differences
        self._replica.owes_buffers_to_forward = False
        if self._control.combine(not self._are_as_agreed(buffers), 1):
            self._agree(0, buffers, combines=True)
        apart = differences.compare(buffers, [], range(self._control.size)) if differences.is_due() else []
        self._broadcast(0, buffers)
        return differences.warning_for(apart)

    def combine_now(self) -> None:
        """Combine those that have a rule, between two steps."""
        buffers = self._shared()
        self._agree(0, buffers, combines=True)
        self._combiner.combine(buffers, self._rules, range(self._control.size), self._is_trained_in_parts)

    def note_loaded(self, tensors: Collection[int]) -> None:
        """Note that a checkpoint has written these buffers, given by their ids.

        A checkpoint's count is no change that each rank has made.
        """
        loaded = {name: buffer for name, buffer in self._shared().items() if id(buffer) in tensors}
        self._combiner.start_from(loaded, {name: rule for name in loaded if (rule := self._replica.rule_for(name))})

    def mark(self) -> None:
        buffers = self._scan.buffers()
        self._marks = dict(zip(buffers, zip(*Stamps.of(list(buffers.values())), strict=True), strict=True))

    def mark_again(self) -> None:
        if self._marks is not None:
            self.mark()

    def written_since_marked(self) -> tuple[dict[str, Tensor], bool]:
        """Give the buffers that were written or replaced, and say whether all were written equally often."""
        before, buffers = self._marks or {}, self._scan.buffers()
        self.mark()
        writes = {
            name: version - old[1] if identity is old[0] and type(version) is type(old[1]) is int else 1
            for name, (identity, version) in (self._marks or {}).items()
            if (old := before.get(name)) and not is_lazy(buffers[name]) and not buffers[name].is_inference()
        }
        return {name: buffers[name] for name, count in writes.items() if count}, len(set(writes.values())) == 1

    def _broadcast(self, source: int, buffers: dict[str, Tensor]) -> None:
        is_source = self._control.rank == source
        if is_source:
            for names, pack in self._packs:
                pack.load([buffers[name] for name in names])
        loose = [part for name in self._loose for part in plain_parts(buffers[name])]
        if self._packs or loose:
            self._data.broadcast([pack.flat for _, pack in self._packs] + loose, source)
        if not is_source:
            for names, pack in self._packs:
                pack.store([buffers[name].data for name in names])
        self.mark_again()

    def _agree(self, source: int, buffers: dict[str, Tensor], combines: bool) -> None:
        reports = self._control.gather([describe(buffers), [n for n, b in buffers.items() if _is_simple(b)]])
        described, simple = [report[0] for report in reports], [set(report[1]) for report in reports]
        small: dict[tuple[str, torch.dtype], list[str]] = {}
        persistent = self._scan.buffers()
        self._loose, self._rules, self._known = [], {}, None
        if combines:
            self._rules = self._agreed_rules(described, simple)
        for name in sorted(set(buffers).intersection(*described) - self._rules.keys()):
            facts = [description[name] for description in described]
            made = [rank for rank in (source, *range(self._control.size)) if facts[rank][0] is not None]
            if not made or len({device_type for _, _, device_type in facts}) > 1:
                continue
            is_simple = all(name in names for names in simple)
            if facts.count(facts[0]) < len(facts):
                # A persistent buffer takes the source's shape too. A cache of another size stays.
                if not is_simple or name not in persistent:
                    continue
                shape, dtype, _ = facts[made[0]]
                _reshape(buffers[name], shape, dtype_named(dtype))
                if made[0] != source:  # a lazy module that the source has not run
                    self._data.broadcast([buffers[name].data], made[0])
            if is_simple and 0 < buffers[name].nbytes < _PACKED_BELOW_BYTES:
                small.setdefault((buffers[name].device.type, buffers[name].dtype), []).append(name)
            else:
                self._loose.append(name)
        self._packs = [(names, _pack_for([buffers[name] for name in names])) for names in small.values()]
        self.are_shared = bool(self._packs or self._loose or self._rules)
        self._differences.follow([*self._loose, *(name for names in small.values() for name in names)], buffers)
        self._known = list(buffers), Snapshot(list(buffers.values()))

    def _agreed_rules(self, described: list[dict[str, Any]], simple: list[set[str]]) -> dict[str, Rule]:
        """Give the rules of the buffers that some rank has made, and all have.

        Ranks collect a dropped model at different times.
        """
        made = {name for description in described for name, facts in description.items() if facts[0] is not None}
        rules = {name: rule for name in sorted(made.intersection(*described)) if (rule := self._replica.rule_for(name))}
        for name, rule in rules.items():
            facts = dict(zip(self._control.names, (description.get(name) for description in described), strict=True))
            if any(fact != facts[self._control.names[0]] for fact in facts.values()) or any(
                name not in s for s in simple
            ):
                raise explain.cannot_combine(self._replica.title, name, rule, facts)
        return rules


def _pack_for(alike: list[Tensor]) -> packing.Pack:
    return packing.Pack(alike[0].new_empty(sum(map(Tensor.numel, alike))), [buffer.shape for buffer in alike])


def _is_simple(buffer: Tensor) -> bool:
    return is_lazy(buffer) or (is_ordinary(buffer) and not buffer.is_quantized and 0 not in buffer.stride())


def _reshape(buffer: Any, shape: list[int], dtype: torch.dtype) -> None:
    if is_lazy(buffer):
        buffer.materialize(shape, dtype=dtype)
    elif list(buffer.shape) != shape or buffer.dtype != dtype:
        buffer.data = torch.empty(shape, dtype=dtype, device=buffer.device)
