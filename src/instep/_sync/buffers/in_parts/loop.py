"""The buffers of all of a group's models during one loop over the parts."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import nn

from instep._base.errors import RefusalError
from instep._model.replica import Replica
from instep._protocol.header import Ending, Vote
from instep._sync.buffers.in_parts.changes import Changes
from instep._sync.buffers.in_parts.norms import Statistics, statistics_of
from instep._sync.group import Group, Meeting
from instep._sync.member import Member
from instep._sync.summing import Summing
from instep._torch.layers import layers_under_update_bn
from instep._transport.connect import alone


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class LoopBuffers:
    def __init__(self, members: Sequence[Member], needs_rules: bool, summing: Summing) -> None:
        self._summing = summing
        taken: set[nn.Module] = set()
        with _unrecorded():
            self._changes = {
                member: member.buffers.in_parts(needs_rules, taken, summing.is_exact)
                for member in members
                if member.replica.options.syncs_buffers and member.replica.scan.has_buffers
            }
            # `update_bn` is mostly for an average of the weights, which nobody replicates.
            self._strays = statistics_of(layer for layer in layers_under_update_bn() if layer not in taken)
        self._all: list[Changes | Statistics] = [*self._changes.values(), *self._strays]

    def note_part(self) -> None:
        with _unrecorded():
            for each in self._all:
                each.note_part()

    def close(self) -> None:
        for each in self._all:
            each.close()

    def changed_without_a_rule(self) -> list[tuple[str, str]]:
        with _unrecorded():
            found = ((member, changes.changed_without_a_rule()) for member, changes in self._changes.items())
            return [(member.replica.title, name) for member, names in found for name in names]

    def votes(self, group: Group, reached: Collection[Replica]) -> tuple[Vote, ...]:
        return tuple(self._vote(member, member.replica in reached) for member in group.members)

    def _vote(self, member: Member, is_reached: bool) -> Vote:
        if (changes := self._changes.get(member)) is None:
            return Vote()
        return Vote(
            reached=is_reached or changes.has_run_norms or changes.was_written,
            buffers_changed=member.buffers.has_news(),
            norms_ran=changes.has_run_norms,
            has_notes=changes.has_notes,
        )

    def combine(self, group: Group, meeting: Meeting, votes: Mapping[Member, Vote]) -> None:
        """First make equal what the batch found, and then apply the parts' changes to that."""
        tally, transport = meeting.decision.tally, meeting.transport
        has_trained, faults = bool(tally.ending & Ending.TRAINED), []
        with group.operation():
            for member in group.members:
                vote = votes[member]
                if vote.reached or (has_trained and vote.has_notes):
                    faults.append(member.buffers.exchange_after_parts(vote.buffers_changed, has_trained))
                if vote.norms_ran or vote.has_notes:
                    changes = self._changes.get(member) or member.buffers.in_parts(False, set(), False)  # released
                    if vote.norms_ran:
                        changes.apply_statistics(transport, self._summing)
                    if vote.has_notes:
                        changes.apply_notes(transport, group.device_of)
            for each in self._strays:
                each.apply(transport, self._summing)
        for fault in filter(None, faults):
            raise RefusalError(fault)

    def keep_own(self) -> None:
        with _unrecorded():
            for changes in self._changes.values():
                if changes.has_run_norms:
                    changes.apply_statistics(alone(), Summing())
                if changes.was_written:
                    changes.apply_notes(alone(), torch.device)
            for each in self._strays:
                if each.have_run:
                    each.apply(alone(), Summing())
