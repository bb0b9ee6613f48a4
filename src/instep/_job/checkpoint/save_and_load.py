"""`save` and `load`. Rank 0 alone uses the file, and what fails on one rank is raised on all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from instep._api import group_of, unwrapped
from instep._base.errors import ArgumentError, ArgumentTypeError, InstepError, first_line, name_ranks, name_some
from instep._job.checkpoint import checkpoint_file, sharded_state
from instep._job.checkpoint.checkpoint_file import RESERVED, VERSION
from instep._runtime import Group, Kind, copier, runtime, shard_of
from instep._tensors import nests
from instep._tensors.kinds import is_lazy
from instep._torch import generators
from instep._torch.autograd import untraced


class _FileError(InstepError, OSError):
    pass


class _MissingFileError(InstepError, FileNotFoundError):
    pass


_KINDS = {kind.__name__: kind for kind in (InstepError, ArgumentError, _FileError, _MissingFileError)}


@untraced
def save(path: str | os.PathLike[str], **things: Any) -> None:
    """Write each thing's `state_dict`, or the value itself, and the generators' state. Collective.

    The former file stays whole until the new one is.
    """
    path = _checked(path, things)
    with _meeting("save", things) as group:
        control = group.control
        for thing in things.values():
            if hasattr(thing, "consolidate_state_dict"):  # torch's ZeroRedundancyOptimizer
                thing.consolidate_state_dict(0)
        gathered = {name: _gather(group, name, thing, path) for name, thing in things.items() if shard_of(thing)}
        states = control.gather(generators.state())
        own = {
            "version": VERSION,
            "values": [name for name, thing in things.items() if not _has_state(thing)],
            "generators": states[:1] if states.count(states[0]) == len(states) else states,
            "ranks": control.size,
            "seed": runtime.run.seed,
            "steps": runtime.steps,
        }
        with _on_all_ranks(group, f"could not save {path}", "Any former file is whole."):
            if control.rank == 0:
                content = {name: gathered.get(name) or _state_of(thing) for name, thing in things.items()}
                checkpoint_file.write(path, content | {RESERVED: own})


@untraced
def load(path: str | os.PathLike[str], *, missing_ok: bool = False, **things: Any) -> dict[str, Any]:
    """Give each thing its saved state, restore the generators, and return the file's plain values. Collective.

    A plain value among the things is what comes back if there is no file. After an error nothing has changed.
    """
    path = _checked(path, things)
    stateful = {name: _inner(thing) for name, thing in things.items() if _has_state(thing)}
    with _meeting("load", things) as group:
        found, failure = None, f"could not load {path}"
        with _on_all_ranks(group, failure, "Nothing has changed."):
            if group.control.rank == 0:
                found = _read(path, list(things), missing_ok)
        content: dict[str, Any] | None = copier.Parcel(
            copier.to_all(group.meet_at(Kind.JOB, "load").transport, 0), found
        ).deliver()
        if content is None:
            return {name: value for name, value in things.items() if name not in stateful}
        own = content.pop(RESERVED)
        has_own_stream = len(set(group.control.gather(torch.initial_seed()))) > 1
        with contextlib.ExitStack() as undo:
            with _on_all_ranks(group, failure, "Nothing has changed."):
                undo.callback(generators.keep())
                for name, thing in stateful.items():
                    undo.callback(_keep(thing))
                    _load_one(name, thing, content.pop(name))
                _restore_generators(group, own, has_own_stream)
            undo.pop_all()
        runtime.set_steps(own["steps"])
        if own["seed"] is not None:
            runtime.run.seed = own["seed"]
        return content


def _checked(path: object, things: dict[str, Any]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is a {type(path).__name__}.\nPass the file's name first, then model=model.")
    if reserved := sorted(things.keys() & {RESERVED, "missing_ok"}):
        raise ArgumentError(f"the name {reserved[0]} is reserved.\nChoose another.")
    return os.fsdecode(path)


@contextlib.contextmanager
def _meeting(verb: str, things: dict[str, Any]) -> Iterator[Group]:
    if runtime.parts.latest is not None:
        raise InstepError(
            f"instep.{verb} was called inside the loop over a batch's parts, where a run cannot resume.\n"
            "Call it after that loop and the optimizer's step."
        )
    with runtime.between_backwards(verb):
        group, doing = group_of(None), f"instep.{verb} of {', '.join(sorted(things)) or 'nothing'}"
        with group.operation():
            group.meet_at(Kind.JOB, doing, doing)
            yield group


@contextlib.contextmanager
def _on_all_ranks(group: Group, failure: str, outcome: str) -> Iterator[None]:
    """Surrounds work that is local, and raises any rank's error on every rank."""
    cause, report = None, None
    try:
        yield
    except Exception as error:
        cause, report = error, _in_words(error)
    reports = {rank: own for rank, own in group.control.gather_by_name(report).items() if own}
    if reports:
        kind, text = reports[min(reports)]
        raise _KINDS[kind](f"{name_ranks(reports)} {failure}: {text} {outcome}") from cause


