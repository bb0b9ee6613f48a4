"""The clip of a mean is not the mean of clips, so clipping, unscaling and norms must see averaged gradients.

One rank alone may call them, for a log, so the ranks meet here only over gradients that may be
local. Each call goes into the ledger's trail, by which the step finds ranks that made different ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from instep._base.source import user_line
from instep._model.ledger import Reading, Stamps
from instep._model.replica import Replica
from instep._protocol.header import Claim, Header, digest
from instep._protocol.masks import ModelMask
from instep._runtime.holdings import Holdings
from instep._runtime.state import Runtime
from instep._sync.ballot import Occasion
from instep._sync.group import Group
from instep._sync.round import Round
from instep._torch.autograd import in_backward
from instep._torch.clipping import Call, Measure

Held = Mapping[Replica, ModelMask]


class _Norm(NamedTuple):
    """The last result of `get_total_norm`, so that it can be taken again if its gradients turn out to differ."""

    held: Held
    measure: Measure
    stamps: Stamps  # of the result and its gradients


def _gradients(held: Held) -> list[Tensor]:
    return [gradient for parameter in _parameters(held) if (gradient := parameter.grad) is not None]


def _parameters(held: Held) -> list[Tensor]:
    return [p for replica, mask in held.items() for p in mask.select(replica.scan.parameters()) if p is not None]


def _stamps(norm: Tensor, held: Held) -> Stamps:
    return Stamps.of([norm, *_gradients(held)])


class Clipping:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._norm: _Norm | None = None

    def around_clipping(self, call: Call) -> Any:
        if not self._runtime.groups or in_backward():
            return call.run()
        holdings, norm, known = Holdings(self._runtime, call.parameters), call.given_norm, self._norm
        if not (known and isinstance(norm, Tensor) and known.stamps.matches(_stamps(norm, known.held))):
            known = None
        needed = Holdings(self._runtime, call.parameters + _parameters(known.held)) if known else holdings
        for group, held in needed.shared.items():
            if _known_to_be_local(group, held) or _seem_local(group, held):
                header = Header(clips=True) if call.words else _measuring()
                if norm is not None and known is None:
                    header = header._replace(given_norm=Claim.of(digest(str(float(norm)))))
                if self._meet(group, "gradient clipping", header, needed.ids) and known and norm is not None:
                    norm.copy_(known.measure(_gradients(known.held)))
        result = call.run()
        # A norm that takes in local gradients differs from rank to rank, and so may one from elsewhere.
        takes_in_local = holdings.local or any(p.requires_grad for p in call.parameters if id(p) in holdings.foreign)
        keeps_equal = not (call.takes_a_norm and takes_in_local) and (norm is None or known is not None)
        words = f"{call.words} {[hex(mask) for mask in known.held.values() if mask]}" if known else call.words
        for held in holdings.shared.values():
            for replica, mask in held.items():
                replica.ledger.note_clipping(Reading(replica.scan.parameters()), mask, words, keeps_equal)
        if known and norm is not None:  # it may serve another part of the model next
            self._norm = known._replace(stamps=_stamps(norm, known.held))
        return result

    def around_norm(self, measure: Measure, tensors: list[Tensor]) -> Tensor:
        """After edits in place this does not meet, since a rank that only logs must not wait for the others."""
        if not self._runtime.groups or in_backward():
            return measure(tensors)
        held: dict[Replica, ModelMask] = {}
        for group in (group for group in self._runtime.groups if not group.closed):
            own = self._owners(group, tensors)
            if _known_to_be_local(group, own) or any(replica.has_assigned_gradients() for replica in own):
                asked, ours = frozenset(map(id, _parameters(own))), set(map(id, _gradients(own)))
                had = frozenset(
                    id(p) for r in group.replicas() for p in r.named_parameters().values() if p.grad is not None
                )
                if everyones := self._meet(group, "get_total_norm", _measuring(), asked):
                    # A list of the gradients that are not None lacks those that only other ranks had.
                    own = {r: r.holding(asked) & r.owned | (mask - r.holding(had)) for r, mask in everyones.items()}
                    tensors = [tensor for tensor in tensors if id(tensor) not in ours] + _gradients(own)
            held |= own
        result = measure(tensors)
        self._norm = _Norm(held, measure, _stamps(result, held)) if len(_gradients(held)) == len(tensors) else None
        return result

    def _owners(self, group: Group, tensors: list[Tensor]) -> Held:
        """The parameters that have these gradients. An empty list may stand for any model."""
        ids, found = set(map(id, tensors)), {}
        for replica in group.replicas():
            mask = ModelMask.of(id(gradient) in ids for gradient in Reading(replica.scan.parameters()).gradients)
            if (mask or not tensors) and not (self._runtime.step_is_local(replica) or replica.trains_locally):
                found[replica] = mask & replica.owned
        return found

    def _meet(self, group: Group, doing: str, header: Header, ids: frozenset[int]) -> Held | None:
        """What any rank has asked for, unless this one has had to give way."""
        with self._runtime.lock:
            self._runtime.refuse_outgrown(group)
            group.refresh()
            replicas = [member.replica for member in group.members]
            tally = Round(group, Occasion(doing, header, ids=ids)).run()
        return tally and {replica: vote.asked for replica, vote in zip(replicas, tally.votes, strict=True)}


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
    """From this rank's own gradients. One that has none of these looks at its others, as each may have its own head."""
    if any([replica.doubts(mask, or_dropped=True) for replica, mask in held.items()]):  # noqa: C419 - all must observe
        return True
    return not _gradients(held) and any(replica.doubts(replica.owned) for replica in group.replicas())
