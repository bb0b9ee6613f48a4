"""Writes a checkpoint in a background thread. A failure is raised at the next `save` or `load`, or else at exit."""

from __future__ import annotations

import atexit
import concurrent.futures.thread
import contextlib
import copy
import functools
import multiprocessing.util
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from torch import Tensor

from instep._checkpoint import checkpoint_file, dtensor_state, remote
from instep._checkpoint.checkpoint_file import FORMER_FILE_IS_WHOLE
from instep._checkpoint.job_ranks import JobRanks, explained
from instep._checkpoint.stateful import copy_to_host
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._protocol.sync_points import SyncReason
from instep._tensors.dense import is_dense, memory_key
from instep._tensors.pytree import tree_map
from instep._utils.background import in_background
from instep._utils.errors import InstepError
from instep._utils.exit_status import override_exit_status


class _BackgroundWrite(NamedTuple):
    """A save that has returned before its file was written."""

    path: str
    group: ReplicaGroup
    outcome: Future[None] | None  # only on rank 0
    pid: int  # a forked child must not wait for it


_unfinished: list[_BackgroundWrite] = []


def snapshot(content: dict[str, Any]) -> dict[str, Any]:
    """Copy a checkpoint's content to the host, so that training can go on. Tied weights stay one tensor."""
    copies: dict[object, Any] = {}

    def copy_leaf(value: Any) -> Any:
        if not is_dense(value):
            return copy_to_host(value) if isinstance(value, Tensor) else copy.deepcopy(value)
        if (key := memory_key(value)) not in copies:
            copies[key] = value if value in dtensor_state.gathered else copy_to_host(value)
        return copies[key]

    return dict(tree_map(copy_leaf, content))


def start(ranks: JobRanks, path: str, content: dict[str, Any] | None) -> None:
    """Begin to write a snapshot. Every rank calls this, but only rank 0 has the content."""
    if remote.is_url(path):
        _wait_before_thread_pools_close()
    else:
        path = os.path.abspath(path)
    outcome = None if content is None else in_background(lambda: checkpoint_file.write(path, content))
    _unfinished.append(_BackgroundWrite(path, ranks.group, outcome, os.getpid()))
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)
    multiprocessing.util.Finalize(None, _finish_at_exit, exitpriority=10)  # its child processes skip `atexit`


@functools.cache
def _wait_before_thread_pools_close() -> None:
    """At exit, wait for an upload before Python shuts down the thread pools, which fsspec's drivers use.

    `atexit` would be too late. Threading's exit hooks run in reverse, and `concurrent.futures.thread` has set its own.
    """

    def wait_for_upload() -> None:
        concurrent.futures.wait([each.outcome for each in _unfinished if each.outcome and each.pid == os.getpid()])

    threading._register_atexit(wait_for_upload)  # type: ignore[attr-defined]


def _pop_unfinished() -> _BackgroundWrite | None:
    write = _unfinished.pop() if _unfinished else None
    return write if write is not None and write.pid == os.getpid() else None


def wait(ranks: JobRanks) -> None:
    """Wait for the last save, if it is still being written, and raise its failure on every rank."""
    if (write := _pop_unfinished()) is not None:
        with ranks.sharing_errors(f"could not finish the last save, of {write.path}", FORMER_FILE_IS_WHOLE):
            if write.outcome is not None:
                write.outcome.result()


def finish() -> None:
    """Like `wait`, but at the end of the program, when the other ranks may be gone."""
    if (write := _pop_unfinished()) is None:
        return
    error = None if write.outcome is None else write.outcome.exception()
    failure = str(explained(error)) if isinstance(error, Exception) else ""
    runtime.refresh(scans=False)
    if not write.group.closed and not hasattr(sys, "last_value"):
        with contextlib.suppress(InstepError), write.group.collective_scope():
            write.group.barrier(SyncReason.JOB, "the end of the program, after a save with wait=False")
            failure = write.group.control.broadcast(failure, 0)
    if failure:
        raise checkpoint_file.FileError(f"rank 0 could not save {write.path}: {failure} {FORMER_FILE_IS_WHOLE}")


def _finish_at_exit() -> None:
    try:
        finish()
    except InstepError:
        override_exit_status(1)
        raise
