"""`load`. Rank 0 reads the file and tries it first. The others then take models and optimizers in place."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep._checkpoint import (
    background_save,
    checkpoint_file,
    gradients,
    metadata,
    per_rank,
    sharded_state,
    stateful,
    together,
)
from instep._checkpoint.checkpoint_file import GRADIENTS, RESERVED
from instep._checkpoint.together import Ranks
from instep._engine.collectives import copier
from instep._engine.runtime import runtime
from instep._engine.sharding.shard import shard_of
from instep._tensors import plain
from instep._torch import rng
from instep._torch.autograd import untraced
from instep._torch.optim import parameters_of
from instep._utils.errors import ArgumentError, counted, name_some

_UNCHANGED = "Nothing has changed."


@untraced
def load(path: str | os.PathLike[str], *, missing_ok: bool = False, **things: Any) -> dict[str, Any]:
    """Give each thing its saved state, restore the generators, and return the file's plain values. Collective.

    A plain value among the things is what comes back if there is no file. After a failed check nothing has changed.
    """
    path = together.checked_path(path, things)
    return runtime.fault_tolerance.load(path, things, functools.partial(_load, path, missing_ok, things))


def _load(path: str, missing_ok: bool, given: dict[str, Any], content: dict[str, Any] | None) -> dict[str, Any]:
    """Any `content` stands for the file."""
    given, failure = {name: stateful.adapted(thing) for name, thing in given.items()}, f"could not load {path}"
    with together.meeting("load", given) as ranks:
        background_save.wait(ranks)
        summary = None
        with ranks.sharing_errors(failure, _UNCHANGED):
            for name, thing in given.items():  # the first save may be the one at pre-emption
                plain.encode(stateful.own_state(thing), name)
            if ranks.is_first and (content := content or _read(path, list(given), missing_ok)) is not None:
                summary = _summarise(content, given, ranks.group.control.size)
        if (summary := ranks.group.control.broadcast(summary, 0)) is None:
            return {name: value for name, value in given.items() if not stateful.has_state(value)}
        for warning in summary["warnings"]:
            ranks.group.warn_afterwards(warning)
        given = given | {GRADIENTS: gradients.Restored(given)}
        values = _restore(ranks, content or {}, summary, given, failure)
        runtime.set_steps(summary["steps"])
        runtime.run.resume(summary["seed"], summary["steps"], summary["batches_made"])
        return {name: value for name, value in values.items() if not stateful.has_state(given.get(name))}


def _read(path: str, names: list[str], missing_ok: bool) -> dict[str, Any] | None:
    if (content := checkpoint_file.read(path)) is None:
        if not missing_ok:
            raise checkpoint_file.MissingFileError(
                "there is no such file.\nPass missing_ok=True to start afresh without it."
            )
        return None
    metadata.check(content)
    if lacking := [name for name in names if name not in content]:
        held = [name for name in content if name not in (RESERVED, GRADIENTS)]
        raise ArgumentError(
            f"it has no {name_some(lacking)}, only {name_some(held) or 'the generators'}.\n"
            "Use the names that instep.save got."
        )
    return content


def _summarise(content: dict[str, Any], given: dict[str, Any], size: int) -> dict[str, Any]:
    """Give what all ranks need to know of the file, and leave in it only the other ranks' state that applies."""
    about = content[RESERVED]
    names = list(dict.fromkeys([*given, *about["values"]]))
    states = [name for name in content if name not in (RESERVED, GRADIENTS, *about["values"])]
    if GRADIENTS in content and gradients.are_wanted(states, given):
        names.append(GRADIENTS)
    others, warnings = about.setdefault("others", {}), []
    holders = {name: [rank for rank, own in others.items() if name in own] for name in names}
    if about["ranks"] != size:
        for name in filter(holders.__getitem__, names):
            fault = (
                f"{name} differed between the {counted(about['ranks'], 'rank')} that saved it, and this job has {size}"
            )
            if all(others[rank][name]["is_a_copy"] for rank in holders[name]):
                continue
            if name == GRADIENTS:
                raise ArgumentError(
                    f"it has gradients that are each rank's own, from {counted(about['ranks'], 'rank')}, and this job "
                    f"has {size}.\nResume on {about['ranks']}, and save again after optimizer.step()."
                )
            if stateful.has_state(given.get(name)) or stateful.is_trained(given.get(name)):
                raise ArgumentError(
                    f"{fault}.\nResume on {about['ranks']}. Or leave {name} out, so that it starts afresh. To give "
                    f"all ranks rank 0's after that, use torch.load(path)[{name!r}]."
                )
            warnings.append(f"{fault}. Every rank gets rank 0's.")
        holders = {name: [] for name in names}
    has_streams = about["ranks"] == size and len(about["generators"]) > 1
    facts = {key: about[key] for key in ("ranks", "seed", "steps")} | {"batches_made": about.get("batches_made", 0)}
    return facts | {"holders": holders, "warnings": warnings, "has_streams": has_streams}


