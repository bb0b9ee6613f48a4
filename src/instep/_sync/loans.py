"""Decides which gradients a rank lends to a bucket, guards them while they travel, and undoes loans that fail."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from instep._model.ledger import Reading
from instep._protocol.agreed import Bucket
from instep._protocol.header import Claim, Vote, digest
from instep._protocol.masks import NOTHING, ModelMask
from instep._sync.loan import Loan
from instep._sync.member import Member
from instep._torch.tensors import identities, is_view, owns_memory_alone
from instep._torch.tripwire import Tripwire
from instep._transport.connect import Transport


class Loans:
    """Masks are by the model's index."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._tripwire = transport, Tripwire()
        self._loans: list[tuple[int, Loan]] = []  # all ranks have these alike, after each header
        self._arrived: dict[int, set[int]] = {}  # the positions that autograd has written in this backward
        self._unfit: dict[int, ModelMask] = {}  # those that live in memory of the user's
        self._moved: dict[tuple[int, int], object] = {}  # by model and position: the last gradient that was moved

    def begin_backward(self) -> None:
        self._arrived, self._unfit = {}, {}

    def note_arrival(self, model: int, position: int) -> None:
        self._arrived.setdefault(model, set()).add(position)

    def arrived(self, bucket: Bucket) -> ModelMask:
        return bucket.mask.where(map(self._arrived.get(bucket.model, set()).__contains__, bucket.mask.positions()))

    def end_backward(self) -> None:
        self._tripwire.clear()

    def start(self, member: Member, bucket: Bucket, offered: ModelMask, guards: bool) -> Loan:
        """Lend what can be lent of the `offered` gradients. It `guards` them if backward goes on."""
        assert self._transport.link is not None
        count, offered = bucket.mask.bit_count(), NOTHING if member.replica.changed else offered & bucket.mask
        now = Reading(bucket.mask.select(member.replica.scan.parameters()) if offered else [None] * count)
        lent, moved = self._choose(member, bucket, offered, now) if offered else (NOTHING, NOTHING)
        loan = Loan(self._transport.link, member.reductions, bucket.mask, lent, moved, now)
        for position in lent.positions() if guards else ():
            on_use, on_sum = (functools.partial(note, position) for note in (loan.note_use, loan.note_accumulation))
            self._tripwire.set(loan.parameters[position], on_use, on_sum)
        self._loans.append((bucket.model, loan))
        return loan

    def _choose(self, member: Member, bucket: Bucket, offered: ModelMask, now: Reading) -> tuple[ModelMask, ModelMask]:
        """Those to lend, and those of them that can move to new memory, since nothing else knows the old."""
        regular = member.reductions.regular_only(now.gradients, bucket.mask)
        views = member.reductions.oriented(regular, bucket.mask)
        earlier, arrived = member.replica.ledger.stamps.identities, self._arrived.get(bucket.model, ())
        lent, moved, present = [], [], []
        for position, gradient, view, identity in zip(
            bucket.mask.positions(), regular, views, identities(regular), strict=True
        ):
            if gradient is None or position not in offered:
                continue
            present.append(position)
            if type(gradient) is not Tensor or is_view(gradient) or gradient.is_inference() or not view.is_contiguous():
                continue
            is_new = position in arrived and identity is not earlier[position] and not gradient.requires_grad
            if identity is self._moved.get((bucket.model, position)):
                lent.append(position)
            elif is_new or owns_memory_alone(gradient):
                lent.append(position)
                moved.append(position)
                self._moved[bucket.model, position] = identity
        self._unfit[bucket.model] = self._unfit.get(bucket.model, NOTHING) | ModelMask.at(set(present) - set(lent))
        return ModelMask.at(lent), ModelMask.at(moved)

    def add_to(self, vote: Vote, model: int, now: Reading, planned: ModelMask) -> Vote:
        """When this rank has made all the loans that it will. `planned` has the members of all such buckets."""
        loans = [loan for index, loan in self._loans if index == model]
        lent = rewritten = edited = raced = NOTHING
        for loan in loans if not vote.changed else ():
            changes, lent = loan.changes(now), lent | loan.lent
            rewritten, edited, raced = rewritten | changes.rewritten, edited | changes.edited, raced | changes.raced
        return vote._replace(
            rewritten=vote.rewritten | rewritten | (self._unfit.get(model, NOTHING) & vote.fired),
            withheld=(vote.present & planned) - lent,
            edits=Claim(Claim.of(digest(f"{edited:x}") | 1 if edited else 0) | (Claim.of(2) if raced else 0)),
        )

    def settle(self, final: Mapping[int, ModelMask]) -> None:
        """Collective. For all but the gradients whose means are `final`, restore the sum over the ranks."""
        self._tripwire.clear()
        loans, self._loans = self._loans, []
        if not (failed := [(loan, mask) for model, loan in loans if (mask := loan.mask - final.get(model, NOTHING))]):
            return
        reports: list[Any] = self._transport.control.gather([f"{loan.lent & mask:x}" for loan, mask in failed])
        for index, (loan, mask) in enumerate(failed):
            lenders = Counter(ModelMask(report[index], 16) for report in reports)
            counts = {p: sum(n for lent, n in lenders.items() if p in lent) for p in (loan.lent & mask).positions()}
            with torch.no_grad():
                loan.give_back({p: count / len(reports) for p, count in counts.items() if count < len(reports)})
