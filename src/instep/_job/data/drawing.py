"""Draws from the user's sampler, so that every rank gets the same order from the seed and the epoch."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from instep._base.errors import ArgumentError, ArgumentTypeError
from instep._torch import generators

_AT_A_TIME = 4096  # seeding the generators takes as long as drawing a few hundred


def _with_inner(sampler: Any) -> list[Any]:
    return [sampler, *(_with_inner(sampler.sampler) if hasattr(sampler, "sampler") else ())]


def refuse_unfit(name: str, sampler: Any) -> None:
    if not hasattr(sampler, "__iter__") or isinstance(sampler, Iterator):
        raise ArgumentTypeError(
            f"{name} is a {type(sampler).__name__}, which cannot be gone through in each epoch.\n"
            "Pass a Sampler or a list."
        )
    if any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in _with_inner(sampler)):
        raise ArgumentError(
            f"{name} gives one rank's samples, but instep.Batches shares them out by itself.\n"
            "Pass the sampler that you would use in one process."
        )


def drawn(sampler: Any, seed: int, epoch: int) -> Iterator[Any]:
    """Go through it, a few thousand items at a time, since it may never end."""
    for each in _with_inner(sampler):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
        if isinstance(generator := getattr(each, "generator", None), torch.Generator):
            generator.manual_seed(generators.derive("sampler", seed, epoch))
    items = None
    for turn in itertools.count():
        with generators.kept():
            generators.seed_from("sampling", seed, epoch, turn)
            items = iter(sampler) if items is None else items
            some = [copy.copy(item) for item in itertools.islice(items, _AT_A_TIME)]  # it may fill one list anew
        yield from some
        if len(some) < _AT_A_TIME:
            return
