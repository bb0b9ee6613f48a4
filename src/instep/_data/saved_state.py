"""Reads a saved state of `Batches`, of version 1 or 2, and refuses one that does not fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from instep._data.layout import BatchSizes
from instep._utils.errors import ArgumentError

SETTINGS = ("dataset_size", "batch_size", "shuffle", "drop_last", "seed")
SavedState = Mapping[str, Any]


def check_format(state: SavedState) -> None:
    if not isinstance(state, Mapping) or not {"version", "epoch", "batch", *SETTINGS} <= state.keys():
        raise ArgumentError("this is no state of instep.Batches.\nPass what its state_dict() returned.")
    if state["version"] not in (1, 2):
        raise ArgumentError(f"this state of instep.Batches has version {state['version']}.\nUse a newer instep.")


def batch_sizes_of(state: SavedState) -> BatchSizes:
    """Return the batch sizes of the epoch in which the state was saved."""
    return BatchSizes(tuple(map(tuple, state.get("sizes", [(0, state["batch_size"])]))))


def _length_of_an_epoch(state: SavedState) -> int:
    return batch_sizes_of(state).batches_for(state["dataset_size"], state["drop_last"])


def is_at_end(state: SavedState) -> bool:
    """Say whether the state was saved after an epoch's last batch. For a sampler or a stream, that cannot be told."""
    return "source" not in state and bool(state["batch"] >= _length_of_an_epoch(state))


def check_same_settings(state: SavedState, own: Mapping[str, Any]) -> None:
    """Raise if a state from mid-epoch has other settings than `own`. Between two epochs, any may change."""
    if not state["batch"] or is_at_end(state):
        return
    for name, now in own.items():
        if (was := state.get(name, "dataset" if name == "source" else None)) != now:
            raise ArgumentError(
                f"the batches' state was saved in mid-epoch with {name}={was}, but it is {now} now.\n"
                f"Restore that, or leave the state out and set batches.epoch = {state['epoch']}."
            )


def step_of(state: SavedState) -> int | None:
    """Return the state's step. If it has none, compute it from the epochs' lengths, or else return None."""
    if "step" in state:
        return int(state["step"])
    if not state["epoch"]:
        return int(state["batch"])
    if "source" in state or "sizes" in state:
        return None
    return int(state["epoch"] * _length_of_an_epoch(state) + state["batch"])
