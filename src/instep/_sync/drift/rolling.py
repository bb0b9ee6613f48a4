"""The rolling check of one model: a checksum of another slice of its weights at each turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from instep._base.moments import Moment
from instep._protocol.agreed import Spec
from instep._protocol.header import Claim, digest
from instep._protocol.masks import NOTHING, ModelMask
from instep._tensors import checksum, packing
from instep._tensors.kinds import is_ordinary
from instep._torch.tensors import plain_parts

PERIOD = 80  # turns in which every byte is summed once
_PIECE_BYTES = 256 << 10

# A parameter's position, which piece of it, and of how many.
Piece = tuple[int, int, int]


def schedule(specs: Sequence[Spec]) -> list[list[Piece]]:
    """Say what each turn sums. A piece's turn follows from its name, so changes elsewhere leave it alone."""
    turns: list[list[Piece]] = [[] for _ in range(PERIOD)]
    for position, spec in enumerate(specs):
        pieces = min(PERIOD, -(-spec.nbytes // _PIECE_BYTES))
        for piece in range(pieces):
            turns[(digest(spec.name) + piece) % PERIOD].append((position, piece, pieces))
    return turns


class _Sum(NamedTuple):
    parts: list[tuple[Tensor | int, Moment | None]]  # one for each device
    whole: ModelMask  # the weights that are in it beside the turn's slice


class Samples:
    """A sum is compared at the first later turn at which every rank's device has finished it."""

    def __init__(self) -> None:
        self.silenced = False  # one warning is enough, until the weights are copied
        # What a difference can be blamed on, until a sum of the whole weight has been found equal.
        self.written = self.stepped_apart = NOTHING
        self._sums: deque[_Sum] = deque()
        self._specs: Sequence[Spec] = ()
        self._turns = schedule(())

    def due(self) -> Claim | None:
        """The oldest sum, or None while the device is still behind it."""
        if not self._sums:
            return Claim()
        values = []
        for value, copied in self._sums[0].parts:
            if copied is not None and not copied.event.query():
                return None
            values.append(int(value))
        return Claim.of(checksum.fold(values))

    def suspect(self, written: ModelMask, stepped_apart: ModelMask) -> None:
        self.written |= written
        self.stepped_apart |= stepped_apart

    def note_equal(self, written_since: ModelMask) -> None:
        """The oldest sum has been compared."""
        cleared = self._sums.popleft().whole - written_since if self._sums else NOTHING
        self.written -= cleared
        self.stepped_apart -= cleared

    def clear(self) -> None:
        self._sums.clear()

    def silence(self) -> None:
        self.silenced = True

    def start_afresh(self) -> None:
        self.silenced, self.written, self.stepped_apart = False, NOTHING, NOTHING
        self.clear()

    def take(
        self, parameters: Sequence[Tensor | None], specs: Sequence[Spec], wanted: ModelMask, whole: ModelMask, turn: int
    ) -> None:
        if specs is not self._specs:
            self._specs, self._turns = specs, schedule(specs)
        pieces: dict[str, list[Tensor]] = {}
        due = self._turns[turn % PERIOD]
        if whole:
            due = due + [(position, 0, 1) for position in whole.positions()]
        for position, piece, count in due:
            parameter, spec = parameters[position], specs[position]
            if parameter is None or position not in wanted:
                continue
            if spec.order is not None and len(spec.order) == parameter.dim():
                parameter = parameter.permute(spec.order)
            for part in [parameter] if is_ordinary(parameter) else plain_parts(parameter):
                if not part.untyped_storage().nbytes():
                    continue  # offloaded just now
                data = packing.as_bytes(part)
                if count > 1:
                    data = data[data.numel() * piece // count : data.numel() * (piece + 1) // count]
                pieces.setdefault(spec.place, []).append(data)
        self._sums.append(_Sum(list(map(_start_sum, pieces.values())), whole))


def _start_sum(pieces: list[Tensor]) -> tuple[Tensor | int, Moment | None]:
    value = checksum.of_bytes(pieces)
    if isinstance(value, int):
        return value, None
    copy = value.to("cpu", non_blocking=True)
    return copy, Moment(value.device)