def _in_words(error: Exception) -> tuple[str, str]:
    if isinstance(error, InstepError):
        return type(error).__name__ if type(error) in _KINDS.values() else InstepError.__name__, str(error)
    if isinstance(error, OSError):
        return _FileError.__name__, f"{error}.\nCheck the folder, its permissions and the free space."
    return InstepError.__name__, f"{first_line(error)}.\nThat rank's traceback shows where."


def _has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and not isinstance(thing, type)


def _inner(thing: Any) -> Any:
    """So that a compiled or wrapped model has the plain model's keys."""
    return unwrapped(thing, "save") if isinstance(thing, nn.Module) else thing


def _state_of(thing: Any) -> Any:
    return nests.mapped(_plain, _inner(thing).state_dict() if _has_state(thing) else thing)


def _gather(group: Group, name: str, optimizer: Any, path: str) -> dict[str, Any] | None:
    with _on_all_ranks(group, f"could not save {path}", "Any former file is whole."):
        part = nests.mapped(_plain, sharded_state.part_on_host(optimizer))
        checkpoint_file.refuse_objects({name: nests.mapped(lambda v: None if type(v) is Tensor else v, part)})
    return sharded_state.gather(optimizer, part)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _read(path: str, names: list[str], missing_ok: bool) -> dict[str, Any] | None:
    try:
        content = checkpoint_file.read(path)
    except FileNotFoundError:
        if missing_ok:
            return None
        raise _MissingFileError("there is no such file.\nPass missing_ok=True to start afresh without it.") from None
    if lacking := [name for name in names if name not in content]:
        held = [name for name in content if name != RESERVED]
        raise ArgumentError(
            f"it has no {name_some(lacking)}, only {name_some(held) or 'the generators'}.\n"
            "Use the names that instep.save got."
        )
    return {name: content[name] for name in (*names, *content[RESERVED]["values"], RESERVED)}


def _keep(thing: Any) -> Callable[[], object]:
    """Gives the call that puts its state back. The copy is on the host, since devices are full."""

    def copy(value: Any) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) and not is_lazy(value) else value

    if shard_of(thing):
        return sharded_state.keep(thing)
    if hasattr(thing, "consolidate_state_dict"):  # its state is spread over the ranks
        return lambda: None
    before = nests.mapped(copy, thing.state_dict())

    def put_back() -> None:
        with contextlib.suppress(Exception):  # the first error says more
            thing.load_state_dict(before)

    return put_back


def _load_one(name: str, thing: Any, state: Any) -> None:
    try:
        sharded_state.load(thing, state) if shard_of(thing) else thing.load_state_dict(state)
    except InstepError:
        raise
    except Exception as error:
        raise ArgumentError(
            f"{name} does not fit this {type(thing).__name__} ({type(error).__name__}: {str(error)[:600]}).\n"
            "Build it as it was when it was saved, or leave it out."
        ) from error


def _restore_generators(group: Group, own: dict[str, Any], has_own_stream: bool) -> None:
    """On another number of ranks, those that have streams of their own get new ones."""
    control, states = group.control, own["generators"]
    is_same_job = own["ranks"] == control.size
    generators.set_state(states[control.rank if is_same_job and len(states) > 1 else 0])
    if has_own_stream and not is_same_job:
        generators.seed_from("resumed", control.rank, states[0]["torch"])
