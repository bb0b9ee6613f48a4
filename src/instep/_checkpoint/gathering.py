"""Gathers a checkpoint's content on rank 0: that rank's own state, and whatever differs from it on the others."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from instep._checkpoint import checkpoint_file, dtensor_state, rank_diffs, sharded_state
from instep._checkpoint.checkpoint_file import FORMER_FILE_IS_WHOLE, GRADIENTS_KEY, METADATA_KEY
from instep._checkpoint.job_ranks import JobRanks
from instep._checkpoint.stateful import as_stateful, has_state, is_sharded
from instep._data.batches import Batches
from instep._data.sampler import DistributedSampler
from instep._engine.broadcast.whole_models import combine_buffers, heal_rounding
from instep._engine.runtime import runtime
from instep._tensors.dense import is_dense
from instep._tensors.pytree import tree_leaves
from instep._tensors.serialization import Encoded, weights_only
from instep._torch import rng
from instep._utils.errors import DriftError, format_list, format_ranks

Content = dict[str, Any]
# What differs on one rank, by the things' names. An entry has the `pieces`, that rank's `recipe`, and `is_a_copy`,
# which says that rank 0's state may stand in for it when the run resumes on another number of ranks.
RankDiff = dict[str, dict[str, Any]]


def reconcile_and_gather(ranks: JobRanks, things: dict[str, Any], failure: str, heals_rounding: bool) -> Content | None:
    """Bring the ranks' models to one state, and return a checkpoint's content on rank 0. Collective.

    This changes the live models. Buffers with a rule are combined, as at a step. With `heals_rounding`, weights that
    differ by rounding alone are made equal, and the state is gathered again. The content holds the live tensors.
    """
    for group in runtime.groups:
        combine_buffers(group)
    try:
        return _gather_content(ranks, things, failure)
    except DriftError:
        if not heals_rounding:
            raise
        for group in runtime.groups:
            heal_rounding(group)
        return reconcile_and_gather(ranks, things, failure, heals_rounding=False)


def _gather_content(ranks: JobRanks, things: dict[str, Any], failure: str) -> Content | None:
    things = {name: as_stateful(thing) for name, thing in things.items()}
    try:
        on_rank0_only = {name for name in sorted(things) if _consolidate(ranks, things[name], name, failure)}
        # Any rank's state of instep's sampler serves all ranks.
        on_rank0_only |= {name for name, thing in things.items() if isinstance(thing, DistributedSampler)}
        states, own_diff = _read_and_compare(ranks, things, on_rank0_only, failure)
        weights_differ = _check_for_drift(ranks, own_diff, failure)
        sharded = [name for name, (state, _) in states.items() if dtensor_state.has_dtensors(state)]
        if ranks.where(sharded):
            fulls = dtensor_state.gather(ranks, {name: states[name][0] for name in sharded}, own_diff, failure)
            states |= {name: (state, states[name][1]) for name, state in fulls.items()}
        _mark_copies(own_diff, weights_differ)
        diffs = {rank: ranks.send(rank, 0, own_diff).deliver() for rank in ranks.own_pairs(ranks.where(own_diff))}
        return _lay_out(things, states, diffs, sharded, ranks.world_size) if ranks.is_rank0 else None
    finally:
        sharded_state.forget_consolidated(things.values())


def _consolidate(ranks: JobRanks, thing: Any, name: str, failure: str) -> bool:
    """Gather a state that is sharded over the ranks, and say whether only rank 0 then has it."""
    if isinstance(thing, Batches):
        thing._gather_positions(name)
    if not is_sharded(thing):
        return False
    if not (optimizers := sharded_state.optimizers_in(thing)):  # torch's ZeroRedundancyOptimizer
        thing.consolidate_state_dict(0)
        return True
    with ranks.sharing_errors(failure, FORMER_FILE_IS_WHOLE):
        for optimizer in optimizers:  # a shard that cannot be encoded must not fail in the middle of the transfer
            weights_only.encode(sharded_state.local_state_dict(optimizer), name)
    # The ranks of a smaller process group may have another model than rank 0, and so each keeps its group's state.
    is_one_group = not ranks.where(not all(sharded_state.spans_job(each, ranks.group) for each in optimizers))
    for optimizer in optimizers:
        sharded_state.consolidate(optimizer, to=0 if is_one_group else None)
    return is_one_group


def _read_and_compare(
    ranks: JobRanks, things: dict[str, Any], on_rank0_only: set[str], failure: str
) -> tuple[dict[str, Encoded], RankDiff]:
    """Return this rank's states, with its RNG state under `RESERVED`, and how they differ from rank 0's."""
    with ranks.sharing_errors(failure, FORMER_FILE_IS_WHOLE):
        states = {
            name: dtensor_state.encode(thing.state_dict() if has_state(thing) else thing, name)
            for name, thing in things.items()
            if ranks.is_rank0 or name not in on_rank0_only
        }
        states[METADATA_KEY] = rng.get_state(), None
        compared = [name for name in states if name not in on_rank0_only and ranks.world_size > 1]
        digests = {name: rank_diffs.digests(states[name][0]) for name in compared}
    rank0_digests = ranks.broadcast(digests).deliver()
    diff = {}
    for name in compared:
        state, recipe = states[name]
        if pieces := rank_diffs.differing_pieces(state, digests[name], rank0_digests[name]):
            diff[name] = {"pieces": pieces, "recipe": recipe}
    return states, diff


def _check_for_drift(ranks: JobRanks, diff: RankDiff, failure: str) -> bool:
    """Say whether replicated weights differ on any rank. That raises, unless their models may drift, and then warns."""
    # Weights are recognised by their memory, since they can be anywhere in any thing's state.
    replicated = {
        parameter.data_ptr(): (name, replica)
        for replica in runtime.replicas()
        for name, parameter in replica.named_parameters().items()
        if is_dense(parameter) and parameter.numel()
    }
    leaves = tree_leaves([entry["pieces"] for entry in diff.values() if () not in entry["pieces"]])
    drifted = [replicated[each.data_ptr()] for each in leaves if is_dense(each) and each.data_ptr() in replicated]
    if not (drifted_ranks := ranks.where(drifted)):
        return False
    may_drift = all(
        replica.options.on_drift != "raise" or replica.options.replicas_may_differ or replica.trains_locally
        for _, replica in drifted
    )
    names, may_drift = ranks.group.control.broadcast([[name for name, _ in drifted], may_drift], drifted_ranks[0])
    problem = f"the weights on {format_ranks(drifted_ranks)} differ from rank 0's in {format_list(names)}"
    if not may_drift:
        raise DriftError(
            f"{failure}: {problem}.\nSomething changed them outside a step, and not alike on all ranks. If rank 0's "
            f"are right, call instep.sync(model) first. {FORMER_FILE_IS_WHOLE}"
        )
    ranks.group.warn_afterwards(f"{problem}. The checkpoint's top level has rank 0's, and each rank gets its own back.")
    return True


def _mark_copies(diff: RankDiff, weights_differ: bool) -> None:
    """Set `is_a_copy` in each entry. Rank 0's buffers may stand in for another rank's, as they do in training."""
    buffers = (buffer for replica in runtime.replicas() for buffer in replica.scan.buffers().values())
    addresses = {buffer.data_ptr() for buffer in buffers if is_dense(buffer)}
    for entry in diff.values():
        pieces = entry["pieces"].values()
        entry["is_a_copy"] = weights_differ or all(
            isinstance(piece, Tensor) and piece.data_ptr() in addresses for piece in pieces
        )


def _lay_out(
    things: dict[str, Any], states: dict[str, Encoded], diffs: dict[int, RankDiff], sharded: list[str], world_size: int
) -> Content:
    """Arrange rank 0's states and the other ranks' differences in the file's format."""
    rank0_rng, _ = states.pop(METADATA_KEY)
    rng_diffs = {rank: diff.pop(METADATA_KEY)["pieces"] for rank, diff in diffs.items() if METADATA_KEY in diff}
    ranks_with_rngs = range(world_size if rng_diffs else 1)
    metadata: dict[str, Any] = {
        "version": checkpoint_file.VERSION if GRADIENTS_KEY in things else 2,
        "values": [name for name, thing in things.items() if not has_state(thing)],
        "generators": [rank_diffs.with_pieces(rank0_rng, rng_diffs.get(rank, {})) for rank in ranks_with_rngs],
        "ranks": world_size,
        "seed": runtime.run.seed,
        "steps": runtime.steps,
    }
    optional = {
        "recipes": {name: recipe for name, (_, recipe) in states.items() if recipe},
        "batches_made": runtime.run.batches_made(runtime.steps),
        "others": {rank: diff for rank, diff in diffs.items() if diff},
        "sharded": sharded,  # the things that had DTensors
    }
    metadata |= {key: value for key, value in optional.items() if value}
    return {name: state for name, (state, _) in states.items()} | {METADATA_KEY: metadata}
