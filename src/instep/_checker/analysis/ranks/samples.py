"""Follows the samples: which reached which rank in an epoch, and how often."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from instep._checker.analysis.ranks import metric_reductions
from instep._checker.journal import Entry, Journals, Line, LoaderShard, Symptom, of_kind

_FEWEST_TWICE = 8


class FirstPass(NamedTuple):
    """One rank's first pass through one of the script's loops over a DataLoader."""

    shard: LoaderShard
    drawn: list[Entry]
    trains: bool
    following: Sequence[Entry]  # from its start to the next backward pass, or to the end
    steps_before: int
    held: metric_reductions.ScriptNumbers  # numbers that cannot have come from it


def _loops(entries: Sequence[Entry]) -> dict[Line, FirstPass]:
    trained, pending = set[Line](), set[Line]()
    for entry in entries:
        if entry["kind"] == "drawn" and entry["builds_graph"]:
            pending.add(entry["loop"])
        elif entry["kind"] == "backward":
            trained |= pending
        elif entry["kind"] == "pass":
            pending.discard(entry["line"])
    loops: dict[Line, FirstPass] = {}
    for position, entry in enumerate(entries):
        if shard := entry.get("shard"):
            drawn = [each for each in entries if each.get("loop") == shard.line]
            following = list(itertools.takewhile(lambda each: each["kind"] != "backward", entries[position:]))
            steps = sum(each["kind"] == "step" for each in entries[:position])
            held = set(entry["held"])
            if (end := position + len(following)) < len(entries):
                held.add(entries[end]["value"])  # the next loss may be reduced before its backward
            # A second pass over the same samples may give again what the first has left in a variable.
            is_a_repeat = any(_has_the_same_samples(shard, loop.shard) for loop in loops.values())
            loops[shard.line] = FirstPass(
                shard, drawn, shard.line in trained, following, steps, set() if is_a_repeat else held
            )
    return loops


def _has_the_same_samples(shard: LoaderShard, other: LoaderShard) -> bool:
    return shard.dataset == other.dataset and np.array_equal(shard.indices, other.indices)


def on_all_ranks(journals: Journals) -> list[list[FirstPass]]:
    """Return, for each loop that all ranks ran, their first passes."""
    ranks = [_loops(journals[rank]) for rank in sorted(journals)]
    return [[own[line] for own in ranks] for line in ranks[0] if all(line in own for own in ranks)]


def are_disjoint(loops: Sequence[FirstPass]) -> bool:
    """Say whether the ranks have disjoint shards of one dataset. A sampler pads with a few samples."""
    if len({loop.shard.dataset for loop in loops}) > 1 or loops[0].shard.dataset is None:
        return False
    everything = np.concatenate([np.unique(loop.shard.indices) for loop in loops])
    return len(everything) - len(np.unique(everything)) < len(loops)


def in_training(loops: Sequence[FirstPass], journals: Journals) -> Iterator[Symptom]:
    """Yield what is wrong with the ranks' shards in one training loop."""
    first, *others = shards = [loop.shard for loop in loops]
    is_one_dataset = first.dataset is not None and all(other.dataset == first.dataset for other in others)
    is_in_one_order = is_one_dataset and all(np.array_equal(other.indices, first.indices) for other in others)
    # For each field of the batches: what the ranks had in it, batch by batch.
    batches = zip(*([entry["fields"] for entry in loop.drawn] for loop in loops), strict=False)
    fields = zip(*(zip(*batch, strict=False) for batch in batches), strict=False)
    equal = [all(len(set(batch)) == 1 for batch in field) for field in fields if len(set(field)) >= 3]
    forwards = [entry for _, entry in of_kind(journals, "forward")]
    # A rank may load the whole batch and take its slice. Then the model gets another shape.
    fed = {excerpt.shape for entry in forwards for excerpt in entry["excerpts"]}
    is_fed = any(shape in fed for entry in loops[0].drawn for shape, _ in entry["fields"])
    are_the_same = any(equal) and (all(equal) or is_in_one_order)
    if first.sampler and (are_the_same or (is_in_one_order and first.holds_samples)):
        yield Symptom("one shard", first.sampler)
    elif is_fed and are_the_same:
        yield Symptom("same samples", forwards[0]["line"], detail="their loaders give them the same batches")
    elif is_fed and any(equal):
        yield Symptom("perhaps same samples", forwards[0]["line"], detail="a field of their batches is identical")
    if is_one_dataset and not is_in_one_order:
        yield from _by_indices(shards)
    elif first.dataset is None:
        yield from _by_contents(loops)