class _Incoming:
    """One thing's state on its way to this rank. Making it sends only outlines."""

    def __init__(self, ranks: Ranks, content: dict[str, Any], name: str, thing: Any, holders: list[int]) -> None:
        self._ranks, self._name, self._thing = ranks, name, thing
        about = content.get(RESERVED, {})
        state: Any = content.get(name)
        recipe = about.get("recipes", {}).get(name)
        entries = {rank: own.get(name) for rank, own in about.get("others", {}).items()}
        self._spread = None
        if shard_of(thing) and not holders and (numbers := ranks.from_first(_numbers_in(state)).deliver()):
            self._spread, wanted = sharded_state.choose_share(thing, *numbers)
            holders = list(range(1, ranks.group.control.size))
            wishes = {rank: ranks.parcel(rank, 0, wanted).deliver() for rank in ranks.partners(holders)}
            if ranks.is_first:
                shares = {rank: {n: state["state"][n] for n in each} for rank, each in (wishes | {0: wanted}).items()}
                entries = {rank: {"pieces": {("state",): share}, "recipe": recipe} for rank, share in shares.items()}
                state = state | {"state": {}}
        self._first = per_rank.applied(state, entries[0]["pieces"]) if 0 in entries else state, recipe
        self._common = ranks.from_first((state, recipe))
        self._own = [ranks.parcel(0, rank, entries.get(rank)) for rank in ranks.partners(holders)]

    def _outline(self) -> Any:
        state, _ = self._common.outline
        return per_rank.applied(state, self._own[0].outline["pieces"]) if self._own else state

    def fits_in_place(self) -> bool:
        """Say whether this rank's thing is laid out as the saved one, so that loading it will not fail."""
        if self._ranks.is_first:
            return isinstance(self._thing, nn.Module | Optimizer)
        with contextlib.suppress(Exception):  # the attempt to load it will say what is wrong
            outline, own = self._outline(), stateful.own_state(self._thing)
            if isinstance(self._thing, nn.Module):
                shapes = [{key: getattr(v, "shape", None) for key, v in each.items()} for each in (outline, own)]
                return shapes[0] == shapes[1]
            sizes = [[len(group["params"]) for group in each["param_groups"]] for each in (outline, own)]
            return isinstance(self._thing, Optimizer) and sizes[0] == sizes[1]
        return False

    def receive(self, in_place: bool) -> tuple[Any, plain.Recipe]:
        into = self._room() if in_place and not self._ranks.is_first else None
        state, recipe = self._common.deliver((into, None))
        for parcel in self._own:
            paths = () if self._ranks.is_first else parcel.outline["pieces"]
            entry = parcel.deliver({"pieces": {path: per_rank.at(into, path) for path in paths}})
            if not self._ranks.is_first:
                state, recipe = per_rank.applied(state, entry["pieces"]), entry["recipe"]
        return self._first if self._ranks.is_first else (state, recipe)

    def _room(self) -> Any:
        """Give the tensors that are to take the state. An optimizer's new ones are made where their parameters are."""
        own = stateful.own_state(self._thing)
        if not isinstance(self._thing, Optimizer) or not isinstance(own.get("state"), dict):
            return own
        outline, room = self._outline(), {}
        numbers = [number for group in outline["param_groups"] for number in group["params"]]
        for number, parameter in zip(numbers, parameters_of(self._thing), strict=True):
            blanks, old = outline["state"].get(number, {}), own["state"].pop(number, {})
            if not blanks:
                old.clear()  # its memory may be needed for another parameter's
            alike = {key for key, blank in blanks.items() if copier.is_dense(blank) and blank.shape == parameter.shape}
            if parameter.dim():  # otherwise a count of steps, which belongs on the CPU, looks like such a tensor
                room[number] = old | {
                    key: torch.empty_like(parameter, dtype=blanks[key].dtype) for key in alike - set(old)
                }
        return {"state": room}

    def set(self, state: Any, recipe: plain.Recipe) -> Any:
        value = plain.decode(state, recipe, stateful.own_state(self._thing) if recipe else None)
        stateful.set_state(self._name, self._thing, value)
        if self._spread is not None and (shard := shard_of(self._thing)):
            shard.note_new_state(self._spread)
        return self._thing if stateful.is_trained(self._thing) else value

    def set_on_first(self) -> Any:
        return self.set(*self._first)


