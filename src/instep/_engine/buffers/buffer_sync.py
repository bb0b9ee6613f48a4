"""Keeps a model's buffers equal: they take one rank's values, unless they have a rule."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.buffers.broadcast import BufferBroadcast, DeferredBroadcast
from instep._engine.buffers.combining import RankCombiner
from instep._engine.buffers.kinds import BufferKinds, classify_buffers
from instep._engine.buffers.mismatches import BufferMismatchCheck
from instep._engine.model.replica import Replica
from instep._protocol import explain
from instep._protocol.agreed import BufferRule
from instep._tensors.kinds import LayoutSnapshot, describe_format, dtype_from_name, is_lazy, is_plain_dense
from instep._torch.tensors import is_held_by_graph_or_view
from instep._transport.connect import Transport

Specs = dict[str, list[Any]]  # by a buffer's name: its shape (None while it is lazy), its dtype and its device type


def describe(buffers: dict[str, Tensor]) -> Specs:
    return {
        name: [None if is_lazy(buffer) else list(buffer.shape), describe_format(buffer), buffer.device.type]
        for name, buffer in buffers.items()
    }


class BufferSync:
    """Syncs one model's buffers, which the ranks match by name. Writes go through `.data`, so they bump no version."""

    def __init__(self, replica: Replica, transport: Transport) -> None:
        self._replica, self._scan = replica, replica.scan
        self._transport, self._control = transport, transport.control
        self.combiner = RankCombiner(transport)
        self._mismatches = BufferMismatchCheck(transport.control)
        self._kinds: tuple[int, BufferKinds] | None = None  # with the number of the scan that they are from
        self._deferred: DeferredBroadcast | None = None
        # Outside its parts, a script on `Batches` is the one-process script. So what all ranks do alike counts once.
        self._is_used_in_parts = False

        # What the ranks last agreed on.
        self._agreed_layout: tuple[list[str], LayoutSnapshot] | None = None  # the names, and the kinds of tensors
        self._broadcast = BufferBroadcast(transport, {}, ())
        self._rules: dict[str, BufferRule] = {}  # of the buffers that are combined, and not broadcast
        self.has_agreed_buffers = False  # whether there is any buffer to broadcast or to combine

    def kinds(self) -> BufferKinds:
        if self._kinds is None or self._kinds[0] != self._scan.revision:
            self._kinds = self._scan.revision, classify_buffers(self._replica)
        return self._kinds[1]

    def have_changed(self) -> bool:
        """Say whether this rank's buffers have changed in a way that the ranks must compare before the next sync."""
        buffers = self._synced_buffers()
        if not buffers and not self.has_agreed_buffers:
            return False
        return not self._have_agreed_layout(buffers) or self._mismatches.is_due(buffers)

    def are_in_use(self, retains_graph: bool) -> bool:
        """Say whether an autograd graph may still read any of the buffers."""
        buffers = self._synced_buffers().values()
        return any(retains_graph or (not is_lazy(buffer) and is_held_by_graph_or_view(buffer)) for buffer in buffers)

    def sync(self, active: Sequence[int], changed: bool) -> str:
        """Combine the buffers that have a rule, and broadcast the others from the first active rank. Collective.

        `changed` says whether any rank's have changed. Return the text of an error if changes are lost, or else "".
        """
        buffers, mismatches, error = self._synced_buffers(), self._mismatches, ""
        if changed:
            written = mismatches.written(buffers)
            self._agree(active[0], buffers, with_rules=True)
            norms = {name: layer for name, each in self.kinds().norm_statistics.items() if (layer := each())}
            error = mismatches.compare(buffers, written, active, norms, self._replica.title)
        may_lose_changes = not error and self._control.rank in active[1:]
        self._deferred = None
        with mismatches.watching_broadcast(buffers) if may_lose_changes else contextlib.nullcontext():
            self._broadcast.run(active[0], buffers)
        if self._rules:
            self.combiner.combine(buffers, self._rules, active, self._is_used_in_parts)
        return error

    def sync_after_parts(self, changed: bool, has_trained: bool) -> str:
        """Sync what the script has changed outside a batch's parts, and return the text of any error. Collective."""
        self._is_used_in_parts |= has_trained  # at a first evaluation, earlier changes are still each rank's own
        error = self.sync(range(self._control.world_size), changed) if self.has_agreed_buffers or changed else ""
        self._is_used_in_parts = True
        return error

    def after_plain_backward(self) -> None:
        """Count each rank's changes as its own again, even if they are the same on all ranks."""
        self._is_used_in_parts = False

    def broadcast(self, source: int, with_non_persistent: bool = False) -> None:
        """Give all ranks the source's buffers, whatever their rules, and with `transient` its caches. Collective."""
        buffers = self._scan.buffers(with_non_persistent=True) if with_non_persistent else self._synced_buffers()
        self._agree(source, buffers, with_rules=False)
        self._deferred = None
        self._broadcast.run(source, buffers)
        self.combiner.start_from(buffers, self._rules_of([name for name in buffers if not is_lazy(buffers[name])]))
        self._mismatches.start_from(buffers)
        if self._replica.options.buffers or self.kinds().default_rules:
            self._agreed_layout = None  # so that the next sync agrees on the rules

    def combine(self) -> None:
        """Combine the buffers that have a rule, between two steps, and leave the others alone. Collective."""
        buffers = self._synced_buffers()
        self._agree(0, buffers, with_rules=True)
        self.combiner.combine(buffers, self._rules, range(self._control.world_size), self._is_used_in_parts)

    def after_load(self, ids: Collection[int]) -> None:
        """Record that a checkpoint has written the buffers with these ids, so that it counts as no rank's change."""
        loaded = {name: buffer for name, buffer in self._synced_buffers().items() if id(buffer) in ids}
        self.combiner.start_from(loaded, self._rules_of(loaded))

    def defer_broadcast(self, source: int, changed: bool) -> None:
        """Receive the source's buffers for the drop-in's next forward pass. Collective.

        Until then each rank keeps its own, as under stock DDP, so that the script may add them up itself.
        """
        buffers = self._synced_buffers()
        if changed:
            self._agree(source, buffers, with_rules=False)
        self._deferred = self._broadcast.defer(source, buffers)

    @property
    def has_deferred_broadcast(self) -> bool:
        return self._deferred is not None

    def apply_deferred_broadcast(self) -> list[str]:
        """Apply any deferred broadcast. Return the names of the buffers that the script has set since, which stay."""
        deferred, self._deferred = self._deferred, None
        if deferred is None or not self._have_agreed_layout(buffers := self._synced_buffers()):
            return []
        with torch.inference_mode(False), torch.no_grad():
            return deferred.apply(buffers)

    def _synced_buffers(self) -> dict[str, Tensor]:
        """Return the persistent buffers, and any that have a rule. The drop-in syncs all, as stock DDP does."""
        if self._replica.options.is_drop_in:
            return self._scan.buffers(with_non_persistent=True)
        if not self._replica.options.buffers:
            return self._scan.buffers()
        persistent, named = self._scan.buffers(), self._scan.buffers(with_non_persistent=True).items()
        return {name: buffer for name, buffer in named if name in persistent or self._replica.combining_rule_for(name)}

    def _rules_of(self, names: Collection[str]) -> dict[str, BufferRule]:
        return {name: rule for name in names if (rule := self._replica.combining_rule_for(name))}

    def _have_agreed_layout(self, buffers: dict[str, Tensor]) -> bool:
        if self._agreed_layout is None:
            return False
        names, layout = self._agreed_layout
        return names == list(buffers) and layout.matches(list(buffers.values()))

    def _agree(self, source: int, buffers: dict[str, Tensor], with_rules: bool) -> None:
        """Compare the ranks' lists of buffers, and decide which are combined and which are broadcast. Collective."""
        reports = self._control.gather([describe(buffers), [name for name in buffers if _is_dense(buffers[name])]])
        specs_by_rank, dense_by_rank = zip(*reports, strict=True)
        # Only a buffer that every rank has is synced, since ranks collect a dropped model at different times.
        common = sorted(set(buffers).intersection(*specs_by_rank))
        specs = {name: [own[name] for own in specs_by_rank] for name in common}
        dense = set(buffers).intersection(*dense_by_rank)

        self._agreed_layout, self._rules, self._broadcast = None, {}, BufferBroadcast(self._transport, {}, ())
        if with_rules:
            self._rules = self._agree_on_rules(specs, dense)
        resizable = dense.intersection(self._scan.buffers())  # a cache of another size stays as it is
        to_broadcast = {}
        for name in common:
            if name not in self._rules and self._make_alike(buffers[name], specs[name], source, name in resizable):
                to_broadcast[name] = buffers[name]
        self._broadcast = BufferBroadcast(self._transport, to_broadcast, dense)
        self.has_agreed_buffers = bool(to_broadcast or self._rules)

        if not self._replica.options.is_drop_in:
            kinds = self.kinds()
            without_rule = [name for name in to_broadcast if name in kinds.without_rule]
            norm_statistics = [name for name in to_broadcast if name in kinds.norm_statistics]
            self._mismatches.track(without_rule, norm_statistics, buffers)
        self._agreed_layout = list(buffers), LayoutSnapshot(list(buffers.values()))

    def _agree_on_rules(self, specs: Mapping[str, list[Any]], dense: Collection[str]) -> dict[str, BufferRule]:
        """Return the rules of the buffers to combine, given each one's spec on each rank."""
        default_rules = {} if self._replica.options.is_drop_in else self.kinds().default_rules
        rules = {}
        for name, by_rank in specs.items():
            if all(shape is None for shape, *_ in by_rank):  # still lazy
                continue
            can_combine = name in dense and by_rank.count(by_rank[0]) == len(by_rank)
            if (rule := self._replica.combining_rule_for(name)) and not can_combine:
                by_global_rank = dict(zip(self._control.global_ranks, by_rank, strict=True))
                raise explain.cannot_combine(self._replica.title, name, rule, by_global_rank)
            if can_combine and (rule := rule or default_rules.get(name)):
                rules[name] = rule
        return rules

    def _make_alike(self, buffer: Tensor, by_rank: list[Any], source: int, may_resize: bool) -> bool:
        """Give the buffer the source's shape and dtype where the ranks' differ, and say whether it can be broadcast."""
        materialized = [rank for rank in (source, *range(self._control.world_size)) if by_rank[rank][0] is not None]
        if not materialized or len({device_type for _, _, device_type in by_rank}) > 1:
            return False
        if by_rank.count(by_rank[0]) < len(by_rank):
            if not may_resize:
                return False
            shape, dtype, _ = by_rank[materialized[0]]
            _reshape(buffer, shape, dtype_from_name(dtype))
            if materialized[0] != source:  # a lazy module that the source has not run
                self._transport.data.broadcast([buffer.data], materialized[0])
        return True


def _is_dense(buffer: Tensor) -> bool:
    """Say whether the buffer is, or will become, a plain tensor that is not expanded."""
    return is_lazy(buffer) or (is_plain_dense(buffer) and not buffer.is_quantized and 0 not in buffer.stride())


def _reshape(buffer: Any, shape: list[int], dtype: torch.dtype) -> None:
    if is_lazy(buffer):
        buffer.materialize(shape, dtype=dtype)
    elif list(buffer.shape) != shape or buffer.dtype != dtype:
        buffer.data = torch.empty(shape, dtype=dtype, device=buffer.device)
