"""Combines the parts' changes to a buffer that the user has given a rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from instep._engine.buffers.combining import Combiner, change_of, widened
from instep._parts.buffers.slot import Slot
from instep._protocol.agreed import BufferRule
from instep._utils.errors import InstepError

Note = tuple[Tensor, float]  # what some parts in a row come to, and their samples or tokens
_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class RuledBuffer:
    """A rank merges its own parts as it goes, so it holds and sends one copy. That is not `is_exact`."""

    def __init__(self, name: str, slot: Slot, rule: BufferRule, combiner: Combiner, is_exact: bool) -> None:
        self._is_exact = is_exact and rule in ("sum", "mean")
        self._name, self._slot, self._rule, self._combiner = name, slot, rule, combiner
        self.notes: list[Note] = []

    @property
    def was_written(self) -> bool:
        return self._slot.was_written

    def buffers(self) -> list[Tensor]:
        return self._slot.buffers()

    def note_part(self, weight: float) -> None:
        """`weight` is the number of the part's samples, or of its tokens under `count=`."""
        value = self._slot.take()
        if self._rule == "sum":
            value = change_of(widened(value), self._slot.found)
        elif self._rule == "mean":
            if not weight:  # a mean over no tokens may be NaN
                return
            value = widened(value) * (int(weight) if weight == int(weight) else weight)
        self.notes.append((value, weight))
        self.notes = self.notes if self._is_exact else self._merged(self.notes)

    def _merged(self, notes: Sequence[Note]) -> list[Note]:
        """Give one note, unless their shapes do not fit."""
        if self._rule == "rank0":
            return list(notes[:1])
        merged = list(notes[:1])
        for value, count in notes[1:]:
            earlier, others = merged[-1]
            if self._rule == "sum" and earlier.dim() == value.dim():
                earlier, value = _grown(earlier, value), _grown(value, earlier)
            if earlier.shape == value.shape:
                merged[-1] = _MERGES[self._rule](earlier, value), others + count
            else:
                merged.append((value, count))
        return merged

    def apply(self, notes: Sequence[Any], is_shared: bool) -> None:
        (total, count), *others = self._merged(notes)
        if others:
            raise InstepError(
                f"the {self._rule} of the buffer {self._name} cannot be taken, since one part left it with shape "
                f"{list(total.shape)}, and another with {list(others[0][0].shape)}.\nResize it outside the parts."
            )
        found = self._slot.present()
        total = total.to(found.device)
        if self._rule == "sum":
            change, total = total, _grown(widened(found), total) + total
            if is_shared:
                self._combiner.note_shared_change(self._name, change)
        elif self._rule == "mean":
            total = total / count if found.is_floating_point() or found.is_complex() else _floored(total, count)
        self._slot.set(total.to(found.dtype))


def _floored(total: Tensor, count: float) -> Tensor:
    return total // (count if total.is_floating_point() else int(count))


def _grown(tensor: Tensor, other: Tensor) -> Tensor:
    """Add zeros wherever the other is larger."""
    if tensor.shape == other.shape or tensor.dim() != other.dim():
        return tensor
    lacking = [max(0, theirs - own) for own, theirs in zip(tensor.shape, other.shape, strict=True)]
    return F.pad(tensor, [amount for more in reversed(lacking) for amount in (0, more)])
