"""Refuses a part's change to a buffer of a replicated model that has no rule, unless that buffer is a cache."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

from torch import Tensor

from instep._parts.buffers.part_buffers import BufferId
from instep._parts.context import LoopContext
from instep._parts.purity.taint import WriteRecord
from instep._parts.purity.tracker import TaintTracker
from instep._tensors.kinds import is_lazy
from instep._tensors.packing import as_bytes
from instep._torch.tensors import dense_components
from instep._utils.errors import RefusalError, format_list


class BufferChangeCheck:
    """Watches the buffers that have no rule during one call of a part's function."""

    def __init__(self, loop: LoopContext, tracker: TaintTracker) -> None:
        self._loop, self._tracker = loop, tracker
        self._persistent = loop.buffers.without_rule(persistent=True).keys()
        # Each buffer's memory as the call found it. `buffer.data = new` leaves these aliases alone.
        self._aliases: dict[BufferId, Tensor | None] = {
            name: None if buffer is None else buffer.data
            for name, buffer in self._current().items()
            if buffer is None or not is_lazy(buffer)
        }
        self._before = dict(self._aliases)  # an alias is replaced by a copy just before its memory is written
        for name, alias in self._aliases.items():
            if alias is not None:
                tracker.taint_buffer(name, alias)
                tracker.call_before_write(alias, functools.partial(self._copy_before_write, alias))

    def refuse_changes(self) -> None:
        """Raise if the call has changed a buffer that needs a rule."""
        now = self._current()
        changed = {name for name, before in self._before.items() if self._differs(before, now[name])}
        if any(self._needs_a_rule(name, now[name]) for name in changed):
            # Also name the buffers that this part has written without changing them, or they would be the next error.
            written = {name: now[name] for name in self._before if name in changed or self._writes_to(now[name])}
            refused = {name: buffer for name, buffer in written.items() if self._needs_a_rule(name, buffer)}
            raise RefusalError(self._error_text(refused, written))

    def _current(self) -> dict[BufferId, Tensor | None]:
        return self._loop.buffers.without_rule(persistent=True) | self._loop.buffers.without_rule(persistent=False)

    def _copy_before_write(self, written: Tensor) -> None:
        memory = self._tracker.table.find(written)
        for name, alias in self._aliases.items():
            if alias is not None and self._tracker.table.find(alias) is memory:  # several buffers may share it
                self._before[name] = alias.clone()

    def _writes_to(self, buffer: Tensor | None) -> list[WriteRecord]:
        """Return this call's writes to the buffer's memory."""
        memory = None if buffer is None else self._tracker.table.find(buffer)
        return [mark for mark in (memory.writes() if memory else ()) if mark.call is self._tracker.call]

    def _differs(self, before: Tensor | None, now: Tensor | None) -> bool:
        if before is None or now is None:
            return before is not now
        if not _are_alike(before, now):
            return True
        if self._tracker.table.find(before) is self._tracker.table.find(now):  # no write has called for a copy
            return False
        before, now = (each.int_repr() if each.is_quantized else each for each in (before, now))
        pieces = zip(dense_components(before), dense_components(now), strict=True)
        return not all(as_bytes(old).equal(as_bytes(new)) for old, new in pieces)

    def _needs_a_rule(self, name: BufferId, buffer: Tensor | None) -> bool:
        """Say whether a written buffer is persistent, or accumulates.

        A buffer that is not persistent may be a cache, or hold a value of the last part. A cache may also grow from
        its old value, if the part's data has no share in that.
        """
        if name in self._persistent:
            return True
        if buffer is None or (before := self._before[name]) is None:
            return False
        depends_on_itself = any(name in mark.taint.buffers for mark in self._writes_to(buffer))
        return depends_on_itself and (self._tracker.taint_of(buffer).depends_on_part or _are_alike(before, buffer))

    def _error_text(self, refused: Mapping[BufferId, Tensor | None], written: Collection[BufferId]) -> str:
        derived, lines = [], []
        by_model: dict[tuple[int, str], list[str]] = {}
        for buffer_id, buffer in sorted(refused.items()):
            by_model.setdefault((buffer_id.model_number, buffer_id.model_title), []).append(buffer_id.name)
            marks = self._writes_to(buffer)
            lines += [mark.line for mark in marks if mark.line]
            if any(other != buffer_id and other in written for mark in marks for other in mark.taint.buffers):
                derived.append(buffer_id.name)
        listed = "; ".join(f"{', '.join(names)} of {title}" for (_, title), names in by_model.items())
        where = f", at {format_list(list(dict.fromkeys(lines)))}" if lines else ""
        fix = (
            "Return the values from the function, and update the buffers after batch.backward or batch.map. Or give a "
            "count or a statistic of the data a rule, as in instep.replicate(model, buffers={name: rule}): 'sum', "
            "'mean', 'min', 'max', or 'rank0' for the first part's value."
        )
        if derived:
            fix += (
                f" No rule suits what is computed from another of these buffers, since a part sees only its own change "
                f"to that one: update {', '.join(derived)} after the call."
            )
        return f"a part has changed buffers that have no rule for combining the parts' changes: {listed}{where}.\n{fix}"


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
