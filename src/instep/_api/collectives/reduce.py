"""`global_sum`, and the means that weigh each rank by how much of the data it had."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from instep._api.collectives.metadata import dummy_input, has_graph, spec_digest, specs_differ
from instep._engine.collectives.checked import gather_pytrees_by_rank, gather_stacked
from instep._engine.collectives.differentiable import SumOverRanks, sum_of_gradients
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import group_of, runtime
from instep._tensors.kinds import dtype_from_name, dtype_name
from instep._torch.autograd import apply_function, disable_compile
from instep._utils.errors import ArgumentError, ArgumentTypeError, MismatchError, format_list, rank_table


class _SummandSpec(NamedTuple):
    """Describes one rank's argument of `global_sum`."""

    shape: list[int]
    dtype: str
    device_type: str
    is_number: bool


@disable_compile
def global_sum(value: Tensor | float, *, process_group: dist.ProcessGroup | None = None) -> Tensor:
    """Add up all ranks' tensors or numbers, with gradients. Collective, and so is its backward pass.

    This is a differentiable all-reduce. The gradients are those of one process, if the mean of the ranks' losses is
    that process's loss.

    Args:
        value: This rank's tensor or number.
        process_group: The ranks that take part. By default it is the default group.

    Returns:
        The sum, as a tensor. A sum of integers is exact.

    Examples:
        ```python
        import instep

        job = instep.init()
        correct = 10 + job.rank
        job.print(instep.global_sum(correct).item())  # prints: 21
        ```
    """
    value = _tensor_or_number("value", value)
    if isinstance(value, Tensor):
        own = value
    else:
        own = torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64, device="cpu")
    group = group_of(process_group)
    spec = _SummandSpec(list(own.shape), dtype_name(own.dtype), own.device.type, not isinstance(value, Tensor))
    metadata = torch.tensor([has_graph(own), spec_digest(spec)], device="cpu")
    have_graphs, digests = gather_stacked(group, metadata, "instep.global_sum").T.tolist()
    if specs_differ(digests):
        own = _promoted(group, own, spec)
    return apply_function(SumOverRanks, own, dummy_input(group, have_graphs), group, "instep.global_sum")


def _promoted(group: ReplicaGroup, own: Tensor, own_spec: _SummandSpec) -> Tensor:
    """Convert to the ranks' common dtype, and expand a number to the shape of their tensors. Collective.

    Python's `sum` of no tensors is the number 0, so a rank without data often has a number where others have a tensor.
    """
    specs = [
        _SummandSpec(*spec) for spec in gather_pytrees_by_rank(group, list(own_spec), "instep.global_sum").values()
    ]
    deciding = [spec for spec in specs if not spec.is_number] or specs
    dtype = functools.reduce(torch.promote_types, (dtype_from_name(spec.dtype) for spec in deciding))
    if not (dtype.is_floating_point or dtype.is_complex) and any(spec.dtype == "float64" for spec in specs):
        dtype = torch.float64
    return own.to(deciding[0].device_type, dtype).expand(deciding[0].shape) if own_spec.is_number else own.to(dtype)


class _GlobalMean(torch.autograd.Function):
    """Connects the global mean, which is already computed, to this rank's total in the autograd graph.

    Every rank's loss may use the mean in its own way, so backward sums the ranks' gradients.
    """

    @staticmethod
    def forward(
        context: Any, total: Tensor, dummy: Tensor | None, mean: Tensor, divisor: Tensor, group: ReplicaGroup
    ) -> Tensor:
        context.group, context.divisor = group, divisor
        return mean.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = sum_of_gradients(gradient.double(), context.group, "instep.global_mean") / context.divisor
        return total if context.needs_input_grad[0] else None, None, None, None, None


