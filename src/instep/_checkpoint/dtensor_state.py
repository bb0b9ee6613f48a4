"""Turns the DTensors in a state, such as FSDP2's, into the file's plain full tensors, and those back into shards.

Only rank 0 holds a whole state, in host memory. The other ranks see one full tensor at a time.

This uses DTensor's public calls, and not `torch.distributed.checkpoint.state_dict`. That module's optimizer functions
step a fresh optimizer and key its state by names. Its model functions are `state_dict` and `load_state_dict` but for
two things: they rename the keys of compiled layers, and they check the state between collectives, so that one rank's
error leaves the others waiting. They also know no object of the user's, such as an EMA.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from instep._checkpoint import mapping, sharded_state
from instep._checkpoint.checkpoint_file import FORMER_FILE_IS_WHOLE, GRADIENTS_KEY, METADATA_KEY
from instep._checkpoint.job_ranks import JobRanks
from instep._checkpoint.rank_diffs import KeyPath
from instep._checkpoint.stateful import has_state
from instep._tensors import checksum
from instep._tensors.dense import is_dense, memory_key
from instep._tensors.pytree import tree_map
from instep._tensors.serialization import WeightsOnlySerializer
from instep._torch.optim import parameters_of
from instep._torch.tensors import is_dtensor
from instep._utils.errors import ArgumentError, DriftError, format_list

States = dict[str, Any]  # encoded, by the things' names
Shards = dict[KeyPath, Tensor]
_USE_DCP = "Or save it with torch.distributed.checkpoint."
gathered = WeakIdKeyDictionary()  # its keys are the full tensors, which a background save need not copy again


class _DTensorSerializer(WeightsOnlySerializer):
    """Leaves DTensors in the plain data as they are, for this module to replace."""

    def _take_apart(self, value: Any) -> tuple[dict[str, Any], Any]:
        if is_dtensor(value):
            return {}, value
        recipe, contents = super()._take_apart(value)
        is_opaque = not isinstance(contents, dict | Tensor) and type(contents) not in (list, tuple)
        if is_opaque and "torch.distributed.tensor" in sys.modules:
            _DTensorRefuser(io.BytesIO()).dump(contents)
        return recipe, contents


class _DTensorRefuser(pickle.Pickler):
    """Searches an object that will be pickled whole, since the file would get only one rank's shards of it."""

    def persistent_id(self, value: Any) -> int | None:
        if is_dtensor(value):
            raise ArgumentError("an object has a DTensor inside it.\nKeep DTensors in dicts, lists or dataclasses.")
        return 0 if isinstance(value, Tensor) or torch.is_storage(value) else None


encode = _DTensorSerializer().encode


