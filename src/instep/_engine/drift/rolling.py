"""The rolling check of one model: a checksum of another slice of its weights at each turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from instep._protocol.agreed import ParameterSpec
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import MustMatch, digest
from instep._tensors import checksum, packing
from instep._tensors.kinds import is_ordinary
from instep._torch.tensors import plain_parts
from instep._utils.device_events import DeviceEvent

PERIOD = 80  # turns in which every byte is summed once
_PIECE_BYTES, _WITNESS_BYTES = 256 << 10, 4 << 10
_WHOLE_TURNS = (1, 2, 4, 8)  # at turn 0 the ranks compare everything on the spot

# A parameter's position, which piece of it, and of how many.
Piece = tuple[int, int, int]


def schedule(specs: Sequence[ParameterSpec]) -> list[list[Piece]]:
    """Say what each turn sums. A piece's turn follows from its name, so changes elsewhere leave it alone."""
    turns: list[list[Piece]] = [[] for _ in range(PERIOD)]
    for position, spec in enumerate(specs):
        pieces = min(PERIOD, -(-spec.nbytes // _PIECE_BYTES))
        for piece in range(pieces):
            turns[(digest(spec.name) + piece) % PERIOD].append((position, piece, pieces))
    return turns


class _Sum(NamedTuple):
    parts: list[tuple[Tensor | int, DeviceEvent | None]]  # one for each device
    whole: ModelMask  # the weights that are in it beside the turn's slice


class RollingChecksums:
    """A sum is compared at the first later turn at which every rank's device has finished it.

    Each also has the start of one weight that is being stepped, the witness. What parts them all shows there at once.
    """

    def __init__(self) -> None:
        self.silenced = False  # one warning is enough, until the weights are copied
        # What a difference can be blamed on, until a sum of the whole weight has been found equal.
        self.written = self.stepped_apart = NOTHING
        self.turns = 0  # of this model
        self.witness = ""  # of the last turn
        self._healings = 0
        self._sums: deque[_Sum] = deque()
        self._specs: Sequence[ParameterSpec] = ()
        self._turns, self._block_bytes = schedule(()), _PIECE_BYTES

    def due(self) -> MustMatch | None:
        """The oldest sum, or None while the device is still behind it."""
        if not self._sums:
            return MustMatch()
        if any(copied is not None and not copied.event.query() for _, copied in self._sums[0].parts):
            return None
        return MustMatch.of(checksum.fold(int(value) for value, _ in self._sums[0].parts))

    def uncompared(self) -> list[int]:
        """Give all sums that are left. This waits for the device."""
        parts = [part for each in self._sums for part in each.parts]
        for copied in filter(None, (copied for _, copied in parts)):
            copied.event.synchronize()
        return [int(value) for value, _ in parts]

    @property
    def is_watching(self) -> bool:
        """Say whether the last turn has taken a sum. None does while the weights may differ on purpose."""
        return bool(self._sums) and not self.silenced

    def note_healed(self) -> int:
        self._healings += 1
        return self._healings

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
        self,
        parameters: Sequence[Tensor | None],
        specs: Sequence[ParameterSpec],
        wanted: ModelMask,
        whole: ModelMask,
        stepped: ModelMask,
    ) -> None:
        if specs is not self._specs:
            self._specs, self._turns = specs, schedule(specs)
            # A device needs three times a block to sum it, which must not raise a step's peak.
            self._block_bytes = max(_PIECE_BYTES, sum(spec.nbytes for spec in specs) // 16)
        pieces: dict[str, list[Tensor]] = {}
        whole = wanted if self.turns in _WHOLE_TURNS else whole
        due = self._turns[self.turns % PERIOD] + [(position, 0, 1) for position in whole.positions()]
        if stepped:
            witness = specs[position := stepped.bit_length() - 1]
            due, self.witness = [*due, (position, 0, witness.nbytes // _WITNESS_BYTES)], witness.name
        self.turns += 1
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
        self._sums.append(_Sum([_start_sum(own, self._block_bytes) for own in pieces.values()], whole))


def _start_sum(pieces: list[Tensor], block_bytes: int) -> tuple[Tensor | int, DeviceEvent | None]:
    value = checksum.of_bytes(pieces, block_bytes)
    if isinstance(value, int):
        return value, None
    copy = value.to("cpu", non_blocking=True)
    return copy, DeviceEvent(value.device)
