"""Brings all ranks together for a `save` or a `load`, and has the small collectives that both need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from instep._checkpoint.checkpoint_file import FileError, MissingFileError
from instep._checkpoint.remote import RemoteError
from instep._engine import shared_errors
from instep._engine.collectives import transfer
from instep._engine.collectives.transfer import TreeTransfer
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import group_of, runtime
from instep._protocol.sync_points import SyncReason
from instep._transport.connect import Transport
from instep._utils.errors import ArgumentError, DriftError, InstepError, first_line, format_ranks


class JobRanks(NamedTuple):
    """All ranks of the job, once they have exchanged headers."""

    group: ReplicaGroup
    transport: Transport

    @property
    def is_rank0(self) -> bool:
        return self.group.control.rank == 0

    @property
    def world_size(self) -> int:
        return self.group.control.world_size

    def broadcast(self, tree: Any) -> TreeTransfer:
        """Begin to copy rank 0's tree to all ranks."""
        return TreeTransfer(transfer.to_all(self.transport, 0), tree)

    def send(self, source: int, target: int, tree: Any = None) -> TreeTransfer:
        """Begin to copy a tree between rank 0 and one other rank. Only these two call this."""
        return TreeTransfer(transfer.between(self.transport, source, target), tree)

    def where(self, flag: object) -> list[int]:
        """List the ranks on which the flag is true. Collective."""
        control = self.group.control
        bits = control.all_reduce_or(bool(flag) << control.rank, control.world_size)
        return [rank for rank in range(control.world_size) if bits >> rank & 1]

    def own_pairs(self, ranks: list[int] | range) -> list[int]:
        """Given the ranks that each `send` to or from rank 0, list those for which this rank must call `send`."""
        return [rank for rank in ranks if rank and self.group.control.rank in (0, rank)]

    @contextlib.contextmanager
    def sharing_errors(self, failure: str, outcome: str) -> Iterator[None]:
        """Surround local work, and raise any rank's error on every rank.

        The message names the failed ranks, and then has `failure`, the error's own text and `outcome`.
        """
        cause = None
        try:
            yield
        except Exception as error:
            cause = error
        if failed := self.where(cause is not None):
            first = shared_errors.first_error(self.group, failure, None if cause is None else explained(cause))
            raise type(first)(f"{format_ranks(failed)} {failure}: {first} {outcome}") from cause


@contextlib.contextmanager
def all_ranks(verb: str, things: dict[str, Any]) -> Iterator[JobRanks]:
    """Wait until all ranks have called `instep.<verb>` with the same names, and surround their collectives."""
    if runtime.state.loop is not None:
        raise InstepError(
            f"instep.{verb} was called inside one of a batch's parts, where a run cannot resume.\n"
            "Call it after batch.backward and the optimizer's step."
        )
    with runtime.outside_backward(verb):
        group, doing = group_of(None), f"instep.{verb} of {', '.join(sorted(things)) or 'nothing'}"
        with group.collective_scope():
            yield JobRanks(group, group.barrier(SyncReason.JOB, doing, doing).transport)


def explained(error: Exception) -> InstepError:
    """Return the error as one of the classes that `save` and `load` raise, with advice."""
    if type(error) in (ArgumentError, DriftError, FileError, MissingFileError):
        return type(error)(str(error))  # type: ignore[return-value]
    if isinstance(error, RemoteError):
        return FileError(str(error))
    if isinstance(error, InstepError):
        return InstepError(str(error))
    if isinstance(error, OSError):
        return FileError(f"{error}.\nCheck the folder, its permissions and the free space, and try again.")
    return InstepError(f"{first_line(error)}.\nThat rank's traceback shows where.")
