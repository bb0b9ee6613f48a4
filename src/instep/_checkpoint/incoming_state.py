"""Sends one thing's saved state from rank 0, which has read the checkpoint, to the ranks that load it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep._checkpoint import dtensor_state, mapping, rank_diffs, sharded_state, stateful
from instep._checkpoint.checkpoint_file import METADATA_KEY
from instep._checkpoint.job_ranks import JobRanks
from instep._engine.sharding.shard import shard_of
from instep._tensors.dense import is_dense
from instep._tensors.serialization import Encoded, Recipe, weights_only
from instep._torch.optim import parameters_of


class IncomingState:
    """One thing's state on its way to this rank: rank 0's state, and the pieces that differ for this rank.

    The constructor is collective, and sends only the state's layout. `content` is empty except on rank 0.
    `shards` are the DTensors of the state, which have arrived already.
    """

    def __init__(
        self,
        ranks: JobRanks,
        content: dict[str, Any],
        name: str,
        thing: Any,
        ranks_with_diffs: list[int],
        shards: dtensor_state.Shards,
    ) -> None:
        self._ranks, self._name, self._thing, self._shards = ranks, name, thing, shards
        metadata = content.get(METADATA_KEY, {})
        state: Any = content.get(name)
        recipe = metadata.get("recipes", {}).get(name)
        diffs = {rank: diff.get(name) for rank, diff in metadata.get("others", {}).items()}
        self._sharded_parameters = None
        if shard_of(thing) and not ranks_with_diffs and (indices := ranks.broadcast(_indices_in(state)).deliver()):
            # Each rank asks for its shard of a sharded optimizer's state, and gets it as its difference from nothing.
            self._sharded_parameters, wanted = sharded_state.choose_shard(thing, *indices)
            ranks_with_diffs = list(range(1, ranks.world_size))
            requests = {rank: ranks.send(rank, 0, wanted).deliver() for rank in ranks.own_pairs(ranks_with_diffs)}
            if ranks.is_rank0:
                diffs = {rank: _shard_as_diff(state, recipe, each) for rank, each in (requests | {0: wanted}).items()}
                state = state | {"state": {}}
        self._on_rank0 = rank_diffs.with_pieces(state, diffs[0]["pieces"]) if 0 in diffs else state, recipe
        self._common = ranks.broadcast((state, recipe))
        self._diffs = [ranks.send(0, rank, diffs.get(rank)) for rank in ranks.own_pairs(ranks_with_diffs)]

    def _meta_state(self) -> Any:
        """On a rank other than 0, return the state that will arrive, with meta tensors."""
        state, _ = self._common.meta_tree
        return rank_diffs.with_pieces(state, self._diffs[0].meta_tree["pieces"]) if self._diffs else state

    def fits_in_place(self) -> bool:
        """Say whether the thing is a model or an optimizer that is laid out as the saved one, so it will load."""
        if self._shards:
            return False
        if self._ranks.is_rank0:
            return isinstance(self._thing, nn.Module | Optimizer)
        with contextlib.suppress(Exception):  # the attempt to load it will say what is wrong
            saved, own = self._meta_state(), stateful.local_state(self._thing)
            if isinstance(self._thing, nn.Module):
                return _shapes(saved) == _shapes(own)
            return isinstance(self._thing, Optimizer) and _group_sizes(saved) == _group_sizes(own)
        return False

    def receive(self, in_place: bool) -> Encoded:
        """Return this rank's state. With `in_place`, it arrives in the thing's own tensors. Collective."""
        if self._ranks.is_rank0:
            for each in (self._common, *self._diffs):
                each.deliver(after_chunk=mapping.release_pages)
            return self._on_rank0
        into = self._destination() if in_place else None
        state, recipe = self._common.deliver((into, None))
        for each in self._diffs:
            diff = each.deliver(
                {"pieces": {path: rank_diffs.piece_at(into, path) for path in each.meta_tree["pieces"]}}
            )
            state, recipe = rank_diffs.with_pieces(state, diff["pieces"]), diff["recipe"]
        return state, recipe

    def _destination(self) -> Any:
        """Return the tree of tensors to receive into. An optimizer's new ones are made beside their parameters."""
        own = stateful.local_state(self._thing)
        if not isinstance(self._thing, Optimizer) or not isinstance(own.get("state"), dict):
            return own
        saved, destination = self._meta_state(), {}
        for index, parameter in zip(sharded_state.parameter_indices(saved), parameters_of(self._thing), strict=True):
            metas, old = saved["state"].get(index, {}), own["state"].pop(index, {})
            if not metas:
                old.clear()  # its memory may be needed for another parameter's state
            if parameter.dim():  # otherwise a count of steps, which belongs on the CPU, would have the same shape
                destination[index] = old | {
                    key: torch.empty_like(parameter, dtype=meta.dtype)
                    for key, meta in metas.items()
                    if key not in old and is_dense(meta) and meta.shape == parameter.shape
                }
        return {"state": destination}

    def load(self, state: Any, recipe: Recipe) -> Any:
        """Decode the state and give it to the thing. Return the thing that took it, or else the decoded value."""
        state = dtensor_state.with_leaves(mapping.copied(state) if self._ranks.is_rank0 else state, self._shards)
        value = weights_only.decode(state, recipe, stateful.local_state(self._thing) if recipe else None)
        stateful.set_state(self._name, self._thing, value)
        if self._sharded_parameters is not None and (shard := shard_of(self._thing)):
            shard.after_state_replaced(self._sharded_parameters)
        return self._thing if stateful.has_state(self._thing) or stateful.is_bare_parameter(self._thing) else value

    def load_on_rank0(self) -> Any:
        """Like `load`, but before the state has been sent."""
        return self.load(*self._on_rank0)


def _indices_in(state: Any) -> tuple[list[int], list[int]] | None:
    """Return the indices of an optimizer's parameters, and of those that have state. For any other state, None."""
    with contextlib.suppress(TypeError, KeyError, IndexError):
        return sharded_state.parameter_indices(state), list(state["state"])
    return None


def _shard_as_diff(state: Any, recipe: Recipe, indices: list[int]) -> dict[str, Any]:
    return {"pieces": {("state",): {index: state["state"][index] for index in indices}}, "recipe": recipe}


def _shapes(model_state: Any) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in model_state.items()}


def _group_sizes(optimizer_state: Any) -> list[int]:
    return [len(group["params"]) for group in optimizer_state["param_groups"]]