@disable_compile
def global_mean(
    total: Tensor | float, count: Tensor | float, *, process_group: dist.ProcessGroup | None = None
) -> Tensor:
    """Take the mean over the items of all ranks, where they have unequally many. Collective, also in backward.

    Call `backward()` on the result, and the averaged gradient is that of the mean over all ranks' items, such as
    tokens. With `instep.Batches`, use its `count=` instead.

    Args:
        total: The sum over this rank's items. It must have the same shape and kind of device on all ranks. A number,
            also one of numpy's, counts as being on the CPU.
        count: How many items this rank has, which may be zero.
        process_group: The ranks that take part. By default it is the default group.

    Returns:
        The sum of all ranks' totals, divided by the sum of their counts. It is zero if all counts are zero.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init()
        losses = torch.tensor([1.0] if job.rank == 0 else [2.0, 6.0], device=job.device)
        job.print(instep.global_mean(losses.sum(), len(losses)).item())  # prints: 3.0
        ```
    """
    total, count = _tensor_or_number("total", total), _checked_count(count)
    total = total if isinstance(total, Tensor) else torch.tensor(total, dtype=torch.float64)
    runtime.diagnostics.same_seed.mark_loss_as_shared()
    group = group_of(process_group)
    row = total.new_empty(total.numel() + 2, dtype=torch.float64)  # the total, the count, and whether there is a graph
    with torch.no_grad():
        row[:-2] = total.flatten()
        on_device = isinstance(count, Tensor) and not count.is_cpu
        row[-2].fill_(torch.as_tensor(count).reshape(()).to(row.device) if on_device else float(count))
        row[-1].fill_(total.requires_grad)
    sums = gather_stacked(group, row, f"instep.global_mean of {list(total.shape)} on {total.device.type}").sum(0)
    divisor = sums[-2].where(sums[-2] > 0, torch.inf)
    mean = (sums[:-2] / divisor).view(total.shape).to(total.dtype if total.is_floating_point() else torch.float64)
    # A rank with no items may have no graph, and must still run the backward collective.
    needs_grad = torch.is_grad_enabled() and (total.requires_grad or bool(sums[-1]))
    return apply_function(_GlobalMean, total, group.dummy_leaf if needs_grad else None, mean, divisor, group)


@disable_compile
def average_metrics(
    metrics: Mapping[str, Tensor | float], count: Tensor | float = 1, *, process_group: dist.ProcessGroup | None = None
) -> dict[str, float]:
    """Average each entry of a dict over the ranks, for logging. Collective.

    Args:
        metrics: This rank's values, as numbers or as tensors with one element. The keys are strings.
        count: The weight of this rank's values, such as its number of samples. If it is zero, the values are left out,
            and the dict may be empty.
        process_group: The ranks that take part. By default it is the default group.

    Returns:
        A dict with the weighted mean of each entry, as a float.

    Raises:
        MismatchError: Ranks whose count is not zero have different keys.

    Examples:
        ```python
        import instep

        job = instep.init()
        accuracy, samples = (1.0, 30) if job.rank == 0 else (0.0, 10)
        job.print(instep.average_metrics({"accuracy": accuracy}, samples))  # prints: {'accuracy': 0.75}
        ```
    """
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise ArgumentTypeError("metrics is no dict with strings for keys.\nPass one such as {'loss': loss}.")
    own = {name: _as_float(f"metrics[{name!r}]", value) for name, value in metrics.items()}
    weight = _as_float("count", _checked_count(count))
    reports = gather_pytrees_by_rank(group_of(process_group), [weight, own], "instep.average_metrics")
    counted = {rank: (weight, values) for rank, (weight, values) in reports.items() if weight}
    names = list(dict.fromkeys(name for _, values in counted.values() for name in values))
    if any(len(values) < len(names) for _, values in counted.values()):
        table = rank_table({rank: [format_list(sorted(values)) or "none"] for rank, (_, values) in counted.items()})
        raise MismatchError(
            f"the ranks have different metrics.\n{table}\n"
            "Give all the same keys, or pass count=0 where there is no data."
        )
    total = sum(weight for weight, _ in counted.values())
    return {name: sum(weight * values[name] for weight, values in counted.values()) / total for name in names}


def _tensor_or_number(name: str, value: object) -> Tensor | float:
    if isinstance(value, np.generic | np.ndarray):
        return torch.tensor(value, device="cpu")
    if not isinstance(value, Tensor | int | float):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\nPass a tensor or a number.")
    return value


def _as_float(name: str, value: object) -> float:
    value = _tensor_or_number(name, value)
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ArgumentError(f"{name} has shape {list(value.shape)}.\nPass one number, such as its mean.")
    return float(value.item() if isinstance(value, Tensor) else value)


def _checked_count(given: object) -> Tensor | float:
    count = _tensor_or_number("count", given)
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ArgumentError(f"count has shape {list(count.shape)}.\nPass one number, such as mask.sum().")
    # A count on a GPU goes unchecked, since reading it would wait for the device.
    if (not isinstance(count, Tensor) or count.is_cpu) and not count >= 0:
        raise ArgumentError(f"count is {float(count)}.\nPass the number of this rank's items, which may be zero.")
    return count
