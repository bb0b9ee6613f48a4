"""Brings the ranks together for a `save` or a `load`, and raises on all of them what fails on one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from instep._checkpoint import remote
from instep._checkpoint.checkpoint_file import GRADIENTS, RESERVED, FileError, MissingFileError
from instep._engine.collectives import copier
from instep._engine.group import Exchange, ReplicaGroup
from instep._engine.runtime import group_of, runtime
from instep._protocol.sync_points import SyncReason
from instep._utils.errors import ArgumentError, ArgumentTypeError, DriftError, InstepError, first_line, name_ranks

_KINDS = {kind.__name__: kind for kind in (InstepError, ArgumentError, DriftError, FileError, MissingFileError)}
_KINDS[remote.RemoteError.__name__] = FileError


def checked_path(path: object, things: dict[str, Any]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is a {type(path).__name__}.\nPass the file's name first, then model=model.")
    if reserved := sorted(things.keys() & {RESERVED, GRADIENTS, "missing_ok"}):
        raise ArgumentError(f"the name {reserved[0]} is reserved.\nChoose another.")
    return remote.normalised(os.path.expanduser(os.fsdecode(path)))


class Ranks(NamedTuple):
    """All ranks of the job, once they have met."""

    group: ReplicaGroup
    meeting: Exchange

    @property
    def is_first(self) -> bool:
        return self.group.control.rank == 0

    def from_first(self, nest: Any) -> copier.Parcel:
        return copier.Parcel(copier.to_all(self.meeting.transport, 0), nest)

    def parcel(self, source: int, target: int, nest: Any = None) -> copier.Parcel:
        return copier.Parcel(copier.between(self.meeting.transport, source, target), nest)

    def where(self, flag: object) -> list[int]:
        """List the ranks on which the flag is true."""
        control = self.group.control
        bits = control.all_reduce_or(bool(flag) << control.rank, control.size)
        return [rank for rank in range(control.size) if bits >> rank & 1]

    def partners(self, ranks: list[int] | range) -> list[int]:
        """Of the ranks that deal with the first, list those whose dealings this rank is in."""
        return [rank for rank in ranks if rank and self.group.control.rank in (0, rank)]

    @contextlib.contextmanager
    def sharing_errors(self, failure: str, outcome: str) -> Iterator[None]:
        """Surround work that is local, and raise any rank's error on every rank."""
        cause, report = None, None
        try:
            yield
        except Exception as error:
            cause, report = error, in_words(error)
        if failed := self.where(report):
            kind, text = self.group.control.broadcast(report, failed[0])
            raise _KINDS[kind](f"{name_ranks(failed)} {failure}: {text} {outcome}") from cause


@contextlib.contextmanager
def meeting(verb: str, things: dict[str, Any]) -> Iterator[Ranks]:
    if runtime.state.loop is not None:
        raise InstepError(
            f"instep.{verb} was called inside one of a batch's parts, where a run cannot resume.\n"
            "Call it after batch.backward and the optimizer's step."
        )
    with runtime.outside_backward(verb):
        group, doing = group_of(None), f"instep.{verb} of {', '.join(sorted(things)) or 'nothing'}"
        with group.collective_scope():
            yield Ranks(group, group.barrier(SyncReason.JOB, doing, doing))


def in_words(error: Exception) -> tuple[str, str]:
    if isinstance(error, InstepError):
        return type(error).__name__ if type(error).__name__ in _KINDS else InstepError.__name__, str(error)
    if isinstance(error, OSError):
        return FileError.__name__, f"{error}.\nCheck the folder, its permissions and the free space, and try again."
    return InstepError.__name__, f"{first_line(error)}.\nThat rank's traceback shows where."
