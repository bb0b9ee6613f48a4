"""Finds out which weights differ between the ranks, says why, and answers as the model's options ask."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from instep._base.errors import DriftError, counted, name_ranks, name_some, rank_table
from instep._base.source import user_line
from instep._protocol import decide
from instep._protocol.decide import Decision
from instep._protocol.masks import NOTHING, ModelMask
from instep._sync.group import Group
from instep._sync.member import Member
from instep._sync.transfer import new_models, optimizer_state
from instep._transport.connect import Transport


def look(group: Group, transport: Transport, decision: Decision) -> None:
    """Take one turn of the rolling check."""
    agreed, votes = group.agreed, decision.tally.votes
    for member, model, vote, work in zip(group.members, agreed.models, votes, decision.works, strict=True):
        samples, wanted, written = member.samples, model.owned - vote.absent, model.written | vote.written
        if not work.is_watched:
            samples.clear()
        elif vote.checksum.disputed:
            samples.clear()
            _answer(group, transport, member, wanted.select(member.replica.names))
        else:
            if not vote.sample_late:
                samples.note_equal(written)
            whole = written if decide.sums_written_weights(agreed) else NOTHING
            samples.take(member.replica.scan.parameters(), model.specs, wanted, whole, agreed.drift_turn)


def compare_written(group: Group, transport: Transport, decision: Decision) -> None:
    """Do so before a sharded step, whose owners would overwrite a difference before the rolling check found it."""
    votes, works = decision.tally.votes, decision.works
    for member, model, vote, work in zip(group.members, group.agreed.models, votes, works, strict=True):
        if (written := (model.written | vote.written) & vote.held) and work.is_watched:
            _answer(group, transport, member, written.select(member.replica.names))


def _answer(group: Group, transport: Transport, member: Member, names: list[str]) -> None:
    replica, control = member.replica, group.control
    parameters = replica.named_parameters()
    differing = new_models.compare(control, {name: parameters[name] for name in names})
    if not differing:
        return
    text = explain(group, member, differing)
    if replica.options.on_drift == "raise":
        raise DriftError(text)
    if replica.options.on_drift == "warn":
        member.samples.silence()
        group.warn_afterwards(f"{text}\nTraining goes on with replicas that differ.")
    else:
        new_models.copy_parameters(transport, replica, list(differing), {}, 0)
        optimizer_state.copy(group, transport, group.members, 0)
        group.warn_afterwards(f"{text}\nAll ranks now have rank {control.names[0]}'s weights and optimizer state.")


def _odd_ranks(sums: Sequence[Any]) -> list[int]:
    """Find the ranks outside the largest party. In a tie, the party of the lowest rank is the norm."""
    keys = [json.dumps(value) for value in sums]
    ((usual, _),) = Counter(keys).most_common(1)
    return [rank for rank, key in enumerate(keys) if key != usual]


def explain(group: Group, member: Member, differing: Mapping[str, Sequence[Any]]) -> str:
    control, replica = group.control, member.replica
    odd: dict[int, list[str]] = {}
    for name, sums in differing.items():
        for rank in _odd_ranks(sums):
            odd.setdefault(control.names[rank], []).append(name)
    usual = [name for name in control.names if name not in odd]
    verdict = f"differs from {name_ranks(usual) if usual else 'the others'} in"
    lines, steps = control.gather_by_name(user_line()), counted(group.agreed.steps, "optimizer step")
    table = rank_table({rank: [f"{verdict} {name_some(names)}", lines[rank]] for rank, names in odd.items()})
    text = f"the ranks' copies of {replica.title} have drifted apart after {steps}.\n{table}\n"
    return text + _cause(group, member, differing.keys())


_CURE = "instep.sync(model, optimizer) on every rank"


def _cause(group: Group, member: Member, names: Collection[str]) -> str:
    replica, samples, gather = member.replica, member.samples, group.control.gather_by_name
    parameters = replica.named_parameters()
    replica.write_watch.observe(replica.scan.parameters())

    def on_any_rank(mask: ModelMask) -> str:
        own = [name for name in mask.select(replica.names) if name in names]
        return name_some(sorted({name for theirs in gather(own).values() for name in theirs}))

    kinds = gather(optimizer_state.kinds_holding(group, (parameters[name] for name in names if name in parameters)))
    apart = on_any_rank(samples.stepped_apart)
    if apart or len(set(map(tuple, kinds.values()))) > 1:
        table = rank_table({rank: [", ".join(own) or "none"] for rank, own in kinds.items()})
        detail = f": only some of them stepped {apart}." if apart else f" on these weights:\n{table}"
        return (
            f"The ranks stepped different optimizers{detail}\n"
            "Step the same ones on every rank, or broadcast the weights that a rank steps alone."
        )
    if settings := optimizer_state.differing_settings(group, [member]):
        return (
            f"Their optimizers' settings differ:\n{settings}\n"
            "Give all ranks the same learning rate and settings, and step schedulers on averaged values.\n"
            "After one rank has loaded a checkpoint, call instep.sync(model, optimizer, scheduler) on every rank."
        )
    if not parameters.keys() & set(names):
        return "Buffers change in a forward pass, and are copied at backward. Call instep.sync(model) now."
    if written := on_any_rank(replica.write_watch.written_in_backward):
        return (
            f"Something outside optimizer.step wrote {written} during backward, such as a hook that updates weights.\n"
            "A hook sees this rank's own gradient. Update the weights after backward() has returned."
        )
    if written := on_any_rank(samples.written | replica.write_watch.written):
        return (
            f"Something outside optimizer.step wrote {written}. The usual causes:\n"
            f"  a checkpoint that one rank loaded, or initialisation from the first batch: call {_CURE} after it\n"
            "  Embedding(max_norm=...): leave that out, and renormalise all rows with weight.renorm_ after the step\n"
            "  an update in a gradient hook: update the weights after backward() has returned"
        )
    return (
        "Something changed a weight's or a gradient's .data, or optimizer state, on some ranks only, such as a\n"
        f"checkpoint that one rank loaded. Do it on every rank, or call {_CURE} after it."
    )
