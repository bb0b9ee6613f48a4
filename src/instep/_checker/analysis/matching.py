"""Lines up the ranks' optimizer steps, and the snapshots of each parameter in them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from instep._checker.journal import Entry, Journals, ParameterSnapshot, TensorSummary, of_kind

Snapshots = dict[int, ParameterSnapshot]  # of one parameter, by rank
Key = tuple[str, tuple[int, ...]]  # of a parameter, with its peers


@dataclass
class MatchedStep:
    """One optimizer step, on all ranks that took it."""

    entries: dict[int, Entry]
    parameters: dict[Key, Snapshots]

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))

    @property
    def when(self) -> str:
        return f"step {self.first['number']}"


def any_of(snapshots: Snapshots) -> ParameterSnapshot:
    return next(iter(snapshots.values()))


def differ(summaries: Iterable[TensorSummary | None]) -> bool:
    return len({summary and summary.digest for summary in summaries}) > 1


def matched(journals: Journals, without: set[str]) -> list[MatchedStep]:
    """Return the steps in order, without the parameters that have the given keys.

    A step's `optimizer` also tells after how many reductions it came, so a skipped step shifts no other.
    """
    seen: Counter[tuple[int, str]] = Counter()
    steps: dict[tuple[str, int], MatchedStep] = {}
    for rank, entry in of_kind(journals, "step"):
        seen[rank, entry["optimizer"]] += 1
        step = steps.setdefault((entry["optimizer"], seen[rank, entry["optimizer"]]), MatchedStep({}, {}))
        step.entries[rank] = entry
        for key, snapshot in entry["parameters"].items():
            if key not in without:
                step.parameters.setdefault((key, snapshot.peers), {})[rank] = snapshot
    kept = [step for step in steps.values() if step.parameters]
    return sorted(kept, key=lambda step: max(entry["number"] for entry in step.entries.values()))


def tensors_of_a_batch(journals: Journals) -> dict[str, str]:
    """Return the keys and names of tensors that are optimised for one batch, such as a perturbation.

    The ranks rightly differ in those.
    """
    shapes = {excerpt.shape for _, entry in of_kind(journals, "forward") for excerpt in entry["excerpts"]}
    found = {}
    for entries in journals.values():
        steps = [entry["parameters"] for entry in entries if entry["kind"] == "step"]
        unwrapped = {key: snapshot for step in steps for key, snapshot in step.items() if not snapshot.owner}
        for key, last in unwrapped.items():
            if last.bare_shape in shapes or (last.generation and _is_made_for_each_outer_step(key, steps)):
                found[key] = last.name
    return found


def _is_made_for_each_outer_step(key: str, steps: Sequence[dict[str, ParameterSnapshot]]) -> bool:
    """Say whether other optimizers step after each tensor in this place, and never during its life."""
    runs = [
        generation
        for generation, _ in itertools.groupby(step[key].generation if key in step else None for step in steps)
    ]
    lives = [generation for generation in runs if generation is not None]
    return len(lives) == len(set(lives)) and all(None in pair for pair in itertools.pairwise(runs))
