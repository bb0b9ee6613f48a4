"""The points in torch at which instep sees training happen."""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node
from torch.nn.parameter import UninitializedParameter

from instep._torch.requirements import refuse_torch
from instep._utils.errors import InstepError

Function = TypeVar("Function", bound=Callable[..., Any])
Roots = Sequence[Tensor | GradientEdge]
AroundBackward = Callable[[Callable[..., Any], Roots, Roots, bool], Any]


def untraced(function: Function, recursive: bool = True) -> Function:
    """Keep `torch.compile` out. Unlike `torch.compiler.disable`, this imports dynamo on first use."""
    return cast(Function, torch._disable_dynamo(function, recursive))


def applied(function: Any, *arguments: object) -> Tensor:
    """An autograd function's `apply`, which has no types."""
    return cast(Tensor, function.apply(*arguments))


def intercept_backward(around: AroundBackward, around_grad: AroundBackward | None = None) -> None:
    """Send every backward that writes `.grad` through `around(run, roots, inputs, retains_graph)`.

    Gradient hooks cannot do this job. They miss a backward that fails before its first parameter,
    and a parameter that came without notice; they cost a Python call for each tensor; and on an
    accelerator they run on another thread than the user's. All of torch calls the engine through this attribute.
    `around_grad` gets the calls of `torch.autograd.grad`.
    """
    engine, probed = Variable._execution_engine, []
    with torch.inference_mode(False):
        probe = torch.zeros((), device="cpu", requires_grad=True)

    class Engine(torch._C._ImperativeEngine):
        @untraced
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            names = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable")
            call = dict(zip((*names, "accumulate_grad"), args, strict=False), **kwargs)
            run = functools.partial(engine.run_backward, **call)
            if not call.get("accumulate_grad"):
                return around_grad(run, call["tensors"], call["inputs"], call["keep_graph"]) if around_grad else run()
            if call["tensors"] and call["tensors"][0] is probe:
                return probed.append(True)  # the engine's threads must not start yet, or a fork would lose them
            return around(run, call["tensors"], call.get("inputs") or (), call["keep_graph"])

    Variable._execution_engine = Engine()
    probe.backward()
    if not probed:
        refuse_torch("does not let instep see backward passes")


def in_backward() -> bool:
    """True on every thread that a backward uses, which no thread-local flag of ours could be."""
    return graph_task() != -1


def graph_task() -> int:
    """Give the number of the backward pass that is running."""
    return torch._C._current_graph_task_id()


def call_after_backward(callback: Callable[[], None]) -> None:
    Variable._execution_engine.queue_callback(callback)


def keeps_graph() -> bool:
    """Say whether the backward pass that is running retains its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def refuse_compiled_autograd() -> None:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    if module is not None and module.compiled_autograd_enabled:
        raise InstepError(
            "compiled autograd is on, which instep does not support.\nTurn off "
            "torch._dynamo.config.compiled_autograd. torch.compile of the model itself works."
        )


def graph_nodes(roots: Roots) -> Iterator[Any]:
    """Go through each node once, nearest first."""
    nodes: list[Any] = []
    for root in roots:
        if (node := root.node if isinstance(root, GradientEdge) else root.grad_fn) is not None:
            nodes.append(node)
    seen: set[Node | None] = {None, *nodes}
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)


def graph_clock() -> int:
    """Counts this thread's autograd nodes, and so dates a node without touching the graph."""
    return int(torch.autograd._get_sequence_nr())


def reaches_nodes_before(root: Tensor, time: int) -> bool:
    """Say whether the graph has a node that is older than this reading of `graph_clock`. A leaf's node never is."""
    return any(node._sequence_nr() < time for node in graph_nodes([root]))


def graph_leaves(roots: Roots) -> Iterator[Tensor | None]:
    """The leaves of a graph, nearest first, and None for a node that may run a backward of its own."""
    for root in roots:
        if isinstance(root, Tensor) and root.grad_fn is None:
            yield root
    accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    for node in graph_nodes(roots):
        if type(node) is accumulator:
            yield node.variable
        elif isinstance(node, BackwardCFunction):
            yield None


class GradientHooks:
    """Hooks that run after `.grad` is written, and after the user's own hooks.

    They skip the public call's handle, which costs ten times as much.
    """

    def __init__(self) -> None:
        self._added: list[tuple[list[dict[Any, Any]], Callable[[Tensor], object]]] = []

    def add(self, parameters: Iterable[Tensor | None], hook: Callable[[Tensor], object]) -> None:
        tables: list[dict[Any, Any]] = []
        self._added.append((tables, hook))
        for parameter in parameters:
            if parameter is None or issubclass(type(parameter), UninitializedParameter):
                continue
            table = parameter._post_accumulate_grad_hooks
            if table is None:
                table = OrderedDict()
            table[hook] = hook
            parameter._post_accumulate_grad_hooks = table  # this also mends the link that `swap_tensors` cuts
            tables.append(table)

    def remove_all(self) -> None:
        while self._added:
            tables, hook = self._added.pop()
            for table in tables:
                table.pop(hook, None)
