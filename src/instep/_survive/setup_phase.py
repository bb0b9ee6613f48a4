"""The setup phase of a script, which lasts until its first batch. A joining rank runs it alone, while the job trains.

Scripts compute such things as a batch size from the world size, and do one-off work on rank 0. So in this phase every
rank is shown the job's initial world size, and a joining rank is never shown rank 0.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from instep._survive.refusals import refuse
from instep._torch.distributed import MODULES_WITH_INIT_PROCESS_GROUP, receiving_methods
from instep._transport.default_group import RendezvousInfo
from instep._utils.errors import InstepError
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import user_line

_FIX = (
    "Take such a value from the script's arguments, from a file, or from an object that instep.load gets. Evaluate "
    "with batch.map."
)


class SetupPhase:
    """Controls the rank and world size that the script sees, in `Job`, `torch.distributed` and the environment.

    Until `end`, it also refuses collectives that return a value, since a joining rank would get a different one.
    `shown_rank` is the rank to show a joining rank, and None for an initial rank.
    """

    def __init__(
        self, rendezvous_info: RendezvousInfo, initial_world_size: int, shown_rank: int | None, is_first_start: bool
    ) -> None:
        self.rendezvous_info: RendezvousInfo | None = rendezvous_info  # has the true rank. None after `end`
        self._rank, self._world_size = rendezvous_info.rank, rendezvous_info.world_size
        self._initial_world_size, self._shown_rank = initial_world_size, shown_rank
        self._is_first_start = is_first_start
        self._jobs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_collective = ""  # its description, for the refusal
        self._patches, self._is_unpatched = contextlib.ExitStack(), False
        self._group_numbers = itertools.count()
        for owner in MODULES_WITH_INIT_PROCESS_GROUP:
            self._patch(owner, "init_process_group", self._init_process_group)
        self._patch(dist.ProcessGroup, "rank", lambda _, group: self._shown[0])
        self._patch(dist.ProcessGroup, "size", lambda _, group: self._shown[1])
        for name in receiving_methods():
            self._patch(dist.ProcessGroup, name, self._call_collective)
        self._publish()

    def _patch(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        process = os.getpid()
        self._patches.callback(setattr, owner, name, vars(owner)[name])

        @monkey_patch(owner, name)
        def replacement(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            is_off = self._is_unpatched or self.rendezvous_info is None or os.getpid() != process
            return original(*args, **kwargs) if is_off else function(original, *args, **kwargs)

    @contextlib.contextmanager
    def unpatched(self) -> Iterator[None]:
        """Turn the patches off, since making a process group needs the true rank and world size."""
        before, self._is_unpatched = self._is_unpatched, True
        try:
            yield
        finally:
            self._is_unpatched = before

    def _init_process_group(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        assert self.rendezvous_info is not None
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        store = dist.PrefixStore(f"group-{next(self._group_numbers)}", self.rendezvous_info.store)
        arguments.update(init_method=None, store=store, rank=self._rank, world_size=self._world_size)
        with self.unpatched():
            original(**arguments)

    def _call_collective(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.check_collective("a collective call")
        return original(*args, **kwargs)

    def check_collective(self, doing: str) -> None:
        """Refuse a collective call in the setup phase: on a joining rank at once, and on an initial rank in `end`.

        The refusal waits because a run that is already finished never has a first batch, nor a joining rank.
        """
        if self.rendezvous_info is None or self._first_collective:
            return
        call = f"{doing} at {user_line()} comes before the first batch, where a joining rank is alone"
        if self._shown_rank is not None:
            raise InstepError(f"this rank cannot join the job: {call}.\n{_FIX}")
        self._first_collective = call

    @property
    def _shown(self) -> tuple[int, int]:
        """The rank and the world size that the script sees."""
        if self.rendezvous_info is None:
            return self._rank, self._world_size
        return self._rank if self._shown_rank is None else self._shown_rank, self._initial_world_size

    def _publish(self) -> None:
        rank, world_size = self._shown
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        for job in self._jobs:
            job.rank, job.size = rank, world_size

    def keep_up_to_date(self, job: Any) -> None:
        self._jobs.add(job)
        self._publish()

    def set_rank(self, rank: int, world_size: int) -> None:
        """Set the true rank and world size, after the default process group has been replaced."""
        self._rank, self._world_size = rank, world_size
        if self.rendezvous_info is not None:
            self.rendezvous_info = self.rendezvous_info._replace(rank=rank, world_size=world_size)
        self._publish()

    def end(self) -> None:
        """Remove the patches, and show the true rank and world size from now on."""
        if self._first_collective and self._is_first_start:  # a job that has got further is not ended for this
            refuse(self._first_collective, _FIX)
        self.rendezvous_info = None
        self._patches.close()
        self._publish()
