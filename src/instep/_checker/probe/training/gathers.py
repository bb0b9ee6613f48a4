"""Notices when a loss uses gathered tensors through which no gradient goes back.

Each gathered tensor gets a subclass for a while, which spreads to what is computed from the tensor until some result
requires a gradient. A hook on that result tells whether backward reaches it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from instep._checker.journal import Line, Symptom
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.training import backward_passes, collectives
from instep._tensors.kinds import is_plain_dense
from instep._torch import introspection
from instep._torch.autograd import disable_compile, in_backward
from instep._torch.pytree import tree_flatten
from instep._utils.monkey_patching import monkey_patch

_COMBINING_OPS = (
    "cat",
    "concat",
    "concatenate",
    "stack",
    "vstack",
    "__setitem__",
    "clone",
    "contiguous",
    "to",
    "float",
)
_DETACHES = ("detach", "detach_", "__get__ data")


@dataclass
class _AllGatherCall:
    """One all-gather, and what this rank sent to it."""

    line: Line
    sent: Tensor
    had_a_graph: bool
    rank: int
    world_size: int
    backwards: int  # before the gather. Its marks lapse with the next backward


class GatherState:
    """The count of backward passes, and the latest gather that lost gradients in one."""

    backwards = 0
    latest: Symptom | None = None


_sources: weakref.WeakKeyDictionary[Any, _AllGatherCall] = torch.utils.weak.WeakIdKeyDictionary()  # type: ignore[assignment]


def take_latest() -> Symptom | None:
    latest, GatherState.latest = GatherState.latest, None
    return latest


class _Gathered(Tensor):
    """Marks a tensor that comes from an all-gather, and has not yet entered a graph."""

    @classmethod
    @disable_compile
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
        marked = [tensor for tensor in tensors if type(tensor) is cls]
        if not marked:  # in a container that cannot be opened
            with introspection.without_subclasses():
                return func(*args, **(kwargs or {}))
        gathers = [_sources[tensor] for tensor in marked]
        for tensor in marked:  # so that it prints, pickles and computes as a plain one
            tensor.__class__ = Tensor  # type: ignore[assignment]
        result, builds_graph = func(*args, **(kwargs or {})), torch.is_grad_enabled()
        with recorder.probing():
            for tensor, gather in zip(marked, gathers, strict=True):
                if gather.backwards == GatherState.backwards:
                    _propagate(gather, tensor, func, tensors, result, builds_graph)
        return result


def _mark(tensor: Tensor, gather: _AllGatherCall) -> None:
    if type(tensor) is Tensor and tensor.is_floating_point():
        tensor.__class__, _sources[tensor] = _Gathered, gather


def _propagate(
    gather: _AllGatherCall, used: Tensor, func: Any, inputs: list[Tensor], result: Any, builds_graph: bool
) -> None:
    """After `func` has used a marked tensor: mark its results, or watch those that have entered a graph."""
    name = getattr(func, "__name__", "")
    name += f" {func.__self__.__name__}" if name == "__get__" else ""
    if isinstance(used.grad_fn, BackwardCFunction):
        return _watch_function(gather, used.grad_fn)
    outputs = [leaf for leaf in tree_flatten(result)[0] if isinstance(leaf, Tensor)]
    outputs += [used] if name == "__setitem__" and used is inputs[0] else []
    if name not in _DETACHES:
        for output in outputs:
            if output.grad_fn is not None:
                _watch_entry(gather, output.grad_fn, inputs, only_combines=name in _COMBINING_OPS)
            elif (
                builds_graph or name in _COMBINING_OPS or introspection.base_of(output) is not None
            ):  # else it is meant as a constant
                _mark(output, gather)
    if not used.requires_grad:
        _mark(used, gather)
    return None


def _record(cause: str, gather: _AllGatherCall) -> None:
    if GatherState.latest is None or cause == "gather":
        GatherState.latest = Symptom(cause, gather.line)


def _watch_entry(gather: _AllGatherCall, node: Any, inputs: list[Tensor], only_combines: bool) -> None:
    """Record the gather if backward reaches `node`, unless what was gathered is a true constant.

    Keys from a frozen encoder never had a graph. Features that were detached for the gather meet their originals.
    """
    like_sent = (one for one in inputs if one.requires_grad and one.shape == gather.sent.shape and is_plain_dense(one))
    meets_original = any(one.device == gather.sent.device and one.equal(gather.sent) for one in like_sent)
    if gather.had_a_graph or meets_original:
        cause = "gather" if gather.had_a_graph or only_combines else "perhaps a gather"
        node.register_prehook(lambda _: _record(cause, gather))


def _watch_function(gather: _AllGatherCall, node: Any) -> None:
    """Record the gather if the script's own autograd function only returns this rank's slice of the gradient."""
    calls: list[int] = []

    def after(inputs: tuple[Tensor | None, ...], outputs: tuple[Tensor | None, ...]) -> None:
        with recorder.probing():
            slices = (
                outputs if len(outputs) > 1 or outputs[0] is None else outputs[0].flatten().chunk(gather.world_size)
            )
            own = slices[gather.rank] if len(slices) == gather.world_size else None
            returned = [one.flatten() for one in inputs if one is not None]
            if (
                calls[-1] == collectives.CollectiveCounts.calls
                and own is not None
                and any(map(own.flatten().equal, returned))
            ):
                _record("gather", gather)

    node.register_prehook(lambda _: calls.append(collectives.CollectiveCounts.calls))
    node.register_hook(after)


def _mark_outputs(group: dist.ProcessGroup, outputs: object, inputs: object, builds_graph: bool) -> None:
    sent, *_ = tree_flatten(inputs)[0]
    if is_plain_dense(sent) and (sent.requires_grad or builds_graph) and group.size() > 1:
        gather = _AllGatherCall(
            here(), sent.detach(), sent.requires_grad, group.rank(), group.size(), GatherState.backwards
        )
        for output in tree_flatten(outputs)[0]:
            for tensor in (output, introspection.base_of(output)):
                _mark(tensor, gather)


def _count_backward() -> None:
    GatherState.backwards += 1


def install() -> None:
    backward_passes.on_backward.append(_count_backward)

    def gather(original: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        work, builds_graph = original(group, *args, **kwargs), torch.is_grad_enabled()
        if len(args) >= 2 and not in_backward():
            with recorder.probing():
                _mark_outputs(group, args[0], args[1], builds_graph)
        return work

    for method in introspection.GATHERS:
        if hasattr(dist.ProcessGroup, method):
            monkey_patch(dist.ProcessGroup, method)(gather)
