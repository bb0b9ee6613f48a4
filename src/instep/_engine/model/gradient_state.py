"""Keeps track of which of a model's gradients are known to be the mean. It only reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_, is_not, ne, or_
from typing import NamedTuple

from torch import Tensor

from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import digest
from instep._torch.tensors import gradients, identities, versions


class GradientSnapshot:
    """The gradients of some parameters at one moment. It keeps the collector from taking any of them."""

    def __init__(self, parameters: Sequence[Tensor | None]) -> None:
        self.parameters = parameters
        self.gradients = gradients(parameters)
        self.present = ModelMask.present(self.gradients)

    def chosen(self, mask: ModelMask) -> list[Tensor]:
        """All of those in `mask` must be present."""
        return mask.select(self.gradients)  # type: ignore[arg-type]

    def replace(self, position: int, gradient: Tensor) -> None:
        owner = self.parameters[position]
        assert owner is not None
        owner.grad = self.gradients[position] = gradient
        self.present |= ModelMask.at([position])


class TensorVersions(NamedTuple):
    """Which tensors a list held, and how often each had been written. It keeps none of them alive."""

    identities: Sequence[object]
    versions: Sequence[object]

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None]) -> TensorVersions:
        return cls(identities(tensors), versions(tensors))

    def select(self, pick: Callable[[Sequence[object]], Sequence[object]]) -> TensorVersions:
        return TensorVersions(pick(self.identities), pick(self.versions))

    def all_written_by(self, later: TensorVersions) -> bool:
        """Say whether every tensor is there at the later moment, and has been replaced or written."""
        replaced, written = map(is_not, self.identities, later.identities), map(ne, self.versions, later.versions)
        return None not in later.versions and all(map(or_, replaced, written))

    def matches(self, other: TensorVersions) -> bool:
        return self.versions == other.versions and all(map(is_, self.identities, other.identities))

    def replaced_in(self, later: TensorVersions, members: ModelMask) -> ModelMask:
        return members.where(map(is_not, self.identities, later.identities))

    def changed_in(self, later: TensorVersions, members: ModelMask) -> ModelMask:
        """Replaced, or written in place. Both lists are of the gradients of `members`."""
        if self.matches(later):
            return NOTHING
        return self.replaced_in(later, members) | members.where(map(ne, self.versions, later.versions))


class GradientState:
    """What it says is true of the reading that `observe` got last."""

    def __init__(self) -> None:
        self.versions = TensorVersions([], [])
        self.pending = NOTHING  # written by a backward, and not averaged since
        self.assigned = NOTHING  # other tensors than those that were averaged
        self.fresh = NOTHING  # averaged since the last step on them
        self.clipped = NOTHING  # by the calls in `trail`
        self.clip_history = 0
        self.maybe_borrowed = NOTHING  # made by a batch's last part, perhaps in a CUDA graph's own memory
        self.worked_locally = False  # under no_sync, since the ranks last met
        self._equal = NOTHING  # on all ranks, if all have made the same calls to clip
        self._stamped = NOTHING

    def observe(self, now: GradientSnapshot) -> ModelMask:
        """Take note of the gradients that have changed since they were stamped, and return them."""
        if not self._stamped or not now.present:
            changed = replaced = self._stamped | now.present
        else:
            versions_then, everything = TensorVersions.of(now.gradients), ModelMask.full(len(now.gradients))
            changed = self.versions.changed_in(versions_then, everything)
            replaced = changed and self.versions.replaced_in(versions_then, everything)
        self._equal -= changed
        self.assigned = (self.assigned | replaced) & now.present
        self.pending &= now.present
        return changed

    def unsynced(self, now: GradientSnapshot) -> ModelMask:
        """The gradients that are there, and may differ from other ranks'."""
        return now.present - self._equal

    def record_versions(self, now: GradientSnapshot) -> None:
        """Take whatever has been written since `observe` for instep's own work."""
        self.versions = (
            TensorVersions.of(now.gradients) if now.present else TensorVersions([*now.gradients], [*now.gradients])
        )
        self._stamped = now.present

    def begin_backward(self, now: GradientSnapshot) -> bool:
        """Says whether it adds to gradients that nothing has cleared or edited."""
        changed = self.observe(now)
        self.record_versions(now)
        self.fresh &= now.present
        return bool(now.present) and not changed

    def end_backward(self, now: GradientSnapshot, is_local: bool) -> ModelMask:
        """Returns the gradients that it wrote."""
        written = self.observe(now) & now.present
        self.pending |= written
        self.worked_locally |= is_local
        return written

    def mark_all_pending(self, now: GradientSnapshot) -> None:
        """These gradients are what backward passes have written, and no mean."""
        self.observe(now)
        self.pending = now.present

    def restore_from(self, earlier: GradientState, held: ModelMask, now: GradientSnapshot) -> None:
        """The gradients that were `held` under an earlier ledger are back, with any mean added to them."""
        self._equal = (self._equal - held) | (earlier._equal & held)
        self.pending, self.fresh = self.pending - held, self.fresh | earlier.fresh & held
        self.assigned = (self.assigned - held) | earlier.assigned
        self.record_versions(now)

    def after_sync(self, now: GradientSnapshot, averaged: ModelMask, owned: ModelMask) -> None:
        self.worked_locally = False
        self.pending = (self.pending - averaged) & owned
        if averaged:
            self.record_versions(now)
            self._equal |= averaged
            self.fresh |= averaged
            self.assigned -= averaged

    def after_clipping(self, now: GradientSnapshot, mask: ModelMask, call: str, keeps_equal: bool) -> None:
        """Record a clipping that has ended.

        If it `keeps_equal` and all ranks have made it, equal gradients are still equal.
        """
        if keeps_equal:
            self.record_versions(now)
        if call:
            self.clipped |= mask
            self.clip_history = digest(f"{call} {mask:x}", self.clip_history)

    def keep_clipping(self, mask: ModelMask) -> None:
        """Remember the clipping of these gradients only. All ranks forget the rest at the same meeting."""
        self.clipped &= mask
        self.clip_history = self.clip_history if mask else 0

    def after_step(self, mask: ModelMask, locally: bool) -> None:
        """Record a step on these gradients.

        A write through `.data` cannot be seen, so a mean is trusted for one step only.
        """
        self.fresh -= mask
        self.pending -= mask if locally else NOTHING

    def knowledge(self, now: GradientSnapshot) -> list[str]:
        """Give what is known of these gradients, for a rank that gets copies of them."""
        return [
            f"{each:x}"
            for each in (self.clip_history, self._equal & now.present, self.assigned, self.fresh, self.clipped)
        ]

    def adopt(self, now: GradientSnapshot, knowledge: list[str]) -> None:
        """Take these gradients for copies of those that another rank had this `knowledge` of."""
        self.clip_history, *masks = (int(each, 16) for each in knowledge)
        self._equal, self.assigned, self.fresh, self.clipped = map(ModelMask, masks)
        self.record_versions(now)

    def rename(self, old: Sequence[str], new: Sequence[str]) -> None:
        """The model has other parameters now."""
        kept, positions = set(old), {name: position for position, name in enumerate(old)}

        def moved(mask: ModelMask) -> ModelMask:
            return ModelMask.of(name in kept and positions[name] in mask for name in new)

        self.pending, self.assigned, self.fresh = moved(self.pending), moved(self.assigned), moved(self.fresh)
        self.clipped, self._equal, self._stamped = moved(self.clipped), moved(self._equal), moved(self._stamped)
        self.versions = TensorVersions._make(
            [own[positions[n]] if n in kept else None for n in new] for own in self.versions
        )
