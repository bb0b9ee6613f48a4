"""Keeps a model's buffers equal: they take one rank's values, unless they have a rule."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.buffers.combining import Combiner
from instep._engine.buffers.differences import Differences
from instep._engine.buffers.pending_broadcast import PendingBroadcast
from instep._engine.buffers.roles import Roles, roles_of
from instep._engine.model.replica import Replica
from instep._protocol import explain
from instep._protocol.agreed import BufferRule
from instep._tensors import packing
from instep._tensors.kinds import LayoutSnapshot, dtype_named, form, is_lazy, is_ordinary
from instep._torch.tensors import is_held_by_torch, plain_parts
from instep._transport.connect import Transport

_PACKED_BELOW_BYTES = 64 << 10


def describe(buffers: dict[str, Tensor]) -> dict[str, list[Any]]:
    return {
        name: [None if is_lazy(buffer) else list(buffer.shape), form(buffer), buffer.device.type]
        for name, buffer in buffers.items()
    }


class BufferSync:
    """Buffers are matched by name. Writes go through `.data`, so they bump no version."""

    def __init__(self, replica: Replica, transport: Transport) -> None:
        self._replica, self._scan = replica, replica.scan
        self._control, self._data, self.combiner = transport.control, transport.data, Combiner(transport)
        self._differences = Differences(transport.control)
        self._known: tuple[list[str], LayoutSnapshot] | None = None
        self._packs: list[tuple[list[str], packing.Pack]] = []  # BatchNorm brings hundreds of small ones
        self._loose: list[str] = []
        self.are_shared = False  # whether the ranks have agreed on any buffer
        self._rules: dict[str, BufferRule] = {}
        self._offer: PendingBroadcast | None = None
        self._roles: tuple[int, Roles] | None = None  # with the scan's walk that they go by
        self._is_trained_in_parts = False  # so what all ranks do alike outside the parts is done once

    def _shared(self) -> dict[str, Tensor]:
        """The persistent ones, and any that have a rule. Stock DDP copies all."""
        if self._replica.options.is_drop_in:
            return self._scan.buffers(transient=True)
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
        return not self._are_as_agreed(buffers) or self._differences.has_news(buffers)

    def are_busy(self, retains_graph: bool) -> bool:
        """Say whether a graph may still read one."""
        return any(retains_graph or (not is_lazy(each) and is_held_by_torch(each)) for each in self._shared().values())

    def roles(self) -> Roles:
        if self._roles is None or self._roles[0] != self._scan.walks:
            self._roles = self._scan.walks, roles_of(self._replica)
        return self._roles[1]

    def exchange_after_parts(self, changed: bool, has_trained: bool) -> str:
        self._is_trained_in_parts |= has_trained
        fault = self.exchange(range(self._control.size), changed) if self.are_shared or changed else ""
        self._is_trained_in_parts = True
        return fault

    def note_backward_without_a_batch(self) -> None:
        self._is_trained_in_parts = False

    def copy(self, source: int, transient: bool = False) -> None:
        """Give all ranks the source's values, whatever their rules."""
        buffers = self._scan.buffers(transient=True) if transient else self._shared()
        self._agree(source, buffers, combines=False)
        self._broadcast(source, buffers)
        rules = {name: rule for name, b in buffers.items() if not is_lazy(b) and (rule := self._replica.rule_for(name))}
        self.combiner.start_from(buffers, rules)
        self._differences.start_from(buffers)
        self._known = None if self._replica.options.buffers or self.roles().implied else self._known

    def exchange(self, active: Sequence[int], changed: bool) -> str:
        """Combine those that have a rule. The others take the values of the first rank that is not idle.

        It words an error if that has overwritten other ranks' changes.
        """
        buffers, differences, fault = self._shared(), self._differences, ""
        if changed:
            written = differences.written(buffers)
            self._agree(active[0], buffers, combines=True)
            norms = {name: layer for name, each in self.roles().statistics.items() if (layer := each())}
            fault = differences.compare(buffers, written, active, norms, self._replica.title)
        is_watched = not fault and self._control.rank in active[1:]
        with differences.around_copy(buffers) if is_watched else contextlib.nullcontext():
            self._broadcast(active[0], buffers)
        if self._rules:
            self.combiner.combine(buffers, self._rules, active, self._is_trained_in_parts)
        return fault

    def make_offer(self, source: int, changed: bool) -> None:
        """Leave the drop-in's buffers as they are until its next forward pass, so that the script may add them up."""
        if changed:
            self._agree(source, self._shared(), combines=False)
        self._offer = PendingBroadcast(self._packs, self._shared(), self._data, source)

    @property
    def has_offer(self) -> bool:
        return self._offer is not None

    def take_offer(self) -> list[str]:
        """Give the names of those that the script has set since it was made."""
        offer, self._offer = self._offer, None
        if offer is None or not self._are_as_agreed(buffers := self._shared()):
            return []
        with torch.inference_mode(False), torch.no_grad():
            offer.take(buffers)
        return offer.set_since(buffers)

    def combine_now(self) -> None:
        """Combine those that have a rule, between two steps."""
        buffers = self._shared()
        self._agree(0, buffers, combines=True)
        self.combiner.combine(buffers, self._rules, range(self._control.size), self._is_trained_in_parts)

    def note_loaded(self, tensors: Collection[int]) -> None:
        """Note that a checkpoint has written these buffers, given by their ids.

        A checkpoint's count is no change that each rank has made.
        """
        loaded = {name: buffer for name, buffer in self._shared().items() if id(buffer) in tensors}
        self.combiner.start_from(loaded, {name: rule for name in loaded if (rule := self._replica.rule_for(name))})

    def _broadcast(self, source: int, buffers: dict[str, Tensor]) -> None:
        is_source, self._offer = self._control.rank == source, None
        if is_source:
            for names, pack in self._packs:
                pack.load([buffers[name] for name in names])
        loose = [part for name in self._loose for part in plain_parts(buffers[name])]
        if self._packs or loose:
            self._data.broadcast([pack.flat for _, pack in self._packs] + loose, source)
        if not is_source:
            for names, pack in self._packs:
                pack.store([buffers[name].data for name in names])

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
        if not self._replica.options.is_drop_in:
            roles, copied = self.roles(), [*self._loose, *(name for own in small.values() for name in own)]
            unruled, statistics = ([n for n in copied if n in own] for own in (roles.unruled, roles.statistics))
            self._differences.follow(unruled, statistics, buffers)
        self._known = list(buffers), LayoutSnapshot(list(buffers.values()))

    def _agreed_rules(self, described: list[dict[str, Any]], simple: list[set[str]]) -> dict[str, BufferRule]:
        """Give the rules of the buffers that some rank has made, and all have.

        Ranks collect a dropped model at different times.
        """
        reports = list(zip(described, simple, strict=True))
        made = {name for description in described for name, facts in description.items() if facts[0] is not None}
        rules = {name: rule for name in sorted(made.intersection(*described)) if (rule := self._replica.rule_for(name))}
        for name, rule in rules.items():
            facts = dict(
                zip(self._control.global_ranks, (description.get(name) for description in described), strict=True)
            )
            if any(fact != facts[self._control.global_ranks[0]] for fact in facts.values()) or any(
                name not in s for s in simple
            ):
                raise explain.cannot_combine(self._replica.title, name, rule, facts)
        implied = {} if self._replica.options.is_drop_in else self.roles().implied
        is_alike = [name for name in made if all(name in s and d[name] == described[0][name] for d, s in reports)]
        return rules | {name: implied[name] for name in sorted(is_alike) if name in implied}


def _pack_for(alike: list[Tensor]) -> packing.Pack:
    return packing.Pack(alike[0].new_empty(sum(map(Tensor.numel, alike))), [buffer.shape for buffer in alike])


def _is_simple(buffer: Tensor) -> bool:
    return is_lazy(buffer) or (is_ordinary(buffer) and not buffer.is_quantized and 0 not in buffer.stride())


def _reshape(buffer: Any, shape: list[int], dtype: torch.dtype) -> None:
    if is_lazy(buffer):
        buffer.materialize(shape, dtype=dtype)
    elif list(buffer.shape) != shape or buffer.dtype != dtype:
        buffer.data = torch.empty(shape, dtype=dtype, device=buffer.device)
