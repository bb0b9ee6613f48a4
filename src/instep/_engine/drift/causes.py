"""Finds the likely cause of a drift, and words it with its fix for the error message. All of this is collective."""

from __future__ import annotations

from collections.abc import Collection

from torch.amp import GradScaler

from instep._engine.broadcast import optimizer_state
from instep._engine.drift import optimizer_rng
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._protocol.masks import ModelMask
from instep._utils.classes import all_instances
from instep._utils.errors import format_list, rank_table

_FIX = "instep.sync(model, optimizer) on every rank"


def most_likely(group: ReplicaGroup, model: ManagedModel, names: Collection[str]) -> str:
    """Describe why the tensors of these names differ between the ranks."""
    return in_optimizers(group, model, names) or _in_loss_scales(group) or _in_writes(group, model, names)


def in_optimizers(group: ReplicaGroup, model: ManagedModel, names: Collection[str]) -> str:
    """Describe how the ranks' optimizers differ, if they do. That would make the weights diverge at every step."""
    gather, parameters = group.control.gather_by_rank, model.replica.named_parameters()
    optimizers = optimizer_state.optimizers_holding(group, (parameters[name] for name in names if name in parameters))
    kinds = gather(sorted({type(each).__name__ for each in optimizers}))
    stepped_by_some = _names_on_any_rank(group, model, model.checksums.stepped_by_some, names)
    if stepped_by_some or len(set(map(tuple, kinds.values()))) > 1:
        table = rank_table({rank: [", ".join(own) or "none"] for rank, own in kinds.items()})
        detail = (
            f": only some of them stepped {stepped_by_some}." if stepped_by_some else f" on these weights:\n{table}"
        )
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
    draws = group.control.gather({type(each).__name__: optimizer_rng.states_drawn_from(each) for each in optimizers})
    if drawing := [kind for kind, own in draws[0].items() if any(other.get(kind) != own for other in draws)]:
        return (
            f"{drawing[0]} draws random numbers in its step, and the ranks' generators differ.\n"
            "Step inside `with torch.random.fork_rng():`, after torch.manual_seed(step) there."
        )
    return ""


def _in_loss_scales(group: ReplicaGroup) -> str:
    """Describe how the scales of the ranks' `GradScaler`s differ, if they do."""
    scalers = (each for each in all_instances(GradScaler) if each.is_enabled())
    scales = group.control.gather_by_rank(", ".join(sorted(f"{each.get_scale():g}" for each in scalers)))
    if len(set(scales.values())) == 1:
        return ""
    table = rank_table({rank: [own or "none"] for rank, own in scales.items()})
    return (
        f"Their loss scales differ:\n{table}\n"
        "Build, load and update the GradScaler alike on every rank, or call instep.sync(model, optimizer, scaler)."
    )


def _in_writes(group: ReplicaGroup, model: ManagedModel, names: Collection[str]) -> str:
    """Describe the writes that version counters have shown, or else the kinds of write that they cannot show."""
    replica, writes = model.replica, model.replica.weight_writes
    writes.observe(replica.scan.parameters())
    if not replica.named_parameters().keys() & set(names):
        return "Buffers change in a forward pass, and are copied at backward. Call instep.sync(model) now."
    if written := _names_on_any_rank(group, model, writes.written_in_backward, names):
        return (
            f"Something outside optimizer.step wrote {written} during backward, such as a hook that updates weights.\n"
            "A hook sees this rank's own gradient. Update the weights after backward() has returned."
        )
    if written := _names_on_any_rank(group, model, model.checksums.written | writes.written, names):
        return (
            f"Something outside optimizer.step wrote {written}. The usual causes:\n"
            f"  a checkpoint that one rank loaded, or initialisation from the first batch: call {_FIX} after it\n"
            "  Embedding(max_norm=...): leave that out, and renormalise all rows with weight.renorm_ after the step\n"
            "  an update in a gradient hook: update the weights after backward() has returned"
        )
    return (
        "Something changed a weight's or a gradient's .data, or optimizer state, on some ranks only, such as a\n"
        f"checkpoint that one rank loaded. Do it on every rank, or call {_FIX} after it.\n"
        "An optimizer that has a random generator of its own needs one seed for it on all ranks."
    )


def _names_on_any_rank(group: ReplicaGroup, model: ManagedModel, mask: ModelMask, names: Collection[str]) -> str:
    """List, for a message, those of `names` that are in the `mask` of any rank."""
    own = [name for name in mask.select(model.replica.names) if name in names]
    return format_list(sorted({name for of_rank in group.control.gather(own) for name in of_rank}))
