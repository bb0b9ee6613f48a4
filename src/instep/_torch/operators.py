"""Intercepts torch's operators with a dispatch mode, and works out from their schemas what each reads and writes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from instep._utils.user_code import frames_outward, is_user_frame

# These overwrite their first argument without reading it, which their schemas do not tell apart from an update.
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "index_put_", "index_copy_"}
_OVERWRITES |= {"normal_", "uniform_", "random_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"}
_MOVE_NO_VALUES = {"set_", "resize_", "resize_as_", "record_stream", "wait_tensor", "_wrap_tensor_autograd"}
_READ_BY_INDEX = {"index", "index_select", "gather", "embedding"}
_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}
_STATISTICS = {"running_mean", "running_var"}
_RANDOMNESS_SWITCHES = {"p", "dropout", "dropout_p", "train", "training"}  # arguments; zero or False means no draws

disable_dispatch_modes = _disable_current_modes
# Repeats a call's indexing on a CPU tensor of the same shape, and so selects the elements that the call addressed.
Indexing = Callable[[Tensor], Tensor]


class ArgumentAccess(NamedTuple):
    """What one call of an operator does to its tensor arguments."""

    reads: list[Tensor]
    writes: list[Tensor]  # a tensor that the call updates is in `reads` too
    statistics: list[Tensor]  # a training norm layer's running statistics: updated, but no input of the result
    unread: list[Tensor]  # whose values do not matter to the call
    indexing: Indexing | None  # if the call addresses only some elements of its first argument
    is_random: bool  # the call draws from a global RNG


class OperatorInfo:
    """What an operator's schema and tags say about it. Get one from `operator_info`, which caches them."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        schema = getattr(operator, "_schema", None)  # a higher-order operator has none
        arguments = [] if schema is None else schema.arguments
        tags = getattr(operator, "tags", ())
        self.name = "" if schema is None else schema.name.partition("::")[2]
        is_aten = schema is not None and operator.namespace == "aten"
        # A view that can be decomposed, such as `reshape` or `to`, arrives whole in inference mode, and may copy.
        is_view = (is_aten and operator.is_view and not operator._can_decompose()) or torch.Tag.inplace_view in tags
        self.moves_values = not (is_view or self.name in _MOVE_NO_VALUES or operator.namespace in ("prim", "profiler"))
        self.is_collective = operator.namespace in _COLLECTIVES
        self._may_be_random = torch.Tag.nondeterministic_seeded in tags
        self._names = [argument.name for argument in arguments]
        self._written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
        self._unread = {each.name for each in arguments if each.is_out}
        if self.name in _OVERWRITES or self.name.endswith("_like") or self.name.startswith(("new_", "_new_")):
            self._unread.add(self._names[0])
        if self.name.endswith("_as") or self.name == "to":
            self._unread.add("other")

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
        return dict(zip(self._names or range(len(args)), args, strict=False), **kwargs)

    def access(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ArgumentAccess:
        """Sort the tensors among one call's arguments by what the call does to them."""
        named, unread = self._by_name(args, kwargs), self._unread
        if named.get("accumulate"):
            unread = set()
        updates_statistics = "running_mean" in named and self._is_training_norm(named)
        access = ArgumentAccess(
            [], [], [], [], self._indexing(args, kwargs), self._may_be_random and _draws_from_global_rng(named)
        )
        for name, value in named.items():
            if tensors := [value] if isinstance(value, Tensor) else tensors_among(value):
                if updates_statistics and name in _STATISTICS:
                    access.statistics.extend(tensors)
                    continue
                (access.unread if name in unread else access.reads).extend(tensors)
                if name in self._written:
                    access.writes.extend(tensors)
        return access

    def _is_training_norm(self, named: Mapping[Any, Any]) -> bool:
        """Return whether a call of a norm operator updates its running statistics."""
        return bool(named.get("training", named.get("use_input_stats", "running_mean" in self._written)))

    def _indexing(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Indexing | None:
        if self.name in _READ_BY_INDEX and "out" not in kwargs:
            return functools.partial(_index_on_cpu, self._operator, args[1:2] if self.name == "embedding" else args[1:])
        if self.name == "index_put_":
            return functools.partial(_index_on_cpu, torch.ops.aten.index, args[1:2])
        if self.name == "index_copy_":
            return functools.partial(_index_on_cpu, torch.index_select, args[1:3])
        return None

    def ranks(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
        """List the ranks that take part in a collective call."""
        named = self._by_name(args, kwargs)
        group = named.get("process_group", named.get("group_name"))
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        elif isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        return dist.get_process_group_ranks(group)


operator_info = functools.cache(OperatorInfo)


def _draws_from_global_rng(named: Mapping[Any, Any]) -> bool:
    """Return whether this call of an operator that may be random really draws from a global RNG."""
    switches = (named[name] for name in _RANDOMNESS_SWITCHES & named.keys())
    is_off = any(not isinstance(value, Tensor) and value == 0 for value in switches)
    return named.get("generator") is None and not is_off


def _index_on_cpu(index: Callable[..., Tensor], arguments: Sequence[Any], source: Tensor) -> Tensor:
    return index(source, *map(_to_cpu, arguments))


def _to_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_to_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value


def tensors_among(value: Any) -> list[Tensor]:
    """List the tensors in an operator's argument or result."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in ([each] if isinstance(each, Tensor) else tensors_among(each))]
    return [value] if isinstance(value, Tensor) else []


def in_summed_loss() -> bool:
    """Return whether this runs inside one of `torch.nn.functional`'s losses with `reduction="sum"`.

    Several of those losses are composed of other operators, so only the Python stack shows it.
    """
    for frame in frames_outward(sys._getframe()):
        if frame.f_globals is vars(F):
            return bool(frame.f_locals.get("reduction") == "sum")
        if is_user_frame(frame):
            break
    return False


class InterceptingMode(TorchDispatchMode):
    """A dispatch mode that sends every operator of this thread through `around(operator, args, kwargs)`."""

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let `torch.compile` work as usual. Otherwise it would run eagerly under this mode, with other rounding."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(operator, args, kwargs or {})


def without_interception() -> contextlib.AbstractContextManager[object]:
    """Hide the operators in this context from any `InterceptingMode`."""
    is_on = any(isinstance(mode, InterceptingMode) for mode in _get_current_dispatch_mode_stack())
    return disable_dispatch_modes() if is_on else contextlib.nullcontext()
