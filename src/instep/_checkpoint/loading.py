"""`instep.load`: rank 0 reads the file and loads it first. The others then receive models and optimizers in place."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, TypedDict

import torch

from instep._checkpoint import (
    background_save,
    checkpoint_file,
    dtensor_gradients,
    dtensor_state,
    gradients,
    mapping,
    metadata,
    stateful,
)
from instep._checkpoint.checkpoint_file import GRADIENTS_KEY, METADATA_KEY
from instep._checkpoint.incoming_state import IncomingState
from instep._checkpoint.job_ranks import JobRanks, all_ranks
from instep._engine.runtime import runtime
from instep._torch import rng
from instep._torch.autograd import disable_compile
from instep._utils.errors import ArgumentError, format_list, pluralise

_UNCHANGED = "Nothing has changed."


class _LoadPlan(TypedDict):
    """What rank 0 tells all ranks about the file."""

    ranks_with_diffs: dict[str, list[int]]  # for each name to load, the ranks whose state differs from rank 0's
    has_rng_per_rank: bool
    warnings: list[str]
    saved_world_size: int
    seed: int | None
    steps: int
    batches_made: int


@disable_compile
def load(path: str | os.PathLike[str], *, missing_ok: bool = False, **things: Any) -> dict[str, Any]:
    """Load a checkpoint that `instep.save` has written, on any number of ranks. Collective.

    Each thing that has a `state_dict` gets its saved state. The global generators and any saved gradients are restored
    too. The file is checked first, and after a failed check nothing has changed. An error is raised on every rank. See
    [checkpoints](../how-to/checkpoints.md).

    Args:
        path: A local path, or [a URL](../how-to/object-storage.md).
        missing_ok: Whether to go on if there is no file, as at the first start of a job.
        **things: What to load into, by the names that `save` got. Every name must be in the file. A plain value here is
            the default that comes back if there is no file.

    Returns:
        A dict of the file's plain values. With `missing_ok` and no file, it has the plain values among `things`.

    Raises:
        OSError: The file cannot be read. A URL's missing driver or bucket, or a refused login, raises even with
            `missing_ok`.
        ValueError: The file is damaged, lacks a name, or does not fit one of the things.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(4, 1).to(job.device))
        job.print(instep.load("new.pt", missing_ok=True, model=model, best=9.0))  # prints: {'best': 9.0}
        instep.save("new.pt", model=model, best=0.25)
        job.print(instep.load("new.pt", missing_ok=True, model=model, best=9.0))  # prints: {'best': 0.25}
        ```
    """
    path = checkpoint_file.check_arguments(path, things)
    return runtime.fault_tolerance.load(path, things, functools.partial(_load, path, missing_ok, things))


def _load(path: str, missing_ok: bool, things: dict[str, Any], content: dict[str, Any] | None) -> dict[str, Any]:
    """Load `content`, as a joining rank does, or the file if that is None."""
    things, failure = {name: stateful.as_stateful(thing) for name, thing in things.items()}, f"could not load {path}"
    with all_ranks("load", things) as ranks:
        background_save.wait(ranks)
        plan, sharded = None, {}
        with ranks.sharing_errors(failure, _UNCHANGED):
            # Refuse now what could not be saved, since the first save may be the one at pre-emption.
            sharded = _check_states(things)
            dtensor_gradients.watch_steps(things.values())
            if ranks.is_rank0 and (content := content or _read(path, list(things), missing_ok)) is not None:
                plan = _make_plan(content, things, ranks.world_size)
        if (plan := ranks.group.control.broadcast(plan, 0)) is None:
            return {name: value for name, value in things.items() if not stateful.has_state(value)}
        for warning in plan["warnings"]:
            ranks.group.warn_afterwards(warning)
        things = things | {GRADIENTS_KEY: gradients.GradientLoader(things)}
        content = content or {}
        shards: dict[str, dtensor_state.Shards] = {}
        if ranks.where(sharded):
            if GRADIENTS_KEY in plan["ranks_with_diffs"]:
                sharded[GRADIENTS_KEY] = things[GRADIENTS_KEY].layout()
            sharing_errors = functools.partial(ranks.sharing_errors, failure, _UNCHANGED)
            content, shards = dtensor_state.scatter(ranks, content, things, sharded, sharing_errors)
        values = _restore(ranks, content, shards, plan, things, failure)
        runtime.set_steps(plan["steps"])
        runtime.run.resume(plan["seed"], plan["steps"], plan["batches_made"])
        return {name: value for name, value in values.items() if not stateful.has_state(things.get(name))}


def _check_states(things: dict[str, Any]) -> dict[str, Any]:
    """Raise if a thing's state cannot be encoded. Return all the states if any is sharded as DTensors, or else none."""
    states = {name: dtensor_state.encode(stateful.local_state(thing), name)[0] for name, thing in things.items()}
    return states if dtensor_state.is_any_sharded(things, states) else {}


def _read(path: str, names: list[str], missing_ok: bool) -> dict[str, Any] | None:
    if (content := checkpoint_file.read(path)) is None:
        if not missing_ok:
            raise checkpoint_file.MissingFileError(
                "there is no such file.\nPass missing_ok=True to start afresh without it."
            )
        return None
    metadata.check(content)
    if missing := [name for name in names if name not in content]:
        present = [name for name in content if name not in (METADATA_KEY, GRADIENTS_KEY)]
        raise ArgumentError(
            f"it has no {format_list(missing)}, only {format_list(present) or 'the generators'}.\n"
            "Use the names that instep.save got."
        )
    return content


def _make_plan(content: dict[str, Any], things: dict[str, Any], world_size: int) -> _LoadPlan:
    saved = content[METADATA_KEY]
    names = list(dict.fromkeys([*things, *saved["values"]]))
    stateful_names = [name for name in content if name not in (METADATA_KEY, GRADIENTS_KEY, *saved["values"])]
    if GRADIENTS_KEY in content and gradients.should_restore(stateful_names, things):
        names.append(GRADIENTS_KEY)
    diffs, warnings = saved.get("others", {}), []
    ranks_with_diffs = {name: [rank for rank, diff in diffs.items() if name in diff] for name in names}
    if saved["ranks"] != world_size:
        for name in names:
            if not all(diffs[rank][name]["is_a_copy"] for rank in ranks_with_diffs[name]):
                warnings.append(_refuse_or_warn_of_diffs(name, things.get(name), saved["ranks"], world_size))
        ranks_with_diffs = {name: [] for name in names}
    return _LoadPlan(
        ranks_with_diffs=ranks_with_diffs,
        has_rng_per_rank=saved["ranks"] == world_size and len(saved["generators"]) > 1,
        warnings=warnings,
        saved_world_size=saved["ranks"],
        seed=saved["seed"],
        steps=saved["steps"],
        batches_made=saved.get("batches_made", 0),
    )


def _refuse_or_warn_of_diffs(name: str, thing: Any, saved_size: int, world_size: int) -> str:
    """Refuse per-rank state that was saved at another world size. For a plain value, return a warning instead."""
    if name == GRADIENTS_KEY:
        raise ArgumentError(
            f"it has gradients that are each rank's own, from {pluralise(saved_size, 'rank')}, and this job "
            f"has {world_size}.\nResume on {saved_size}, and save again after optimizer.step()."
        )
    problem = (
        f"{name} differed between the {pluralise(saved_size, 'rank')} that saved it, and this job has {world_size}"
    )
    if stateful.has_state(thing) or stateful.is_bare_parameter(thing):
        raise ArgumentError(
            f"{problem}.\nResume on {saved_size}. Or leave {name} out, so that it starts afresh. To give "
            f"all ranks rank 0's after that, use torch.load(path)[{name!r}]."
        )
    return f"{problem}. Every rank gets rank 0's."


def _restore(
    ranks: JobRanks,
    content: dict[str, Any],
    shards: dict[str, dtensor_state.Shards],
    plan: _LoadPlan,
    things: dict[str, Any],
    failure: str,
) -> dict[str, Any]:
    """Send out and load all states, and return the decoded values. A failure is undone, except in the last phase."""
    seeds_differ = bool(ranks.where(ranks.group.control.broadcast(torch.initial_seed(), 0) != torch.initial_seed()))
    rng_state = _receive_rng_state(ranks, content, plan["has_rng_per_rank"])
    incoming = {
        name: IncomingState(ranks, content, name, things.get(name), ranks_with_diffs, shards.get(name, {}))
        for name, ranks_with_diffs in plan["ranks_with_diffs"].items()
    }
    # Only rank 0 keeps a backup of these. So the other ranks load them last, when nothing else can fail.
    in_place = [name for name, each in incoming.items() if not ranks.where(not each.fits_in_place())]
    received = {name: each.receive(in_place=False) for name, each in incoming.items() if name not in in_place}
    values = {}
    with contextlib.ExitStack() as undo:
        with ranks.sharing_errors(failure, _UNCHANGED):
            undo.callback(rng.make_restorer())
            for name, each in incoming.items():
                if name in received or ranks.is_rank0:
                    undo.callback(stateful.back_up(things.get(name)))
                    values[name] = each.load(*received[name]) if name in received else each.load_on_rank0()
        undo.pop_all()
    received = {name: incoming[name].receive(in_place=True) for name in in_place}
    with ranks.sharing_errors(failure, "The ranks are loaded only in part."):
        if not ranks.is_rank0:
            for name in in_place:
                incoming[name].load(*received[name])
        rng.set_state(rng_state)
        if seeds_differ and plan["saved_world_size"] != ranks.world_size:  # the script wants each rank's own numbers
            rng.seed_from("resumed", ranks.group.control.rank, rng_state["torch"])
    return values


def _receive_rng_state(ranks: JobRanks, content: dict[str, Any], is_per_rank: bool) -> Any:
    """Return this rank's saved RNG state, or else rank 0's."""
    states = mapping.copied(content[METADATA_KEY]["generators"]) if ranks.is_rank0 else [None] * ranks.world_size
    own = ranks.broadcast(states[0]).deliver()
    for rank in ranks.own_pairs(range(ranks.world_size if is_per_rank else 0)):
        sent = ranks.send(0, rank, states[rank]).deliver()
        own = own if ranks.is_rank0 else sent
    return own
