"""Runs the drift check. If the checksums differ, it compares the weights in full, and acts as `on_drift` asks.

A difference that is no larger than rounding, and has no known cause, is repaired with rank 0's weights. Every function
here that takes a group is collective.
"""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._engine.broadcast import new_models, optimizer_state
from instep._engine.drift import causes
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._protocol.decide import Decision
from instep._protocol.masks import NOTHING
from instep._tensors.kinds import has_values
from instep._tensors.tolerance import has_rounding_tolerance, rounding_tolerances
from instep._transport.connect import Transport
from instep._utils.errors import DriftError, format_list, format_ranks, pluralise, rank_table
from instep._utils.user_code import user_line

Differing = Mapping[str, Sequence[Any]]  # for each tensor that differs between the ranks, every rank's checksum


def check(group: ReplicaGroup, transport: Transport, decision: Decision) -> None:
    """Act on the checksums that the headers have just compared, and start each model's next one if it is due."""
    rows = zip(group.models, group.agreed.models, decision.reduced.models, decision.models, strict=True)
    starts_checksum = group.agreed.drift.starts_checksum
    for model, agreed_model, header, work in rows:
        checksums = model.checksums
        if not work.is_watched:
            checksums.drop_pending()
            continue
        checked, written = agreed_model.owned - header.absent, agreed_model.written | header.drift.written
        if header.drift.checksum.differs or not checksums.checks:
            checksums.drop_pending()
            _compare_in_full(group, transport, model, checked.select(model.replica.names))
        elif not header.drift.checksum_is_late:
            checksums.after_match(written)
        stepped = header.present & checked & (header.stepping or header.produced)
        if checksums.count_check(agreed_model.specs, stepped, starts_checksum):
            checksums.start_checksum(model.replica.scan.parameters(), checked, written if starts_checksum else NOTHING)


def compare_written(group: ReplicaGroup, transport: Transport, decision: Decision) -> None:
    """Compare the weights that were written outside a step, before a sharded optimizer steps them.

    Their owners would overwrite a difference before the rolling checksums found it.
    """
    rows = zip(group.models, group.agreed.models, decision.reduced.models, decision.models, strict=True)
    for model, agreed_model, header, work in rows:
        if (written := (agreed_model.written | header.drift.written) & header.stepping) and work.is_watched:
            _compare_in_full(group, transport, model, written.select(model.replica.names))


def _compare_in_full(group: ReplicaGroup, transport: Transport, model: ManagedModel, names: list[str]) -> None:
    """Compare the weights of these names. If they differ by more than rounding, raise, warn or heal."""
    replica = model.replica
    if not (differing := heal_rounding(group, transport, model, names)):
        return
    text = explain(group, model, differing)
    if replica.options.on_drift == "raise":
        raise DriftError(text)
    if replica.options.on_drift == "warn":
        model.checksums.silenced = True
        group.warn_afterwards(f"{text}\nTraining goes on with replicas that differ.")
    else:
        new_models.broadcast_parameters(transport, replica, list(differing), {}, 0)
        optimizer_state.broadcast(group, transport, group.models, 0)
        source = group.control.global_ranks[0]
        group.warn_afterwards(f"{text}\nAll ranks now have rank {source}'s weights and optimizer state.")


def heal_rounding(
    group: ReplicaGroup, transport: Transport, model: ManagedModel, names: list[str]
) -> dict[str, list[Any]]:
    """Compare the weights of these names, and return those that differ, each with every rank's checksum.

    If they differ by rounding alone, copy rank 0's to all ranks instead, and return none.
    """
    parameters = model.replica.named_parameters()
    readable = {name: parameters[name] for name in names if has_values(parameters[name])}
    differing = new_models.differing_tensors(group.control, readable)
    if not differing or causes.in_optimizers(group, model, differing):
        return differing
    if not _differ_only_by_rounding(transport, [parameters[name] for name in differing]):
        return differing
    new_models.broadcast_parameters(transport, model.replica, list(differing), {}, 0)
    model.checksums.rounding_repairs += 1
    count = model.checksums.rounding_repairs
    if count.bit_count() == 1 and transport.control.rank == 0:  # at the first, second, fourth time, and so on
        logging.getLogger("instep").warning(
            "instep: the ranks' copies of %s differed by rounding in %s. All now have rank %d's.%s",
            model.replica.title,
            format_list(list(differing)),
            transport.control.global_ranks[0],
            f" That has happened {count} times." if count > 1 else "",
        )
    return {}


def _differ_only_by_rounding(transport: Transport, weights: Sequence[Tensor]) -> bool:
    """Say whether every rank's weights are within rounding of rank 0's. Collective."""
    if not all(transport.control.gather(all(map(has_rounding_tolerance, weights)))):
        return False
    is_close = True
    for weight, tolerance in zip(weights, rounding_tolerances(weights), strict=True):
        of_rank_0 = weight.detach().clone(memory_format=torch.contiguous_format)
        transport.data.broadcast([of_rank_0], 0)
        is_close &= torch.allclose(weight.detach(), of_rank_0, rtol=0, atol=tolerance, equal_nan=True)
    return all(transport.control.gather(is_close))


def explain(group: ReplicaGroup, model: ManagedModel, differing: Differing) -> str:
    """Return the text of a `DriftError`: which ranks differ in which tensors, the likely cause, and its fix."""
    control, steps = group.control, pluralise(group.agreed.steps, "optimizer step")
    table = outlier_table(control.global_ranks, differing, control.gather_by_rank(user_line()))
    cause = causes.most_likely(group, model, differing)
    return f"the ranks' copies of {model.replica.title} have drifted apart after {steps}.\n{table}\n{cause}"


def outlier_table(ranks: Sequence[int], differing: Differing, lines: Mapping[int, str] = {}) -> str:
    """Return a table of the ranks that differ from the majority, with their tensors and their source `lines`."""
    outliers: dict[int, list[str]] = {}
    for name, checksums in differing.items():
        keys = [json.dumps(value) for value in checksums]
        ((majority, _),) = Counter(keys).most_common(1)  # in a tie, the lowest rank's
        for rank, key in zip(ranks, keys, strict=True):
            if key != majority:
                outliers.setdefault(rank, []).append(name)
    others = [rank for rank in ranks if rank not in outliers]
    prefix = f"differs from {format_ranks(others) if others else 'the others'} in"
    return rank_table(
        {rank: [f"{prefix} {format_list(names)}", lines.get(rank, "")] for rank, names in outliers.items()}
    )
