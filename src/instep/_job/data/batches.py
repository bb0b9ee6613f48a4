"""Batches that are the same on any number of ranks."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from instep._api import check_group
from instep._base.argument_checks import whole_number
from instep._base.errors import ArgumentError, ArgumentTypeError
from instep._base.source import is_in_for_statement
from instep._job.data.batch import Batch, Source
from instep._job.data.cursor import Cursor, Walk
from instep._job.data.cutting import Order, Part, Portion
from instep._job.data.part_loader import Loaders
from instep._job.job import own_rank
from instep._runtime import runtime
from instep._torch import generators

_VERSION = 1


class Batches:
    """Cuts each global batch into parts, whose samples and random numbers do not depend on the ranks.

    Args:
        dataset: One with a length and indices.
        batch_size: The samples of a batch, on all ranks together.
        parts: Into how many a batch is cut. By default there is one for each rank, and the run depends on their number.
        shuffle: Whether each epoch has an order of its own.
        seed: By default it follows from `instep.init`'s, and from the optimizer steps so far.
        drop_last: Whether to leave out a short last batch.
        process_group: The ranks that share the batches, which are those that share the models.
        options: The DataLoader's, for workers, collating and pinning.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        parts: int | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise ArgumentTypeError(
                f"instep.Batches got a {type(dataset).__name__}, which is at best iterable, so it cannot be cut into "
                "parts.\nPass a map-style dataset, with __len__ and __getitem__. For a stream, use a DataLoader."
            )
        self._dataset, self._batch_size = dataset, whole_number("batch_size", batch_size, least=1)
        self._parts = None if parts is None else whole_number("parts", parts, least=1)
        if self._parts is not None and self._parts > self._batch_size:
            raise ArgumentError(f"parts is {parts}, but a batch has {batch_size} samples.\nPass fewer parts.")
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._seed = _default_seed() if seed is None else whole_number("seed", seed, least=0)
        self._chose_seed = seed is not None
        self._process_group = check_group(process_group)
        self._loaders, self._cursor = Loaders(dataset, options), Cursor()
        self._refuse_empty_epochs()

    def _order(self) -> Order:
        return Order(len(self._dataset), self._batch_size, self._shuffle, self._drop_last, self._seed)

    def _refuse_empty_epochs(self) -> None:
        if not len(self):
            raise ArgumentError(
                f"the dataset has {len(self._dataset)} samples, which make no batch of {self._batch_size}.\n"
                "Pass more samples, or leave out drop_last."
            )

    def __len__(self) -> int:
        """Count the batches of a whole epoch."""
        return self._order().batches

    @property
    def epoch(self) -> int:
        """The epochs that have ended. Set it to go to the start of one."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._cursor.jump(whole_number("epoch", epoch, least=0), 0)

    def __iter__(self) -> Iterator[Batch]:
        """Go through the rest of the epoch."""
        batches = self._batches()
        next(batches)  # so that it learns when it is dropped
        return batches

    def _batches(self) -> Generator[Any, None, None]:
        cursor = self._cursor
        ends_epoch = functools.partial(cursor.move_on, cursor.epoch + 1, 0)
        try:
            yield None
        except GeneratorExit:  # as when `zip` has found another's pass empty
            if cursor.owes_end:
                ends_epoch()
            raise
        if cursor.owes_end and is_in_for_statement(sys._getframe(1)):
            ends_epoch()
            return
        while True:
            with contextlib.closing(Walk(cursor, len(self))) as walk:
                yield from self._follow(walk)
            if not walk.is_outdated or cursor.owes_end:
                break
        if walk.is_outdated:
            cursor.move_on(cursor.epoch + 1, 0)

    def _follow(self, walk: Walk) -> Iterator[Batch]:
        self._refuse_empty_epochs()
        order, (rank, ranks) = self._order(), own_rank(self._process_group)
        parts = self._parts or ranks
        settings = ", ".join(f"{name}={value}" for name, value in (*order._asdict().items(), ("parts", parts)))
        title = f"epoch {walk.epoch} ({settings})"
        source = Source(self, title, ranks, self._process_group, parts <= ranks, walk.note_used)
        portions = functools.partial(
            order.portions, order.samples(walk.epoch), walk.epoch, walk.first, parts, rank, ranks
        )
        with self._loaders.reading(_parts_of(portions())) as take:
            for portion in portions():
                batch = Batch(portion, take(len(portion.parts)), source)
                before = runtime.passes.activity
                yield batch
                if walk.is_outdated:
                    return
                if runtime.passes.activity != before:  # it was trained on, though not to its last part
                    walk.note_used(portion.index)
        walk.note_exhausted()

    def state_dict(self) -> dict[str, int]:
        """The place, which is the same on all ranks, and loads on any number of them."""
        return {
            "version": _VERSION,
            "epoch": self._cursor.epoch,
            "batch": self._cursor.batch,
            **self._order()._asdict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"version", "epoch", "batch", *Order._fields} <= state.keys():
            raise ArgumentError("this is no state of instep.Batches.\nPass what its state_dict() returned.")
        if state["version"] != _VERSION:
            raise ArgumentError(f"this state of instep.Batches has version {state['version']}.\nUse a newer instep.")
        saved = Order._make(state[name] for name in Order._fields)
        own = self._order() if self._chose_seed else self._order()._replace(seed=saved.seed)
        is_at_end = state["batch"] >= saved.batches
        for name, was, now in zip(Order._fields, saved, own, strict=True):
            if was != now and state["batch"] and not is_at_end:
                raise ArgumentError(
                    f"the batches' state was saved in mid-epoch with {name}={was}, but it is {now} now.\n"
                    f"Restore that, or leave the state out and set batches.epoch = {state['epoch']}."
                )
        self._seed = own.seed
        self._cursor.jump(state["epoch"], own.batches if is_at_end else state["batch"], owes_end=is_at_end)


Batches.__module__ = "instep"


def _parts_of(portions: Iterator[Portion]) -> Iterator[Part]:
    return (part for portion in portions for part in portion.parts)


def _default_seed() -> int:
    """Batches that are made anew for each epoch, or for each rollout, must not repeat their order and noise."""
    seed, steps = runtime.run.seed, runtime.steps
    return 0 if seed is None else generators.derive("batches", seed, steps) if steps else seed
