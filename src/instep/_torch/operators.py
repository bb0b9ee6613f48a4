"""Says which tensors one of torch's operators reads and writes, from its schema. A dispatch mode sees each call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from instep._utils.user_code import is_users, outward

# These replace their first argument, which their schemas do not tell from an update of it.
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "index_put_", "index_copy_"}
_OVERWRITES |= {"normal_", "uniform_", "random_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"}
_MOVE_NO_VALUES = {"set_", "resize_", "resize_as_", "record_stream", "wait_tensor", "_wrap_tensor_autograd"}
_READ_BY_INDEX = {"index", "index_select", "gather", "embedding"}
_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}
_STATISTICS = {"running_mean", "running_var"}
_TURNS_NOISE_OFF = {"p", "dropout", "dropout_p", "train", "training"}  # when it is zero or false

without_modes = _disable_current_modes
Indexing = Callable[[Tensor], Tensor]  # takes the elements that a call has addressed, from a CPU tensor of that shape


class Access(NamedTuple):
    """What one call does to its arguments."""

    reads: list[Tensor]
    writes: list[Tensor]  # one that it updates is in `reads` too
    statistics: list[Tensor]  # of a norm layer in training: it updates them, and its result does not depend on them
    others: list[Tensor]  # of which only the shape counts
    indexing: Indexing | None  # if it addresses only some elements of its first argument
    is_random: bool


class Operator:
    def __init__(self, operator: Any) -> None:
        self._operator, schema = operator, getattr(operator, "_schema", None)  # one that takes functions has none
        self._arguments = [] if schema is None else schema.arguments
        self.name = "" if schema is None else schema.name.partition("::")[2]
        tags, is_plain_view = getattr(operator, "tags", ()), False
        if schema is not None and operator.namespace == "aten":  # in inference mode, `reshape` or `to` may yet copy
            is_plain_view = operator.is_view and not operator._can_decompose()
        self.moves_values = not (is_plain_view or torch.Tag.inplace_view in tags or self.name in _MOVE_NO_VALUES)
        self.moves_values &= operator.namespace not in ("prim", "profiler")
        self.is_collective = operator.namespace in _COLLECTIVES
        self._may_be_random = torch.Tag.nondeterministic_seeded in tags
        self._names = [argument.name for argument in self._arguments]
        self._written = {each.name for each in self._arguments if each.alias_info and each.alias_info.is_write}
        self._unread = {each.name for each in self._arguments if each.is_out}
        if self.name in _OVERWRITES or self.name.endswith("_like") or self.name.startswith(("new_", "_new_")):
            self._unread.add(self._names[0])
        if self.name.endswith("_as") or self.name == "to":
            self._unread.add("other")

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
        return dict(zip(self._names or range(len(args)), args, strict=False), **kwargs)

    def access(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Access:
        named, unread = self._by_name(args, kwargs), self._unread
        if named.get("accumulate"):
            unread = set()
        updates_statistics = "running_mean" in named and (
            named.get("training", named.get("use_input_stats", "running_mean" in self._written))
        )
        access = Access([], [], [], [], self._indexing(args, kwargs), self._may_be_random and _draws(named))
        for name, value in named.items():
            if tensors := [value] if isinstance(value, Tensor) else tensors_among(value):
                if updates_statistics and name in _STATISTICS:
                    access.statistics.extend(tensors)
                    continue
                (access.others if name in unread else access.reads).extend(tensors)
                if name in self._written:
                    access.writes.extend(tensors)
        return access

    def _indexing(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Indexing | None:
        if self.name in _READ_BY_INDEX and "out" not in kwargs:
            return functools.partial(_on_the_host, self._operator, args[1:2] if self.name == "embedding" else args[1:])
        if self.name == "index_put_":
            return functools.partial(_on_the_host, torch.ops.aten.index, args[1:2])
        return functools.partial(_on_the_host, torch.index_select, args[1:3]) if self.name == "index_copy_" else None

    def ranks(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
        """List the ranks that take part in a collective call."""
        named = self._by_name(args, kwargs)
        group = named.get("process_group", named.get("group_name"))
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        elif isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        return dist.get_process_group_ranks(group)


operator_of = functools.cache(Operator)


def _draws(named: Mapping[Any, Any]) -> bool:
    """Say whether a call that may be random draws from a global generator."""
    is_off = any(not isinstance(named[name], Tensor) and named[name] == 0 for name in _TURNS_NOISE_OFF & named.keys())
    return named.get("generator") is None and not is_off


def _on_the_host(index: Callable[..., Tensor], arguments: Sequence[Any], source: Tensor) -> Tensor:
    def moved(value: Any) -> Any:
        return (
            list(map(moved, value)) if isinstance(value, list) else value.cpu() if isinstance(value, Tensor) else value
        )

    return index(source, *map(moved, arguments))


def tensors_among(value: Any) -> list[Tensor]:
    """List the tensors in an operator's argument or result."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in ([each] if isinstance(each, Tensor) else tensors_among(each))]
    return [value] if isinstance(value, Tensor) else []


def is_in_a_summed_loss() -> bool:
    """Say whether this runs for one of `torch.nn.functional`'s losses with `reduction="sum"`.

    Several of them are made of other operators, so only the call shows it.
    """
    for frame in outward(sys._getframe()):
        if frame.f_globals is vars(F):
            return bool(frame.f_locals.get("reduction") == "sum")
        if is_users(frame):
            break
    return False


class OperatorWatch(TorchDispatchMode):
    """Sends every operator of this thread through `around(operator, args, kwargs)`."""

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run its function eagerly under this mode, with other bits."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(operator, args, kwargs or {})
