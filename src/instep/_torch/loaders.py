"""What instep needs from inside a DataLoader: what it reads, how far ahead, and how its workers start."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from multiprocessing import forkserver
from typing import Any

from torch.utils.data import BatchSampler, dataloader, get_worker_info
from torch.utils.data._utils import signal_handling, worker

from instep._utils.user_code import outward

LoaderIterator = dataloader._BaseDataLoaderIter
# Not their subclasses, which keep their own account of what has been read ahead.
_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)


class LoaderProgress:
    """It does not keep the loader's iterator alive, and remembers its last counts."""

    def __init__(self, iterator: Any, sampler: object) -> None:
        batches = iterator._index_sampler
        is_plain = type(batches) is BatchSampler and batches.sampler is sampler
        self.batch_size: int | None = batches.batch_size if is_plain else 1 if batches is sampler else None
        self.drops_last = is_plain and batches.drop_last
        self.is_in_order: bool = getattr(iterator, "_in_order", True)
        self.is_alive = True
        self._iterator, self._last_counts = weakref.ref(iterator), (0, 0)
        weakref.finalize(iterator, self._remember, vars(iterator)).atexit = False

    def _remember(self, fields: dict[str, Any]) -> None:
        self.is_alive, self._last_counts = False, _counts(fields)

    def counts(self) -> tuple[int, int]:
        """The batches that the user has taken, and those that have been read ahead of them."""
        return self._last_counts if (iterator := self._iterator()) is None else _counts(vars(iterator))


def _counts(fields: dict[str, Any]) -> tuple[int, int]:
    taken = fields["_num_yielded"]
    return taken, fields.get("_send_idx", taken) - taken


def read_by(iterator: Any) -> tuple[Any, Any, Iterator[Any], int]:
    """Give a loader's iterator's dataset, its sampler, the indices that are still to come, and its workers."""
    return iterator._dataset, iterator._index_sampler, iterator._sampler_iter, iterator._num_workers


def reader_of(sampler: object) -> LoaderProgress | None:
    """Find the loader's iterator that reads this sampler, from inside the sampler's own iterator."""
    frames = (frame for frame in islice(outward(sys._getframe(1)), 10) if frame.f_globals is vars(dataloader))
    found = next((frame.f_locals.get("self") for frame in frames), None)
    return LoaderProgress(found, sampler) if type(found) in _ITERATORS else None


def after_worker_signals(call: Callable[[], None]) -> None:
    """Arrange a call in a forked child.

    If it becomes a loader's worker, `call` runs once torch has set its own signal handlers.
    """
    handling: Any = signal_handling
    set_handlers = handling._set_worker_signal_handlers

    def set_handlers_and_call() -> None:
        set_handlers()
        call()

    handling._set_worker_signal_handlers = set_handlers_and_call


def import_in_forkserver(module: str) -> None:
    """Have multiprocessing's fork server import one more module, should it be started."""
    server: Any = forkserver
    forkserver.set_forkserver_preload([*server._forkserver._preload_modules, module])


@contextlib.contextmanager
def as_if_no_worker() -> Iterator[None]:
    """Have `get_worker_info()` give None, so that a stream does not cut itself up for the workers."""
    module: Any = worker
    info, module._worker_info = module._worker_info, None
    try:
        yield
    finally:
        module._worker_info = info


def show_worker(dataset: object) -> None:
    """Make this the dataset of `get_worker_info()`, which is frozen. The worker goes on reading its own."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
