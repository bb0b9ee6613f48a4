"""Checks the arguments of `Batches`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from instep._data import sampler_order
from instep._utils.errors import ArgumentError, ArgumentTypeError


def checked_source_kind(dataset: Any, batch_size: int | None, shuffle: bool, **samplers: Any) -> str:
    """Check what decides the order of the samples, and return its name: "dataset", "stream", or a sampler's."""
    is_stream = isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    )
    if is_stream and (isinstance(dataset, Iterator) or not (callable(dataset) or hasattr(dataset, "__iter__"))):
        raise ArgumentTypeError(
            f"instep.Batches got a {type(dataset).__name__}, which cannot be read from its start again.\nPass a "
            "map-style dataset, an IterableDataset, or a function (index, count) that opens a shard of a stream."
        )
    samplers = {name: sampler for name, sampler in samplers.items() if sampler is not None}
    orders = [*samplers, *(["shuffle"] if shuffle else []), *(["a stream"] if is_stream else [])]
    if len(orders) > 1:
        raise ArgumentError(f"{orders[0]} and {orders[1]} each decide the order of the samples.\nPass only one.")
    if "batch_sampler" in samplers and batch_size is not None:
        raise ArgumentError("batch_sampler decides the size of each part.\nLeave out batch_size, and pass parts.")
    for name, sampler in samplers.items():
        sampler_order.check_sampler(name, sampler)
    return "stream" if is_stream else next(iter(samplers), "dataset")


def checked_count(count: Any) -> Any:
    if count is not None and not callable(count):
        raise ArgumentTypeError(f"count is a {type(count).__name__}.\nPass a function of a part's data.")
    return count


def checked_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"device is {device!r}, which names no device.\nPass job.device, or leave it out."
        ) from error


def checked_flag(name: str, is_on: object) -> bool:
    if not isinstance(is_on, bool):
        raise ArgumentTypeError(f"{name} is a {type(is_on).__name__}.\nPass True or False.")
    return is_on


def checked_flag_needing_parts(name: str, is_on: bool, parts: object) -> bool:
    """Check a flag that may be true only together with `parts`, and return it."""
    if checked_flag(name, is_on) and parts is None:
        raise ArgumentError(f"{name}=True needs parts, or each rank has just one.\nPass parts, such as parts=8.")
    return is_on