def _numbers_in(state: Any) -> tuple[list[int], list[int]] | None:
    """Give the numbers of an optimizer's parameters, and those that have state. It is None for any other state."""
    with contextlib.suppress(TypeError, KeyError, IndexError):
        return [number for group in state["param_groups"] for number in group["params"]], list(state["state"])
    return None


def _restore(
    ranks: Ranks, content: dict[str, Any], summary: dict[str, Any], given: dict[str, Any], failure: str
) -> dict[str, Any]:
    has_own_stream = bool(ranks.where(ranks.group.control.broadcast(torch.initial_seed(), 0) != torch.initial_seed()))
    stream = _own_generators(ranks, content, summary["has_streams"])
    incoming = {name: _Incoming(ranks, content, name, given.get(name), own) for name, own in summary["holders"].items()}
    # No rank but the first keeps a copy of these. So they come last, when nothing else can fail.
    in_place = [name for name, each in incoming.items() if not ranks.where(not each.fits_in_place())]
    received = {name: each.receive(in_place=False) for name, each in incoming.items() if name not in in_place}
    values = {}
    with contextlib.ExitStack() as undo:
        with ranks.sharing_errors(failure, _UNCHANGED):
            undo.callback(rng.keep())
            for name, each in incoming.items():
                if name in received or ranks.is_first:
                    undo.callback(stateful.keep(given.get(name)))
                    values[name] = each.set(*received[name]) if name in received else each.set_on_first()
        undo.pop_all()
    received = {name: incoming[name].receive(in_place=True) for name in in_place}
    with ranks.sharing_errors(failure, "The ranks are loaded only in part."):
        if not ranks.is_first:
            for name in in_place:
                incoming[name].set(*received[name])
        rng.set_state(stream)
        if has_own_stream and summary["ranks"] != ranks.group.control.size:
            rng.seed_from("resumed", ranks.group.control.rank, stream["torch"])
    return values


def _own_generators(ranks: Ranks, content: dict[str, Any], has_streams: bool) -> Any:
    states = content[RESERVED]["generators"] if ranks.is_first else [None] * ranks.group.control.size
    own = ranks.from_first(states[0]).deliver()
    for rank in ranks.partners(range(ranks.group.control.size if has_streams else 0)):
        sent = ranks.parcel(0, rank, states[rank]).deliver()
        own = own if ranks.is_first else sent
    return own
