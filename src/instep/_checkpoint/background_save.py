"""Writes a checkpoint behind the training, and sees that no failure of that goes unheard."""

from __future__ import annotations

import atexit
import concurrent.futures.thread
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from instep._checkpoint import checkpoint_file, remote, together
from instep._checkpoint.together import Ranks
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._protocol.sync_points import SyncReason
from instep._utils.background import in_background
from instep._utils.errors import InstepError
from instep._utils.exit_status import end_with_status


class _Write(NamedTuple):
    path: str
    group: ReplicaGroup
    outcome: Future[None] | None  # on the first rank
    process: int  # a forked child must not wait for it


_unfinished: list[_Write] = []


def start(ranks: Ranks, path: str, content: dict[str, Any] | None) -> None:
    """Every rank calls this. Only the first has the content, which is a copy that nothing else changes."""
    if remote.is_url(path):
        _outlast_thread_pools()
    else:
        path = os.path.abspath(path)
    outcome = None if content is None else in_background(lambda: checkpoint_file.write(path, content))
    _unfinished.append(_Write(path, ranks.group, outcome, os.getpid()))
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)
    multiprocessing.util.Finalize(None, _finish_at_exit, exitpriority=10)  # its children run no `atexit`


@functools.cache
def _outlast_thread_pools() -> None:
    """Have the program's end wait for an upload before Python shuts down the thread pools, which fsspec's drivers use.

    That comes before `atexit`. These hooks run in reverse, and importing `concurrent.futures.thread` has set its own.
    """

    def wait_for_upload() -> None:
        concurrent.futures.wait([each.outcome for each in _unfinished if each.outcome and each.process == os.getpid()])

    threading._register_atexit(wait_for_upload)  # type: ignore[attr-defined]


def _take() -> _Write | None:
    write = _unfinished.pop() if _unfinished else None
    return write if write is not None and write.process == os.getpid() else None


def wait(ranks: Ranks) -> None:
    """Wait for the last save, if it is still being written, and raise its failure on every rank."""
    if (write := _take()) is not None:
        with ranks.sharing_errors(f"could not finish the last save, of {write.path}", "Any former file is whole."):
            if write.outcome is not None:
                write.outcome.result()


def finish() -> None:
    """Do as `wait`, where the other ranks may have gone."""
    if (write := _take()) is None:
        return
    error = None if write.outcome is None else write.outcome.exception()
    failure = together.in_words(error)[1] if isinstance(error, Exception) else ""
    runtime.refresh(scans=False)
    if not write.group.closed and not hasattr(sys, "last_value"):
        with contextlib.suppress(InstepError), write.group.collective_scope():
            write.group.barrier(SyncReason.JOB, "the end of the program, after a save with wait=False")
            failure = write.group.control.broadcast(failure, 0)
    if failure:
        raise checkpoint_file.FileError(f"rank 0 could not save {write.path}: {failure} Any former file is whole.")


def _finish_at_exit() -> None:
    try:
        finish()
    except InstepError:
        end_with_status(1)
        raise
