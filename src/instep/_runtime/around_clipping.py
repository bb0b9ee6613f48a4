"""The clip of a mean is not the mean of clips, so clipping, unscaling and norms must see averaged gradients.

One rank alone may call them, for a log, so the ranks meet here only over gradients that may be
local. Each call goes into the ledger's trail, by which the step finds ranks that made different ones.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from instep._base.source import user_line
from instep._model.ledger import Reading, Stamps
from instep._model.replica import Replica
from instep._protocol.header import Claim, Header, digest
from instep._protocol.masks import ModelMask
from instep._runtime.holdings import Holdings
from instep._runtime.loop import refuse_in_part
from instep._runtime.process import Runtime
from instep._sync.group import Group
from instep._sync.rounds.ballot import Occasion
from instep._sync.rounds.round import Round
from instep._torch.autograd import in_backward
from instep._torch.clipping import Call, Measure

Held = dict[Replica, ModelMask]


def _parameters(held: Held) -> list[Tensor]:
    return [p for replica, mask in held.items() for p in mask.select(replica.scan.parameters()) if p is not None]


def _gradients(held: Held) -> list[Tensor]:
    return [gradient for parameter in _parameters(held) if (gradient := parameter.grad) is not None]


class _Norm(NamedTuple):
    """The last result of `get_total_norm`, so that it can be taken again if its gradients turn out to differ."""

    measure: Measure
    measured: Held
    stamps: Stamps  # of the result and its gradients


class Clipping:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._norm: _Norm | None = None

    def around_clipping(self, call: Call) -> Any:
        if not self._runtime.groups or in_backward():
            return call.run()
        norm, measure, measured = call.given_norm, None, {}
        if (last := self._norm) and isinstance(norm, Tensor) and last.stamps.matches(_stamps(norm, last.measured)):
            measure, measured = last.measure, last.measured
        holdings = Holdings(self._runtime, call.parameters)
        if self._runtime.parts.loop is not None:
            return refuse_in_part("clipping or unscaling") if call.words and holdings.shared else call.run()
        if call.scaler is not None and holdings.shared:
            self._runtime.remember_scaler(call.scaler)
        needed = Holdings(self._runtime, call.parameters + _parameters(measured)) if measured else holdings
        for group, held in needed.shared.items():
            if _known_to_be_local(group, held) or _seem_local(group, held):
                header = Header(clips=True) if call.words else _measuring()
                if norm is not None and measure is None:
                    header = header._replace(given_norm=Claim.of(digest(str(float(norm)))))
                completed = self._meet(group, Occasion("gradient clipping", header, ids=needed.ids), measured)
                if completed is not None and measure and norm is not None:
                    norm.copy_(measure(_gradients(measured := measured | completed)))
        result = call.run()
        # A norm that takes in local gradients differs from rank to rank, and so may one from elsewhere.
        takes_in_local = holdings.local or any(p.requires_grad for p in call.parameters if id(p) in holdings.foreign)
        keeps_equal = not (call.takes_a_norm and takes_in_local) and (norm is None or measure is not None)
        words = call.words + "".join(f" {mask:x}" for mask in measured.values() if mask)
        for held in holdings.shared.values():
            for replica, mask in held.items():
                replica.ledger.note_clipping(Reading(replica.scan.parameters()), mask, words, keeps_equal)
        if measure and norm is not None:  # it may serve another part of the model next
            self._norm = _Norm(measure, measured, _stamps(norm, measured))
        return result

    def around_norm(self, measure: Measure, tensors: list[Tensor]) -> Tensor:
        """Measure the norm of averaged gradients.

        After edits in place this does not meet, since a rank that only logs must not wait for the others.
        """
        if not self._runtime.groups or in_backward() or self._runtime.parts.loop is not None:
            return measure(tensors)
        measured: Held = {}
        for group in (group for group in self._runtime.groups if not group.closed):
            own = self._owners(group, tensors)
            if _known_to_be_local(group, own) or any(replica.has_assigned_gradients() for replica in own):
                ours = set(map(id, _gradients(own)))
                if completed := self._meet(group, Occasion("get_total_norm", _measuring()), own):
                    own, tensors = completed, [t for t in tensors if id(t) not in ours] + _gradients(completed)
            measured |= own
        result = measure(tensors)
        is_all_ours = len(_gradients(measured)) == len(tensors)
        self._norm = _Norm(measure, measured, _stamps(result, measured)) if is_all_ours else None
        return result

    def _owners(self, group: Group, tensors: list[Tensor]) -> Held:
        """The parameters that have these gradients. An empty list may stand for any model."""
        ids, found = set(map(id, tensors)), {}
        for replica in group.replicas:
            mask = ModelMask.of(id(gradient) in ids for gradient in Reading(replica.scan.parameters()).gradients)
            if (mask or not tensors) and not (self._runtime.step_is_local(replica) or replica.trains_locally):
                found[replica] = mask & replica.owned
        return found

    def _meet(self, group: Group, occasion: Occasion, measured: Held) -> Held | None:
        """Unless this rank has to give way, returns `measured` with the gradients that only other ranks had.

        A list of the gradients that are not None would have held those too.
        """
        ids = frozenset(map(id, _parameters(measured)))
        with self._runtime.lock:
            self._runtime.refuse_outgrown(group)
            group.refresh()
            had = {member.replica: member.replica.observe().present for member in group.members}
            tally = Round(group, occasion._replace(ids=occasion.ids | ids, measured_ids=ids)).run()
        if tally is None:
            return None
        votes = zip(had, tally.votes, strict=True)
        return {
            replica: replica.holding(ids) & replica.owned | (vote.measured - had[replica]) for replica, vote in votes
        }


def _stamps(norm: Tensor, measured: Held) -> Stamps:
    return Stamps.of([norm, *_gradients(measured)])


def _measuring() -> Header:
    return Header(measures=Claim.of(digest(user_line())))


def _known_to_be_local(group: Group, held: Held) -> bool:
    """All ranks that run the same code answer alike, whatever their own batches have reached."""
    return any(
        member.replica.ledger.worked_locally or (held[member.replica] or model.owned) & model.still_local
        for member, model in zip(group.members, group.agreed.models, strict=True)
        if member.replica in held and not model.options.replicas_may_differ
    )


def _seem_local(group: Group, held: Held) -> bool:
    """Guess from this rank's gradients whether they are unaveraged.

    A rank that has none of these looks at its others, as each may have its own head.
    """
    if any([replica.doubts(mask, or_dropped=True) for replica, mask in held.items()]):  # noqa: C419 - all must observe
        return True
    return not _gradients(held) and any(replica.doubts(replica.owned) for replica in group.replicas)
