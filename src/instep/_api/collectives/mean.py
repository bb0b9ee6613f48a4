"""Means over the ranks, which weigh each by how much of the data it had."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from instep._api.collectives.gather import tensor_or_number
from instep._engine.collectives.checked import gather_rows, gather_values
from instep._engine.collectives.differentiable import sum_of_gradients
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import group_of, runtime
from instep._torch.autograd import applied, untraced
from instep._utils.errors import ArgumentError, ArgumentTypeError, MismatchError, name_some, rank_table


class _Mean(torch.autograd.Function):
    """Has the value of the global mean. Every rank's loss may use it in its own way, so their gradients are summed."""

    @staticmethod
    def forward(context: Any, total: Tensor, stand_in: Tensor | None, mean: Tensor, shared: _Shared) -> Tensor:
        context.shared = shared
        return mean.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        group, divisor = context.shared
        total = sum_of_gradients(gradient.double(), group, "instep.global_mean") / divisor
        return total if context.needs_input_grad[0] else None, None, None, None


class _Shared(NamedTuple):
    group: ReplicaGroup
    divisor: Tensor


@untraced
def global_mean(
    total: Tensor | float, count: Tensor | float, *, process_group: dist.ProcessGroup | None = None
) -> Tensor:
    """The sum of all ranks' totals over the sum of their counts, or zero if that is zero.

    It is collective, and so is its backward pass.
    Call `backward()` on it, and the averaged gradient is that of the mean over all ranks' items.
    """
    total, count = tensor_or_number("total", total), _checked_count(count)
    total = total if isinstance(total, Tensor) else torch.tensor(total, dtype=torch.float64)
    runtime.diagnostics.same_seed.note_shared_loss()
    group = group_of(process_group)
    row = total.new_empty(total.numel() + 2, dtype=torch.float64)
    with torch.no_grad():
        row[:-2] = total.flatten()
        on_device = isinstance(count, Tensor) and not count.is_cpu
        row[-2].fill_(torch.as_tensor(count).reshape(()).to(row.device) if on_device else float(count))
        row[-1].fill_(total.requires_grad)
    sums = gather_rows(group, row, f"instep.global_mean of {list(total.shape)} on {total.device.type}").sum(0)
    divisor = sums[-2].where(sums[-2] > 0, torch.inf)
    mean = (sums[:-2] / divisor).view(total.shape).to(total.dtype if total.is_floating_point() else torch.float64)
    # A rank with no items may have no graph. Its backward must still take part.
    stands_in = torch.is_grad_enabled() and (total.requires_grad or bool(sums[-1]))
    return applied(_Mean, total, group.dummy_leaf if stands_in else None, mean, _Shared(group, divisor))


@untraced
def average_metrics(
    metrics: Mapping[str, Tensor | float], count: Tensor | float = 1, *, process_group: dist.ProcessGroup | None = None
) -> dict[str, float]:
    """The mean of each entry over the ranks, as a float. Collective.

    A rank's values weigh as much as its `count`. With a count of zero they are left out, and may be missing.
    """
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise ArgumentTypeError("metrics is no dict with strings for keys.\nPass one such as {'loss': loss}.")
    own = {name: _as_float(f"metrics[{name!r}]", value) for name, value in metrics.items()}
    weight = _as_float("count", _checked_count(count))
    reports = gather_values(group_of(process_group), [weight, own], "instep.average_metrics")
    counted = {rank: (weight, values) for rank, (weight, values) in reports.items() if weight}
    names = list(dict.fromkeys(name for _, values in counted.values() for name in values))
    if any(len(values) < len(names) for _, values in counted.values()):
        table = rank_table({rank: [name_some(sorted(values)) or "none"] for rank, (_, values) in counted.items()})
        raise MismatchError(
            f"the ranks have different metrics.\n{table}\n"
            "Give all the same keys, or pass count=0 where there is no data."
        )
    total = sum(weight for weight, _ in counted.values())
    return {name: sum(weight * values[name] for weight, values in counted.values()) / total for name in names}


def _as_float(name: str, value: object) -> float:
    value = tensor_or_number(name, value)
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ArgumentError(f"{name} has shape {list(value.shape)}.\nPass one number, such as its mean.")
    return float(value.item() if isinstance(value, Tensor) else value)


def _checked_count(given: object) -> Tensor | float:
    count = tensor_or_number("count", given)
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ArgumentError(f"count has shape {list(count.shape)}.\nPass one number, such as mask.sum().")
    # A count on a GPU goes unchecked, since reading it would wait for the device.
    if (not isinstance(count, Tensor) or count.is_cpu) and not count >= 0:
        raise ArgumentError(f"count is {float(count)}.\nPass the number of this rank's items, which may be zero.")
    return count
