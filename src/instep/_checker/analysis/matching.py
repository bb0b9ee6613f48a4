"""Lines up the ranks' optimizer steps, and the readings of each parameter in them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from instep._checker.journal import Entry, Journals, Reading, Summary, of_kind

Readings = dict[int, Reading]  # of one parameter, by rank
Key = tuple[str, tuple[int, ...]]  # of a parameter, with its peers


@dataclass
class Step:
    entries: dict[int, Entry]
    parameters: dict[Key, Readings]

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))

    @property
    def when(self) -> str:
        return f"step {self.first['number']}"


def any_of(readings: Readings) -> Reading:
    return next(iter(readings.values()))


def differ(summaries: Iterable[Summary | None]) -> bool:
    return len({summary and summary.digest for summary in summaries}) > 1


def matched(journals: Journals, without: set[str]) -> list[Step]:
    """A step's `optimizer` also tells after how many reductions it came, so a skipped step shifts no other."""
    seen: Counter[tuple[int, str]] = Counter()
    steps: dict[tuple[str, int], Step] = {}
    for rank, entry in of_kind(journals, "step"):
        seen[rank, entry["optimizer"]] += 1
        step = steps.setdefault((entry["optimizer"], seen[rank, entry["optimizer"]]), Step({}, {}))
        step.entries[rank] = entry
        for key, reading in entry["parameters"].items():
            if key not in without:
                step.parameters.setdefault((key, reading.peers), {})[rank] = reading
    kept = [step for step in steps.values() if step.parameters]
    return sorted(kept, key=lambda step: max(entry["number"] for entry in step.entries.values()))


def tensors_of_a_batch(journals: Journals) -> dict[str, str]:
    """The keys and names of what is optimised for one batch, as an adversarial perturbation is. Ranks differ there."""
    shapes = {excerpt.shape for _, entry in of_kind(journals, "forward") for excerpt in entry["excerpts"]}
    found = {}
    for entries in journals.values():
        steps = [entry["parameters"] for entry in entries if entry["kind"] == "step"]
        loose = {key: reading for step in steps for key, reading in step.items() if not reading.owner}
        for key, last in loose.items():
            if last.bare_shape in shapes or (last.generation and _is_made_for_each_outer_step(key, steps)):
                found[key] = last.name
    return found


def _is_made_for_each_outer_step(key: str, steps: Sequence[dict[str, Reading]]) -> bool:
    """Say whether other optimizers step after each tensor in this place, and never during its life."""
    turns = [turn for turn, _ in itertools.groupby(step[key].generation if key in step else None for step in steps)]
    lives = [turn for turn in turns if turn is not None]
    return len(lives) == len(set(lives)) and all(None in pair for pair in itertools.pairwise(turns))
