"""Refuses a cross-entropy whose mean is over tokens or weighted classes, while the parts are weighted by samples.

This is the known bug of gradient accumulation: a mean of the parts' means is not the batch's mean.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from instep._engine.group import ReplicaGroup
from instep._parts.purity.naming import tensors_in
from instep._torch.losses import MeanOverLabels, means_over_labels
from instep._utils.errors import RefusalError, name_some


class _Term(TypedDict):
    """One cross-entropy in one part's loss."""

    denominator: float
    tolerance: float
    factor: float  # by which it enters the part's loss
    counts: list[str]  # the expressions for `count=` that give this denominator


class _Part(TypedDict):
    sizes: Sequence[int]  # its samples, in each of the batches that are zipped
    terms: list[_Term]


class Denominators:
    """Those of this rank's parts, in one checked pass."""

    def __init__(self) -> None:
        self._parts: list[_Part] = []

    def __bool__(self) -> bool:
        return any(part["terms"] for part in self._parts)

    def note_part(self, loss: Tensor, share: float, sizes: Sequence[int], data: Any) -> None:
        """Call this before the backward pass, which tells each term's factor. It waits for the device."""
        data = data[0] if len(sizes) > 1 else data
        self._parts.append(_Part(sizes=sizes, terms=[_term(mean, share, data) for mean in means_over_labels(loss)]))

    def compare(self, group: ReplicaGroup) -> None:
        """Collective."""
        with group.collective_scope():
            parts: list[_Part] = [part for own in group.control.gather(self._parts) for part in own if part["terms"]]
        counts = {len(part["terms"]) for part in parts}
        # A loss for each sample, added up by hand, is a mean over samples whatever their lengths.
        if len(counts) > 1 or all(
            part["sizes"][0] > 1 and len(part["terms"]) % part["sizes"][0] == 0 for part in parts
        ):
            return
        for terms in zip(*(part["terms"] for part in parts), strict=True):
            tolerance, denominators = terms[0]["tolerance"], [term["denominator"] for term in terms]
            is_plain = _are_in_proportion([term["factor"] for term in terms], [1] * len(terms), tolerance)
            sizes = zip(*(part["sizes"] for part in parts), strict=True)
            if (
                is_plain
                and terms[0]["factor"]
                and not any(_are_in_proportion(denominators, s, tolerance) for s in sizes)
            ):
                raise RefusalError(_in_words(terms, [part["sizes"][0] for part in parts], has_others=counts != {1}))


def _term(mean: MeanOverLabels, share: float, data: Any) -> _Term:
    denominator, tolerance = float(mean.denominator), max(1e-4, 2 * torch.finfo(mean.denominator.dtype).eps)
    counts = [
        code for code, value in _counts_of_labels(mean, data) if math.isclose(value, denominator, rel_tol=tolerance)
    ]
    term = _Term(denominator=denominator, tolerance=tolerance, factor=0.0, counts=counts)

    def note_factor(gradients: Sequence[Tensor | None]) -> None:
        term["factor"] = 0.0 if gradients[0] is None else float(gradients[0]) / share

    mean.node.register_prehook(note_factor)
    return term


def _counts_of_labels(mean: MeanOverLabels, data: Any) -> list[tuple[str, float]]:
    """Try each tensor of the data as the labels, also shifted by one, as a language model takes them."""
    counts, ignored, weights = [], mean.ignore_index, mean.class_weights
    for path, tensor in tensors_in(data, "part"):
        if tensor.dtype != torch.int64 or tensor.layout != torch.strided or tensor.is_nested or not tensor.dim():
            continue
        for code, labels in ((path, tensor), (f"{path}[..., 1:]", tensor[..., 1:])):
            kept = labels[labels != ignored]
            if weights is None:
                counts.append((f"({code} != {ignored}).sum()", float(len(kept))))
            elif bool(((kept >= 0) & (kept < len(weights))).all()):
                total = float(weights.detach()[kept.to(weights.device)].sum())
                counts.append((f"class_weights[{code}[{code} != {ignored}]].sum()", total))
    return counts


def _are_in_proportion(values: Sequence[float], sizes: Sequence[int], tolerance: float) -> bool:
    ratios = [value / size for value, size in zip(values, sizes, strict=True)]
    return all(math.isclose(ratio, ratios[0], rel_tol=tolerance) for ratio in ratios)


def _in_words(terms: Sequence[_Term], sizes: Sequence[int], has_others: bool) -> str:
    divided_by, samples = name_some([f"{term['denominator']:g}" for term in terms]), name_some(list(map(str, sizes)))
    fitting = [code for code in terms[0]["counts"] if all(code in term["counts"] for term in terms)]
    by_hand = 'add up the denominators with batch.map, divide each sum by its total, and pass reduction="sum".'
    if has_others:
        fix = f"count= serves one denominator, and this loss has several. So {by_hand}"
    elif fitting:
        fix = f"Weigh the parts by that number: instep.Batches(..., count=lambda part: {fitting[0]})."
    else:
        fix = f"Pass instep.Batches count=, a function that computes that number from a part's data. Or {by_hand}"
    return (
        f"the parts' cross-entropy or NLL losses are means over {divided_by} labels, but the parts are weighted by "
        f"their {samples} samples, so the result is not the whole batch's mean.\n{fix}"
    )
