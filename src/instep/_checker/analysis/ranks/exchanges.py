"""Tells whether the ranks exchange anything that an evaluation may have given them.

A reduction is of something else if each of its numbers was there before the evaluation: in one variable on all
ranks, perhaps divided by a count. Whatever cannot be traced like that counts as the evaluation's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from instep._checker.journal import Entry

Held = Mapping[str, float]  # a rank's numbers, by the paths of their variables
_ROUNDING = 1e-6  # of a few operations in float32


def may_carry_results(following: Sequence[Sequence[Entry]], held: Sequence[Held], evaluated: set[int]) -> bool:
    """The sequences have an item for each rank. `evaluated` has the numbers of samples that the ranks went through."""
    calls = [[entry for entry in entries if _is_an_exchange(entry)] for entries in following]
    if not any(calls):
        return False
    sent = [[entry["numbers"] for entry in own] for own in calls]
    if len({tuple(map(len, own)) for own in sent}) > 1 or not all(sent[0]):
        return True
    columns = list(zip(*([number for numbers in own for number in numbers] for own in sent), strict=True))
    alike = [column[0] for column in columns if len(set(column)) == 1]
    # What is equal on all ranks may match a variable by chance, as an accuracy of 1 does.
    if len(alike) == len(columns) or any(number <= 1 or number in evaluated for number in alike):
        return True
    return not all(_was_held(column, held) for column in columns)


def _is_an_exchange(entry: Entry) -> bool:
    return entry["kind"] == "collective" and any(word in entry["call"] for word in ("reduce", "gather"))


def _was_held(column: Sequence[float], held: Sequence[Held]) -> bool:
    if not all(number and math.isfinite(number) for number in column):
        return False
    variables = {tuple(own[path] for own in held) for path in held[0] if all(path in own for own in held)}
    # A loop's index is one short of its count, and a script may divide by the number of ranks before it sums.
    counts = variables | {tuple(value + 1 for value in values) for values in variables} | {(1.0,) * len(held)}
    counts |= {tuple(value * len(held) for value in values) for values in counts}
    for values in variables:
        ratios = [value / number for value, number in zip(values, column, strict=True)]
        if all(map(_is_a_count, ratios)):
            divisor = tuple(map(round, ratios))
            # One constant over another gives many a round number, so only a rank's own measure may be divided.
            if set(divisor) == {1} or (divisor in counts and len(set(values)) > 1):
                return True
    return False


def _is_a_count(ratio: float) -> bool:
    return 0.5 < ratio < math.inf and math.isclose(ratio, round(ratio), rel_tol=_ROUNDING)
