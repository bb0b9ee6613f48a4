"""Finds out which weights differ between the ranks, says why, and answers as the model's options ask."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.amp import GradScaler

from instep._engine.broadcast import new_models, optimizer_state
from instep._engine.drift import rounding
from instep._engine.drift.optimizer_rng import draws_of
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._protocol.decide import Decision
from instep._protocol.masks import NOTHING, ModelMask
from instep._tensors.kinds import has_values
from instep._transport.connect import Transport
from instep._utils.classes import all_instances
from instep._utils.errors import DriftError, counted, name_ranks, name_some, rank_table
from instep._utils.user_code import user_line


def look(group: ReplicaGroup, transport: Transport, decision: Decision) -> None:
    """Take one turn of the rolling check."""
    agreed, headers = group.agreed, decision.reduced.models
    for model, agreed_model, fields, work in zip(group.models, agreed.models, headers, decision.models, strict=True):
        samples, wanted, written = (
            model.checksums,
            agreed_model.owned - fields.absent,
            agreed_model.written | fields.drift.written,
        )
        if not work.is_watched:
            samples.clear()
            continue
        if fields.drift.checksum.differs or not samples.turns:
            samples.clear()
            _answer(group, transport, model, wanted.select(model.replica.names))
        elif not fields.drift.checksum_is_late:
            samples.note_equal(written)
        whole = written if agreed.drift.covers_written_weights else NOTHING
        stepped = fields.present & wanted & (fields.stepping or fields.produced)
        samples.take(model.replica.scan.parameters(), agreed_model.specs, wanted, whole, stepped)


def compare_written(group: ReplicaGroup, transport: Transport, decision: Decision) -> None:
    """Do so before a sharded step, whose owners would overwrite a difference before the rolling check found it."""
    headers, works = decision.reduced.models, decision.models
    for model, agreed_model, fields, work in zip(group.models, group.agreed.models, headers, works, strict=True):
        if (written := (agreed_model.written | fields.drift.written) & fields.stepping) and work.is_watched:
            _answer(group, transport, model, written.select(model.replica.names))


def heal_rounding(
    group: ReplicaGroup, transport: Transport, model: ManagedModel, names: list[str]
) -> dict[str, list[Any]]:
    """Compare these weights, and heal them if that is all that is wrong. Give those that still differ."""
    parameters = model.replica.named_parameters()
    differing = new_models.compare(group.control, {n: parameters[n] for n in names if has_values(parameters[n])})
    if not differing or _cause_in_steps(group, model, differing):
        return differing
    if not rounding.is_all(transport, [parameters[name] for name in differing]):
        return differing
    rounding.heal(transport, model, list(differing))
    return {}


def _answer(group: ReplicaGroup, transport: Transport, model: ManagedModel, names: list[str]) -> None:
    replica, control = model.replica, group.control
    if not (differing := heal_rounding(group, transport, model, names)):
        return
    text = explain(group, model, differing)
    if replica.options.on_drift == "raise":
        raise DriftError(text)
    if replica.options.on_drift == "warn":
        model.checksums.silence()
        group.warn_afterwards(f"{text}\nTraining goes on with replicas that differ.")
    else:
        new_models.copy_parameters(transport, replica, list(differing), {}, 0)
        optimizer_state.copy(group, transport, group.models, 0)
        group.warn_afterwards(
            f"{text}\nAll ranks now have rank {control.global_ranks[0]}'s weights and optimizer state."
        )


def _odd_ranks(sums: Sequence[Any]) -> list[int]:
    """Find the ranks outside the largest party. In a tie, the party of the lowest rank is the norm."""
    keys = [json.dumps(value) for value in sums]
    ((usual, _),) = Counter(keys).most_common(1)
    return [rank for rank, key in enumerate(keys) if key != usual]


def odd_table(ranks: Sequence[int], differing: Mapping[str, Sequence[Any]], lines: Mapping[int, str] = {}) -> str:
    odd: dict[int, list[str]] = {}
    for name, sums in differing.items():
        for rank in _odd_ranks(sums):
            odd.setdefault(ranks[rank], []).append(name)
    usual = [name for name in ranks if name not in odd]
    verdict = f"differs from {name_ranks(usual) if usual else 'the others'} in"
    return rank_table({rank: [f"{verdict} {name_some(names)}", lines.get(rank, "")] for rank, names in odd.items()})


def explain(group: ReplicaGroup, model: ManagedModel, differing: Mapping[str, Sequence[Any]]) -> str:
    control, steps = group.control, counted(group.agreed.steps, "optimizer step")
    table = odd_table(control.global_ranks, differing, control.gather_by_rank(user_line()))
    cause = _cause_in_steps(group, model, differing) or _differing_scales(group) or _cause(group, model, differing)
    return f"the ranks' copies of {model.replica.title} have drifted apart after {steps}.\n{table}\n{cause}"


_CURE = "instep.sync(model, optimizer) on every rank"


def _on_any_rank(group: ReplicaGroup, model: ManagedModel, mask: ModelMask, names: Collection[str]) -> str:
    own = [name for name in mask.select(model.replica.names) if name in names]
    return name_some(sorted({name for theirs in group.control.gather(own) for name in theirs}))


def _cause_in_steps(group: ReplicaGroup, model: ManagedModel, names: Collection[str]) -> str:
    """Name what will part the weights again at the next step, if anything is known to."""
    gather, parameters = group.control.gather_by_rank, model.replica.named_parameters()
    optimizers = optimizer_state.holding(group, (parameters[name] for name in names if name in parameters))
    kinds = gather(sorted({type(each).__name__ for each in optimizers}))
    apart = _on_any_rank(group, model, model.checksums.stepped_apart, names)
    if apart or len(set(map(tuple, kinds.values()))) > 1:
        table = rank_table({rank: [", ".join(own) or "none"] for rank, own in kinds.items()})
        detail = f": only some of them stepped {apart}." if apart else f" on these weights:\n{table}"
        return (
            f"The ranks stepped different optimizers{detail}\n"
            "Step the same ones on every rank, or broadcast the weights that a rank steps alone."
        )
    if settings := optimizer_state.differing_settings(group, [model]):
        return (
            f"Their optimizers' settings differ:\n{settings}\n"
            "Give all ranks the same learning rate and settings, and step schedulers on averaged values.\n"
            "After one rank has loaded a checkpoint, call instep.sync(model, optimizer, scheduler) on every rank."
        )
    draws = group.control.gather({type(each).__name__: draws_of(each) for each in optimizers})
    if drawing := [kind for kind, own in draws[0].items() if any(other.get(kind) != own for other in draws)]:
        return (
            f"{drawing[0]} draws random numbers in its step, and the ranks' generators differ.\n"
            "Step inside `with torch.random.fork_rng():`, after torch.manual_seed(step) there."
        )
    return ""


def _differing_scales(group: ReplicaGroup) -> str:
    scalers = (each for each in all_instances(GradScaler) if each.is_enabled())
    scales = group.control.gather_by_rank(", ".join(sorted(f"{each.get_scale():g}" for each in scalers)))
    if len(set(scales.values())) == 1:
        return ""
    table = rank_table({rank: [own or "none"] for rank, own in scales.items()})
    return (
        f"Their loss scales differ:\n{table}\n"
        "Build, load and update the GradScaler alike on every rank, or call instep.sync(model, optimizer, scaler)."
    )


def _cause(group: ReplicaGroup, model: ManagedModel, names: Collection[str]) -> str:
    replica, watch = model.replica, model.replica.weight_writes
    watch.observe(replica.scan.parameters())
    if not replica.named_parameters().keys() & set(names):
        return "Buffers change in a forward pass, and are copied at backward. Call instep.sync(model) now."
    if written := _on_any_rank(group, model, watch.written_in_backward, names):
        return (
            f"Something outside optimizer.step wrote {written} during backward, such as a hook that updates weights.\n"
            "A hook sees this rank's own gradient. Update the weights after backward() has returned."
        )
    if written := _on_any_rank(group, model, model.checksums.written | watch.written, names):
        return (
            f"Something outside optimizer.step wrote {written}. The usual causes:\n"
            f"  a checkpoint that one rank loaded, or initialisation from the first batch: call {_CURE} after it\n"
            "  Embedding(max_norm=...): leave that out, and renormalise all rows with weight.renorm_ after the step\n"
            "  an update in a gradient hook: update the weights after backward() has returned"
        )
    return (
        "Something changed a weight's or a gradient's .data, or optimizer state, on some ranks only, such as a\n"
        f"checkpoint that one rank loaded. Do it on every rank, or call {_CURE} after it.\n"
        "An optimizer that has a random generator of its own needs one seed for it on all ranks."
    )
