"""Keeps torchmetrics from adding up the ranks when each has given a metric the whole batch's values.

Each metric carries a record of its updates. When it is about to add up the ranks, they first compare their records.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts.purity.naming import tensors_in
from instep._tensors import checksum, packing
from instep._torch.autograd import untraced
from instep._torch.tensors import plain_parts
from instep._utils.boot.sitecustomize import after_import
from instep._utils.classes import all_instances
from instep._utils.errors import RefusalError
from instep._utils.wrapping import around

_RECORD = "_instep_updates"  # a plain dict, so that a pickled metric opens without instep
_FACTOR = 1_000_003
_PLAIN = (str, int, float)
_in_forward: set[int] = set()  # the ids of metrics, which reset and update themselves there


def _empty_record() -> dict[str, Any]:
    return {
        "has_own": False,  # updates that are known to be this rank's alone
        "sums": {},  # of the other updates' values, by device
        "is_telling": False,  # whether ranks with data of their own would hardly have had the same values
        "follows_passes": True,  # whether a pass over a batch came before each of them
        "passes": 0,  # at the last one
    }


def watch_torchmetrics() -> None:
    runtime.hook_once("torchmetrics", lambda: after_import("torchmetrics", _install))


def _install(torchmetrics: Any) -> None:
    base = torchmetrics.Metric

    @around(base, "_wrap_update")
    def _(original: Callable[..., Any], metric: Any, update: Callable[..., Any]) -> Any:
        return _noting(metric, original(metric, update))

    @around(base, "forward")
    def _(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
        _note_update(metric, args, kwargs)
        with _forward_of(metric):
            return original(metric, *args, **kwargs)

    @around(base, "reset")
    def _(original: Callable[..., Any], metric: Any) -> None:
        original(metric)
        if id(metric) not in _in_forward:
            vars(metric).pop(_RECORD, None)

    @around(base, "sync")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        given, metric = call.arguments, call.args[0]
        is_distributed = given["distributed_available"] or metric.distributed_available_fn
        gather = given["dist_sync_fn"] or torchmetrics.utilities.distributed.gather_all_tensors
        gather = functools.partial(gather, group=given["process_group"] or metric.process_group)
        if given["should_sync"] and is_distributed() and _has_whole_batches(metric, gather):
            given["dist_sync_fn"] = lambda state, group=None: [state]
        original(*call.args, **call.kwargs)

    @around(torchmetrics.MetricCollection, "_compute_groups_create_state_ref")
    def _(original: Callable[..., Any], collection: Any, *args: Any, **kwargs: Any) -> None:
        """Of metrics that can share their state, a collection updates only the first."""
        for first, *others in () if collection._state_is_copy else collection.compute_groups.values():
            for other in others:
                vars(getattr(collection, other))[_RECORD] = _record_of(getattr(collection, first))
        original(collection, *args, **kwargs)

    for metric in all_instances(base):
        if "update" in vars(metric):
            vars(metric)["update"] = _noting(metric, metric.update)


@contextlib.contextmanager
def _forward_of(metric: Any) -> Iterator[None]:
    _in_forward.add(id(metric))
    try:
        yield
    finally:
        _in_forward.discard(id(metric))


def _noting(metric: Any, update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if id(metric) not in _in_forward:
            _note_update(metric, args, kwargs)
        return update(*args, **kwargs)

    return noted


def _record_of(metric: Any) -> dict[str, Any]:
    record: dict[str, Any] = vars(metric).get(_RECORD) or _empty_record()
    return record


def _note_update(metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A record is replaced and never changed, since metrics may share one."""
    record, values = _record_of(metric), [*args, *kwargs.values()]
    if runtime.state.loop is not None:
        vars(metric)[_RECORD] = record | {"has_own": True}
        return
    vars(metric)[_RECORD] = record | {
        "sums": _with_values(record["sums"], values),
        "is_telling": record["is_telling"] or not all(map(_is_a_count, values)),
        "follows_passes": record["follows_passes"] and record["passes"] != runtime.counters.part_loops,
        "passes": runtime.counters.part_loops,
    }


@untraced
def _with_values(sums: dict[str, Any], values: list[Any]) -> dict[str, Any]:
    """A sum stays on its device, so that an update does not wait for it."""
    tensors = [part for _, tensor in tensors_in(values) for part in plain_parts(tensor.detach())]
    news: list[tuple[str, Tensor | int]] = [("cpu", zlib.crc32(repr(_without_tensors(values)).encode()))]
    news += [(tensor.device.type, checksum.of_bytes([packing.as_bytes(tensor)])) for tensor in tensors]
    sums = dict(sums)
    for place, value in news:
        total = sums.get(place, 0) * _FACTOR + value
        sums[place] = total if isinstance(total, Tensor) else total % 2**63
    return sums


def _without_tensors(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return list(map(_without_tensors, value.values() if isinstance(value, dict) else value))
    return value.tolist() if hasattr(value, "__array_interface__") else value if isinstance(value, _PLAIN) else None


def _is_a_count(value: Any) -> bool:
    """Ranks with data of their own often agree in one whole number, such as the length of a batch."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    return isinstance(value, int | float) and float(value).is_integer()


def _has_whole_batches(metric: Any, gather: Callable[[Tensor], list[Tensor]]) -> bool:
    """Say whether all ranks have given it the same values. Collective, in the way of the metric's own exchange."""
    record = _record_of(metric)
    may_be_shared = bool(record["sums"]) and (record["is_telling"] or record["follows_passes"])
    digest = checksum.fold(map(int, record["sums"].values())) >> 1
    own = torch.tensor([record["has_own"], may_be_shared, digest], device=metric.device)
    have_own, may_be, digests = zip(*(each.tolist() for each in gather(own)), strict=True)
    is_shared = all(may_be) and len(set(digests)) == 1
    if is_shared and any(have_own):
        raise RefusalError(
            f"this {type(metric).__name__} was updated inside a batch's parts, and also outside them with the same "
            "values on all ranks, so the sum over the ranks would count those once for each rank.\n"
            "Update it in one of the two places only, and call its reset() before you use it in the other."
        )
    return is_shared
