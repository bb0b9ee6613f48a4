"""Notes what a backward pass has trained on: the loader's last batch, and the state of the random generators."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler, Subset

from instep._base.wrapping import around
from instep._check.journal import Batch, Share
from instep._check.probe import summaries
from instep._check.probe.data import shares
from instep._check.probe.recorder import recorder
from instep._torch.loaders import LoaderIterator, read_by

_sources: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()  # by a loader's iterator


class State:
    latest: Batch | None = None
    shares: list[Share] = []  # noqa: RUF012 - of the loops that have begun since the last backward


def take_latest() -> Batch | None:
    latest, State.latest = State.latest, None
    return latest


def take_shares() -> list[Share]:
    taken, State.shares = State.shares, []
    return taken


def _source(iterator: Any) -> int | None:
    if iterator not in _sources:
        dataset, sampler = read_by(iterator)
        is_whole = type(sampler) in (SequentialSampler, RandomSampler) and not isinstance(dataset, Subset)
        _sources[iterator] = (summaries.digest_all(dataset) or 0) if is_whole else None
    return _sources[iterator]


def random_state() -> int | None:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return summaries.digest_all(states)


def install() -> None:
    @around(LoaderIterator, "__next__")
    def draw(original: Any, iterator: object) -> Any:
        batch, builds_graph = original(iterator), torch.is_grad_enabled()
        if builds_graph:
            with recorder.aside():
                fields = tuple((tuple(one.shape), summaries.digest(one)) for one in summaries.tensors_in(batch))
                if iterator not in _sources and (share := shares.of_pass(iterator)):
                    State.shares.append(share)
                State.latest = Batch(fields, _source(iterator))
        return batch
