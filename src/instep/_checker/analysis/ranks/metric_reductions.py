"""Tells whether the ranks exchange anything that an evaluation may have given them.

A reduction is of something else if each of its numbers was there before the evaluation: in a variable of its
rank, perhaps divided by a count. Whatever cannot be traced like that counts as the evaluation's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from instep._checker.journal import Entry

ScriptNumbers = set[float]  # the numbers in a rank's variables
_ROUNDING = 1e-6  # of a few operations in float32


def may_carry_results(following: Sequence[Sequence[Entry]], held: Sequence[ScriptNumbers], evaluated: set[int]) -> bool:
    """Say whether a collective after an evaluation may carry its results.

    The sequences have an item for each rank. `evaluated` has the numbers of samples that the ranks evaluated.
    """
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


def _was_held(column: Sequence[float], held: Sequence[ScriptNumbers]) -> bool:
    """Say whether each rank's number in `column` was in its variables before the evaluation."""
    if not all(number and math.isfinite(number) for number in column):
        return False
    settings = set.intersection(*held)
    if len(set(column)) == 1 and column[0] in settings:
        return True
    # Settings, and their quotients, give many a round number. So only what a rank has measured itself can match.
    return all(_is_a_quotient(number, own - settings, own, len(held)) for number, own in zip(column, held, strict=True))


def _is_a_quotient(number: float, measures: ScriptNumbers, held: ScriptNumbers, world_size: int) -> bool:
    """Say whether `number` is one of the `measures`, perhaps divided by a count that the rank holds."""
    # A loop's index is one short of its count, and a script may divide by the number of ranks before it sums.
    counts = held | {value + 1 for value in held} | {1}
    counts |= {count * world_size for count in counts}
    ratios = (measure / number for measure in measures)
    return any(_is_a_count(ratio) and round(ratio) in counts for ratio in ratios)


def _is_a_count(ratio: float) -> bool:
    return 0.5 < ratio < math.inf and math.isclose(ratio, round(ratio), rel_tol=_ROUNDING)
