"""The buffers of all of a group's models during one loop over the parts."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from instep._base.errors import RefusalError
from instep._model.replica import Replica
from instep._protocol.header import Ending, Vote
from instep._sync.buffers.in_parts.changes import Changes
from instep._sync.buffers.in_parts.norms import Statistics, statistics_of
from instep._sync.buffers.in_parts.recomputed import RecomputedNorms
from instep._sync.group import Group, Meeting
from instep._sync.member import Member
from instep._sync.summing import Summing
from instep._torch.layers import layers_under_update_bn


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class LoopBuffers:
    def __init__(self, members: Sequence[Member], summing: Summing) -> None:
        self._summing = summing
        taken: set[nn.Module] = set()
        with _unrecorded():
            self._changes = {
                member: member.buffers.in_parts(taken, summing.is_exact)
                for member in members
                if member.replica.options.syncs_buffers and member.replica.scan.has_buffers
            }
            # `update_bn` is mostly for an average of the weights, which nobody replicates.
            self._unreplicated = statistics_of(layer for layer in layers_under_update_bn() if layer not in taken)

    def note_part(self, weight: float) -> None:
        """Set aside what a part has changed, and put back what the batch found."""
        if self._changes or self._unreplicated:
            with _unrecorded():
                for changes in self._changes.values():
                    changes.note_part(weight)
                for each in self._unreplicated:
                    each.note_part()

    def close(self) -> None:
        for each in self._all():
            each.close()

    def _all(self) -> list[Changes | Statistics]:
        return [*self._changes.values(), *self._unreplicated]

    def combined(self) -> list[Tensor]:
        """List the buffers whose changes are combined, as they are now."""
        of_models = [buffer for changes in self._changes.values() for buffer in changes.combined()]
        return of_models + [buffer for each in self._unreplicated for buffer in each.buffers()]

    def without_a_rule(self, persistent: bool) -> dict[tuple[int, str, str], Tensor | None]:
        """Give the other buffers, by the number and title of their model, and their own name."""
        return {
            (member.number, member.replica.title, name): buffer
            for member, changes in self._changes.items()
            for name, buffer in changes.without_a_rule(persistent).items()
        }

    def has_run_synced_norms(self) -> bool:
        return any(changes.has_run_synced_norms() for changes in self._changes.values())

    def add_to_vote(self, trained: Collection[Replica], member: Member, vote: Vote) -> Vote:
        if (changes := self._changes.get(member)) is None:
            return vote
        return vote._replace(
            used_in_parts=member.replica in trained or changes.has_run_norms or changes.was_written,
            buffers_changed=member.buffers.has_news(),
            norms_ran=changes.has_run_norms,
            has_notes=changes.has_notes,
        )

    def combine(self, group: Group, meeting: Meeting, votes: Mapping[Member, Vote]) -> RecomputedNorms:
        """First make equal what the batch found, and then apply the parts' changes to that."""
        tally, transport = meeting.decision.tally, meeting.transport
        has_trained, faults, applied = bool(tally.ending & Ending.TRAINED), [], []
        with group.operation():
            for member in group.members:
                vote = votes[member]
                if vote.used_in_parts or (has_trained and vote.has_notes):
                    faults.append(member.buffers.exchange_after_parts(vote.buffers_changed, has_trained))
                if vote.norms_ran or vote.has_notes:
                    changes = self._changes.get(member) or member.buffers.in_parts(set(), False)  # released
                    if vote.norms_ran:
                        applied += changes.apply_statistics(transport, self._summing)
                    if vote.has_notes:
                        changes.apply_notes(transport, group.device_of)
            for each in self._unreplicated:
                each.apply(transport, self._summing)
        for fault in filter(None, faults):
            raise RefusalError(fault)
        return RecomputedNorms(group, applied)
