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
from instep._torch.loaders import show_worker
from instep._utils.errors import ArgumentTypeError, InstepError
from instep._utils.stop_signals import Shield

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
    """A tuple or a list of columns is unpacked. One that has an item for each sample, as for strings, is not."""
    data = collate(samples)
    if not isinstance(data, tuple | list):
        return Collated(data, False)
    if collate is default_collate:
        return Collated(data, isinstance(samples[0], tuple | list))
    if isinstance(data, tuple):
        return Collated(data, True)
    are_the_samples = isinstance(samples, list) and len(data) == len(samples) and all(map(is_, data, samples))
    return Collated(data, not are_the_samples and not all(isinstance(each, str | bytes) for each in data))


class _ByPart(Dataset[Any]):
    """An item is a whole part, collated, since a collate function may draw random numbers too."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    def __getitem__(self, part: Part) -> Any:
        rng.seed_from("loading", *part.key)
        try:
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(part.samples))
            return self._collate([self.dataset[index] for index in part.samples])
        except StopIteration as error:  # a loader would take it for the end of the epoch
            raise InstepError(
                "the dataset or collate_fn raised StopIteration.\nGive each index a sample. To read from an iterator, "
                "pass instep.Batches a function that opens a share of it."
            ) from error


class _Orders:
    """A loader's sampler is fixed, so this one gets the parts of each pass."""

    parts: Iterable[Part] = ()

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)


def _as_it_is(data: Any) -> Any:
    return data


def _start_worker(shield: Shield, users_own: Callable[[int], None] | None, number: int) -> None:
    info: Any = torch.utils.data.get_worker_info()
    show_worker(info.dataset.dataset)
    shield.raise_in_worker()
    if users_own is not None:
        users_own(number)


class Loaders:
    """One for each pass that is under way. With persistent workers, a look would restart another pass's."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ArgumentTypeError(
                f"instep.Batches has no option {unknown[0]}.\nOf the DataLoader's, it takes {', '.join(_OPTIONS)}."
            )
        self.collate = functools.partial(_collated, options.pop("collate_fn", None) or default_collate)
        self._parts = _ByPart(dataset, self.collate)
        self._users_start, self._options = options.pop("worker_init_fn", None), options
        self._idle = [self._new()]  # so that torch checks the options now

    def _new(self) -> tuple[DataLoader[Any], _Orders]:
        orders = _Orders()
        return DataLoader(self._parts, None, None, orders, collate_fn=_as_it_is, **self._options), orders

    def _workers_start(self) -> Callable[[int], None]:
        shield = Shield(rank=os.getpid())
        if runtime.run.stopping is None:
            shield.set(False)  # a process that had this id may have been killed with its shield up
        return functools.partial(_start_worker, shield, self._users_start)

    def streaming(self, reader: Dataset[Any], most_workers: int) -> Callable[[], list[Any]]:
        """Give the call that takes one item from each worker."""
        workers = min(self._options.get("num_workers", 0), most_workers)
        options: dict[str, Any] = self._options | {"num_workers": workers, "persistent_workers": False}
        if not workers:
            options = {name: value for name, value in options.items() if name.startswith("pin_memory")}
        with rng.kept():
            loaded = iter(
                DataLoader(reader, None, collate_fn=_as_it_is, worker_init_fn=self._workers_start(), **options)
            )

        def take() -> list[Any]:
            with contextlib.nullcontext() if workers else rng.kept():
                return [next(loaded) for _ in range(workers or 1)]

        return take

    @contextlib.contextmanager
    def reading(self, parts: Iterable[Part]) -> Iterator[Callable[[int], list[Any]]]:
        """Gives the call that takes the data of so many more parts."""
        loader, orders = self._idle.pop() if self._idle else self._new()
        orders.parts, loader.worker_init_fn = parts, self._workers_start()

        def take(count: int) -> list[Any]:
            with contextlib.nullcontext() if loader.num_workers else rng.kept():
                return list(itertools.islice(loaded, count))

        try:
            with rng.kept():  # a loader draws a seed at each pass, also for a look on one rank
                loaded = iter(loader)
            yield take
        finally:
            orders.parts, self._idle = (), [(loader, orders)]
