"""Reads, from autograd's graph, what torch's cross-entropy and NLL losses have divided by."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

REDUCTION_MEAN = 1  # how a loss function's autograd node stores `reduction="mean"`


class MeanOverLabels(NamedTuple):
    """One cross-entropy or NLL loss with `reduction="mean"`."""

    node: Any  # in the autograd graph
    denominator: Tensor  # the count of labels that were not ignored, or the sum of their classes' weights
    ignore_index: int
    class_weights: Tensor | None


def has_saved_tensor(node: Any, name: str) -> bool:
    """Return whether an autograd node has this saved tensor at hand.

    Reading one that activation checkpointing has dropped would run the forward pass again.
    """
    return hasattr(node, f"_raw_saved_{name}") and getattr(node, f"_raw_saved_{name}").unpack_hook is None


def means_over_labels(loss: Tensor) -> Iterator[MeanOverLabels]:
    """Yield the means over labels from which the loss is computed through operations on scalars alone."""
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        if has_saved_tensor(node, "total_weight") and node._saved_reduction == REDUCTION_MEAN:
            ignore_index = node._saved_ignore_index
            ignore_index -= 2**64 * (ignore_index >= 2**63)  # torch returns it as an unsigned number
            yield MeanOverLabels(node, node._saved_total_weight, ignore_index, node._saved_weight)
        elif all(math.prod(output.shape) == 1 for output in node._input_metadata):
            for next_node, _ in node.next_functions:
                if next_node not in seen:
                    seen.add(next_node)
                    nodes.append(next_node)
