"""Runs around gradient clipping, unscaling and norms, which must see averaged gradients.

One rank alone may make these calls, to log a norm. So the ranks sync here only if the gradients may still be local.
Each call is added to the model's clipping history, by which the optimizer step finds ranks that made different ones.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from instep._engine.gradients.request import SyncRequest
from instep._engine.gradients.sync import GradientSync
from instep._engine.group import ReplicaGroup
from instep._engine.hooks.parameter_owners import ParameterOwners
from instep._engine.model.gradient_state import GradientSnapshot, TensorVersions
from instep._engine.model.replica import Replica
from instep._engine.running_loop import refuse_in_part
from instep._engine.runtime import runtime
from instep._protocol.clipping import ClippingFields
from instep._protocol.header import Header
from instep._protocol.masks import ModelMask
from instep._protocol.must_match import MustMatch, digest
from instep._torch.autograd import in_backward
from instep._torch.clipping import ClippingCall, NormFunction
from instep._utils.user_code import user_line

Masks = dict[Replica, ModelMask]


class _Norm(NamedTuple):
    """The last result of `get_total_norm`, so that it can be taken again if its gradients turn out to differ."""

    measure: NormFunction
    measured: Masks
    versions: TensorVersions  # of the result and its gradients


class ClippingHooks:
    def __init__(self) -> None:
        self._norm: _Norm | None = None

    def around_clipping(self, call: ClippingCall) -> Any:
        if not runtime.groups or in_backward():
            return call.run()
        norm, measure, measured = call.given_norm, None, {}
        if (last := self._norm) and isinstance(norm, Tensor) and last.versions.matches(_versions(norm, last.measured)):
            measure, measured = last.measure, last.measured
        owners = ParameterOwners(call.parameters)
        if runtime.state.loop is not None:
            return refuse_in_part("clipping or unscaling") if call.effect and owners.synced else call.run()
        if call.scaler is not None and owners.synced:
            runtime.remember_scaler(call.scaler)

        needed = ParameterOwners(call.parameters + _parameters(measured)) if measured else owners
        for group, masks in needed.synced.items():
            if _known_to_be_local(group, masks) or _seem_local(group, masks):
                fields = ClippingFields(clips=True) if call.effect else _measuring()
                if norm is not None and measure is None:
                    fields = fields._replace(given_norm=MustMatch.of(digest(str(float(norm)))))
                completed = _sync(group, "gradient clipping", fields, needed.ids, measured)
                if completed is not None and measure and norm is not None:
                    norm.copy_(measure(_gradients(measured := measured | completed)))
        result = call.run()

        # A norm that takes in local gradients differs from rank to rank, and so may one from elsewhere.
        unreplicated = (each for each in call.parameters if id(each) in owners.unreplicated_ids)
        takes_in_local = owners.local or any(each.requires_grad for each in unreplicated)
        keeps_equal = not (call.computes_norm and takes_in_local) and (norm is None or measure is not None)
        words = call.effect + "".join(f" {mask:x}" for mask in measured.values() if mask)
        for masks in owners.synced.values():
            for replica, mask in masks.items():
                now = GradientSnapshot(replica.scan.parameters())
                replica.gradient_state.after_clipping(now, mask, words, keeps_equal)
        if measure and norm is not None:  # it may be used to clip other layers next
            self._norm = _Norm(measure, measured, _versions(norm, measured))
        return result

    def around_norm(self, measure: NormFunction, tensors: list[Tensor]) -> Tensor:
        """Take the norm of averaged gradients.

        After edits in place this does not sync, since a rank that only logs must not wait for the others.
        """
        if not runtime.groups or in_backward() or runtime.state.loop is not None:
            return measure(tensors)
        measured: Masks = {}
        for group in (group for group in runtime.groups if not group.closed):
            own = _parameters_with(group, tensors)
            if _known_to_be_local(group, own) or any(replica.has_assigned_gradients() for replica in own):
                ours = set(map(id, _gradients(own)))
                if completed := _sync(group, "get_total_norm", _measuring(), frozenset(), own):
                    own, tensors = completed, [t for t in tensors if id(t) not in ours] + _gradients(completed)
            measured |= own
        result = measure(tensors)
        is_all_ours = len(_gradients(measured)) == len(tensors)
        self._norm = _Norm(measure, measured, _versions(result, measured)) if is_all_ours else None
        return result


def _sync(
    group: ReplicaGroup, doing: str, fields: ClippingFields, ids: frozenset[int], measured: Masks
) -> Masks | None:
    """Average the gradients of these parameters, or return None if the other ranks have not come for that.

    The result is `measured`, with the gradients that only other ranks had. In one process, a list of the gradients that
    are not None would have held those too.
    """
    measured_ids = frozenset(map(id, _parameters(measured)))
    request = SyncRequest(doing, Header(clipping=fields), ids=ids | measured_ids, measured_ids=measured_ids)
    with runtime.lock:
        runtime.refuse_if_made_too_early(group)
        group.refresh()
        had = {model.replica: model.replica.read_gradients().present for model in group.models}
        reduced = GradientSync(group, request).run()
    if reduced is None:
        return None
    return {
        replica: replica.mask_of_ids(measured_ids) & replica.owned | (header.clipping.measured - had[replica])
        for replica, header in zip(had, reduced.models, strict=True)
    }


def _parameters(masks: Masks) -> list[Tensor]:
    return [p for replica, mask in masks.items() for p in mask.select(replica.scan.parameters()) if p is not None]


def _gradients(masks: Masks) -> list[Tensor]:
    return [gradient for parameter in _parameters(masks) if (gradient := parameter.grad) is not None]


def _parameters_with(group: ReplicaGroup, gradients: list[Tensor]) -> Masks:
    """Find the parameters that have these gradients. An empty list may stand for any model."""
    ids, found = set(map(id, gradients)), {}
    for replica in group.replicas:
        mask = ModelMask.of(id(each) in ids for each in GradientSnapshot(replica.scan.parameters()).gradients)
        if (mask or not gradients) and not (runtime.step_is_local(replica) or replica.trains_locally):
            found[replica] = mask & replica.owned
    return found


def _versions(norm: Tensor, measured: Masks) -> TensorVersions:
    return TensorVersions.of([norm, *_gradients(measured)])


def _measuring() -> ClippingFields:
    return ClippingFields(measures_at=MustMatch.of(digest(user_line())))


def _known_to_be_local(group: ReplicaGroup, masks: Masks) -> bool:
    """Say whether all ranks know that these gradients are not averaged, whatever their own batches have reached."""
    return any(
        model.replica.gradient_state.had_no_sync or (masks[model.replica] or agreed.owned) & agreed.still_local
        for model, agreed in zip(group.models, group.agreed.models, strict=True)
        if model.replica in masks and not agreed.options.replicas_may_differ
    )


def _seem_local(group: ReplicaGroup, masks: Masks) -> bool:
    """Say whether this rank's own gradients show that they are not averaged.

    A rank that has none of these looks at its others, as each rank may train its own head.
    """
    # A list, since each call also brings that replica's gradient state up to date.
    answers = [replica.has_unsynced_gradients(mask, or_dropped=True) for replica, mask in masks.items()]
    if any(answers):
        return True
    return not _gradients(masks) and any(replica.has_unsynced_gradients(replica.owned) for replica in group.replicas)
