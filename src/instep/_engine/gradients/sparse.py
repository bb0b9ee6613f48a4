"""Averages irregular gradients: sparse ones, and those of an unexpected dtype.

No spec gives their size, so the ranks first describe them to each other.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.model.gradient_state import GradientSnapshot
from instep._protocol.agreed import ParameterSpec
from instep._protocol.masks import ModelMask
from instep._tensors.kinds import dtype_from_name, dtype_name
from instep._transport.connect import Transport
from instep._utils.errors import MismatchError, rank_table


def average(
    transport: Transport, now: GradientSnapshot, specs: Sequence[ParameterSpec], mask: ModelMask, divisor: int
) -> None:
    """Replace the gradients in `mask` by their sum over the ranks, divided. Collective.

    As in one process, a sum of sparse gradients is sparse, and one dense gradient makes it dense.
    """
    gradients = [_dense_or_coo(gradient) for gradient in mask.select(now.gradients)]
    reports = transport.control.gather([_describe(gradient) for gradient in gradients])
    for index, (position, gradient) in enumerate(zip(mask.positions(), gradients, strict=True)):
        parameter, descriptions = now.parameters[position], [report[index] for report in reports]
        assert parameter is not None
        by_rank = {rank: own for rank, own in zip(transport.control.global_ranks, descriptions, strict=True) if own}
        _check_shapes(specs[position], by_rank)
        dtype = functools.reduce(torch.promote_types, (dtype_from_name(own["dtype"]) for own in by_rank.values()))
        sparse_dims = {own["sparse_dims"] for own in by_rank.values()}  # 0 stands for a dense gradient
        if 0 in sparse_dims or len(sparse_dims) > 1:
            mean = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
            if gradient is not None:
                mean += gradient
            transport.data.prepare_all_reduce([mean.shape], dtype, mean.device)([mean], divisor)
            if 0 not in sparse_dims:
                mean = mean.to_sparse(max(sparse_dims))
        else:
            counts = [own["count"] if own else 0 for own in descriptions]
            mean = _average_sparse(transport, parameter, gradient, dtype, sparse_dims.pop(), counts, divisor)
        if parameter.layout not in (torch.strided, torch.sparse_coo):
            mean = mean.to_sparse(layout=parameter.layout)
        now.replace(position, _with_graph_of(parameter.grad, mean))


def _with_graph_of(local: Tensor | None, mean: Tensor) -> Tensor:
    """Return the mean, with the graph that this rank's own gradient has under `create_graph`."""
    if local is None or not local.requires_grad or local.layout != mean.layout:
        return mean
    with torch.enable_grad():
        return mean + (local - local.detach())


def _dense_or_coo(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.layout == torch.strided:
        return gradient
    sparse: Tensor = gradient.detach().to_sparse_coo()
    return sparse.coalesce()


def _describe(gradient: Tensor | None) -> dict[str, Any] | None:
    if gradient is None:
        return None
    return {
        "shape": gradient.shape,
        "dtype": dtype_name(gradient.dtype),
        "sparse_dims": gradient.sparse_dim(),
        "count": len(gradient.values()) if gradient.is_sparse else 0,
    }


def _check_shapes(spec: ParameterSpec, by_rank: dict[int, dict[str, Any]]) -> None:
    if any(tuple(own["shape"]) != spec.shape for own in by_rank.values()):
        table = rank_table({rank: [f"gradient {own['shape']}"] for rank, own in by_rank.items()})
        raise MismatchError(
            f"{spec.name} has shape {list(spec.shape or ())}, but its gradient has not.\n{table}\n"
            "Set .grad to None when you resize a parameter."
        )


def _average_sparse(
    transport: Transport,
    parameter: Tensor,
    gradient: Tensor | None,
    dtype: torch.dtype,
    sparse_dims: int,
    counts: list[int],
    divisor: int,
) -> Tensor:
    """Gather all ranks' indices and values, and add them up. `counts` has each rank's number of entries."""

    def gather_unpadded(padded: Tensor) -> Tensor:
        return torch.cat([own[:count] for own, count in zip(transport.data.all_gather(padded), counts, strict=True)])

    indices = torch.zeros(max(counts), sparse_dims, dtype=torch.int64, device=parameter.device)
    values = torch.zeros(max(counts), *parameter.shape[sparse_dims:], dtype=dtype, device=parameter.device)
    if gradient is not None:
        indices[: counts[transport.control.rank]] = gradient.indices().T
        values[: counts[transport.control.rank]] = gradient.values()
    indices, values = gather_unpadded(indices), gather_unpadded(values)
    terms = values.to(torch.promote_types(dtype, torch.float32)) / divisor
    return torch.sparse_coo_tensor(indices.T, terms, parameter.shape, check_invariants=False).coalesce().to(dtype)
