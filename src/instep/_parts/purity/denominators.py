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
from instep._parts.purity.tensor_search import named_tensors_in
from instep._torch.losses import MeanOverLabels, means_over_labels
from instep._utils.errors import RefusalError, format_list


class _LossTerm(TypedDict):
    """One cross-entropy or NLL loss within one part's loss."""

    denominator: float
    tolerance: float  # relative, for the rounding of its dtype
    factor: float  # by which the part's loss multiplies it
    counts: list[str]  # the expressions for `count=` that give this denominator


class _PartTerms(TypedDict):
    """What the ranks tell each other about one part."""

    sizes: Sequence[int]  # its samples, in each of the batches that are zipped
    terms: list[_LossTerm]


class DenominatorCheck:
    """Collects what the losses of this rank's parts divide by in one pass, and compares that over the whole batch."""

    def __init__(self) -> None:
        self._parts: list[_PartTerms] = []

    def __bool__(self) -> bool:
        """Return whether any part has had a loss that is a mean over labels."""
        return any(part["terms"] for part in self._parts)

    def add_part(self, loss: Tensor, fraction: float, sizes: Sequence[int], data: Any) -> None:
        """Record the denominators in a part's loss, which waits for the device.

        Call this before the backward pass, whose gradients show each term's factor.
        """
        data = data[0] if len(sizes) > 1 else data
        self._parts.append(
            _PartTerms(sizes=sizes, terms=[_describe_term(mean, fraction, data) for mean in means_over_labels(loss)])
        )

    def compare(self, group: ReplicaGroup) -> None:
        """Raise if a term's denominators are not in proportion to the parts' sizes. Collective."""
        with group.collective_scope():
            parts: list[_PartTerms] = [
                part for own in group.control.gather(self._parts) for part in own if part["terms"]
            ]
        term_counts = {len(part["terms"]) for part in parts}
        if len(term_counts) > 1 or all(map(_has_terms_for_each_sample, parts)):
            return
        for terms in zip(*(part["terms"] for part in parts), strict=True):
            if _is_weighted_wrongly(terms, parts):
                raise RefusalError(_explain(terms, [part["sizes"][0] for part in parts], has_others=term_counts != {1}))


def _has_terms_for_each_sample(part: _PartTerms) -> bool:
    # A loss for each sample, added up by hand, is a mean over samples whatever their lengths.
    samples = part["sizes"][0]
    return samples > 1 and len(part["terms"]) % samples == 0


def _is_weighted_wrongly(terms: Sequence[_LossTerm], parts: Sequence[_PartTerms]) -> bool:
    """Judge one term of the loss, given its value in each part."""
    tolerance, factors = terms[0]["tolerance"], [term["factor"] for term in terms]
    if not factors[0] or not _are_in_proportion(factors, [1] * len(terms), tolerance):
        return False  # the term does not count, or the function weights it by hand
    denominators = [term["denominator"] for term in terms]
    sizes_by_batch = zip(*(part["sizes"] for part in parts), strict=True)
    return not any(_are_in_proportion(denominators, sizes, tolerance) for sizes in sizes_by_batch)


def _describe_term(mean: MeanOverLabels, fraction: float, data: Any) -> _LossTerm:
    """Describe one term. A hook fills in its factor during the backward pass."""
    denominator, tolerance = float(mean.denominator), max(1e-4, 2 * torch.finfo(mean.denominator.dtype).eps)
    counts = [
        code for code, value in _counts_of_labels(mean, data) if math.isclose(value, denominator, rel_tol=tolerance)
    ]
    term = _LossTerm(denominator=denominator, tolerance=tolerance, factor=0.0, counts=counts)

    def record_factor(gradients: Sequence[Tensor | None]) -> None:
        term["factor"] = 0.0 if gradients[0] is None else float(gradients[0]) / fraction

    mean.node.register_prehook(record_factor)
    return term


def _counts_of_labels(mean: MeanOverLabels, data: Any) -> list[tuple[str, float]]:
    """List candidates for `count=`, as source code with its value, for the error message.

    Each tensor of the data is tried as the labels, and also shifted by one, as a language model takes them.
    """
    counts, ignored, weights = [], mean.ignore_index, mean.class_weights
    for path, tensor in named_tensors_in(data, "part"):
        if tensor.dtype != torch.int64 or tensor.layout != torch.strided or tensor.is_nested or not tensor.dim():
            continue
        for code, labels in ((path, tensor), (f"{path}[..., 1:]", tensor[..., 1:])):
            counted = labels[labels != ignored]
            if weights is None:
                counts.append((f"({code} != {ignored}).sum()", float(len(counted))))
            elif bool(((counted >= 0) & (counted < len(weights))).all()):
                total = float(weights.detach()[counted.to(weights.device)].sum())
                counts.append((f"class_weights[{code}[{code} != {ignored}]].sum()", total))
    return counts


def _are_in_proportion(values: Sequence[float], sizes: Sequence[int], tolerance: float) -> bool:
    ratios = [value / size for value, size in zip(values, sizes, strict=True)]
    return all(math.isclose(ratio, ratios[0], rel_tol=tolerance) for ratio in ratios)


def _explain(terms: Sequence[_LossTerm], sizes: Sequence[int], has_others: bool) -> str:
    divided_by, samples = (
        format_list([f"{term['denominator']:g}" for term in terms]),
        format_list(list(map(str, sizes))),
    )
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
