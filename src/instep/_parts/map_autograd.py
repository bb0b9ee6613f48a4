"""Lets gradients flow from a whole batch's result back into the parts, each on the rank that ran it.

Such a result's backward pass is collective, so it must run on all ranks or on none, whatever their own parts reach.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._engine.collectives.differentiable import sum_of_gradients
from instep._engine.runtime import runtime
from instep._parts import fsdp
from instep._parts.loop_end import LoopEnd
from instep._torch.autograd import apply_function, graph_nodes, is_graph_retained

Needs = list[str] | None  # the earlier results that a tensor's graph reaches, or None if it has no graph
# The results whose graphs are still there, by their labels. These are nodes of autograd.
_awaiting_backward: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class PieceOrigin(NamedTuple):
    """Where one tensor of a part's result comes from."""

    rank: int
    own: Tensor | None  # on that rank, the tensor with its graph
    needs: Needs
    position: int  # among the tensors of its part


def describe_graphs(tensors: Sequence[Tensor]) -> list[Needs]:
    """Say, for each tensor, whether it has a graph, and which results of earlier passes that graph reaches."""
    labels = {node: label for label, node in _awaiting_backward.items()}

    def needs(tensor: Tensor) -> list[str]:
        return [labels[node] for node in graph_nodes([tensor]) if node in labels] if labels else []

    return [needs(tensor) if tensor.requires_grad else None for tensor in tensors]


class _Joining(NamedTuple):
    end: LoopEnd
    label: str
    whole: Tensor
    spans: list[tuple[int, torch.Size]]  # where each of this rank's pieces starts among the elements, and its shape


class _JoinedResult(torch.autograd.Function):
    """Makes a joined result depend on this rank's pieces of it.

    The second output is a handle, by which a later result can lead to this one on a rank whose parts do not.
    """

    @staticmethod
    def forward(context: Any, joining: _Joining, *pieces_and_handles: Tensor) -> tuple[Tensor, Tensor]:
        context.group, context.label, context.spans = joining.end.group, joining.label, joining.spans
        context.recomputed_norms = joining.end.recomputed_norms
        context.save_for_backward(handle := joining.whole.new_empty(0))
        return joining.whole, handle

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if not is_graph_retained():
            _awaiting_backward.pop(context.label, None)
        context.recomputed_norms.begin()
        fsdp.check_end_of_backward()
        total = sum_of_gradients(gradient, context.group, f"batch.map ({context.label})").reshape(-1)
        own = [total[start : start + shape.numel()].view(shape) for start, shape in context.spans]
        return None, *own, *[None] * (len(context.needs_input_grad) - 1 - len(own))


class GraphConnector:
    """Connects each joined tensor to the graphs of its pieces. `origins` has all ranks' pieces, by their ids.

    Under FSDP2, it also connects the like tensors of this rank's `padding`, which get a gradient of zero.
    """

    def __init__(
        self, end: LoopEnd, label: str, origins: Mapping[int, PieceOrigin], padding: Sequence[Sequence[Tensor]]
    ) -> None:
        self._end, self._group, self._label, self._origins = end, end.group, label, origins
        self._padding, self._count = padding, 0

    def __call__(self, whole: Tensor, pieces: Sequence[Tensor]) -> Tensor:
        origins = [self._origins[id(piece)] for piece in pieces]
        with_graphs = [origin for origin in origins if origin.needs is not None]
        if not with_graphs or not torch.is_grad_enabled():
            return whole
        own, spans, start = [], [], 0
        for piece, origin in zip(pieces, origins, strict=True):
            if origin.own is not None and origin.needs is not None:
                own.append(origin.own)
                spans.append((start, piece.shape))
            start += piece.numel()
        for tensors in self._padding:
            if (position := with_graphs[0].position) < len(tensors) and tensors[position].requires_grad:
                own.append(tensors[position].reshape(-1)[:0])
                spans.append((0, own[-1].shape))
        earlier = sorted({label for origin in with_graphs for label in origin.needs or ()})
        handles = [node.saved_tensors[0] for label in earlier if (node := _awaiting_backward.get(label)) is not None]
        if len({origin.rank for origin in with_graphs}) < self._group.control.world_size:
            handles.append(self._group.dummy_leaf)
        self._count += 1
        label = f"{self._label}, result {self._count}"
        result = apply_function(_JoinedResult, _Joining(self._end, label, whole, spans), *own, *handles)[0]
        _awaiting_backward[label] = result.grad_fn
        runtime.diagnostics.same_seed.mark_loss_as_shared()
        return result
