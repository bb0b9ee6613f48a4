"""Records which samples each loop's loader gives this rank, in that loop's first pass."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import warnings
import weakref
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from instep._checker.journal import Line, LoaderShard
from instep._checker.probe import summaries
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.script import script_numbers
from instep._torch.loaders import LoaderIterator, iterator_internals
from instep._torch.pytree import tree_flatten
from instep._utils.monkey_patching import monkey_patch

_MOST_SAMPLES, _LONGEST_DRAW_S = 5_000_000, 10
_made_at: weakref.WeakKeyDictionary[object, Line] = weakref.WeakKeyDictionary()
_epoch_set_at: weakref.WeakKeyDictionary[object, Line] = weakref.WeakKeyDictionary()
_issued: weakref.WeakKeyDictionary[object, list[Any]] = weakref.WeakKeyDictionary()  # indices, by a loader's iterator
_loops: set[Line] = set()
_first_passes: weakref.WeakValueDictionary[Line, object] = weakref.WeakValueDictionary()  # their iterators


def _all_indices(issued: list[Any], rest: Any) -> bytes:
    """Return the indices of the whole epoch, as int64 bytes, or nothing if they cannot be had.

    The check ends before the epoch does, so a fork draws the `rest`. That leaves the script's RNGs as they are.
    """
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_LONGEST_DRAW_S)
            batches = (np.ravel(batch) for batch in itertools.chain(issued, rest))
            indices = np.array(list(itertools.islice(itertools.chain.from_iterable(batches), _MOST_SAMPLES)))
            if indices.dtype.kind == "i" and len(indices) < _MOST_SAMPLES:
                with open(writer, "wb") as pipe:
                    pipe.write(indices.astype(np.int64).tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        sent = answer.read()
    return b"" if os.waitpid(child, 0)[1] else sent


def _fingerprint(dataset: Any) -> tuple[int, bool]:
    """Return a digest that is equal for equal datasets, and whether it covers the samples or their names."""
    leaves = tree_flatten(getattr(dataset, "__dict__", None) or dataset)[0]
    plain = [leaf for leaf in leaves if isinstance(leaf, str | int | float)]
    arrays = [leaf.flat[:4096].tolist() for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype != object]
    tensors = summaries.digest_all(leaves)
    digest = zlib.crc32(repr([type(dataset).__name__, len(dataset), plain, arrays, tensors]).encode())
    return digest, bool(arrays) or tensors is not None or len(plain) >= len(dataset)


def _describe_shard(iterator: Any, line: Line) -> LoaderShard:
    dataset, sampler, rest, workers = iterator_internals(iterator)
    shard = LoaderShard(line, _made_at.get(iterator, line), workers)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or len(dataset) > _MOST_SAMPLES:
        return shard
    indices, offered = np.frombuffer(_all_indices(_issued.get(iterator, []), rest), np.int64), np.arange(len(dataset))
    if not len(indices) or indices.min() < 0 or indices.max() >= len(dataset):
        return shard
    while not isinstance(sampler, DistributedSampler | None):
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    choices = []
    if sampler is not None:
        made_at = _made_at.get(sampler, line)
        choices += [("sampler", made_at, sampler.seed), ("sampler", _epoch_set_at.get(sampler, line), sampler.epoch)]
        is_stock = type(sampler).__iter__ is DistributedSampler.__iter__
        is_plain = is_stock and len(vars(sampler)["dataset"]) == len(dataset)
        shard = shard._replace(sampler=made_at if is_plain else None)
    while isinstance(dataset, Subset):
        chosen = np.asarray(torch.as_tensor(dataset.indices).cpu(), np.int64)
        choices.insert(0, ("split", _made_at.get(dataset, line), zlib.crc32(chosen.tobytes())))
        indices, offered, dataset = chosen[indices], chosen[offered], dataset.dataset
    digest, holds_samples = _fingerprint(dataset)
    return shard._replace(
        dataset=digest, holds_samples=holds_samples, indices=indices, offered=offered, choices=choices
    )


def _record_batch(iterator: object, batch: object, builds_graph: bool) -> None:
    if (line := here()) not in _loops:
        _loops.add(line)
        _first_passes[line] = iterator
        recorder.write("shard", shard=_describe_shard(iterator, line), held=script_numbers.numbers())
    _issued.pop(iterator, None)
    if _first_passes.get(line) is iterator:
        tensors = summaries.tensors_in(batch)
        fields = [(tuple(each.shape), summaries.digest(each)) for each in tensors]
        recorder.write(
            "drawn", loop=line, rows=summaries.row_digests(tensors), fields=fields, builds_graph=builds_graph
        )


def install() -> None:
    def remembering_line(lines: weakref.WeakKeyDictionary[object, Line]) -> Any:
        def call(original: Any, owner: object, *args: Any, **kwargs: Any) -> None:
            original(owner, *args, **kwargs)
            with contextlib.suppress(TypeError):  # a subclass may have no hash
                lines[owner] = here()

        return call

    for kind in (Subset, DistributedSampler, DataLoader):
        monkey_patch(kind, "__init__")(remembering_line(_made_at))
    monkey_patch(DistributedSampler, "set_epoch")(remembering_line(_epoch_set_at))

    @monkey_patch(LoaderIterator, "__init__")
    def begin(original: Any, iterator: object, loader: object) -> None:
        original(iterator, loader)
        _issued[iterator], _made_at[iterator] = [], _made_at.get(loader, here())

    @monkey_patch(LoaderIterator, "_next_index")
    def issue(original: Any, iterator: object) -> Any:
        _issued.get(iterator, []).append(indices := original(iterator))
        return indices

    @monkey_patch(LoaderIterator, "__next__")
    def draw(original: Any, iterator: object) -> Any:
        try:
            batch, builds_graph = original(iterator), torch.is_grad_enabled()
        except StopIteration:  # persistent workers keep their iterator for the next pass
            for line in [line for line, first in _first_passes.items() if first is iterator]:
                del _first_passes[line]
            raise
        with recorder.probing():
            _record_batch(iterator, batch, builds_graph)
        return batch
