"""The points at which `instep run --survive` steps in, so that a job can outlive one of its ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from instep._transport.default_group import RendezvousInfo

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")


class RanksChangedError(Exception):
    """An operation did not happen, and its input must be made again for the ranks that are left."""


class FaultTolerance:
    """This base class does nothing, so a lost rank is an error in the script. `instep._survive` overrides it."""

    generation = 0  # changes whenever the ranks do
    default_parts: int | None = None
    allows_background_save = True
    may_move_parts = False  # to another rank, between two passes over one batch
    rendezvous_info: RendezvousInfo | None = None  # the true rank and world size, while the script is shown others

    def around_backward(self, backward: Function) -> Function:
        return backward

    def around_step_sync(self, sync: Function) -> Function:
        return sync

    def before_collective(self, doing: str) -> None:
        """Called before a collective on the script's own values, such as `instep.gather`."""

    def repeat(self, doing: str, operation: Callable[[], Result]) -> Result:
        """Run a collective operation, and again if a rank is lost. It must exchange headers, and return JSON."""
        return operation()

    def attempt(self, doing: str, operation: Callable[[], Result]) -> Result:
        """Like `repeat`, but raise `RanksChangedError` in place of a second try."""
        return operation()

    def run_parts(self, batches: object, attempt: Callable[[], object]) -> None:
        """Run the loop over a batch's parts. After a rank is lost, `attempt` may be called again."""
        attempt()

    def add_batches(self, batches: Any) -> None:
        """Called with each new `Batches`, since a rank that joins needs the position of every one."""

    def between_batches(self, batches: object, may_be_alone: bool) -> None:
        """Let ranks join before the next batch. A rank `may_be_alone` here if it only peeks at the batches."""

    def load(self, path: str, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Run `instep.load`. `read` loads the content that it is given, or the file if that is None."""
        return read(None)

    def confirm_membership(self) -> None:
        """Return only if this rank still belongs to the job."""

    def keep_up_to_date(self, job: Any) -> None:
        """Update the job's `rank` and `size` whenever the ranks change."""
