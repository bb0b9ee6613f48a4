"""Loads parts through torch's DataLoader, each with random numbers of its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from instep._engine.runtime import runtime
from instep._parts.part import Collated, Part
from instep._torch import rng
from instep._torch.loaders import set_worker_dataset
from instep._utils.errors import ArgumentTypeError, InstepError
from instep._utils.stop_signals import WorkerSignalGuard

_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def _collated(collate: Callable[[Any], Any], samples: Any) -> Collated:
    """Collate a part's samples, and decide whether the result is unpacked into the arguments of the user's function.

    A tuple or a list of columns is unpacked. A list with an item for each sample, as for strings, is not.
    """
    data = collate(samples)
    if not isinstance(data, tuple | list):
        return Collated(data, False)
    if collate is default_collate:
        return Collated(data, isinstance(samples[0], tuple | list))
    if isinstance(data, tuple):
        return Collated(data, True)
    are_the_samples = isinstance(samples, list) and len(data) == len(samples) and all(map(is_, data, samples))
    return Collated(data, not are_the_samples and not all(isinstance(each, str | bytes) for each in data))


class _PartDataset(Dataset[Any]):
    """A dataset whose items are whole parts. It collates them too, since `collate_fn` may need the part's seed."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Collated], watches_draws: bool) -> None:
        self.dataset, self._collate, self._watches_draws = dataset, collate, watches_draws

    def __getitem__(self, part: Part) -> Collated:
        return self.load(part, functools.partial(self._samples_of, part))

    def load(self, part: Part, read_samples: Callable[[], Any]) -> Collated:
        """Read a part's samples and collate them, with the part's own random numbers."""
        rng.seed_from("loading", *part.key)
        before = rng.fingerprint() if self._watches_draws else None
        try:
            collated = self._collate(read_samples())
        except StopIteration as error:  # a loader would take it for the end of the epoch
            raise InstepError(
                "the dataset or collate_fn raised StopIteration.\nGive each index a sample. To read from an iterator, "
                "pass instep.Batches a function that opens a shard of it."
            ) from error
        return collated if before is None else collated._replace(is_random=before != rng.fingerprint())

    def _samples_of(self, part: Part) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(part.samples)
        return [self.dataset[index] for index in part.samples]


class _PartSampler:
    """A sampler whose parts can be replaced for each iteration, since a DataLoader's sampler itself cannot."""

    parts: Iterable[Part] = ()

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)


def _identity(data: Any) -> Any:
    return data


def _init_worker(shield: WorkerSignalGuard, user_init_fn: Callable[[int], None] | None, number: int) -> None:
    """Set up a DataLoader's worker, and call the user's `worker_init_fn`."""
    info: Any = torch.utils.data.get_worker_info()
    set_worker_dataset(info.dataset.dataset)
    shield.install_in_worker()
    if user_init_fn is not None:
        user_init_fn(number)


class LoaderPool:
    """The DataLoaders of one `Batches`: one for each running iteration.

    With a single loader and persistent workers, a peek would restart the workers of another iteration.
    """

    def __init__(self, dataset: Any, options: dict[str, Any], watches_draws: bool) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ArgumentTypeError(
                f"instep.Batches has no option {unknown[0]}.\nOf the DataLoader's, it takes {', '.join(_OPTIONS)}."
            )
        collate = functools.partial(_collated, options.pop("collate_fn", None) or default_collate)
        self._dataset = _PartDataset(dataset, collate, watches_draws)
        self.load_part = self._dataset.load
        self._user_init_fn, self._options = options.pop("worker_init_fn", None), options
        self._idle = [self._new_loader()]  # so that torch checks the options now

    def _new_loader(self) -> tuple[DataLoader[Any], _PartSampler]:
        sampler = _PartSampler()
        return DataLoader(
            self._dataset, batch_size=None, sampler=sampler, collate_fn=_identity, **self._options
        ), sampler

    def _worker_init_fn(self) -> Callable[[int], None]:
        shield = WorkerSignalGuard(rank=os.getpid())
        if runtime.run.stopping is None:
            shield.set_active(False)  # a process that had this id may have been killed with its shield up
        return functools.partial(_init_worker, shield, self._user_init_fn)

    def load_stream(self, reader: Dataset[Any], most_workers: int) -> Callable[[], list[Any]]:
        """Start loading a stream, and return a function that takes the next item of each worker."""
        workers = min(self._options.get("num_workers", 0), most_workers)
        options: dict[str, Any] = self._options | {"num_workers": workers, "persistent_workers": False}
        if not workers:
            options = {name: value for name, value in options.items() if name.startswith("pin_memory")}
        with rng.preserved():
            loader = DataLoader(reader, None, collate_fn=_identity, worker_init_fn=self._worker_init_fn(), **options)
            loaded = iter(loader)

        def take() -> list[Any]:
            with contextlib.nullcontext() if workers else rng.preserved():
                return [next(loaded) for _ in range(workers or 1)]

        return take

    @contextlib.contextmanager
    def load_parts(self, parts: Iterable[Part]) -> Iterator[Callable[[int], list[Any]]]:
        """Start loading these parts, and yield a function that takes the data of the next `count` of them."""
        loader, sampler = self._idle.pop() if self._idle else self._new_loader()
        sampler.parts, loader.worker_init_fn = parts, self._worker_init_fn()

        def take(count: int) -> list[Any]:
            with contextlib.nullcontext() if loader.num_workers else rng.preserved():
                return list(itertools.islice(loaded, count))

        try:
            with rng.preserved():  # a loader draws a seed for each iteration, also for a peek on one rank
                loaded = iter(loader)
            yield take
        finally:
            sampler.parts, self._idle = (), [(loader, sampler)]
