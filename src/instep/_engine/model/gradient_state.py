"""Tracks which of a model's gradients are known to be equal on all ranks, without reading their values.

After a gradient sync, `.grad` is the same everywhere. But before the optimizer steps, the script may run another
backward pass, scale a gradient in place, or assign a new one, and it may do so on some ranks only. Such a gradient must
be synced again, and the others should not be.

So instep records each gradient's *version*: which tensor it is, and torch's count of the in-place writes to it. A
gradient whose version is still the one from its last sync is known to be equal. Likewise, the versions before and after
a backward pass show which gradients that pass has written, with no hook on any parameter.

`GradientSnapshot` holds the gradients at one moment, `TensorVersions` holds their versions, and `GradientState` holds
what follows from them. Each mask has a bit for each of the model's parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_, is_not, ne, or_
from typing import NamedTuple

from torch import Tensor

from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import digest
from instep._torch.tensors import get_gradients, identity_tokens, versions


class GradientSnapshot:
    """The `.grad` of some parameters at one moment. It keeps the parameters and their gradients alive."""

    def __init__(self, parameters: Sequence[Tensor | None]) -> None:
        self.parameters = parameters
        self.gradients = get_gradients(parameters)
        self.present = ModelMask.present(self.gradients)  # those that are not None

    def select(self, mask: ModelMask) -> list[Tensor]:
        """Return the gradients in `mask`, which must all be present."""
        return mask.select(self.gradients)  # type: ignore[arg-type]

    def replace(self, position: int, gradient: Tensor) -> None:
        """Set a parameter's `.grad`, and update this snapshot."""
        parameter = self.parameters[position]
        assert parameter is not None
        parameter.grad = self.gradients[position] = gradient
        self.present |= ModelMask.at([position])


class TensorVersions(NamedTuple):
    """Which tensors a list held, and how often each had been written. It keeps none of them alive."""

    identities: Sequence[object]
    versions: Sequence[object]

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None]) -> TensorVersions:
        return cls(identity_tokens(tensors), versions(tensors))

    def select(self, pick: Callable[[Sequence[object]], Sequence[object]]) -> TensorVersions:
        return TensorVersions(pick(self.identities), pick(self.versions))

    def matches(self, other: TensorVersions) -> bool:
        return self.versions == other.versions and all(map(is_, self.identities, other.identities))

    def all_changed_in(self, later: TensorVersions) -> bool:
        """Say whether every tensor is present at the later moment, and has been replaced or written."""
        replaced, written = map(is_not, self.identities, later.identities), map(ne, self.versions, later.versions)
        return None not in later.versions and all(map(or_, replaced, written))

    def replaced_in(self, later: TensorVersions, mask: ModelMask) -> ModelMask:
        """Return those of `mask` that are other tensors now. Both lists have just the tensors in `mask`."""
        return mask.where(map(is_not, self.identities, later.identities))

    def changed_in(self, later: TensorVersions, mask: ModelMask) -> ModelMask:
        """Like `replaced_in`, but include the tensors that have been written in place."""
        if self.matches(later):
            return NOTHING
        return self.replaced_in(later, mask) | mask.where(map(ne, self.versions, later.versions))


