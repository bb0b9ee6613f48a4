"""The loop over a batch's parts that this rank is in, as far as a group needs to know it."""

from __future__ import annotations

from typing import Generic, Protocol, TypeVar


class RunningLoop(Protocol):
    @property
    def batch(self) -> str:
        """Name the batch, in the same words on all ranks."""

    def admit(self, group: object, doing: str) -> None:
        """Raise if a part may not make this collective call."""

    def has_ranks_without_a_part(self, group: object) -> bool: ...


AnyLoop = TypeVar("AnyLoop", bound=RunningLoop)


class Parts(Generic[AnyLoop]):
    def __init__(self) -> None:
        self.loop: AnyLoop | None = None
        self._finished = ""
        self.are_bitwise = False  # those of the batch that the script is at
        self.may_come = False  # the script has made an `instep.Batches`

    @property
    def batch(self) -> str:
        """Name the batch that a backward pass belongs to. It may follow the loop that made its graph."""
        return self._finished if self.loop is None else self.loop.batch

    def enter(self, loop: AnyLoop) -> None:
        self.loop = loop

    def leave(self) -> None:
        self.loop = None

    def expect_batches(self) -> None:
        self.may_come = True

    def expect_bitwise(self, are_bitwise: bool) -> None:
        self.are_bitwise = are_bitwise

    def expect_backward_of(self, batch: str) -> None:
        self._finished = batch

    def note_collective(self, doing: str) -> None:
        """The script's own code is about to make one. Only `--survive` cares."""

    def admit(self, group: object, doing: str) -> None:
        if self.loop is not None:
            self.loop.admit(group, doing)

    def has_ranks_without_a_part(self, group: object) -> bool:
        return self.loop is not None and self.loop.has_ranks_without_a_part(group)
