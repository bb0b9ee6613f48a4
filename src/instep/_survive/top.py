"""The top of the script, up to its first batch. A newcomer runs it alone, while the job is live."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from instep._survive.limits import refuse
from instep._torch.distributed import MODULES_WITH_INIT_PROCESS_GROUP, receiving_methods
from instep._transport.default_group import RendezvousInfo
from instep._utils.errors import InstepError
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import user_line

_FIX = (
    "Take such a value from the script's arguments, from a file, or from an object that instep.load gets. Evaluate "
    "with batch.map."
)


class Top:
    """Shows the script its rank and the job's size. Until `end`, the size is the one that the job started with."""

    def __init__(self, seat: RendezvousInfo, size: int, newcomers_rank: int | None, is_first_start: bool) -> None:
        self.seat: RendezvousInfo | None = seat  # where this rank truly is
        self._rank, self._size = seat.rank, seat.world_size
        self._first_size, self._newcomers_rank, self._is_first_start = size, newcomers_rank, is_first_start
        self._jobs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_collective, self._is_lifted = "", False
        self._patches, self._groups = contextlib.ExitStack(), itertools.count()
        for owner in MODULES_WITH_INIT_PROCESS_GROUP:
            self._patch(owner, "init_process_group", self._start_group)
        self._patch(dist.ProcessGroup, "rank", lambda _, group: self._shown[0])
        self._patch(dist.ProcessGroup, "size", lambda _, group: self._shown[1])
        for name in receiving_methods():
            self._patch(dist.ProcessGroup, name, self._call_collective)
        self._show()

    def _patch(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        process = os.getpid()
        self._patches.callback(setattr, owner, name, vars(owner)[name])

        @monkey_patch(owner, name)
        def replacement(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            is_off = self._is_lifted or self.seat is None or os.getpid() != process
            return original(*args, **kwargs) if is_off else function(original, *args, **kwargs)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Surround the making of a group, which needs the truth."""
        before, self._is_lifted = self._is_lifted, True
        try:
            yield
        finally:
            self._is_lifted = before

    def _start_group(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        assert self.seat is not None
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        store = dist.PrefixStore(f"group-{next(self._groups)}", self.seat.store)
        with self.lifted():
            original(**given | {"init_method": None, "store": store, "rank": self._rank, "world_size": self._size})

    def _call_collective(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.note_collective("a collective call")
        return original(*args, **kwargs)

    def note_collective(self, doing: str) -> None:
        """Founders are refused only at their first batch, since a run that is finished has none, and no newcomer."""
        if self.seat is None or self._first_collective:
            return
        call = f"{doing} at {user_line()} comes before the first batch, where a newcomer is alone"
        if self._newcomers_rank is not None:
            raise InstepError(f"this rank cannot join the job: {call}.\n{_FIX}")
        self._first_collective = call

    @property
    def _shown(self) -> tuple[int, int]:
        if self.seat is None:
            return self._rank, self._size
        return self._rank if self._newcomers_rank is None else self._newcomers_rank, self._first_size

    def _show(self) -> None:
        rank, size = self._shown
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        for job in self._jobs:
            job.rank, job.size = rank, size

    def keep_up_to_date(self, job: Any) -> None:
        self._jobs.add(job)
        self._show()

    def move_to(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.seat = self.seat and self.seat._replace(rank=rank, world_size=size)
        self._show()

    def end(self) -> None:
        if self._first_collective and self._is_first_start:  # a job that has got further is not ended for this
            refuse(self._first_collective, _FIX)
        self.seat = None
        self._patches.close()
        self._show()
