"""Collects what a function returns for this rank's parts, and joins it with the other ranks'."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import torch
from torch import Tensor

from instep._engine.collectives.gather_trees import Description, describe, gather_encoded
from instep._parts import joining, map_autograd
from instep._parts.context import LoopContext
from instep._parts.loop_end import LoopEnd, LoopReport
from instep._parts.part import LocalPart
from instep._tensors.serialization import Encoded, JsonSerializer
from instep._torch import cuda_graphs
from instep._utils.errors import RefusalError


class PartResults:
    """The values that this rank's parts have returned. `sender` names the caller in errors."""

    def __init__(self, sender: str, label: str) -> None:
        self._sender, self._label = sender, label
        self._encoded: list[Encoded] = []  # one for each part that was not skipped
        self._tensors: list[Tensor] = []
        self._positions: list[int] = []  # of each tensor among those of its part
        self._padding: list[list[Tensor]] = []  # the tensors of each call that only kept FSDP2 in step

    def __bool__(self) -> bool:
        return bool(self._encoded)

    def add(self, result: Any) -> None:
        tensors = self._tensors.copy()
        self._encoded.append(JsonSerializer(tensors).encode(result, self._sender))
        added = tensors[len(self._tensors) :]
        self._tensors += map(Tensor.clone, added)  # the next part may write to the same memory
        self._positions += range(len(added))

    def add_padding(self, result: Any) -> None:
        self._padding.append([])
        JsonSerializer(self._padding[-1]).encode(result, self._sender)

    def devices_with_graphs(self) -> set[torch.device]:
        return {tensor.device for tensor in self._tensors if tensor.requires_grad}

    @functools.cached_property
    def _description(self) -> Description:
        return describe([self._encoded, map_autograd.describe_graphs(self._tensors), self._positions], self._tensors)

    def digest(self) -> int:
        """Hash the values' description, after the last part. Ranks whose shapes are equal need not send them."""
        if not self:
            return 0
        return int.from_bytes(hashlib.blake2b(repr(self._description).encode(), digest_size=8).digest(), "little")

    def joined(self, ended: LoopEnd) -> Any:
        """Gather all ranks' values, and return the whole batch's result. Collective."""
        group, control, transport = ended.group, ended.group.control, ended.exchange.transport
        with group.collective_scope():
            described = self._description
            descriptions = [described] * control.world_size
            if ended.fields.outputs.differs:
                descriptions = control.gather(described, is_known_to_differ=True)
            gathered = gather_encoded(transport, descriptions, self._tensors, group.device_of, may_share=True)
        results, origins = [], {}
        for rank, ((encoded, their_graphs, positions), tensors) in enumerate(gathered):
            results += [JsonSerializer(tensors).decode(*each) for each in encoded]
            for index, (tensor, needs) in enumerate(zip(tensors, their_graphs, strict=True)):
                own = self._tensors[index] if rank == group.control.rank else None
                origins[id(tensor)] = map_autograd.PieceOrigin(rank, own, needs, positions[index])
        connector = map_autograd.GraphConnector(ended, self._label, origins, self._padding)
        return joining.join_results(results, connector, self._sender)


class MapCollector:
    """The collector of `batch.map`. `label` names this call, in the same words on all ranks."""

    def __init__(self, label: str) -> None:
        self._results = PartResults("batch.map", label)
        self._joined: Any = None
        self._replays = cuda_graphs.replay_count()

    def add(self, result: Any, part: LocalPart, data: Any, loop: LoopContext) -> None:
        if result is not None:
            self._results.add(result)
        if torch.is_grad_enabled():
            # If the parts shared autocast's copy of a weight, their gradients would be added in half precision.
            torch.clear_autocast_cache()
        if loop.settings.has_fixed_parts and cuda_graphs.replay_count() != self._replays:
            devices = self._results.devices_with_graphs()
            # The compiler's own graphs are safe, since it knows that a backward pass is still to come.
            if devices and not cuda_graphs.compiler_captures_graphs(devices):
                raise RefusalError(
                    "the function of batch.map replays a CUDA graph and returns tensors that need a gradient, but each "
                    "replay overwrites the activations of the part before.\nUse batch.backward, or torch.no_grad(). Or "
                    'let torch.compile(mode="reduce-overhead") capture the model.'
                )

    def add_padding(self, result: Any, loop: LoopContext) -> None:
        self._results.add_padding(result)

    def report(self) -> LoopReport:
        return LoopReport(outputs=self._results.digest())

    def join(self, ended: LoopEnd) -> None:
        self._joined = self._results.joined(ended) if ended.fields.has_outputs else None

    def finish(self) -> Any:
        return self._joined
