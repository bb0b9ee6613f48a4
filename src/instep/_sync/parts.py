"""Which part of which batch this rank is in, as far as the engine needs to know."""

from __future__ import annotations

from collections.abc import Callable

from instep._base.errors import warn


class Visit:
    """One loop over this rank's parts of a batch. The rank with the most parts takes `turns` turns."""

    def __init__(self, batch: str, source: object, own: int, turns: int, allows_steps: bool) -> None:
        self.batch, self.source, self.allows_steps = batch, source, allows_steps  # `batch` reads alike on all ranks
        self.own, self.turns, self.turn = own, turns, 0
        self.onlookers_in: object = None  # the group whose ranks without a part still wait to see what the others do
        self.has_trained_in_turn = self.has_late_collectives = self.shares_its_loss = False
        self.has_collectives = False

    def note_collective(self) -> None:
        self.has_collectives = True
        self.has_late_collectives |= self.has_trained_in_turn

    def advance(self) -> None:
        self.turn += 1

    @property
    def turns_left(self) -> int:
        """Count the turns to come, with this one. Where parts hold collectives, all ranks must take equally many."""
        return (self.turns if self.has_collectives or not self.own else self.own) - self.turn

    @property
    def is_stand_in(self) -> bool:
        """Say whether this turn only repeats a part, so that the rank takes part in the others' collectives."""
        return self.turn >= self.own


class Parts:
    """Visits may overlap without nesting, as they do under `zip`. The latest counts."""

    def __init__(self) -> None:
        self._open: dict[Visit, Callable[[], None]] = {}  # each with the call that puts back what it found
        self._finished = ""
        self.latest: Visit | None = None
        self.batch = ""  # the latest visit's, or else the one just finished, since a backward may follow the parts

    def _update(self) -> None:
        self.latest = next(reversed(self._open), None)
        self.batch = self._finished if self.latest is None else self.latest.batch

    def enter(self, visit: Visit, put_back: Callable[[], None]) -> None:
        self._open[visit] = put_back
        self._update()

    def leave(self, visit: Visit) -> None:
        if visit not in self._open:
            return
        later = list(self._open)[list(self._open).index(visit) + 1 :]
        put_back = self._open.pop(visit)
        self._update()
        if later:
            self._open[later[0]] = put_back
        else:
            put_back()

    def leave_all(self) -> None:
        for visit in list(self._open):
            self.leave(visit)

    def finish(self, visit: Visit) -> None:
        """An open visit to another batch of the same source was a look, whose iterator somebody has kept."""
        self._finished = visit.batch
        self._update()
        for other in [other for other in self._open if other.source is visit.source and other.batch != visit.batch]:
            self.leave(other)

    def is_open(self, visit: Visit) -> bool:
        return visit in self._open

    def forget_finished(self) -> None:
        self._finished = ""
        self._update()

    def note_collective(self) -> None:
        for visit in self._open:
            visit.note_collective()

    def note_backward_ended(self) -> None:
        for visit in self._open:
            visit.has_trained_in_turn = True

    def note_shared_loss(self) -> None:
        for visit in self._open:
            visit.shares_its_loss = True

    def note_exchange(self, group: object) -> None:
        for visit in self._open:
            if visit.onlookers_in is group:
                visit.onlookers_in = None

    def warn_if_partial(self, what: str, fix: str) -> None:
        if self.latest is not None and self.latest.turns > 1:
            warn(
                f"{what} runs inside the loop over a batch's parts, so it sees only the parts that run at the same "
                f"time, and the result depends on the number of ranks. {fix}, or leave out `parts`."
            )

    @property
    def is_stand_in(self) -> bool:
        return self.latest is not None and self.latest.is_stand_in

    @property
    def has_own(self) -> bool:
        return self.latest is not None and self.latest.own > 0