def _by_indices(shards: Sequence[LoaderShard]) -> Iterator[Symptom]:
    """Find shards of one dataset that overlap, or that together miss many samples."""
    first, own = shards[0], np.unique(shards[0].indices)
    draws_with_replacement = len(own) < len(first.indices) - len(shards)
    for other in () if draws_with_replacement else shards[1:]:
        shared = len(np.intersect1d(own, other.indices))
        if shared == len(first.offered) and first.holds_samples:
            yield Symptom("whole dataset", first.line)
        # Ranks with all in common may share one model's work on purpose.
        elif max(len(shards), 0.02 * len(own)) <= shared < len(own):
            pairs = zip(first.choices, other.choices, strict=False)
            kind, line, _ = next((mine for mine, theirs in pairs if mine != theirs), ("", first.line, 0))
            if kind:
                yield Symptom(f"overlap by {kind}", line, detail=f"{shared} of rank 0's {len(own)} samples")
    reached = len(np.unique(np.concatenate([shard.indices for shard in shards])))
    offered = len(np.unique(np.concatenate([shard.offered for shard in shards])))
    if first.sampler and reached <= 0.75 * offered:
        yield Symptom("never read", first.sampler, detail=f"{reached} of the {offered} samples")


def _by_contents(loops: Sequence[FirstPass]) -> Iterator[Symptom]:
    """Find samples of a stream that two workers or ranks both read. A stream has no indices, so digests are used.

    Its workers supply batches in rotation. One that repeats itself has too few distinct values to tell.
    """
    readers: dict[tuple[int, int], list[int]] = {}
    for rank, loop in enumerate(loops):
        for batch, entry in enumerate(loop.drawn):
            readers.setdefault((rank, batch % max(1, loop.shard.workers)), []).extend(entry["rows"])
    if any(len(set(rows)) < 0.98 * len(rows) for rows in readers.values()):
        return
    for (one, own), (other, theirs) in itertools.combinations(readers.items(), 2):
        if (twice := len(set(own) & set(theirs))) >= max(_FEWEST_TWICE, 0.1 * min(len(own), len(theirs))):
            if one[0] == other[0]:
                yield Symptom(
                    "each worker", loops[0].shard.loader, detail=f"{twice} of one worker's {len(own)} samples"
                )
            else:
                yield Symptom("whole dataset", loops[0].shard.line)


def _may_exchange_results(loops: Sequence[FirstPass]) -> bool:
    evaluated = {sum(len(entry["rows"]) for entry in loop.drawn) for loop in loops}
    return metric_reductions.may_carry_results(
        [loop.following for loop in loops], [loop.held for loop in loops], evaluated
    )


def unreduced_evaluation(everything: list[list[FirstPass]]) -> Symptom | None:
    """Find a pass in which the ranks shard samples that they do not train on, and never combine the results."""
    trained = [loops[0].shard for loops in everything if loops[0].trains]
    for loops in everything:
        shard = loops[0].shard
        is_trained_on = any(o.dataset == shard.dataset and np.isin(shard.indices, o.offered).any() for o in trained)
        if any(loop.trains for loop in loops) or is_trained_on or not loops[0].steps_before or not are_disjoint(loops):
            continue
        has_ended = all(any(entry["kind"] == "pass" for entry in loop.following) for loop in loops)
        has_stopped = any(entry.get("failed") for loop in loops for entry in loop.following)
        hands_on = any(entry.get("use") in ("write", "open") for entry in loops[-1].following)
        if has_ended and not (has_stopped or hands_on or _may_exchange_results(loops)):
            return Symptom("own shard", shard.line, detail=f"{len(shard.indices)} of the {len(shard.offered)} samples")
    return None
