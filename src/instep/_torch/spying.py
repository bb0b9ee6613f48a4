"""What the checker needs to see inside autograd, process groups and stock DDP."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from instep._torch.autograd import Roots, graph_nodes
from instep._torch.ddp import StockDDP

# The methods of a process group that every function of `torch.distributed` ends in. Torch renames
# them now and then. For those marked True, all ranks must pass tensors of one size.
COLLECTIVES = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather"), True),
    **dict.fromkeys(("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"), True),
    **dict.fromkeys(("barrier", "gather", "scatter", "reduce_scatter"), False),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), False),
}


def graph_clock() -> int:
    """Counts this thread's autograd nodes, and so dates a node without touching the graph."""
    return int(torch.autograd._get_sequence_nr())


def running_node_time() -> int | None:
    """Inside a backward: the date of the node that runs, such as a reentrant checkpoint."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def leaf_uses(roots: Roots) -> Iterator[tuple[Tensor, int]]:
    """Each leaf of a graph, with the date of each operation that read it."""
    accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    for node in graph_nodes(roots):
        for following, _ in node.next_functions:
            if type(following) is accumulator:
                yield following.variable, node._sequence_nr()


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """The parameters that a stock wrapper, just built, has given its reducer."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def comm_hooks(ddp: Any) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


def is_sharded(parameter: Tensor) -> bool:
    """Whether FSDP has flattened this parameter, so that ranks hold different parts of it."""
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


# Spares the probe's own operations the mapping to the CPU, which costs more than they do.
without_overrides = torch._C.DisableTorchFunction

# What `Module.to` reads its arguments with.
parse_to = torch._C._nn._parse_to


def allow_sync_batch_norm_on_cpu() -> None:
    StockDDP._passing_sync_batchnorm_handle = lambda ddp, module: None  # type: ignore[method-assign]
