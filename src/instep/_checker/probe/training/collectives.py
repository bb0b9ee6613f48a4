"""Records each collective that the script calls, just before it can hang."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join

from instep._checker.journal import Line
from instep._checker.probe.recorder import here, recorder, users_stack
from instep._checker.probe.script import script_numbers
from instep._tensors.kinds import dtype_name, is_plain_dense
from instep._torch.autograd import in_backward
from instep._torch.distributed import is_registered
from instep._torch.introspection import COLLECTIVES
from instep._torch.pytree import tree_flatten
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import frames_outward


class CollectiveCounts:
    """Counts of this rank's collectives, and the lines of the latest."""

    calls = 0  # any one of them may be the script's own all-reduce of a gradient
    joining = 0  # under join, ranks differ in their calls on purpose
    joins = 0
    reductions = 0  # of the calls, those that carry numbers
    minimised: set[float] = set()  # noqa: RUF012 - what this rank has sent to a reduction with ReduceOp.MIN
    most_numbers = 0  # in one call
    # Since the last step: by a tensor's address its line, and the size and line of the largest.
    lines: dict[int, Line] = {}  # noqa: RUF012
    largest: tuple[int, Line] | None = None


def line_for(parameter: Tensor) -> Line | None:
    """Return the line of the collective that most likely carried this gradient, perhaps flattened with others."""
    if (
        CollectiveCounts.largest is None
        or (gradient := parameter.grad) is None
        or CollectiveCounts.largest[0] < gradient.numel()
    ):
        return None
    return (
        CollectiveCounts.lines.get(gradient.data_ptr(), CollectiveCounts.largest[1])
        if is_plain_dense(gradient)
        else None
    )


def may_have_carried(parameter: Tensor) -> bool:
    """Say whether any collective so far was large enough for this parameter, even before another step."""
    return CollectiveCounts.most_numbers >= parameter.numel()


def forget_lines() -> None:
    CollectiveCounts.lines, CollectiveCounts.largest = {}, None


def _count_floats(arguments: tuple[Any, ...]) -> None:
    tensors = [leaf for leaf in tree_flatten(arguments)[0] if isinstance(leaf, Tensor) and is_plain_dense(leaf)]
    if tensors := [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]:
        line = here()
        CollectiveCounts.reductions += 1
        CollectiveCounts.lines.update((tensor.data_ptr(), line) for tensor in tensors)
        CollectiveCounts.largest = max((max(map(Tensor.numel, tensors)), line), CollectiveCounts.largest or (0, line))
        CollectiveCounts.most_numbers = max(CollectiveCounts.most_numbers, CollectiveCounts.largest[0])


def _numbers_sent(method: str, arguments: tuple[Any, ...]) -> list[float]:
    """Return the values of a collective's input, if they are few. That is its last tensor, unless it has several."""
    tensors = [leaf for leaf in tree_flatten(arguments)[0] if isinstance(leaf, Tensor)]
    return script_numbers.numbers_in(tensors[-1]) if tensors and "coalesced" not in method else []


def record(group: dist.ProcessGroup, call: str, numbers: Sequence[float] = ()) -> None:
    """Write a collective to the journal. Under `join`, ranks differ on purpose, so nothing is written."""
    if not CollectiveCounts.joining and is_registered(group):
        members = dist.get_process_group_ranks(group)
        place = {"line": here(), "stack": users_stack(), "evaluates": not torch.is_grad_enabled()}
        recorder.write("collective", group=group.group_name, members=members, call=call, numbers=numbers, **place)


def _describe(method: str, arguments: tuple[Any, ...]) -> str:
    """Return a text for the call that must be equal on all ranks, such as "all_reduce of 24 float32"."""
    frames = [
        frame for frame in frames_outward(sys._getframe()) if frame.f_code.co_filename.endswith("distributed_c10d.py")
    ]
    words = frames[-1].f_code.co_name if frames else method
    leaves = tree_flatten(arguments)[0]
    if COLLECTIVES[method] and (tensors := [leaf for leaf in leaves if isinstance(leaf, Tensor)]):
        words += f" of {tensors[-1].numel()} {dtype_name(tensors[-1].dtype)}"
    return words + "".join(f", root {leaf.rootRank}" for leaf in leaves if hasattr(leaf, "rootRank"))


def _watch(method: str) -> None:
    @monkey_patch(dist.ProcessGroup, method)
    def call(original: Any, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        CollectiveCounts.calls += 1
        with recorder.probing():
            _count_floats(arguments := (*args, *kwargs.values()))
            # In hooks and callbacks, the order depends on timing.
            if threading.current_thread() is threading.main_thread() and not in_backward():
                record(group, _describe(method, arguments), numbers := _numbers_sent(method, arguments))
                if any(each.reduceOp == dist.ReduceOp.MIN for each in arguments if hasattr(each, "reduceOp")):
                    CollectiveCounts.minimised.update(numbers)
        return original(group, *args, **kwargs)


def install() -> None:
    for method in COLLECTIVES:
        if hasattr(dist.ProcessGroup, method):
            _watch(method)

    @monkey_patch(dist.ProcessGroup, "shutdown")
    def shut_down(original: Any, group: dist.ProcessGroup) -> Any:
        if group is dist.group.WORLD:
            error = sys.exc_info()[1]
            recorder.write("left", failed=error is not None and getattr(error, "code", 1) not in (0, None))
        return original(group)

    @monkey_patch(Join, "__enter__")
    def enter(original: Any, join: Join) -> Any:
        CollectiveCounts.joining += join._enable
        return original(join)

    @monkey_patch(Join, "__exit__")
    def leave(original: Any, join: Join, *error: Any) -> Any:
        if not join._enable:
            return original(join, *error)
        recorder.write("joined")
        try:
            return original(join, *error)
        finally:
            CollectiveCounts.joining, CollectiveCounts.joins = CollectiveCounts.joining - 1, CollectiveCounts.joins + 1
