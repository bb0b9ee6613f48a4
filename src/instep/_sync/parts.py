"""Which loops over a batch's parts this rank is in, as far as a group needs to know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class Loop(Protocol):
    @property
    def batch(self) -> str:
        """Name the batch, in the same words on all ranks."""

    def admit(self, group: object, doing: str) -> None:
        """Raise if a part may not make this collective call."""

    def has_ranks_without_a_part(self, group: object) -> bool: ...


AnyLoop = TypeVar("AnyLoop", bound=Loop)


class Parts(Generic[AnyLoop]):
    """Loops overlap without nesting under `zip`. The first then speaks for all."""

    def __init__(self) -> None:
        self._open: dict[AnyLoop, Callable[[], None]] = {}  # each with the call that puts back the generators
        self._finished = ""
        self.are_bitwise = False  # those of the batch that the script is at

    @property
    def open(self) -> list[AnyLoop]:
        return list(self._open)

    @property
    def first(self) -> AnyLoop | None:
        return next(iter(self._open), None)

    @property
    def batch(self) -> str:
        """Name the batch that a backward pass belongs to. It may follow the loop that made its graph."""
        return self._finished if (first := self.first) is None else first.batch

    def enter(self, loop: AnyLoop, put_back: Callable[[], None]) -> None:
        self._open[loop] = put_back

    def leave(self, loop: AnyLoop) -> None:
        if loop not in self._open:
            return
        later = self.open[self.open.index(loop) + 1 :]
        put_back = self._open.pop(loop)
        if later:
            self._open[later[0]] = put_back
        else:
            put_back()

    def expect_bitwise(self, are_bitwise: bool) -> None:
        self.are_bitwise = are_bitwise

    def expect_backward_of(self, batch: str) -> None:
        self._finished = batch

    def note_collective(self, doing: str) -> None:
        """The script's own code is about to make one. Only `--survive` cares."""

    def admit(self, group: object, doing: str) -> None:
        for loop in self.open:
            loop.admit(group, doing)

    def has_ranks_without_a_part(self, group: object) -> bool:
        return (first := self.first) is not None and first.has_ranks_without_a_part(group)
