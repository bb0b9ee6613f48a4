"""Looks inside a DataLoader: what it reads, how far it has prefetched, and how its workers start."""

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

from instep._utils.user_code import frames_outward

LoaderIterator = dataloader._BaseDataLoaderIter
# Not their subclasses, which keep their own account of what has been prefetched.
_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)


class LoaderProgress:
    """How far a DataLoader's iterator has come. This does not keep the iterator alive, and outlasts it."""

    def __init__(self, iterator: Any, sampler: object) -> None:
        index_sampler = iterator._index_sampler
        self.batch_size: int | None = None  # the items of `sampler` in each batch, where that is known
        self.drops_last = False
        if type(index_sampler) is BatchSampler and index_sampler.sampler is sampler:
            self.batch_size, self.drops_last = index_sampler.batch_size, index_sampler.drop_last
        elif index_sampler is sampler:
            self.batch_size = 1
        self.is_in_order: bool = getattr(iterator, "_in_order", True)
        self.is_alive = True
        self._iterator, self._last_counts = weakref.ref(iterator), (0, 0)
        weakref.finalize(iterator, self._on_iterator_freed, vars(iterator)).atexit = False

    def _on_iterator_freed(self, attributes: dict[str, Any]) -> None:
        self.is_alive, self._last_counts = False, _counts(attributes)

    def counts(self) -> tuple[int, int]:
        """Return how many batches the user has taken, and how many more the loader has prefetched."""
        return self._last_counts if (iterator := self._iterator()) is None else _counts(vars(iterator))


def _counts(attributes: dict[str, Any]) -> tuple[int, int]:
    taken = attributes["_num_yielded"]
    return taken, attributes.get("_send_idx", taken) - taken


def iterator_internals(iterator: Any) -> tuple[Any, Any, Iterator[Any], int]:
    """Return a DataLoader iterator's dataset, its index sampler, the indices to come, and its number of workers."""
    return iterator._dataset, iterator._index_sampler, iterator._sampler_iter, iterator._num_workers


def find_loader_progress(sampler: object) -> LoaderProgress | None:
    """Find on the stack the DataLoader iterator that reads this sampler. Call this from the sampler's iterator."""
    frames = (frame for frame in islice(frames_outward(sys._getframe(1)), 10) if frame.f_globals is vars(dataloader))
    found = next((frame.f_locals.get("self") for frame in frames), None)
    return LoaderProgress(found, sampler) if type(found) in _ITERATORS else None


def call_after_worker_signal_setup(call: Callable[[], None]) -> None:
    """If this forked child becomes a DataLoader's worker, run `call` once torch has set its signal handlers."""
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
def worker_info_hidden() -> Iterator[None]:
    """Have `get_worker_info()` return None, so that an IterableDataset does not shard itself by worker."""
    module: Any = worker
    info, module._worker_info = module._worker_info, None
    try:
        yield
    finally:
        module._worker_info = info


def set_worker_dataset(dataset: object) -> None:
    """Set `get_worker_info().dataset`, which is frozen. This does not change which dataset the worker reads."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
