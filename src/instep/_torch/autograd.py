"""Hooks into autograd: intercepts backward passes, walks their graphs, and adds cheap gradient hooks."""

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
Roots = Sequence[Tensor | GradientEdge]  # where a backward pass starts
AroundBackward = Callable[[Callable[..., Any], Roots, Roots, bool], Any]

_RUN_BACKWARD_ARGUMENTS = (
    "tensors", "grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad"
)  # fmt: skip


def disable_compile(function: Function, recursive: bool = True) -> Function:
    """Keep `torch.compile` out of a function, like `torch.compiler.disable`, but import dynamo only on first use."""
    return cast(Function, torch._disable_dynamo(function, recursive))


def apply_function(function: Any, *arguments: object) -> Tensor:
    """Call `apply` of a `torch.autograd.Function`, which has no type annotations."""
    return cast(Tensor, function.apply(*arguments))


def intercept_backward(around: AroundBackward, around_grad: AroundBackward | None = None) -> None:
    """Send every backward pass that writes `.grad` through `around(run, roots, inputs, retains_graph)`.

    `around_grad` gets the calls of `torch.autograd.grad`. This replaces `Variable._execution_engine`, through which all
    of torch calls the autograd engine.

    Gradient hooks cannot do this job. They miss a backward pass that fails before its first parameter, and a parameter
    that was added later. They cost a Python call for each tensor. And on an accelerator they run on another thread than
    the user's.
    """
    engine, probed = Variable._execution_engine, []
    with torch.inference_mode(False):
        probe = torch.zeros((), device="cpu", requires_grad=True)

    class InterceptingEngine(torch._C._ImperativeEngine):
        """Stands in for torch's engine, and runs each backward pass on the real one."""

        @disable_compile
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            call = dict(zip(_RUN_BACKWARD_ARGUMENTS, args, strict=False), **kwargs)
            run = functools.partial(engine.run_backward, **call)
            if not call.get("accumulate_grad"):
                return around_grad(run, call["tensors"], call["inputs"], call["keep_graph"]) if around_grad else run()
            if call["tensors"] and call["tensors"][0] is probe:
                return probed.append(True)  # the engine's threads must not start yet, or a fork would lose them
            return around(run, call["tensors"], call.get("inputs") or (), call["keep_graph"])

    Variable._execution_engine = InterceptingEngine()
    probe.backward()
    if not probed:
        refuse_torch("does not let instep see backward passes")


def in_backward() -> bool:
    """Return whether this thread is running a backward pass, which includes autograd's own threads for devices."""
    return graph_task_id() != -1


def graph_task_id() -> int:
    """Return the id of the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def call_after_backward(callback: Callable[[], None]) -> None:
    """Have autograd call this when the running backward pass ends."""
    Variable._execution_engine.queue_callback(callback)


def is_graph_retained() -> bool:
    """Return whether the backward pass that is running retains its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def refuse_compiled_autograd() -> None:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    if module is not None and module.compiled_autograd_enabled:
        raise InstepError(
            "compiled autograd is on, which instep does not support.\nTurn off "
            "torch._dynamo.config.compiled_autograd. torch.compile of the model itself works."
        )


def graph_nodes(roots: Roots) -> Iterator[Any]:
    """Yield each node of the autograd graph once, breadth first."""
    nodes: list[Any] = []
    for root in roots:
        if (node := root.node if isinstance(root, GradientEdge) else root.grad_fn) is not None:
            nodes.append(node)
    seen: set[Node | None] = {None, *nodes}
    for node in nodes:
        yield node
        for next_node, _ in node.next_functions:
            if next_node not in seen:
                seen.add(next_node)
                nodes.append(next_node)


def next_sequence_nr() -> int:
    """Return the sequence number of this thread's next autograd node. It serves as a clock that dates the nodes."""
    return int(torch.autograd._get_sequence_nr())


def reaches_nodes_before(root: Tensor, sequence_nr: int) -> bool:
    """Return whether the graph has a node from before this value of `next_sequence_nr`. Leaves never count."""
    return any(node._sequence_nr() < sequence_nr for node in graph_nodes([root]))


def graph_leaves(roots: Roots) -> Iterator[Tensor | None]:
    """Yield a graph's leaves, breadth first, and None for each node that may run a backward pass of its own."""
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
    """A set of hooks that run after a parameter's `.grad` is written, and after the user's own hooks.

    `register_post_accumulate_grad_hook` does the same, but its handles make it cost ten times as much.
    """

    def __init__(self) -> None:
        self._added: list[tuple[list[dict[Any, Any]], Callable[[Tensor], object]]] = []

    def add(self, parameters: Iterable[Tensor | None], hook: Callable[[Tensor], object]) -> None:
        hook_dicts: list[dict[Any, Any]] = []
        self._added.append((hook_dicts, hook))
        for parameter in parameters:
            if parameter is None or issubclass(type(parameter), UninitializedParameter):
                continue
            hooks = parameter._post_accumulate_grad_hooks
            if hooks is None:
                hooks = OrderedDict()
            hooks[hook] = hook
            parameter._post_accumulate_grad_hooks = hooks  # this also restores the link that `swap_tensors` cuts
            hook_dicts.append(hooks)

    def remove_all(self) -> None:
        while self._added:
            hook_dicts, hook = self._added.pop()
            for hooks in hook_dicts:
                hooks.pop(hook, None)


class PlainTensorMode:
    """Turns off autograd, and also inference mode, whose tensors could not be used in later training.

    It equals `torch.inference_mode(False)` and `torch.no_grad()` together, in a fifth of their time.
    """

    __slots__ = ("_had_grad", "_outside_inference")

    def __enter__(self) -> None:
        self._outside_inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        if self._outside_inference is not None:
            self._outside_inference.__enter__()
        self._had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        if self._outside_inference is not None:
            self._outside_inference.__exit__(*error)
