"""Reads, from autograd's graph, what torch's cross-entropy and NLL losses have divided by."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

MEAN = 1  # as a loss function's node keeps its `reduction`


class MeanOverLabels(NamedTuple):
    node: Any
    denominator: Tensor  # the labels that were not ignored, or the sum of their classes' weights
    ignore_index: int
    class_weights: Tensor | None


def holds(node: Any, name: str) -> bool:
    """Say whether a node has this saved tensor. Reading one that a checkpoint has dropped would run it again."""
    return hasattr(node, f"_raw_saved_{name}") and getattr(node, f"_raw_saved_{name}").unpack_hook is None


def means_over_labels(loss: Tensor) -> Iterator[MeanOverLabels]:
    """Find those from which the loss is computed with single numbers alone."""
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        if holds(node, "total_weight") and node._saved_reduction == MEAN:
            ignore_index = node._saved_ignore_index
            ignore_index -= 2**64 * (ignore_index >= 2**63)  # torch gives it without its sign
            yield MeanOverLabels(node, node._saved_total_weight, ignore_index, node._saved_weight)
        elif all(math.prod(output.shape) == 1 for output in node._input_metadata):
            fresh = [each for each in dict.fromkeys(each for each, _ in node.next_functions) if each not in seen]
            nodes += fresh
            seen.update(fresh)
