"""Finds weights that differ between ranks: a slice at every round, and everything on request."""

from __future__ import annotations

import json
import zlib
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._base.errors import counted, name_ranks, name_some, rank_table
from instep._engine import agreement, optimizers
from instep._engine.header import Vote
from instep._engine.model import Model
from instep._engine.spec import Spec
from instep._tensors import checksum, packing
from instep._tensors.kinds import is_ordinary
from instep._torch.tensors import plain_parts
from instep._transport.base import Transport

PERIOD = 80  # rounds in which every byte is summed once
LAG = 4  # rounds before a sum is read, by which time a GPU has long finished it
_PIECE_BYTES = 256 << 10

# A parameter's position, which piece of it, and of how many.
Piece = tuple[int, int, int]


def schedule(specs: Sequence[Spec]) -> list[list[Piece]]:
    """What each round sums. A piece's turn follows from its name, so changes elsewhere leave it alone."""
    turns: list[list[Piece]] = [[] for _ in range(PERIOD)]
    for position, spec in enumerate(specs):
        pieces = min(PERIOD, -(-spec.nbytes // _PIECE_BYTES))
        first = zlib.crc32(spec.name.encode())
        for piece in range(pieces):
            turns[(first + piece) % PERIOD].append((position, piece, pieces))
    return turns


def is_watched(model: Model, vote: Vote) -> bool:
    options = model.options
    return options.on_drift != "ignore" and not (vote.changed or vote.trains_locally or options.replicas_may_differ)


class RollingCheck:
    def __init__(self) -> None:
        self._round = 0
        self._samples: deque[list[tuple[Tensor | int, torch.Event | None]]] = deque()
        self._schedules: dict[int, tuple[list[Spec], list[list[Piece]]]] = {}

    def due(self) -> int | None:
        """The checksum for this round's header."""
        if len(self._samples) < LAG:
            return None
        for _, copied in self._samples[0]:
            if copied is not None:
                copied.synchronize()
        return checksum.fold(int(value) for value, _ in self._samples[0])

    def clear(self) -> None:
        self._samples.clear()

    def sample(self, models: Sequence[Model], votes: Sequence[Vote]) -> None:
        self._round += 1
        pieces: dict[tuple[int, str], list[Tensor]] = {}
        earlier, self._schedules = self._schedules, {}
        for model, vote in zip(models, votes, strict=True):
            if not is_watched(model, vote):
                continue
            specs, turns = earlier.get(model.number, (None, []))
            turns = turns if specs is model.agreed else schedule(model.agreed)
            self._schedules[model.number] = model.agreed, turns
            parameters, wanted = model.tree.parameters(), model.owned & ~vote.absent
            for position, piece, count in turns[self._round % PERIOD]:
                parameter, spec = parameters[position], model.agreed[position]
                if parameter is None or not wanted >> position & 1:
                    continue
                for part in [spec.oriented(parameter)] if is_ordinary(parameter) else plain_parts(parameter):
                    if not part.untyped_storage().nbytes():
                        continue  # offloaded just now
                    data = packing.as_bytes(part)
                    if count > 1:
                        data = data[data.numel() * piece // count : data.numel() * (piece + 1) // count]
                    pieces.setdefault((model.number, spec.place), []).append(data)
        if len(self._samples) == LAG:
            self._samples.popleft()
        self._samples.append([_to_host(checksum.of_bytes(data)) for data in pieces.values()])


def _to_host(value: Tensor | int) -> tuple[Tensor | int, torch.Event | None]:
    if isinstance(value, int):
        return value, None
    copy = value.to("cpu", non_blocking=True)
    return copy, torch.accelerator.current_stream(value.device).record_event()


def odd_ranks(sums: Sequence[Any]) -> list[int]:
    """The ranks outside the largest party. In a tie, the party of the lowest rank is the norm."""
    keys = [json.dumps(value) for value in sums]
    ((usual, _),) = Counter(keys).most_common(1)
    return [rank for rank, key in enumerate(keys) if key != usual]


def explain(transport: Transport, model: Model, differing: Mapping[str, Sequence[Any]], steps: int) -> str:
    odd: dict[int, list[str]] = {}
    for name, sums in differing.items():
        for rank in odd_ranks(sums):
            odd.setdefault(transport.names[rank], []).append(name)
    usual = [name for name in transport.names if name not in odd]
    verdict = f"differs from {name_ranks(usual) if usual else 'the others'} in"
    lines = agreement.lines(transport)
    table = rank_table({rank: [f"{verdict} {name_some(names)}", lines[rank]] for rank, names in odd.items()})
    text = f"the ranks' copies of {model.title} have drifted apart after {counted(steps, 'optimizer step')}.\n{table}\n"
    if settings := optimizers.differing_settings(transport, [model]):
        return text + (
            f"Their optimizers' settings differ:\n{settings}\n"
            "Give all ranks the same learning rate and settings, and step schedulers on averaged values."
        )
    if differing.keys() <= model.tree.buffers().keys():
        return text + "Buffers change in a forward pass, and are copied at backward. Call instep.sync(model) now."
    return text + (
        "Something changed weights, optimizer state or a gradient's .data on some ranks only, such as a\n"
        "checkpoint that one rank loaded. Do it on every rank, or call instep.sync(model) after it."
    )
