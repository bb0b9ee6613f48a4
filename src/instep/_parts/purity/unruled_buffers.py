"""Refuses a part's change to a buffer of a replicated model that has no rule, unless that buffer is a cache."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

from torch import Tensor

from instep._parts.context import LoopContext
from instep._parts.purity.marks import Mark
from instep._parts.purity.tracker import Tracker
from instep._tensors.kinds import is_lazy
from instep._tensors.packing import as_bytes
from instep._torch.tensors import plain_parts
from instep._utils.errors import RefusalError, name_some

Name = tuple[int, str, str]  # the number and title of a model, and a buffer's name in it


class UnruledBuffers:
    """Watches them during one call of the function."""

    def __init__(self, loop: LoopContext, tracker: Tracker) -> None:
        self._loop, self._tracker = loop, tracker
        self._persistent = loop.buffers.without_a_rule(persistent=True).keys()
        self._found: dict[Name, Tensor | None] = {}
        for name, buffer in self._now().items():
            if buffer is None or not is_lazy(buffer):
                self._found[name] = None if buffer is None else buffer.data  # which `buffer.data = new` leaves alone
        self._places = {name: buffer for name, buffer in self._found.items() if buffer is not None}
        for name, buffer in self._places.items():
            tracker.add_buffer(name, buffer)
            tracker.call_before_write(buffer, functools.partial(self._keep_values, buffer))

    def _now(self) -> dict[Name, Tensor | None]:
        return self._loop.buffers.without_a_rule(persistent=True) | self._loop.buffers.without_a_rule(persistent=False)

    def _keep_values(self, written: Tensor) -> None:
        memory = self._tracker.table.find(written)
        for name, buffer in self._places.items():
            if self._tracker.table.find(buffer) is memory:  # several may share it
                self._found[name] = buffer.clone()

    def refuse_changes(self) -> None:
        now = self._now()
        changed = {name for name, found in self._found.items() if self._differs(found, now[name])}
        if any(self._needs_a_rule(name, now[name]) for name in changed):
            # One that this part has written without changing it would be the next error.
            written = {name: now[name] for name in self._found if name in changed or self._writes_to(now[name])}
            refused = {name: buffer for name, buffer in written.items() if self._needs_a_rule(name, buffer)}
            raise RefusalError(self._in_words(refused, written))

    def _writes_to(self, buffer: Tensor | None) -> list[Mark]:
        memory = None if buffer is None else self._tracker.table.find(buffer)
        return [mark for mark in (memory.marks() if memory else ()) if mark.call is self._tracker.call]

    def _differs(self, found: Tensor | None, now: Tensor | None) -> bool:
        if found is None or now is None:
            return found is not now
        if not _are_alike(found, now):
            return True
        if self._tracker.table.find(found) is self._tracker.table.find(now):
            return False
        found, now = (each.int_repr() if each.is_quantized else each for each in (found, now))
        return not all(
            as_bytes(a).equal(as_bytes(b)) for a, b in zip(plain_parts(found), plain_parts(now), strict=True)
        )

    def _needs_a_rule(self, name: Name, buffer: Tensor | None) -> bool:
        """One that is not persistent may be a cache, or hold a value of the last part. It must not accumulate."""
        if name in self._persistent:
            return True
        if buffer is None or (found := self._found[name]) is None:
            return False
        is_updated = any(name in mark.origin.buffers for mark in self._writes_to(buffer))
        return is_updated and (self._tracker.origin_of(buffer).is_of_a_part or _are_alike(found, buffer))

    def _in_words(self, refused: Mapping[Name, Tensor | None], written: Collection[Name]) -> str:
        derived, lines = [], []
        for name, buffer in sorted(refused.items()):
            marks = self._writes_to(buffer)
            lines += [mark.line for mark in marks if mark.line]
            if any(other != name and other in written for mark in marks for other in mark.origin.buffers):
                derived.append(name[-1])
        by_model: dict[tuple[int, str], list[str]] = {}
        for number, title, name_in_model in sorted(refused):
            by_model.setdefault((number, title), []).append(name_in_model)
        listed = "; ".join(f"{', '.join(names)} of {title}" for (_, title), names in by_model.items())
        where = f", at {name_some(list(dict.fromkeys(lines)))}" if lines else ""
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
