"""Reads the internals of autograd, process groups and stock DDP for the checker."""

from __future__ import annotations

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from instep._torch.autograd import Roots, graph_nodes
from instep._torch.losses import REDUCTION_MEAN, has_saved_tensor
from instep._torch.stock_ddp import StockDDP

# The methods of a process group that every function of `torch.distributed` ends in. Torch renames
# them now and then. For those marked True, all ranks must pass tensors of one size.
COLLECTIVES = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather"), True),
    **dict.fromkeys(("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"), True),
    **dict.fromkeys(("barrier", "gather", "scatter", "reduce_scatter"), False),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), False),
}

GATHERS = ("allgather", "_allgather_base", "all_gather_single")


def running_node_time() -> int | None:
    """Return the sequence number of the running autograd node, such as a reentrant checkpoint, or None."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def leaf_uses(roots: Roots) -> Iterator[tuple[Tensor, int]]:
    """Yield each leaf of a graph, once with the sequence number of each operation that read it."""
    accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    for node in graph_nodes(roots):
        for following, _ in node.next_functions:
            if type(following) is accumulator:
                yield following.variable, node._sequence_nr()


def _is_a_mean(node: Any) -> bool:
    return bool(node.name().startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == REDUCTION_MEAN)


def _nodes_of_single_numbers(loss: Tensor) -> Iterator[Any]:
    """Yield the scalar operations between a loss and its means over samples, and those means."""
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        if _is_a_mean(node):
            yield node
        elif all(math.prod(output.shape) == 1 for output in node._input_metadata):
            yield node
            nodes += (fresh := {following for following, _ in node.next_functions} - seen)
            seen |= fresh


def means_in(loss: Tensor) -> Iterator[Any]:
    """Yield the nodes that take a mean over samples, and from which the loss is computed with scalars only."""
    return filter(_is_a_mean, _nodes_of_single_numbers(loss))


def counts_in(loss: Tensor) -> Iterator[float]:
    """Count the tokens or samples in each mean of a loss, also one written `total.sum() / mask.sum()`."""
    if loss.numel() == 1:
        for node in _nodes_of_single_numbers(loss):
            if _is_a_mean(node) and has_saved_tensor(node, "total_weight"):
                yield float(node._saved_total_weight)
            elif node.name().startswith("MeanBackward"):
                yield math.prod(node._saved_self_sym_sizes)
            elif node.name() == "DivBackward0" and has_saved_tensor(node, "other"):
                (dividend, _), (divisor, _) = node.next_functions
                if (
                    divisor is None
                    and dividend.name().startswith(("SumBackward", "NllLoss"))
                    and not _is_a_mean(dividend)
                ):
                    yield float(node._saved_other)


def divisors_in(loss: Tensor) -> Iterator[float]:
    """Yield the constants by which a loss, or one of its terms, was divided after its means were taken."""
    if loss.numel() == 1:
        for node in _nodes_of_single_numbers(loss):
            is_by_a_constant = all(following is None for following, _ in node.next_functions[1:])
            if node.name() == "DivBackward0" and is_by_a_constant and has_saved_tensor(node, "other"):
                yield float(node._saved_other)


def has_several_hooks(leaf: Tensor) -> bool:
    return len(leaf._backward_hooks or ()) > 1


def last_hook_line(leaf: Tensor) -> tuple[str, int] | None:
    """Return the first line of the last of a leaf's gradient hooks that is a plain function."""
    codes = [hook.__code__ for hook in (leaf._backward_hooks or {}).values() if hasattr(hook, "__code__")]
    return (os.path.abspath(codes[-1].co_filename), codes[-1].co_firstlineno) if codes else None


def base_of(tensor: Tensor) -> Any:
    """Return the tensor of which this one is a view, or None."""
    return tensor._base


def surround_hooks(leaf: Tensor, make: Callable[[], tuple[Any, Any]]) -> None:
    """Put a hook before all of a leaf's gradient hooks, and one after, if it has any. `make` gives the two."""
    hooks: Any = leaf._backward_hooks
    keys = "instep first", "instep last"
    if hooks is None:
        hooks = leaf._backward_hooks = OrderedDict()
    if not hooks or (tuple(hooks) != keys[:1] and (next(iter(hooks)), next(reversed(hooks))) != keys):
        first, last = map(torch.utils.hooks.unserializable_hook, make())
        own = {key: hook for key, hook in hooks.items() if key not in keys}
        hooks.clear()  # C++ reads them in the order of insertion, whatever `move_to_end` has done
        hooks.update({keys[0]: first, **own, keys[1]: last} if own else {keys[0]: first})


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """Return the parameters that a stock wrapper, just built, has given its reducer."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def is_sharded(parameter: Tensor) -> bool:
    """Say whether FSDP has flattened this parameter, so that each rank holds a different shard of it."""
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


# Spares the probe's own operations the mapping to the CPU, which costs more than they do.
without_overrides = torch._C.DisableTorchFunction
without_subclasses = torch._C.DisableTorchFunctionSubclass

# What `Module.to` reads its arguments with.
parse_to = torch._C._nn._parse_to


def allow_sync_batch_norm_on_cpu() -> None:
    StockDDP._passing_sync_batchnorm_handle = lambda ddp, module: None  # type: ignore[method-assign]