def _leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, dict) or type(tree) in (list, tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(child, (*path, key))
    else:
        yield path, tree


def with_leaves(tree: Any, leaves: dict[KeyPath, Any]) -> Any:
    """Return the tree with the leaves at these paths replaced. The original stays as it is."""
    replaced = (leaves.get(path, leaf) for path, leaf in _leaves(tree))
    return tree_map(lambda _: next(replaced), tree) if leaves else tree


def has_dtensors(tree: Any) -> bool:
    return any(is_dtensor(leaf) for _, leaf in _leaves(tree))


def _title(path: KeyPath) -> str:
    return f"{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def _refuse_unlike_rank0(ranks: JobRanks, own: Any, sharing_errors: Callable[[], Any]) -> None:
    """Raise unless all ranks have the same description of their DTensors, and so will launch the same collectives."""
    rank0 = ranks.broadcast(own).deliver()
    with sharing_errors():
        if own != rank0:
            names = sorted({_title(entry[0]) for entry in own + rank0 if entry not in own or entry not in rank0})
            raise ArgumentError(
                f"its DTensors are not those of rank 0 ({format_list(names) or 'their order differs'}).\nShard the "
                f"same state alike on all ranks, and do not call instep.shard on its optimizer. {_USE_DCP}"
            )


def gather(ranks: JobRanks, states: States, diff: dict[str, Any], failure: str) -> States:
    """Return the states with full tensors in place of DTensors on rank 0, and as they are elsewhere. Collective.

    `diff` has what differs from rank 0 on this rank, by the things' names.
    """
    found = {path: leaf for path, leaf in _leaves(dict(sorted(states.items()))) if is_dtensor(leaf)}

    def sharing_errors() -> Any:
        return ranks.sharing_errors(failure, FORMER_FILE_IS_WHOLE)

    layouts = [
        (path, repr((each.shape, each.dtype, each.placements, each.device_mesh.mesh.tolist())))
        for path, each in found.items()
    ]
    fulls: dict[KeyPath, Tensor] = {}
    with sharing_errors():
        _refuse_smaller_meshes(found, ranks.world_size)
        if ranks.is_rank0:  # a lack of memory must not show between two collectives
            fulls = _allocate(found)
    _refuse_unlike_rank0(ranks, layouts, sharing_errors)
    with sharing_errors():
        if names := [name for name, entry in diff.items() if has_dtensors(entry)]:
            raise ArgumentError(
                f"{format_list(names)} has DTensors next to values that differ between the ranks.\n"
                "Save those values under a name of their own."
            )
    checksums = {}
    for path, each in found.items():
        full = each.detach().to(each.device_mesh.device_type).full_tensor()  # an offloaded shard is on the CPU
        if any(placement.is_replicate() for placement in each.placements):  # as under hybrid sharding
            checksums[path] = checksum.of_tensor(full)
        if ranks.is_rank0:
            fulls[path].copy_(full)
    rank0_checksums = ranks.broadcast(checksums).deliver()
    with sharing_errors():
        if names := [_title(path) for path in checksums if checksums[path] != rank0_checksums[path]]:
            raise DriftError(
                f"its replicas of {format_list(names)} differ from rank 0's.\nFSDP2 does not copy the initial weights "
                "between replicas, so seed all ranks alike before you build the model."
            )
    return dict(with_leaves(states, fulls))


def _refuse_smaller_meshes(dtensors: dict[KeyPath, Any], world_size: int) -> None:
    for path, each in dtensors.items():
        if each.device_mesh.size() != world_size:
            raise ArgumentError(
                f"{_title(path)} is a DTensor on a mesh of {each.device_mesh.size()} of the {world_size} ranks.\n"
                f"Use a mesh of all ranks. {_USE_DCP}"
            )


def _allocate(dtensors: dict[KeyPath, Any]) -> dict[KeyPath, Tensor]:
    """Make a host tensor for each DTensor. Tied weights share one."""
    by_memory: dict[object, Tensor] = {}
    fulls = {}
    for path, each in dtensors.items():
        shard = each.to_local()
        if (key := (memory_key(shard) if shard.numel() else path, each.shape, each.placements)) not in by_memory:
            by_memory[key] = torch.empty(each.shape, dtype=each.dtype, device="cpu")
            gathered[by_memory[key]] = True
        fulls[path] = by_memory[key]
    return fulls


def is_any_sharded(things: dict[str, Any], states: States) -> bool:
    """Say whether any thing has DTensors, or will once it has stepped. Refuse one that `load` could not fill."""
    optimized = [parameters_of(thing) for name, thing in things.items() if _is_optimizer(thing, states[name])]
    if not has_dtensors([states, optimized]):
        return False
    for name in things:
        if not _is_optimizer(things[name], states[name]) and _has_fresh_optimizer(states[name]):
            raise ArgumentError(
                f"{name} has a fresh optimizer's state inside its own, and nothing shows how that is sharded.\n"
                "Under FSDP2, pass the optimizer itself to instep.save and instep.load, under a name of its own."
            )
    return True


def _is_optimizer(thing: Any, state: Any) -> bool:
    return hasattr(thing, "param_groups") and isinstance(state, dict) and state.keys() >= {"state", "param_groups"}


def _has_fresh_optimizer(state: Any) -> bool:
    if isinstance(state, dict):
        is_fresh = "param_groups" in state and isinstance(state.get("state"), dict) and not state["state"]
        return is_fresh or _has_fresh_optimizer(list(state.values()))
    return type(state) in (list, tuple) and any(map(_has_fresh_optimizer, state))


def scatter(
    ranks: JobRanks, content: States, things: dict[str, Any], own: States, sharing_errors: Callable[[], Any]
) -> tuple[States, dict[str, Shards]]:
    """Give each rank its shards of the saved tensors that the things hold as DTensors. Collective. No thing changes.

    `own` has the present states of the things to load. Return the content without those tensors, and the shards.
    """
    saved = {name: content.get(name) for name in sorted(own)}
    metadata = content.get(METADATA_KEY, {})
    diffs = [entry for diff in metadata.get("others", {}).values() for entry in diff.items()]
    per_rank = {(name, *path) for name, entry in diffs for path in entry["pieces"]}
    # Only the tree's layout travels here.
    saved_metas, per_rank, were_sharded = ranks.broadcast((saved, per_rank, metadata.get("sharded"))).meta_tree
    with sharing_errors():
        targets = _find_targets(saved_metas, things, own, per_rank, were_sharded)
        _refuse_smaller_meshes({path: like for path, (like, _) in targets.items()}, ranks.world_size)
    _refuse_unlike_rank0(ranks, [(path,) for path in targets], sharing_errors)

    sources, metas = dict(_leaves(saved)), dict(_leaves(saved_metas))
    shards: dict[str, Shards] = {}
    made: dict[object, Tensor] = {}  # tied tensors stay one
    for path, (like, placements) in targets.items():
        full = ranks.broadcast(sources.get(path)).deliver()
        with sharing_errors():  # a device may be full
            if (key := (id(metas[path]), like.device_mesh, placements, like.device)) not in made:
                made[key] = _own_shard(full, like, placements)
            shards.setdefault(path[0], {})[path[1:]] = made[key]
        mapping.release_pages()
    return (dict(with_leaves(content, dict.fromkeys(targets))) if ranks.is_rank0 else content), shards


def _own_shard(full: Tensor, like: Any, placements: tuple[Any, ...]) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(full.detach(), like.device_mesh, placements, src_data_rank=None)  # with no collective
    return shard.to(like.device, copy=True)  # it may be a view of the full tensor, and so of the mapped file


def _find_targets(
    saved: States, things: dict[str, Any], own: States, per_rank: set[KeyPath], were_sharded: list[str] | None
) -> dict[KeyPath, tuple[Any, tuple[Any, ...]]]:
    """For each saved tensor that must be sharded, return a DTensor with its mesh and device, and its placements."""
    from torch.distributed.tensor import Replicate

    present = dict(_leaves(own))
    parameters: dict[KeyPath, Tensor] = {}
    for name in own:
        if _is_optimizer(things[name], own[name]):
            with contextlib.suppress(TypeError, KeyError, IndexError, ValueError):  # loading it will say what is wrong
                pairs = zip(sharded_state.parameter_indices(saved[name]), parameters_of(things[name]), strict=True)
                parameters |= {(name, "state", index): parameter for index, parameter in pairs}
    sharded_shapes = {each.shape for each in [*present.values(), *parameters.values()] if is_dtensor(each)}
    targets = {}
    for path, meta in _leaves(saved):
        if not is_dense(meta):
            continue
        name, like, parameter = path[0], present.get(path), parameters.get(path[:3])
        differs = any(path[:length] in per_rank for length in range(len(path) + 1))
        if not isinstance(like, Tensor) and parameter is not None:
            # An optimizer's state is made like its parameter, except for a scalar such as Adam's `step`.
            like = parameter if meta.shape == parameter.shape or (meta.dim() and not differs) else None
        elif not isinstance(like, Tensor) and meta.dim() and meta.shape in sharded_shapes:
            is_object = has_state(things[name]) and not isinstance(things[name], nn.Module) and name != GRADIENTS_KEY
            if is_object and (were_sharded is None or name in were_sharded):
                raise ArgumentError(
                    f"{name} has no tensor yet at {_title(path)}, so nothing shows whether to shard the saved one.\n"
                    f"Create the tensors of {name} before instep.load, as with torch.zeros_like(parameter)."
                )
        if like is None or not is_dtensor(like):
            continue
        if like.is_meta:
            raise ArgumentError(f"{_title(path)} is on the meta device.\nCall to_empty on the model first.")
        if differs:
            raise ArgumentError(
                f"{_title(path)} differed between the ranks that saved it, and here it is one DTensor.\n"
                f"Resume without sharding it, or leave {name} out."
            )
        # What has another shape than its parameter, as Adafactor's factors do, is whole on each rank. If a model's
        # tensor has, then its `load_state_dict` refuses it.
        is_like = meta.shape == like.shape
        targets[path] = (
            like,
            tuple(each if is_like and not each.is_partial() else Replicate() for each in like.placements),
        )
    return targets
