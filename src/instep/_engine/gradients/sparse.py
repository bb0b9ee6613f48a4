"""Averages gradients whose size no spec gives: sparse ones, and those of an unexpected dtype."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.model.gradient_state import GradientSnapshot
from instep._protocol.agreed import ParameterSpec
from instep._protocol.masks import ModelMask
from instep._tensors.kinds import dtype_name, dtype_named
from instep._transport.connect import Transport
from instep._utils.errors import MismatchError, rank_table


def average(
    transport: Transport, now: GradientSnapshot, specs: Sequence[ParameterSpec], mask: ModelMask, divisor: int
) -> None:
    """Add up these gradients over the ranks, and divide them.

    As in one process, a sum of sparse gradients is sparse, and one dense gradient makes it dense.
    """
    gradients = [_normalised(gradient) for gradient in mask.select(now.gradients)]
    reports = transport.control.gather([_report(gradient) for gradient in gradients])
    for index, (position, gradient) in enumerate(zip(mask.positions(), gradients, strict=True)):
        parameter, named = now.parameters[position], zip(transport.control.global_ranks, reports, strict=True)
        assert parameter is not None
        known = {name: report[index] for name, report in named if report[index]}
        _check_shapes(specs[position], known)
        dtype = functools.reduce(torch.promote_types, (dtype_named(r["dtype"]) for r in known.values()))
        sparse_dims = {report["sparse_dims"] for report in known.values()}
        if 0 in sparse_dims or len(sparse_dims) > 1:
            mean = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
            if gradient is not None:
                mean += gradient
            transport.data.averager([mean.shape], dtype, mean.device)([mean], divisor)
            mean = mean if 0 in sparse_dims else mean.to_sparse(max(sparse_dims))
        else:
            counts = [report[index]["count"] if report[index] else 0 for report in reports]
            mean = _average_sparse(transport, parameter, gradient, dtype, sparse_dims.pop(), counts, divisor)
        if parameter.layout not in (torch.strided, torch.sparse_coo):
            mean = mean.to_sparse(layout=parameter.layout)
        now.replace(position, _in_place_of(parameter.grad, mean))


def _in_place_of(local: Tensor | None, mean: Tensor) -> Tensor:
    """Under `create_graph`, the mean inherits the graph of this rank's own gradient."""
    if local is None or not local.requires_grad or local.layout != mean.layout:
        return mean
    with torch.enable_grad():
        return mean + (local - local.detach())


def _normalised(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.layout == torch.strided:
        return gradient
    sparse: Tensor = gradient.detach().to_sparse_coo()
    return sparse.coalesce()


def _report(gradient: Tensor | None) -> dict[str, Any] | None:
    if gradient is None:
        return None
    return {
        "shape": gradient.shape,
        "dtype": dtype_name(gradient.dtype),
        "sparse_dims": gradient.sparse_dim(),
        "count": len(gradient.values()) if gradient.is_sparse else 0,
    }


def _check_shapes(spec: ParameterSpec, reports: dict[int, dict[str, Any]]) -> None:
    if any(tuple(report["shape"]) != spec.shape for report in reports.values()):
        table = rank_table({name: [f"gradient {report['shape']}"] for name, report in reports.items()})
        raise MismatchError(
            f"{spec.name} has shape {list(spec.shape or ())}, but its gradient has not.\n{table}\n"
            "Set .grad to None when you resize a parameter."
        )


def _average_sparse(
    transport: Transport,
    parameter: Tensor,
    gradient: Tensor | None,
    dtype: torch.dtype,
    dims: int,
    counts: list[int],
    divisor: int,
) -> Tensor:
    indices = torch.zeros(max(counts), dims, dtype=torch.int64, device=parameter.device)
    values = torch.zeros(max(counts), *parameter.shape[dims:], dtype=dtype, device=parameter.device)
    if gradient is not None:
        indices[: counts[transport.control.rank]] = gradient.indices().T
        values[: counts[transport.control.rank]] = gradient.values()
    indices, values = (
        torch.cat([row[:count] for row, count in zip(transport.data.all_gather(padded), counts, strict=True)])
        for padded in (indices, values)
    )
    shares = values.to(torch.promote_types(dtype, torch.float32)) / divisor
    return torch.sparse_coo_tensor(indices.T, shares, parameter.shape, check_invariants=False).coalesce().to(dtype)
