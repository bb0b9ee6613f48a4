"""Keeps torchmetrics from counting values once for each rank, when every rank has given a metric the whole batch's.

Each metric carries a record of its updates. Before the metric syncs its state, the ranks compare their records. If all
have had the same values, the sync is left out.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts.purity.tensor_search import named_tensors_in
from instep._parts.rollback import Undo, save_before_change
from instep._tensors import checksum, packing
from instep._torch.autograd import disable_compile
from instep._torch.tensors import dense_components
from instep._utils.boot.sitecustomize import after_import
from instep._utils.classes import all_instances
from instep._utils.errors import RefusalError
from instep._utils.monkey_patching import monkey_patch

_RECORD = "_instep_updates"  # a plain dict, so that a pickled metric opens without instep
_HASH_FACTOR = 1_000_003
_PLAIN = (str, int, float)
_in_forward: set[int] = set()  # the ids of metrics inside `forward`, where they reset and update themselves


def _empty_record() -> dict[str, Any]:
    return {
        "has_own": False,  # whether there were updates inside a part, which are this rank's alone
        "sums": {},  # checksums of the other updates' values, by device type
        "is_telling": False,  # whether ranks with data of their own would hardly have had the same values
        "follows_passes": True,  # whether a loop over a batch's parts came before each of those updates
        "passes": 0,  # the number of such loops at the last update
    }


def patch_torchmetrics() -> None:
    """Patch torchmetrics now, or when it is imported."""
    runtime.hook_once("torchmetrics", lambda: after_import("torchmetrics", _install))


def _install(torchmetrics: Any) -> None:
    base = torchmetrics.Metric

    @monkey_patch(base, "_wrap_update")
    def _(original: Callable[..., Any], metric: Any, update: Callable[..., Any]) -> Any:
        return _recording(metric, original(metric, update))

    @monkey_patch(base, "forward")
    def _(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
        _record_update(metric, args, kwargs)
        with _forward_of(metric):
            return original(metric, *args, **kwargs)

    @monkey_patch(base, "reset")
    def _(original: Callable[..., Any], metric: Any) -> None:
        original(metric)
        if id(metric) not in _in_forward:
            vars(metric).pop(_RECORD, None)

    @monkey_patch(base, "sync")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        given, metric = call.arguments, call.args[0]
        is_distributed = given["distributed_available"] or metric.distributed_available_fn
        gather = given["dist_sync_fn"] or torchmetrics.utilities.distributed.gather_all_tensors
        gather = functools.partial(gather, group=given["process_group"] or metric.process_group)
        if given["should_sync"] and is_distributed() and _is_same_on_all_ranks(metric, gather):
            given["dist_sync_fn"] = lambda state, group=None: [state]
        original(*call.args, **call.kwargs)

    @monkey_patch(torchmetrics.MetricCollection, "_compute_groups_create_state_ref")
    def _(original: Callable[..., Any], collection: Any, *args: Any, **kwargs: Any) -> None:
        """Pass the record on. Of metrics that can share their state, a collection updates only the first."""
        for first, *others in () if collection._state_is_copy else collection.compute_groups.values():
            for other in others:
                vars(getattr(collection, other))[_RECORD] = _record_of(getattr(collection, first))
        original(collection, *args, **kwargs)

    for metric in all_instances(base):  # those that were made before this patch
        if "update" in vars(metric):
            vars(metric)["update"] = _recording(metric, metric.update)


@contextlib.contextmanager
def _forward_of(metric: Any) -> Iterator[None]:
    _in_forward.add(id(metric))
    try:
        yield
    finally:
        _in_forward.discard(id(metric))


def _recording(metric: Any, update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if id(metric) not in _in_forward:
            _record_update(metric, args, kwargs)
        return update(*args, **kwargs)

    return recorded


def _record_of(metric: Any) -> dict[str, Any]:
    record: dict[str, Any] = vars(metric).get(_RECORD) or _empty_record()
    return record


def _record_update(metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Add an update to the metric's record. The record is replaced and never changed, since metrics may share one."""
    record, values = _record_of(metric), [*args, *kwargs.values()]
    save_before_change(metric, functools.partial(_restorer, metric))
    if runtime.state.loop is not None:
        vars(metric)[_RECORD] = record | {"has_own": True}
        return
    vars(metric)[_RECORD] = record | {
        "sums": _updated_checksums(record["sums"], values),
        "is_telling": record["is_telling"] or not all(map(_is_a_count, values)),
        "follows_passes": record["follows_passes"] and record["passes"] != runtime.counters.part_loops,
        "passes": runtime.counters.part_loops,
    }


def _restorer(metric: Any) -> Undo:
    """Return a function that takes the metric back to its present state."""
    states = {name: copy.copy(each) if isinstance(each, list) else each for name, each in metric.metric_state.items()}
    values = {name: each.detach().clone() for name, each in states.items() if isinstance(each, Tensor)}
    others = {name: vars(metric).get(name) for name in ("_update_count", "_computed", _RECORD)}

    def restore() -> None:
        vars(metric).update(others)
        for name, state in states.items():
            if isinstance(state, Tensor):  # in place, since the metrics of a collection may share it
                state.data.copy_(values[name])
            setattr(metric, name, state if isinstance(state, Tensor) else list(state))

    return restore


@disable_compile
def _updated_checksums(sums: dict[str, Any], values: list[Any]) -> dict[str, Any]:
    """Return the checksums with these values mixed in. Each stays on its device, so that an update does not wait."""
    tensors = [plain for _, tensor in named_tensors_in(values) for plain in dense_components(tensor.detach())]
    checksums: list[tuple[str, Tensor | int]] = [("cpu", zlib.crc32(repr(_without_tensors(values)).encode()))]
    checksums += [(tensor.device.type, checksum.of_bytes([packing.as_bytes(tensor)])) for tensor in tensors]
    sums = dict(sums)
    for device_type, value in checksums:
        total = sums.get(device_type, 0) * _HASH_FACTOR + value
        sums[device_type] = total if isinstance(total, Tensor) else total % 2**63
    return sums


def _without_tensors(value: Any) -> Any:
    """Reduce a value to lists of its strings, numbers and arrays. Anything else becomes None."""
    if isinstance(value, dict | list | tuple):
        return list(map(_without_tensors, value.values() if isinstance(value, dict) else value))
    if hasattr(value, "__array_interface__"):
        return value.tolist()
    return value if isinstance(value, _PLAIN) else None


def _is_a_count(value: Any) -> bool:
    """Say whether this is one whole number. Ranks with different data often agree in one, such as a batch's length."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    return isinstance(value, int | float) and float(value).is_integer()


def _is_same_on_all_ranks(metric: Any, gather: Callable[[Tensor], list[Tensor]]) -> bool:
    """Say whether all ranks have given the metric the same values. Collective, through the metric's own `gather`."""
    record = _record_of(metric)
    may_be_shared = bool(record["sums"]) and (record["is_telling"] or record["follows_passes"])
    digest = checksum.combine(map(int, record["sums"].values())) >> 1
    own = torch.tensor([record["has_own"], may_be_shared, digest], device=metric.device)
    have_own, may_all_be_shared, digests = zip(*(each.tolist() for each in gather(own)), strict=True)
    is_shared = all(may_all_be_shared) and len(set(digests)) == 1
    if is_shared and any(have_own):
        raise RefusalError(
            f"this {type(metric).__name__} was updated inside a batch's parts, and also outside them with the same "
            "values on all ranks, so the sum over the ranks would count those once for each rank.\n"
            "Update it in one of the two places only, and call its reset() before you use it in the other."
        )
    return is_shared