class GradientState:
    """What this rank knows about one model's gradients, as of the last call to `observe`."""

    def __init__(self) -> None:
        self.versions = TensorVersions([], [])  # at the last call to `record_versions`
        self.pending = NOTHING  # written by a backward pass, and not averaged since
        self.assigned = NOTHING  # other tensors than those that were last averaged
        self.fresh = NOTHING  # averaged since the optimizer last stepped on them
        self.clipped = NOTHING  # by the calls in `clip_history`
        self.clip_history = 0  # a digest of the calls to clip or unscale, which the ranks compare
        self.maybe_borrowed = NOTHING  # made by a batch's last part, perhaps in a CUDA graph's own memory
        self.had_no_sync = False  # `no_sync` has been in effect since the last gradient sync
        self._equal = NOTHING  # on all ranks, provided that all have the same `clip_history`
        self._recorded = NOTHING  # the gradients that were present when `versions` was recorded

    # Versions

    def observe(self, now: GradientSnapshot) -> ModelMask:
        """Return the gradients that have changed since their versions were recorded, and stop trusting them."""
        if not self._recorded or not now.present:
            changed = replaced = self._recorded | now.present
        else:
            current, everything = TensorVersions.of(now.gradients), ModelMask.full(len(now.gradients))
            changed = self.versions.changed_in(current, everything)
            replaced = self.versions.replaced_in(current, everything) if changed else NOTHING
        self._equal -= changed
        self.assigned = (self.assigned | replaced) & now.present
        self.pending &= now.present
        return changed

    def record_versions(self, now: GradientSnapshot) -> None:
        """Record the present versions. Any write since the last `observe` goes unnoticed, as instep's own should."""
        if now.present:
            self.versions = TensorVersions.of(now.gradients)
        else:  # the same result, without a slow path for each None
            self.versions = TensorVersions([None] * len(now.gradients), [None] * len(now.gradients))
        self._recorded = now.present

    def unsynced(self, now: GradientSnapshot) -> ModelMask:
        """Return the gradients that are present, and may differ from the other ranks'."""
        return now.present - self._equal

    # The events of a training step

    def begin_backward(self, now: GradientSnapshot) -> bool:
        """Say whether the coming pass accumulates into gradients that nothing has cleared or edited."""
        changed = self.observe(now)
        self.record_versions(now)
        self.fresh &= now.present
        return bool(now.present) and not changed

    def end_backward(self, now: GradientSnapshot, is_local: bool) -> ModelMask:
        """Return the gradients that the pass has written."""
        written = self.observe(now) & now.present
        self.pending |= written
        self.had_no_sync |= is_local
        return written

    def after_sync(self, now: GradientSnapshot, averaged: ModelMask, owned: ModelMask) -> None:
        """Record that the `averaged` gradients are equal. Those that are not `owned` are another model's to sync."""
        self.had_no_sync = False
        self.pending = (self.pending - averaged) & owned
        if averaged:
            self.record_versions(now)
            self._equal |= averaged
            self.fresh |= averaged
            self.assigned -= averaged

    def after_clipping(self, now: GradientSnapshot, mask: ModelMask, call: str, keeps_equal: bool) -> None:
        """Add a call that has clipped or unscaled the gradients in `mask` to the history.

        `keeps_equal` says that equal gradients are still equal afterwards, provided that all ranks have made the call.
        """
        if keeps_equal:
            self.record_versions(now)
        if call:
            self.clipped |= mask
            self.clip_history = digest(f"{call} {mask:x}", self.clip_history)

    def keep_clipping(self, mask: ModelMask) -> None:
        """Forget the clipping of all gradients but those in `mask`. All ranks do so at the same sync."""
        self.clipped &= mask
        if not mask:
            self.clip_history = 0

    def after_step(self, mask: ModelMask, locally: bool) -> None:
        """Record an optimizer step on the gradients in `mask`."""
        self.fresh -= mask  # a write through `.data` changes no version, so a mean is trusted for one step only
        if locally:
            self.pending -= mask

    # For `bitwise`, which takes the gradients out of `.grad` and puts them back

    def mark_all_pending(self, now: GradientSnapshot) -> None:
        """Treat all present gradients as written by a backward pass, and not yet averaged."""
        self.observe(now)
        self.pending = now.present

    def restore_from(self, earlier: GradientState, restored: ModelMask, now: GradientSnapshot) -> None:
        """Take over what `earlier` knew of the `restored` gradients. Only a synced sum may have been added to them."""
        self._equal = (self._equal - restored) | (earlier._equal & restored)
        self.pending -= restored
        self.fresh |= earlier.fresh & restored
        self.assigned = (self.assigned - restored) | earlier.assigned
        self.record_versions(now)

    # For a rank that joins a running job, and gets copies of another rank's gradients

    def serialize(self, now: GradientSnapshot) -> list[str]:
        """Return this state in a form that can be sent as JSON."""
        values = self.clip_history, self._equal & now.present, self.assigned, self.fresh, self.clipped
        return [f"{value:x}" for value in values]

    def deserialize(self, now: GradientSnapshot, serialized: list[str]) -> None:
        """Take over the state of the rank from which the gradients in `now` were copied."""
        self.clip_history, *masks = (int(digits, 16) for digits in serialized)
        self._equal, self.assigned, self.fresh, self.clipped = map(ModelMask, masks)
        self.record_versions(now)

    # For a model that has gained or lost parameters

    def reindex(self, old_names: Sequence[str], new_names: Sequence[str]) -> None:
        """Move what is known of each parameter to its new position."""
        old_positions = {name: position for position, name in enumerate(old_names)}
        sources = [old_positions.get(name) for name in new_names]

        def moved(mask: ModelMask) -> ModelMask:
            return ModelMask.of(source is not None and source in mask for source in sources)

        self.pending, self.assigned, self.fresh = moved(self.pending), moved(self.assigned), moved(self.fresh)
        self.clipped, self._equal, self._recorded = moved(self.clipped), moved(self._equal), moved(self._recorded)
        self.versions = self.versions.select(lambda old: [None if at is None else old[at] for at in sources])
